"""Find each case's dates, and the files of each."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from chunkify.conversion.find.findings import Files, FoundCase
from chunkify.conversion.inspect.headers import Header, Headers, Key, first_source
from chunkify.conversion.inspect.parts import Parts, grid_key, reference_of
from chunkify.errors import SourceError, UsageError, listing
from chunkify.sources.source import Dates
from chunkify.spec.dates import Date
from chunkify.spec.roles import IMAGE, MASK
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.schema import JPEG


def with_dates(
    spec: StoreSpec, headers: Headers, times: Mapping[Key, int], store: str | None
) -> StoreSpec:
    """Record which fields have dates. `store` names an existing store, which must agree."""
    readable = {
        name for (name, _), header in headers.items() if not isinstance(header, SourceError)
    }
    dated = {key[0] for key, header in headers.items() if key in times or _dates_of(header)}
    for name in readable:
        if store and spec.fields[name].has_dates != (name in dated):
            was, fix = ("has", "Put") if spec.fields[name].has_dates else ("has no", "Do not put")
            raise UsageError(
                f"{name} {was} dates in {store}. {fix} {{time}} in its pattern, or choose another "
                "output."
            )
        spec = spec.with_field(name, has_dates=name in dated)
    _check_options(spec, [key for key in headers if key[0] in readable])
    return spec


def _check_options(spec: StoreSpec, files: list[Key]) -> None:
    dated = {rules.role for rules in spec.fields.values() if rules.has_dates}
    for name, path in files if not dated else ():
        if (rules := spec.fields[name]).time_axis is not None and not rules.is_inherited:
            raise UsageError(
                f"{path} has no axis {rules.time_axis!r} for --time-axis. Give its name, its "
                "number from 0, or band for a raster's bands. For a file a date, use {time}."
            )
    if MASK in dated and IMAGE not in dated:
        raise UsageError("A mask has dates, and no image has. Put {time} in the images' pattern.")
    if dated and (spec.layout.codec == JPEG or spec.grid.crop == "nonzero"):
        raise UsageError("Dates go with neither --codec jpeg nor --crop nonzero. Drop that option.")


def _dates_of(header: Header) -> Dates | None:
    source = first_source(header)
    return source.dates if source else None


def dates_of_case(
    name: str,
    case: FoundCase,
    spec: StoreSpec,
    headers: Headers,
    times: Mapping[Key, int],
) -> Iterator[FoundCase]:
    """Yield a case's dates, oldest first. Each has its own files, and any masks without dates."""
    shared = {
        field: case.files[field] if rules.role is MASK and not rules.has_dates else []
        for field, rules in spec.fields.items()
    }
    by_time: dict[int, Files] = {}
    for field in (field for field, rules in spec.fields.items() if rules.has_dates):
        for key, path in case.files[field]:
            for time in _times_in(headers[field, path], path, times.get((field, path))):
                by_time.setdefault(time, {}).setdefault(field, []).append((key, path))
    for time, files in sorted(by_time.items()):
        if not files.keys().isdisjoint(spec.stored_fields):
            yield FoundCase(shared | files, member=case.member, date=Date(name, time))


def _times_in(header: Header, path: str, named: int | None) -> list[int]:
    """Return a file's times: those of its axis, or else the one in its name."""
    dates = _dates_of(header)
    if dates and not (named is not None and list(dates.positions) == [0]):
        return list(dates.positions)
    if named is None:
        raise SourceError(f"{path} has no axis of dates, and its like have. Check --time-axis.")
    return [named]


def check_complete(date: FoundCase, case: FoundCase, spec: StoreSpec) -> None:
    """Refuse a date that lacks a field or a channel."""
    assert date.date is not None
    for field, rules in spec.fields.items():
        expected = dict(case.files[field])
        present = dict(date.files[field])
        if (
            not rules.has_dates
            or expected.keys() <= present.keys()
            or (rules.optional and not present)
        ):
            continue
        fix = (
            "choose channels with --channels" if present else f"allow that with --optional {field}"
        )
        lacking = f"{field} {listing(key for key in expected if key not in present)}".strip()
        raise SourceError(
            f"{date.date.name} has {next(date.paths)[1]}, and no {lacking}. Add it, {fix}, or "
            "leave the date out with --skip-bad."
        )


def with_usual_date(
    case: FoundCase, dates: list[tuple[FoundCase, Parts]], spec: StoreSpec
) -> FoundCase:
    """Give a case's fields with dates the files of one date, which is on the commonest grid."""
    dated_fields = [name for name, rules in spec.fields.items() if rules.has_dates]
    grids = [grid_key(reference_of(parts).grid) for _, parts in dates]
    has_first_field = [bool(parts[dated_fields[0]]) for _, parts in dates]
    counts = Counter(itertools.compress(grids, has_first_field))
    usual = max(range(len(dates)), key=lambda at: (has_first_field[at], counts[grids[at]]))
    date, _ = dates[usual]
    files = {name: pairs for name, pairs in date.files.items() if name in dated_fields}
    return replace(case, files=case.files | files)
