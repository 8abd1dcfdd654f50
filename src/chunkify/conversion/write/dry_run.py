"""The plan that `--dry-run` prints."""

from collections.abc import Sequence

from chunkify.conversion.write.forecast import expected_size, raw_size, source_size
from chunkify.conversion.write.tasks import Task
from chunkify.conversion.write.units import UnitPlan
from chunkify.errors import listing
from chunkify.geometry.boxes import format_shape, resolve
from chunkify.runtime.sizes import format_size
from chunkify.store.format.schema import Schema
from chunkify.store.write.layout import amplification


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
    layout = unit.layout
    patch = resolve(schema.patch, unit.layout.shape)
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
