"""Find each case's dates, and the files of each."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from chunkify.conversion.find.findings import Files, FoundCase
from chunkify.conversion.inspect.headers import Header, Headers, Key, first_source
from chunkify.conversion.inspect.parts import Parts, grid_key, reference_of
from chunkify.errors import SourceError, UsageError, listing
from chunkify.sources.source import Dates, Source
from chunkify.spec.dates import Date, format_time, is_counter
from chunkify.spec.roles import IMAGE, MASK
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.schema import JPEG

_DAY_SECONDS = 86_400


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
        _check_same_arrays(field, case, headers)
        for key, path in case.files[field]:
            for time in _times_in(headers[field, path], path, times.get((field, path))):
                pairs = by_time.setdefault(time, {}).setdefault(field, [])
                if pairs and pairs[-1][0] == key:
                    _check_same_name(field, pairs[-1][1], path, time, times)
                pairs.append((key, path))
    dates = {time: by_time[time] for time in sorted(by_time)}
    stored = {t: files for t, files in dates.items() if files.keys() & spec.stored_fields.keys()}
    for field, rules in spec.fields.items():
        if rules.role is MASK and rules.has_dates:
            _match_masks(field, dates, stored, headers)
    for time, files in stored.items():
        yield FoundCase(shared | files, member=case.member, date=Date(name, time))


def _check_same_arrays(field: str, case: FoundCase, headers: Headers) -> None:
    """Refuse series of different variables or levels, which would share a channel."""
    firsts: dict[str, Source] = {}
    for key, path in case.files[field]:
        source = first_source(headers[field, path])
        if source and source.dates and source.origin.arrays:
            first = firsts.setdefault(key, source)
            if set(_variables(first)) != set(_variables(source)):
                raise SourceError(
                    f"{first.path} holds {listing(_variables(first))}, and {path} holds "
                    f"{listing(_variables(source))}, so they are not one series. Narrow the "
                    "pattern, or put {channel} in it."
                )


def _variables(source: Source) -> list[str]:
    return [*source.origin.arrays, *(band.name for band in source.bands if band.name)]


def _check_same_name(
    field: str, first: str, path: str, time: int, times: Mapping[Key, int]
) -> None:
    """Refuse files that `{time}` tells apart, and whose axes have a time in common."""
    if times.get((field, first)) != times.get((field, path)):
        fix = (
            "Their axes only count steps. Give them dates, or make each file a case with {case}."
            if is_counter(time)
            else "If they agree there, write * in place of {time}. Otherwise make each a {case}."
        )
        raise SourceError(f"{first} and {path} both have the time {format_time(time)}. {fix}")


def _match_masks(
    field: str, dates: dict[int, Files], stored: dict[int, Files], headers: Headers
) -> None:
    """Give a date without a mask the one spare mask of its day, whose name may lack the clock."""
    spare: dict[int, list[list[tuple[str, str]]]] = {}
    for time, files in dates.items():
        pairs = files.get(field, [])
        has_axis = any(_dates_of(headers[field, path]) for _, path in pairs)
        if pairs and time not in stored and not (is_counter(time) or has_axis):
            spare.setdefault(time // _DAY_SECONDS, []).append(pairs)
    for time, files in stored.items():
        of_day = spare.get(time // _DAY_SECONDS, [])
        is_by_day = time % _DAY_SECONDS == 0 or time - time % _DAY_SECONDS in dates
        if field not in files and len(of_day) == 1 and is_by_day:
            files[field] = of_day[0]
    masks = [time for time, files in dates.items() if field in files]
    if masks and stored and stored.keys().isdisjoint(masks):
        raise SourceError(
            f"No file of {field} has the time of an image: {dates[masks[0]][field][0][1]} is of "
            f"{format_time(masks[0])}, and the first image of {format_time(min(stored))}. Let "
            "{time} match the same part of their names."
        )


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
    """Give a case's fields with dates the files of one date, the largest of usual pixels."""
    dated_fields = [name for name, rules in spec.fields.items() if rules.has_dates]
    grids = [reference_of(parts).grid for _, parts in dates]
    pixels = [(grid.crs, tuple(np.round(grid.spacing, 9))) for grid in grids]
    has_first_field = [bool(parts[dated_fields[0]]) for _, parts in dates]
    counts = Counter(itertools.compress(pixels, has_first_field))
    copies = Counter(map(grid_key, grids))

    def merit(at: int) -> tuple[float, ...]:
        grid = grids[at]
        fineness = -math.prod(grid.spacing)
        size = math.prod(grid.shape)
        return has_first_field[at], counts[pixels[at]], fineness, size, copies[grid_key(grid)]

    usual = max(range(len(dates)), key=merit)
    date, _ = dates[usual]
    files = {name: pairs for name, pairs in date.files.items() if name in dated_fields}
    return replace(case, files=case.files | files)
