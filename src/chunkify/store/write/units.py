"""Group cases into units, and finish a unit once its shards are written."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkify.errors import SourceError
from chunkify.numeric.digests import digest
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.cases import CaseHeader, CaseRecord
from chunkify.store.format.packing import Packed
from chunkify.store.format.schema import Schema
from chunkify.store.format.units import TOKEN_DIGITS, Unit, unit_fields
from chunkify.store.storage.base import Storage
from chunkify.store.write.commit import collect_unit, write_unit_files
from chunkify.store.write.layout import JpegSize, LayoutRequest, plan_layout

_STACK_FROM = 32
"""Cases of one type are stacked if there are this many, each within `_STACKED_CASE_BYTES`."""
_STACKED_CASE_BYTES = 16 * MIB
_MAX_CASE_SHARDS = 1_000_000
_MOST_PADDING = 4  # Each case has room in a stack's index for the largest shape.
_STACK_SHARDS = 16  # Stacks are short, so that a case added to an unfinished run redoes little.


class Member(NamedTuple):
    """A case that needs a unit."""

    header: CaseHeader
    origin: str
    """What an error calls it, such as its first file."""
    request: LayoutRequest


class UnitCases(NamedTuple):
    unit: Unit
    headers: tuple[CaseHeader, ...]
    """The case in each slot."""


def group_into_units(members: Sequence[Member], may_stack: bool, salt: str) -> list[UnitCases]:
    """Group cases into units.

    A unit is named by a digest of all that decides its bytes, so that a rerun finds it.
    """
    groups: dict[tuple[object, bool], list[Member]] = {}
    series: dict[tuple[str, object], list[Member]] = {}
    for member in members:
        request = member.request
        if date := member.header.date:
            types = tuple(dtype for dtype, _, _ in request.fields)
            series.setdefault((date.case, types), []).append(member)
            continue
        is_small = math.prod(request.shape) * request.voxel_bytes <= _STACKED_CASE_BYTES
        groups.setdefault((request.fields, is_small or bool(request.jpegs)), []).append(member)
    units = [
        _make_unit(dates, _request_for_dates(dates), salt, stacked=True)
        for dates in series.values()
    ]
    for (_, are_stackable), group in groups.items():
        are_jpegs = bool(group[0].request.jpegs)  # Their array always has an axis of cases.
        is_stacking = may_stack and are_stackable and (are_jpegs or len(group) >= _STACK_FROM)
        for alike in _group_by_shape(group) if is_stacking else ([member] for member in group):
            request = _request_for_stack(alike)
            is_stack = are_jpegs or len(alike) > 1
            length = plan_layout(request, len(alike)).depth * _STACK_SHARDS if is_stack else 1
            for at in range(0, len(alike), length):
                units.append(_make_unit(alike[at : at + length], request, salt, is_stack))
    return units


def _group_by_shape(members: list[Member]) -> list[list[Member]]:
    """Group cases by the order of magnitude of each edge, and join groups while they pad little."""
    by_size: dict[tuple[int, ...], list[Member]] = {}
    for member in members:
        size = tuple((edge - 1).bit_length() for edge in member.request.shape)
        by_size.setdefault(size, []).append(member)
    groups: list[list[Member]] = []
    for size in sorted(by_size, key=sum, reverse=True):
        alike = by_size[size]
        fitting = (
            group
            for group in groups
            if _request_for_stack(group + alike).filled > 1 / _MOST_PADDING
        )
        if (group := next(fitting, None)) is None:
            groups.append(alike)
        else:
            group += alike
    return groups


def _request_for_dates(members: list[Member]) -> LayoutRequest:
    """Return the request of a stack of dates. A field has a mask if any date needs one."""
    fields = zip(*(member.request.fields for member in members), strict=True)
    masked = tuple(max(dates, key=lambda field: field[2]) for dates in fields)
    return replace(members[0].request, fields=masked, has_dates=True)


def _request_for_stack(members: list[Member]) -> LayoutRequest:
    """Return the request of a stack that can hold any of these cases."""
    requests = [member.request for member in members]
    if len(requests) == 1:
        return requests[0]
    shapes = np.array([request.shape for request in requests])
    largest = tuple(shapes.max(axis=0).tolist())
    jpegs = tuple(
        JpegSize(sum(n.usual for n in sizes) // len(sizes), max(n.most for n in sizes))
        if sizes[0]
        else None
        for sizes in zip(*(request.jpegs for request in requests), strict=True)
    )
    filled = float(shapes.prod(axis=1).mean() / math.prod(largest))
    return replace(requests[0], shape=largest, filled=filled, jpegs=jpegs)


def finish_units(
    storage: Storage, schema: Schema, units: Sequence[UnitCases]
) -> tuple[dict[str, CaseRecord], dict[str, int]]:
    """Merge the units' statistics and write their metadata. Returns the records and the sizes."""
    records: dict[str, CaseRecord] = {}
    sizes = {}
    with thread_pool(8, "finish") as pool:  # These mostly wait for the disk.
        results = pool.map(lambda cases: _finish_unit(storage, schema, cases), units)
        for (unit, _), (finished, size) in zip(units, results, strict=True):
            records |= {record.name: record for record in finished}
            sizes[unit.path] = size
    return records, sizes


