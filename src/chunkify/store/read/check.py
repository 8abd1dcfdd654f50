"""Find every damaged file of a store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from chunkify.geometry.boxes import box_shape, ceil_div, whole
from chunkify.store.format import frames, metadata
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.history import FORMAT
from chunkify.store.format.index import Index
from chunkify.store.format.packing import Packed
from chunkify.store.format.samples import read_samples
from chunkify.store.format.shard import ABSENT, MISSING, cause_of, read_footer
from chunkify.store.format.soundness import is_sound
from chunkify.store.format.units import Array, Unit, unit_arrays
from chunkify.store.storage.base import Storage, read_optional


@dataclass(frozen=True)
class Damage:
    """A file that is not what was written. `shard` is None for any other kind of file."""

    key: str
    cause: str
    cases: tuple[str, ...]
    array: str | None = None
    """The path of the shard's array."""
    shard: int | None = None


def records_by_unit(records: Sequence[CaseRecord]) -> dict[Unit, list[CaseRecord]]:
    groups: dict[Unit, list[CaseRecord]] = {}
    for record in records:
        groups.setdefault(record.unit, []).append(record)
    return groups


def check_shared(index: Index) -> list[Damage]:
    """Check the metadata files that belong to no unit."""
    generation = index.history.generation
    formats = range(1, FORMAT + 1)
    roots = (metadata.root_document(index.revision, generation, number) for number in formats)
    documents = metadata.shared_documents()
    found = _check_documents(index.storage, documents, ())
    current = read_optional(index.storage, "zarr.json") or b""
    if index.revision.encode() in current and not any(
        is_sound("zarr.json", current, root) for root in roots
    ):
        found.append(Damage("zarr.json", "it was changed", ()))
    return found


def check_unit(index: Index, records: Sequence[CaseRecord]) -> list[Damage]:
    """Read every byte of the unit that holds these cases."""
    storage, unit = index.storage, records[0].unit
    by_slot = {record.slot: record for record in records}
    all_cases = tuple(record.name for record in by_slot.values())
    found = _check_documents(storage, metadata.unit_documents(index.schema, records), all_cases)
    try:
        read_samples(storage, unit)
    except (FileNotFoundError, ValueError) as error:
        found.append(Damage(unit.samples_key, cause_of(error), all_cases))
    for array in unit_arrays(index.schema, unit):
        for shard in range(unit.shard_count):
            in_shard = [by_slot[slot] for slot in unit.slots(shard) if slot in by_slot]
            try:
                _check_shard(storage, array, shard, in_shard)
            except (FileNotFoundError, ValueError) as error:
                cases = tuple(record.name for record in in_shard)
                found.append(Damage(array.key(shard), cause_of(error), cases, array.path, shard))
    return found


def _check_documents(
    storage: Storage, documents: dict[str, bytes], cases: tuple[str, ...]
) -> list[Damage]:
    found = []
    for key, expected in documents.items():
        data = read_optional(storage, key)
        if data is None or not is_sound(key, data, expected):
            found.append(Damage(key, MISSING if data is None else "it was changed", cases))
    return found


def _check_shard(storage: Storage, array: Array, shard: int, records: list[CaseRecord]) -> None:
    footer = read_footer(storage, array, shard)
    data = storage.read(array.key(shard))
    offset, length = footer.statistics
    if length:
        Packed(data[offset : offset + length])
    entries = footer.entries.reshape(*array.chunk_grid, 2)
    for record in records:
        sizes = (len(array.field.channels), *box_shape(array.unit.box(shard, record.slot)))
        sizes = tuple(record.totals[f"{array.field.name}/jpeg"][:1]) if array.jpeg else sizes
        used = whole(tuple(map(ceil_div, sizes, array.chunks)))
        if (entries[record.slot % array.unit.layout.depth][used] == ABSENT).any():
            raise ValueError("it lacks a chunk")
    offsets, lengths = footer.entries.T
    stored = offsets != ABSENT
    # Equal constant chunks share their bytes, which are decoded once.
    chunks = dict(zip(offsets[stored].tolist(), lengths[stored].tolist(), strict=True))
    for start, size in chunks.items():
        frames.decode(data[start : start + size], array.dtype, math.prod(array.chunks))
