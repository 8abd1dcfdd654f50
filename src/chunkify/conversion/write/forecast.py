"""Estimate the disk space and the memory that a conversion needs, before it starts."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace

from chunkify.conversion.write.tasks import Task, voxel_bytes
from chunkify.conversion.write.units import UnitPlan
from chunkify.errors import SourceError, StoreError
from chunkify.geometry.boxes import box_shape, ceil_div, slab_shape
from chunkify.runtime.progress import Console
from chunkify.runtime.sizes import MIB, format_size
from chunkify.sources.source import Workspace, leading
from chunkify.store.format.schema import JPEG, Schema
from chunkify.store.format.units import unit_arrays
from chunkify.store.storage.base import Storage
from chunkify.store.storage.local import LocalStorage
from chunkify.store.write.shard_writer import ShardWriter

_TRIAL_BYTES = 4 * MIB
_MUCH_LARGER = 3


def raw_size(plans: Sequence[UnitPlan]) -> int:
    return sum(source.nbytes for plan in plans for case in plan.cases for source in case.sources)


def source_size(plans: Sequence[UnitPlan]) -> int:
    return sum(case.provenance.unshared_size for plan in plans for case in plan.cases)


def expected_size(schema: Schema, plans: Sequence[UnitPlan], thorough: bool) -> int:
    """Estimate the store's size by compressing a few slabs.

    A file that can only be read in order is sampled at its start, unless `thorough`.
    """
    cases = [(plan, case) for plan in plans for case in plan.cases if case.fields]
    trials = 9 if thorough else 3
    count = trials if cases else 0
    raw = stored = 0
    for n in range(count):
        plan, case = cases[(2 * n + 1) * len(cases) // (2 * count)]
        lead = leading(case.sources)
        layout = plan.unit.layout
        voxels = _TRIAL_BYTES // voxel_bytes(case.sources)
        shape = case.grid.shape
        size = (
            layout.shard
            if schema.codec == JPEG
            else slab_shape(layout.shard, layout.step, voxels, lead.order)
        )
        streamed = lead.sequential and not thorough
        if streamed and n and cases[(2 * n - 1) * len(cases) // (2 * count)][1] is case:
            continue
        place = 0 if streamed else (n + 0.5) / count
        starts = [
            int(place * ceil_div(extent, edge)) * edge
            for extent, edge in zip(shape, size, strict=True)
        ]
        box = tuple(
            slice(at, min(at + edge, extent))
            for at, edge, extent in zip(starts, size, shape, strict=True)
        )
        trial = replace(
            plan.unit,
            layout=replace(layout, shape=box_shape(box), shard=size, depth=1),
            shapes=None,
        )
        try:
            with Workspace() as workspace:
                slabs = {name: field.open(workspace)(box) for name, field in case.fields.items()}
        except SourceError:
            continue  # The conversion reports it, or skips the case.
        for array in unit_arrays(schema, trial):
            file = io.BytesIO()
            slab = slabs[array.field.name]
            writer = ShardWriter(file, array, 0, schema.chunk_codec)
            if array.jpeg and slab.jpeg:
                writer.add_bytes(0, slab.jpeg.data)
            else:
                writer.add(0, (0,) * len(box), slab.full_mask() if array.is_mask else slab.data)
            writer.finish(b"", 0)
            stored += file.tell()
        raw += math.prod(box_shape(box)) * voxel_bytes(case.sources)
    return int(raw_size(plans) * (stored / raw if raw else 1))


def check_size(
    storage: Storage, schema: Schema, plans: Sequence[UnitPlan], console: Console, replacing: bool
) -> None:
    """Stop if the store cannot fit, and warn if it will dwarf its sources."""
    free = storage.free_space() if isinstance(storage, LocalStorage) else math.inf
    raw = raw_size(plans)
    sources = source_size(plans)
    if raw < free / 2 and (raw < _MUCH_LARGER * sources or raw < MIB):
        return
    expected = expected_size(schema, plans, thorough=raw > free)
    if expected > free and expected - (written := _written(storage, schema, plans)) > free:
        both = (
            " --overwrite keeps the old store until the new one is whole, so the disk must hold "
            "both. Nothing was deleted; if you can do without the old one, delete it first."
        )
        raise StoreError(
            f"{storage.url} needs about {format_size(expected - written)} more, and its disk has "
            f"{format_size(free)} free. Free some space, choose another disk, or try "
            f"{_smaller_codec(plans)}." + (both if replacing else "")
        )
    if sources and expected > _MUCH_LARGER * sources and expected > MIB:
        console.warnings(
            [
                f"The store will take about {format_size(expected)}, {expected / sources:.0f} "
                f"times its sources. {_smaller_codec(plans)}, --resize or a larger --patch make it "
                "smaller."
            ]
        )


def _smaller_codec(plans: Sequence[UnitPlan]) -> str:
    cases = (case for case in plans[0].cases if not case.date)
    are_photographs = any(source.origin.is_lossy for case in cases for source in case.sources[:1])
    return "--codec jpeg (which keeps the JPEGs' own bytes)" if are_photographs else "--codec small"


def _written(storage: Storage, schema: Schema, plans: Sequence[UnitPlan]) -> int:
    arrays = (array for plan in plans for array in unit_arrays(schema, plan.unit))
    return sum(storage.size(f"{a.path}/{name}") for a in arrays for name in storage.names(a.path))


def memory_notes(tasks: Sequence[Task]) -> list[str]:
    """Say beforehand which files cannot be streamed."""
    return [
        f"{source.path} cannot be read in small parts: it needs about {format_size(task.memory)} "
        "of memory."
        for task in tasks
        for source in task.sources
        if source.memory > 512 * MIB
    ]