def _make_unit(
    members: list[Member], request: LayoutRequest, salt: str, stacked: bool
) -> UnitCases:
    headers = tuple(member.header for member in members)
    layout = plan_layout(request, len(members) if stacked else 0)
    if math.prod(layout.shard_grid) > _MAX_CASE_SHARDS:
        raise SourceError(
            f"{members[0].origin} has {headers[0].grid}, which would take more than "
            f"{_MAX_CASE_SHARDS:,} shards. Check its header, or use --crop or larger --shards."
        )
    contents = [(header.name, header.provenance.fingerprints[0]) for header in headers]
    encodings: list[object] = [
        (field.dtype.str, field.chunks, field.masked) for field in layout.encodings
    ]
    encodings += [field.jpeg for field in layout.encodings if field.jpeg]
    token = digest(salt, contents, layout.shape, layout.shard, layout.depth, encodings)
    dates = [header.date for header in headers if header.date]
    case = dates[0].case if dates else headers[0].name
    prefix = "stacks/" if stacked and not dates else f"cases/{_folder_name(case)}."
    times = np.array([date.time for date in dates], "<i8") if dates else None
    shapes = np.array([member.request.shape for member in members], "<i8")
    differing = shapes if (shapes != layout.shape).any() else None
    unit = Unit(prefix + token[:TOKEN_DIGITS], token, layout, len(headers), differing, times)
    return UnitCases(unit, headers)


def _folder_name(name: str) -> str:
    """Return a name that is safe on every file system. The digest after it keeps it unique."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9-]+", "_", plain).strip("_")[:60] or "case"


def _finish_unit(storage: Storage, schema: Schema, new: UnitCases) -> tuple[list[CaseRecord], int]:
    statistics, size = collect_unit(storage, schema, new.unit)
    records = [
        _record(schema, new, slot, Packed(packed))
        for slot, packed in enumerate(statistics)
        if packed  # A case that was left out has none.
    ]
    if records:
        write_unit_files(storage, schema, records, statistics)
    return records, size


def _record(schema: Schema, new: UnitCases, slot: int, statistics: Packed) -> CaseRecord:
    totals = {
        spec.name: statistics[f"{spec.name}/classes"][:, :2]  # Without the positions kept.
        if spec.role.holds_classes
        else statistics[f"{spec.name}/moments"]
        for spec in unit_fields(schema, new.unit)
    }
    totals |= {key: statistics[key] for key in statistics if key.endswith("/jpeg")}
    return CaseRecord(**vars(new.headers[slot]), unit=new.unit, slot=slot, totals=totals)
