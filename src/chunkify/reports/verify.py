"""Check every byte of a store, and, on request, every voxel against the sources."""

import numpy as np

from chunkify.conversion.progress import Console
from chunkify.conversion.tasks import slab_size, slabs_in_order
from chunkify.errors import ChunkifyError, listing
from chunkify.geometry import box_start, same_grid, whole
from chunkify.machine import thread_pool, usable_cores
from chunkify.reports.stored import original_case, stored_source
from chunkify.sources.source import Slab, Source, Workspace, leading
from chunkify.store.check import Damage, check_shared, check_unit, records_by_unit
from chunkify.store.index import Index
from chunkify.store.statistics import valid_values


def verify(index: Index, sources: bool, console: Console) -> list[str]:
    """One line for each problem."""
    groups = records_by_unit([index.record(case) for case in range(len(index))]).values()
    damages = check_shared(index)
    with (
        thread_pool(usable_cores(), "verify") as pool,
        console.progress("Checking files", len(index), "cases") as advance,
    ):
        for records, found in zip(
            groups, pool.map(lambda own: check_unit(index, own), groups), strict=True
        ):
            damages += found
            advance(len(records))
    problems = [_describe(index, damage) for damage in damages]
    if sources:
        damaged = {name for damage in damages if damage.shard is not None for name in damage.cases}
        cases = [case for case, name in enumerate(index.names) if name not in damaged]
        with (
            thread_pool(usable_cores(), "verify") as pool,
            console.progress("Comparing with sources", len(cases), "cases") as advance,
        ):
            for problem in pool.map(lambda case: _compare(index, case), cases):
                problems += [problem] if problem else []
                advance(1)
    return problems


def _describe(index: Index, damage: Damage) -> str:
    cases = f" (case {listing(map(repr, damage.cases), 4)})" if damage.cases else ""
    return f"{index.storage.url}/{damage.key}{cases}: {damage.cause}."


def _compare(index: Index, case: int) -> str | None:
    name = index.describe([case])
    try:
        plan, layout = original_case(index, case), index.layout(case)
        stored = [stored_source(index, case, field) for field in range(len(plan.sources))]
        for old, new in zip(stored, plan.sources, strict=True):
            if not same_grid(old.grid, new.grid) or not _same_bands(old, new):
                return f"{name}: the grid, type or bands of {new.path} are no longer those stored."
        with Workspace() as workspace:
            readers = [
                (old.open(workspace), new.open(workspace))
                for old, new in zip(stored, plan.sources, strict=True)
            ]
            for box in slabs_in_order(
                whole(layout.shape), slab_size(layout, plan.sources), leading(plan.sources).order
            ):
                for source, spec, (old_read, new_read) in zip(
                    plan.sources, index.schema.fields, readers, strict=True
                ):
                    if len(
                        different := np.argwhere(_differences(source, old_read(box), new_read(box)))
                    ):
                        at = (int(different[0, 0]), *(different[0, 1:] + box_start(box)).tolist())
                        return f"{name}: {spec.name} differs from {source.path} at {at}."
            workspace.finish()
    except ChunkifyError as error:
        return f"{name}: {error}"
    return None


def _same_bands(old: Source, new: Source) -> bool:
    before, now = ([(b.nodata, b.scale, b.offset) for b in source.bands] for source in (old, new))
    return (old.dtype, old.masked) == (new.dtype, new.masked) and np.array_equal(
        before, now, equal_nan=True
    )


def _differences(source: Source, stored: Slab, read: Slab) -> np.ndarray:
    bits = f"u{source.dtype.itemsize}"
    different = stored.data.view(bits) != np.ascontiguousarray(read.data, source.dtype).view(bits)
    for channel, band in enumerate(source.bands if stored.mask is not None else ()):
        valid, mask = valid_values(read.data[channel], band.nodata), read.full_mask()[channel]
        different[channel] |= stored.full_mask()[channel] != (
            mask if valid is None else mask & valid
        )
    return different
