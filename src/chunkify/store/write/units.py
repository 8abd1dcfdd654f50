"""Group cases into units, and finish a unit once its shards are written."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from chunkify.errors import SourceError
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.packing import Packed
from chunkify.store.format.schema import TOKEN_DIGITS, CaseHeader, CaseRecord, Schema, Unit, digest
from chunkify.store.storage.base import Storage
from chunkify.store.write.commit import collect_unit, write_unit_files
from chunkify.store.write.layout import LayoutRequest, plan_layout

STACK_FROM = 32
"""This many cases of one shape and type are stacked, if each is within `STACKED_CASE_BYTES`."""
STACKED_CASE_BYTES = 16 * MIB
MAX_CASE_SHARDS = 1_000_000
_STACK_SHARDS = 16  # Short stacks: a case added before the run is done then redoes little.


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
    """Group cases into units, named by a digest of what decides their bytes so reruns find them."""
    groups: dict[object, list[Member]] = {}
    for member in members:
        groups.setdefault((member.request.shape, member.request.fields), []).append(member)
    units = []
    for group in groups.values():
        request = group[0].request
        small = math.prod(request.shape) * request.voxel_bytes <= STACKED_CASE_BYTES
        if may_stack and small and len(group) >= STACK_FROM:
            length = plan_layout(request, len(group)).depth * _STACK_SHARDS
            for at in range(0, len(group), length):
                units.append(_unit(group[at : at + length], request, salt, stacked=True))
        else:
            units += [_unit([member], member.request, salt, stacked=False) for member in group]
    return units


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


def _unit(members: list[Member], request: LayoutRequest, salt: str, stacked: bool) -> UnitCases:
    headers = tuple(member.header for member in members)
    layout = plan_layout(request, len(members) if stacked else 0)
    if math.prod(layout.shard_grid) > MAX_CASE_SHARDS:
        raise SourceError(
            f"{members[0].origin} has {headers[0].grid}, which would take more than "
            f"{MAX_CASE_SHARDS:,} shards. Check its header, or use --crop or larger --shards."
        )
    contents = [(header.name, header.provenance.fingerprints[0]) for header in headers]
    encodings = [(field.dtype.str, field.chunks, field.masked) for field in layout.encodings]
    token = digest(salt, contents, layout.shape, layout.shard, layout.depth, encodings)
    prefix = "stacks/" if stacked else f"cases/{_folder(headers[0].name)}."
    return UnitCases(Unit(prefix + token[:TOKEN_DIGITS], token, layout, len(headers)), headers)


def _folder(name: str) -> str:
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
        for spec in schema.fields
    }
    return CaseRecord(**vars(new.headers[slot]), unit=new.unit, slot=slot, totals=totals)
