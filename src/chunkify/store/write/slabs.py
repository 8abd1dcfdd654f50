"""Write the shards of all a unit's fields together, from slabs of its cases."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from chunkify.geometry.boxes import Box, Shape, box_shape, box_start, slab_shape, tiles, whole
from chunkify.runtime.sizes import MIB
from chunkify.store.format.statistics import SHARD_SAMPLES, Statistics, merge
from chunkify.store.format.units import Array, Layout
from chunkify.store.storage.base import Storage
from chunkify.store.write.commit import encode_shard_statistics
from chunkify.store.write.gathering import Values, gather
from chunkify.store.write.shard_writer import ShardWriter

_SLAB_BYTES = 8 * MIB  # Small enough to stay in the processor's cache from reading to encoding.


def slab_size_for(layout: Layout, voxel_bytes: int, order: Shape = ()) -> Shape:
    """Return the shape of a slab: a shard's whole cross-section, at least one chunk thick.

    `order` lists the source's axes, slowest first.
    """
    if any(encoding.jpeg for encoding in layout.encodings):
        return layout.shard
    order = order or tuple(range(len(layout.shape)))
    section = math.prod(layout.shard) // layout.shard[order[0]] * layout.step[order[0]]
    return slab_shape(layout.shard, layout.step, max(section, _SLAB_BYTES // voxel_bytes), order)


def slabs_in_order(box: Box, size: Shape, order: Shape = ()) -> Iterator[Box]:
    """Yield a box's slabs, counted from its corner, with the axes of `order` slowest first."""
    corner = box_start(box)
    parts = tiles(whole(box_shape(box)), size)
    for part in sorted(parts, key=lambda part: [part[axis].start for axis in order]):
        yield tuple(slice(p.start + at, p.stop + at) for p, at in zip(part, corner, strict=True))


class _ShardFiles:
    """One shard of each of some arrays of a unit, while they are written."""

    def __init__(self, arrays: Sequence[Array], writers: Sequence[ShardWriter]) -> None:
        self._writers = list(zip(arrays, writers, strict=True))
        self._unit = arrays[0].unit
        self.statistics: dict[int, Statistics] = {}

    def add_case(self, slot: int, slabs: Iterable[tuple[Box, Sequence[Values]]]) -> None:
        """Write a case from each slab's box and fields. If they raise, it counts as blank."""
        parts = []
        for box, fields in slabs:
            by_name = {field.spec.name: field for field in fields}
            for array, writer in self._writers:
                field = by_name[array.field.name]
                if array.jpeg and field.jpeg:
                    writer.add_bytes(slot, field.jpeg.data)
                else:
                    data = _full_mask(field) if array.is_mask else field.data
                    writer.add(slot, box_start(box), data)
            parts.append(gather(fields, box, self._unit.shape(slot)))
        self.statistics[slot] = merge(parts, SHARD_SAMPLES)


@contextlib.contextmanager
def shard_files(
    storage: Storage, arrays: Sequence[Array], shard: int, codec: str
) -> Iterator[_ShardFiles]:
    """Open one shard of each array. The files appear, whole, if the block ends without error."""
    with contextlib.ExitStack() as stack:
        writers = [
            ShardWriter(stack.enter_context(storage.create(array.key(shard))), array, shard, codec)
            for array in arrays
        ]
        files = _ShardFiles(arrays, writers)
        yield files
        slots = [files.statistics.get(slot) for slot in arrays[0].unit.slots(shard)]
        blanks = sum(found is None for found in slots)
        for array, writer in zip(arrays, writers, strict=True):
            writer.finish(encode_shard_statistics(slots) if array.holds_statistics else b"", blanks)


def _full_mask(field: Values) -> np.ndarray:
    return np.ones(field.data.shape, bool) if field.mask is None else field.mask
