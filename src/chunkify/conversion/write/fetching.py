"""Download the small files of a task's next cases while it converts the present one."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

from chunkify.errors import SourceError
from chunkify.files import access, remote
from chunkify.files.urls import is_url
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import thread_pool
from chunkify.sources.source import Source
from chunkify.sources.stamps import Stamp

AHEAD_BYTES = 64 * MIB
_CASES_AHEAD = 16


def _small_files(sources: Sequence[Source]) -> list[Stamp]:
    """Return a case's small files at URLs, if it needs most of their bytes."""
    stamps = dict.fromkeys(stamp for source in sources for stamp in source.origin.stamps)
    files = [s for s in stamps if is_url(s.path) and s.identity and ".zip/" not in s.path.lower()]
    limit = 2 * sum(source.nbytes for source in sources) + MIB // 16
    files = [stamp for stamp in files if stamp.size <= limit]
    return files if sum(stamp.size for stamp in files) <= AHEAD_BYTES // 2 else []


@contextlib.contextmanager
def fetching(cases: Mapping[int, Sequence[Source]]) -> Iterator[Callable[[int], None]]:
    """Yield a function to call before each of these slots is read, in their order."""
    waiting = collections.deque((slot, _small_files(sources)) for slot, sources in cases.items())
    if not any(stamps for _, stamps in waiting):
        yield lambda slot: None
        return
    held: dict[int, list[tuple[int, Future[remote.Download | None]]]] = {}

    def wait_for(slot: int) -> None:
        for earlier in [number for number in held if number < slot]:
            del held[earlier]
        while waiting and (slot not in held or _has_room(held)):
            following, stamps = waiting.popleft()
            if following >= slot:
                held[following] = [(stamp.size, pool.submit(_download, stamp)) for stamp in stamps]
        for _, download in held.get(slot, ()):
            download.result()

    with thread_pool(access.REQUESTS_AT_ONCE, "fetch") as pool:
        yield wait_for


def _has_room(held: Mapping[int, list[tuple[int, Future[remote.Download | None]]]]) -> bool:
    size = sum(size for downloads in held.values() for size, _ in downloads)
    return len(held) < _CASES_AHEAD and size < AHEAD_BYTES // 2


def _download(stamp: Stamp) -> remote.Download | None:
    """Download a file. On failure it is read by ranges later, which reports the fault."""
    with contextlib.suppress(FileNotFoundError, SourceError):
        return remote.download(stamp.path, stamp.entry)
    return None
