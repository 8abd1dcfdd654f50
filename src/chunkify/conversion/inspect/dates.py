"""Find each case's dates, and the files of each."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from chunkify.conversion.find.findings import Files, FoundCase
from chunkify.conversion.inspect.headers import Header, Key
from chunkify.conversion.inspect.parts import Parts, reference_of
from chunkify.errors import SourceError, UsageError, listing
from chunkify.sources.source import Dates, MultiCase, Source
from chunkify.spec.dates import Date
from chunkify.spec.roles import IMAGE, MASK
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.schema import JPEG


def with_dates(
    spec: StoreSpec, headers: Mapping[Key, Header], times: Mapping[Key, int], store: str | None
) -> StoreSpec:
    """Settle which fields have dates. Those of a `store` that exists must stay as they are."""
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
    _check(spec, [key for key in headers if key[0] in readable])
    return spec


def _check(spec: StoreSpec, files: list[Key]) -> None:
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
    source = header.first if isinstance(header, MultiCase) else header
    return source.dates if isinstance(source, Source) else None


def dates_of_case(
    name: str,
    case: FoundCase,
    spec: StoreSpec,
    headers: Mapping[Key, Header],
    times: Mapping[Key, int],
) -> Iterator[FoundCase]:
    """Yield a case's dates, oldest first. Each has its own files, and the masks of all dates."""
    shared = {
        field: pairs if rules.role is MASK and not rules.has_dates else []
        for field, rules in spec.fields.items()
        for pairs in [case.files[field]]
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
        keys, own = (dict(found.files[field]) for found in (case, date))
        if not rules.has_dates or keys.keys() <= own.keys() or (rules.optional and not own):
            continue
        fix = "choose channels with --channels" if own else f"allow that with --optional {field}"
        lacking = f"{field} {listing(key for key in keys if key not in own)}".strip()
        raise SourceError(
            f"{date.date.name} has {next(date.paths)[1]}, and no {lacking}. Add it, {fix}, or "
            "leave the date out with --skip-bad."
        )


def with_usual_date(
    case: FoundCase, dates: list[tuple[FoundCase, Parts]], spec: StoreSpec
) -> FoundCase:
    """Keep, of a case's files with dates, those of one on the commonest grid."""
    grids = [reference_of(parts).grid for _, parts in dates]
    keys = [(grid.shape, grid.crs, grid.affine.tobytes()) for grid in grids]
    first = next(name for name, rules in spec.fields.items() if rules.has_dates)
    counts = Counter(key for key, (_, parts) in zip(keys, dates, strict=True) if parts[first])
    places = range(len(dates))
    usual = max(places, key=lambda at: (bool(dates[at][1][first]), counts[keys[at]]))
    files = {
        name: own for name, own in dates[usual][0].files.items() if spec.fields[name].has_dates
    }
    return replace(case, files=case.files | files)
