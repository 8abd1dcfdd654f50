"""Read the headers of the cases that were found. One file may give several cases, or none."""

import contextlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

from chunkify.conversion.diagnostics import Diagnostic, error, note, spoiled
from chunkify.conversion.find.attrs import overlaid, read_attrs
from chunkify.conversion.find.findings import Findings, FoundCase
from chunkify.conversion.inspect.dates import (
    check_complete,
    dates_of_case,
    with_dates,
    with_usual_date,
)
from chunkify.conversion.inspect.headers import Header, HeaderReader, Headers, Key, Sharing
from chunkify.conversion.inspect.parts import Parts, parts_of
from chunkify.conversion.inspect.tiles import with_shared_tiles
from chunkify.conversion.options.request import Request
from chunkify.errors import SourceError
from chunkify.runtime.progress import Console
from chunkify.sources.failures import NoImageError
from chunkify.sources.source import Content, MultiCase, Source
from chunkify.spec.rules import StoreSpec
from chunkify.store.storage.locations import open_storage

_Cases = dict[str, FoundCase]


@dataclass(frozen=True)
class Inspection:
    spec: StoreSpec
    """The given spec, which now also says which fields have dates or tiles."""
    cases: _Cases
    """Every case, with one for each member of a file of several; and then every date."""
    parts: dict[str, Parts]
    """The parts of each case and date that has no error."""
    diagnostics: tuple[Diagnostic, ...]
    """They include those of the search."""
    passed_over: frozenset[str]
    """The folders that hold files, and no image."""


def inspect_cases(
    findings: Findings, spec: StoreSpec, request: Request, is_new: bool, console: Console
) -> Inspection:
    part = None if request.dry_run else request.part
    sharing = Sharing(open_storage(request.output), *part) if part else None
    keys = list(dict.fromkeys(key for case in findings.cases.values() for key in case.paths))
    keys += FoundCase(findings.shared_tiles).paths
    with console.progress("Checking headers", len(keys), "files") as advance:
        headers = HeaderReader(spec, request.arrays, request.threads, sharing).read(keys, advance)

    empty = _folders_without_images(findings, headers)
    dropped = {name: f"Passed over: {headers[key]}" for name, key in empty.items()}
    dropped |= _repeated_sets(findings.cases, headers) if request.sources else {}
    diagnostics = [found for found in findings.diagnostics if found.case not in empty]
    diagnostics += map(note, dropped.values())
    spec = with_dates(spec, headers, findings.times, None if is_new else request.output)
    for name in (*findings.tiled, *findings.shared_tiles):
        spec = spec.with_field(name, is_tiled=True)
    cases = {name: case for name, case in findings.cases.items() if name not in dropped}
    cases, of_tiles = with_shared_tiles(cases, findings.shared_tiles, headers, spec)
    diagnostics += of_tiles
    for name, case in cases.items():
        cases[name] = _without_missing_fields(case, spec, headers)
        problems = _problems(cases[name], spec, headers, findings.times)
        diagnostics += (error(name, text) for text in problems)
    cases, clashes = _split_into_members(cases, headers, spoiled(diagnostics))
    attrs, of_tables = read_attrs(request.attrs, cases, request.case_column)
    for name, given in attrs.items():
        cases[name] = replace(cases[name], attrs=overlaid(cases[name].attrs, given))
    diagnostics += clashes + of_tables

    bad = spoiled(diagnostics)
    sorter = _Sorter(spec, headers, findings.times, cases)
    for name, case in list(cases.items()) if None not in bad else ():
        if name not in bad:
            sorter.add(name, case)
    passed_over = findings.passed_over | {path for _, path in empty.values()}
    return Inspection(spec, cases, sorter.parts, (*diagnostics, *sorter.diagnostics), passed_over)


class _Sorter:
    """Sorts the headers of cases into parts. It adds each one's dates to `cases`."""

    def __init__(self, spec: StoreSpec, headers: Headers, times: Mapping[Key, int], cases: _Cases):
        self._spec = spec
        self._headers = headers
        self._times = times
        self._cases = cases
        self.parts: dict[str, Parts] = {}
        self.diagnostics: list[Diagnostic] = []

    def add(self, name: str, case: FoundCase) -> None:
        dates: dict[str, Parts] = {}
        with self._reporting(name):
            if self._spec.has_dates:
                dates = self._dates(name, case)
                found = [(self._cases[key], parts) for key, parts in dates.items()]
                case = self._cases[name] = with_usual_date(case, found, self._spec)
            self.parts[name] = parts_of(case, self._spec, self._content)
            self.parts |= dates

    def _dates(self, name: str, case: FoundCase) -> dict[str, Parts]:
        sound = {}
        for found in dates_of_case(name, case, self._spec, self._headers, self._times):
            assert found.date is not None
            if self._cases.setdefault(found.date.name, found) is not found:
                raise SourceError(f"A case and a date are called {found.date.name!r}. Rename one.")
            with self._reporting(found.date.name):
                check_complete(found, case, self._spec)
                sound[found.date.name] = parts_of(found, self._spec, self._content)
        if not sound:
            raise SourceError(f"Case {name!r} has no usable date. Add one, or use --skip-bad.")
        return sound

    def _content(self, name: str, path: str) -> Content:
        if isinstance(header := self._headers[name, path], SourceError):
            raise header
        return header

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except SourceError as failure:
            self.diagnostics.append(error(name, str(failure)))


