"""What a conversion will come to: its layout and size, for `--dry-run` and for the disk check."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace

from chunkify.conversion.write.tasks import Task, voxel_bytes
from chunkify.conversion.write.units import UnitPlan
from chunkify.errors import SourceError, StoreError, listing
from chunkify.geometry.boxes import box_shape, ceil_div, format_shape, resolve, slab_shape
from chunkify.runtime.progress import Console
from chunkify.runtime.sizes import MIB, format_size
from chunkify.sources.source import Workspace, leading
from chunkify.store.format.schema import JPEG, Schema, unit_arrays
from chunkify.store.storage.base import Storage
from chunkify.store.storage.local import LocalStorage
from chunkify.store.write.layout import amplification
from chunkify.store.write.shard_writer import ShardWriter

_TRIAL_BYTES = 4 * MIB
_MUCH_LARGER = 3


def raw_size(plans: Sequence[UnitPlan]) -> int:
    return sum(source.nbytes for plan in plans for case in plan.cases for source in case.sources)


def source_size(plans: Sequence[UnitPlan]) -> int:
    return sum(case.provenance.unshared_size for plan in plans for case in plan.cases)


def expected_size(schema: Schema, plans: Sequence[UnitPlan], thorough: bool) -> int:
    """Estimate the store's size by compressing a few slabs. Only `thorough` reads into streams."""
    cases = [(plan, case) for plan in plans for case in plan.cases if case.fields]
    count = 0 if not cases else 9 if thorough else 3
    raw = stored = 0
    for n in range(count):
        plan, case = cases[(2 * n + 1) * len(cases) // (2 * count)]
        lead, layout = leading(case.sources), plan.unit.layout
        voxels, shape = _TRIAL_BYTES // voxel_bytes(case.sources), case.grid.shape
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
            file, slab = io.BytesIO(), slabs[array.field.name]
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
    raw, sources = raw_size(plans), source_size(plans)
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
    are_photographs = any(
        s.origin.is_lossy for c in plans[0].cases if not c.date for s in c.sources[:1]
    )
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


def describe_plan(
    schema: Schema, plans: Sequence[UnitPlan], tasks: Sequence[Task], kept: int
) -> str:
    names = [case.name for plan in plans for case in plan.cases if not case.date]
    lines = [f"Cases to convert: {len(names):,}" + (f" ({listing(names, 6)})" if names else "")]
    if schema.has_dates:
        dates = [case.name for plan in plans for case in plan.cases if case.date]
        lines.append(
            f"Dates to convert: {len(dates):,}" + (f" ({listing(dates, 3)})" if dates else "")
        )
    if kept:
        lines.append(f"Cases already in the store: {kept:,}")
    for spec in schema.fields:
        classes = listing((f"{n} {name}" for n, name in spec.class_names.items()), 64)
        detail = (
            f"channels {listing(spec.channels, 64)}"
            if not spec.role.holds_classes
            else f"classes {classes or 'by number'}"
        )
        lines.append(f"Field {spec.name}: {detail}")
    if not plans:
        return "\n".join(lines)
    unit = max(plans, key=lambda plan: raw_size([plan])).unit
    layout, patch = unit.layout, resolve(schema.patch, unit.layout.shape)
    stacked = (
        f", {layout.depth:,} {'dates' if unit.has_dates else 'cases'} each" if unit.stacked else ""
    )
    lines.append(
        f"Layout for {format_shape(layout.shape)}, patch {format_shape(patch)}: shards "
        f"{format_shape(layout.shard)}{stacked}"
    )
    for spec, encoding in zip(schema.fields, layout.encodings, strict=True):
        if spec.has_dates != unit.has_dates:
            continue
        if encoding.jpeg:
            lines.append(f"  {spec.name}: JPEGs, each decoded whole")
            continue
        ratio = amplification(encoding.chunks[1:], patch, layout.shape)
        lines.append(
            f"  {spec.name}: {encoding.dtype}, chunks {format_shape(encoding.chunks)}, "
            f"{ratio:.2f} bytes decoded per byte wanted"
        )
    lines.append(
        f"Expected size: {format_size(expected_size(schema, plans, thorough=True))} "
        f"(sources {format_size(source_size(plans))}, uncompressed {format_size(raw_size(plans))})"
    )
    memory = format_size(max((task.memory for task in tasks), default=0))
    lines.append(f"Tasks: {len(tasks):,}, each within about {memory} of memory")
    return "\n".join(lines)
