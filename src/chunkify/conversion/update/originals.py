"""Find the files that a stored case was made from, also after they moved with the store."""

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

from chunkify.conversion.align.anchors import Anchor
from chunkify.conversion.align.assembly import Assembler, CasePlan
from chunkify.conversion.find.findings import Files, FoundCase
from chunkify.conversion.inspect.headers import read_header
from chunkify.conversion.inspect.parts import parts_of
from chunkify.errors import SourceError, UsageError
from chunkify.files import access
from chunkify.files.entries import Memo
from chunkify.files.urls import is_url
from chunkify.sources.readers import inspect
from chunkify.sources.source import Content
from chunkify.spec.roles import IMAGE
from chunkify.spec.rules import FieldRules
from chunkify.store.format.index import Index
from chunkify.store.format.inputs import Inputs

_headers: Memo[Content] = Memo(64)
"""A folder of many series, or a file of many cases, is read once and not for each of them."""


def original_case(index: Index, case: int) -> CasePlan:
    """Return the case as its source files give it in this run."""
    before = index.provenance(case)
    if not before.files:
        raise SourceError(f"{index.storage.url} is a prediction, and has no source files.")
    if before.is_hidden:
        raise SourceError(f"{index.storage.url} does not hold the paths of its sources.")
    plans = []
    for files in _places(index, case):
        with contextlib.suppress(SourceError):
            plan = _assembled(index, case, files)
            if set(plan.provenance.fingerprints) & set(before.fingerprints):
                return plan
            # A copied file has another time, but one of another size is a different file.
            if files == before.files or plan.provenance.size == before.size:
                plans.append(plan)
    return plans[0] if plans else _assembled(index, case, before.files)


def check_no_input(index: Index, paths: Iterable[Path]) -> None:
    """Refuse to replace or delete a source of a store, or of the store it was predicted from."""
    for path in filter(Path.exists, paths):
        if inputs_of(index).includes(str(path), index.storage):
            raise UsageError(
                f"{path} is a source of this store, so it is never overwritten. Choose another "
                "output."
            )


@functools.lru_cache(maxsize=1)
def inputs_of(index: Index) -> Inputs:
    """Return a store's input files. If it recorded no digests of them, use its cases' paths."""
    if index.inputs is not None:
        return index.inputs
    records = map(index.provenance, range(len(index)))
    recorded = {path for record in records for path in (*record.paths, *record.predicted_from)}
    paths = {path for path in recorded if "://" not in path}
    if index.storage.local:
        moves = (_moved(path, *move) for path in paths for move in _moves(index, path))
        paths |= set(filter(os.path.exists, moves))
    for mosaic in [path for path in paths if path.lower().endswith(".vrt")]:
        with contextlib.suppress(SourceError):
            paths.update(inspect(mosaic, FieldRules(IMAGE)).origin.files)
    return Inputs.of(paths, index.storage)


def displaced_files(index: Index, case: int, new: CasePlan) -> list[str]:
    """Return a stored case's files that still exist, and that `new` replaces with others."""
    if set(index.provenance(case).paths) <= set(new.provenance.paths):
        return []
    try:
        earlier = original_case(index, case).files
    except SourceError:  # Some are gone, and the others are still worth keeping.
        earlier = set(filter(access.may_exist, index.provenance(case).paths))
    dropped, added = earlier - new.files, new.files - earlier
    if not dropped or not added:
        return []
    contents = set(map(_content_digest, added))
    return [path for path in sorted(dropped) if _content_digest(path) not in contents]


def _content_digest(path: str) -> bytes:
    if not access.is_file(path):  # A folder of chunks, or an array in memory.
        return os.fsencode(path)
    with access.open_file(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


def _places(index: Index, case: int) -> Iterator[Files]:
    """Yield the recorded files, and then each place where all of them may have moved.

    A store does not record where it was. But if it moved together with its sources, some
    folder above them has become a folder above the store.
    """
    before = index.provenance(case)
    if any(map(is_url, before.paths)):
        yield before.files
        return
    missing = [path for path in before.paths if not access.exists(path)]
    if before.paths and not missing:
        yield before.files
    if not before.paths or not index.storage.local:
        return
    for old, new in _moves(index, (missing or before.paths)[0]):
        moved = {
            field: [(key, _moved(path, old, new)) for key, path in pairs]
            for field, pairs in before.files.items()
        }
        if all(access.exists(path) for pairs in moved.values() for _, path in pairs):
            yield moved


def _moves(index: Index, path: str) -> Iterator[tuple[PurePath, Path]]:
    """Yield each pair of a folder above a file and a folder above the store."""
    pairs = itertools.product(reversed(_parsed(path).parents), Path(index.storage.url).parents)
    return ((old, new) for old, new in pairs if old != new)


def _moved(path: str, old: PurePath, new: Path) -> str:
    recorded = _parsed(path)
    is_below = type(recorded) is type(old) and recorded.is_relative_to(old)
    return os.path.join(new, *recorded.relative_to(old).parts) if is_below else path


def _parsed(path: str) -> PurePath:
    """Parse an absolute path by the rules of the system that recorded it."""
    return PurePosixPath(path) if path.startswith("/") else PureWindowsPath(path)


def _assembled(index: Index, case: int, files: Files) -> CasePlan:
    spec = index.history.spec
    member = index.provenance(case).member

    def header(name: str, path: str) -> Content:
        read = functools.partial(read_header, spec, name, path, {})
        key = index.storage.url, index.revision, name, path
        return (
            _headers.get(key, read) if member or spec.fields[name].time_axis is not None else read()
        )

    found = FoundCase(files, member=member, date=index.date(case))
    anchor = Anchor.of(index.provenance(case), index.grid(case))
    assembler = Assembler(spec, parts_of(found, spec, header), anchor)
    return assembler.plan(index.rows.names[case], found, index.storage.url)
