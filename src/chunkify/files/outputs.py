"""Write a file for the user, whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from chunkify.errors import StoreError, UsageError
from chunkify.files.urls import is_url


def output_path(given: str | os.PathLike[str]) -> str:
    """Return the local path for an output file, with `~` expanded. A URL is refused."""
    path = os.fspath(given).removeprefix("file://")
    if is_url(path):
        raise UsageError(f"{path} is a URL. Write the file to a disk, and upload it from there.")
    return os.path.expanduser(path)


@contextlib.contextmanager
def replacing(path: Path, outdated: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a draft path to write, which replaces `path` if the block ends without an error.

    Sidecars of the draft, such as `DRAFT.aux.xml`, go with it. `outdated` files are deleted first.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            draft = Path(folder, "draft")
            yield draft
            drafts = sorted(Path(folder).iterdir())
            for written in drafts:
                with open(written, "r+b") as file:
                    os.fsync(file.fileno())  # A network drive may report a full disk only here.
            for file_path in outdated:
                file_path.unlink(missing_ok=True)
            for written in drafts:
                written.replace(path.with_name(path.name + written.name.removeprefix(draft.name)))
    except OSError as error:
        raise StoreError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder and the room on its "
            "disk, or choose another place."
        ) from error