def _folders_without_images(findings: Findings, headers: Headers) -> dict[str, Key]:
    """Return the cases whose DICOM folders hold no image to convert, unless that is all cases."""
    empty = {
        name: key
        for name, case in findings.cases.items()
        for key in case.paths
        if isinstance(headers[key], NoImageError) and key[1] in findings.searched
    }
    return empty if len(empty) < len(findings.cases) else {}


def _repeated_sets(cases: _Cases, headers: Headers) -> dict[str, str]:
    """Return the cases to drop, with why: each file of an OME-TIFF set is the whole image."""
    seen: dict[frozenset[str], str] = {}
    repeats = {}
    for name, case in cases.items():
        header = _first_header(case, headers)
        if isinstance(header, Content) and header.origin.files:
            first = seen.setdefault(frozenset((header.path, *header.origin.files)), name)
            if first != name:
                repeats[name] = f"Passed over {header.path}, which is a part of {first!r}."
    return repeats


def _first_header(case: FoundCase, headers: Headers) -> Header | None:
    return next((headers[key] for key in case.paths), None)


def _without_missing_fields(case: FoundCase, spec: StoreSpec, headers: Headers) -> FoundCase:
    """Drop an optional field's files that turn out not to hold that field."""
    lacking = {
        (name, path)
        for name, path in case.paths
        if spec.fields[name].optional and len(spec.fields) > 1
        if isinstance(headers[name, path], NoImageError)
        or _repeats_an_image((name, path), case, spec, headers)
    }
    files = {
        name: [(key, path) for key, path in pairs if (name, path) not in lacking]
        for name, pairs in case.files.items()
    }
    return replace(case, files=files) if lacking else case


def _problems(
    case: FoundCase, spec: StoreSpec, headers: Headers, dated: Container[Key]
) -> Iterator[str]:
    """Yield the errors of a whole case. A bad file of one date leaves out only that date."""
    for name, path in (key for key in case.paths if key not in dated):
        if isinstance(header := headers[name, path], SourceError):
            yield str(header)
        elif _repeats_an_image((name, path), case, spec, headers):
            yield (
                f"{path} gives {name} nothing but the image itself. Add its SEG or RTSTRUCT, name "
                f"its array with --array {name}:NAME, or give --optional {name}."
            )


def _repeats_an_image(label: Key, case: FoundCase, spec: StoreSpec, headers: Headers) -> bool:
    """Whether a label's file gives one of the case's images again."""
    if not spec.fields[label[0]].is_label or not (identities := _identities(headers[label])):
        return False
    images = (key for key in case.paths if not spec.fields[key[0]].is_label)
    return any(identities & _identities(headers[key]) for key in images)


def _identities(header: Header) -> set[tuple[str, str]]:
    """Return the DICOM files, or else the named arrays, that a header's pixels come from."""
    if not isinstance(header, Source | MultiCase):
        return set()
    if not (header if isinstance(header, Source) else header.first).origin.series:
        return {(header.path, array) for array in header.origin.arrays}
    series = [header] if isinstance(header, Source) else header.members.values()
    return {(path, "") for source in series for path in source.origin.files}


def _split_into_members(
    cases: _Cases, headers: Headers, bad: set[str | None]
) -> tuple[_Cases, list[Diagnostic]]:
    """Make one case for each member of a case's first file."""
    divided = {}
    clashes = []
    for name, case in cases.items():
        first = _first_header(case, headers)
        if name in bad or not isinstance(first, MultiCase):
            divided[name] = case
            continue
        for member in first.members:
            full_name = f"{name}/{member}"
            if full_name in cases:
                problem = f"Two cases are called {full_name!r}. Rename a folder."
                clashes.append(error(full_name, problem))
            divided[full_name] = replace(case, member=member)
    return divided, clashes
