"""Finish a unit whose shards are written: gather its statistics, and write its other files."""

from collections.abc import Sequence

from chunkify.store.format import metadata
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.packing import Packed, pack, ragged
from chunkify.store.format.samples import encode_samples
from chunkify.store.format.schema import Schema
from chunkify.store.format.shard import damaged, read_footer
from chunkify.store.format.soundness import with_users_attributes
from chunkify.store.format.statistics import CASE_SAMPLES, Statistics, merge
from chunkify.store.format.units import Unit, unit_arrays
from chunkify.store.storage.base import Storage, read_optional, write


def encode_shard_statistics(slots: Sequence[Statistics | None]) -> bytes:
    """Encode each slot's statistics, or None for a blank slot, for the first array's shard."""
    return pack(ragged("slots", [b"" if found is None else pack(found) for found in slots]))


def collect_unit(storage: Storage, schema: Schema, unit: Unit) -> tuple[list[bytes], int]:
    """Return each slot's packed statistics, and the total bytes of the unit's shards.

    A blank slot's statistics are empty.
    """
    parts: list[list[bytes]] = [[] for _ in range(unit.count)]
    size = 0
    for array in unit_arrays(schema, unit):
        for shard in range(unit.shard_count):
            try:
                footer = read_footer(storage, array, shard)
                size += footer.size
                if array.holds_statistics:
                    data = bytes(storage.read_ranges([(array.key(shard), *footer.statistics)])[0])
                    found = Packed(data).items_of("slots")
                    for slot, part in zip(unit.slots(shard), found, strict=True):
                        parts[slot].append(part)
            except (FileNotFoundError, ValueError) as error:
                raise damaged(storage, array.key(shard), error) from None
    return [_merged(slot_parts) for slot_parts in parts], size


def _merged(parts: list[bytes]) -> bytes:
    if not parts:  # A case all of whose fields have dates.
        return pack({})
    if not all(parts):  # The case is blank in some shard.
        return b""
    if len(parts) == 1:
        return parts[0]
    return pack(merge([Packed(part) for part in parts], CASE_SAMPLES))


def write_unit_files(
    storage: Storage, schema: Schema, records: Sequence[CaseRecord], statistics: Sequence[bytes]
) -> None:
    """Write what a unit needs besides its shards. The samples file marks it as finished."""
    unit = records[0].unit
    files = metadata.unit_documents(schema, records)
    write_changed(storage, {unit.samples_key: encode_samples(unit, statistics), **files})


def write_changed(storage: Storage, files: dict[str, bytes]) -> None:
    """Write the files that differ from what is stored, keeping attributes that users added."""
    for key, data in files.items():
        found = read_optional(storage, key)
        wanted = with_users_attributes(key, found, data)
        if found != wanted:
            write(storage, key, wanted)
