"""The grid that a case is stored on."""

import math
from collections.abc import Sequence

import numpy as np

from chunkify.conversion.align.projection import check_spacing, reprojected
from chunkify.errors import SourceError, UsageError, listing
from chunkify.geometry.boxes import Patch, Shape, parse_extent, resolve
from chunkify.geometry.crs import same_crs, unit_of
from chunkify.geometry.grids import Grid, index_map, placement
from chunkify.sources.ops.resample import covering
from chunkify.spec.rules import GridRules
from chunkify.spec.values import Edge, Span


def is_clipped(grid: Grid, rules: GridRules) -> bool:
    """Whether `--crop` reaches past a grid."""
    axes = zip(_spans(rules), grid.shape, strict=False)
    return any(abs(end or 0) > length for span, length in axes for end in (span.start, span.stop))


def crop_text(rules: GridRules) -> str:
    return ",".join(map(str, _spans(rules)))


def cropped(grid: Grid, rules: GridRules) -> Grid:
    """Apply a `--crop` of indexes. `--crop nonzero` needs the voxels, and is applied earlier."""
    if not (spans := _spans(rules)):
        return grid
    axes = zip(spans, grid.shape, strict=False)
    box = tuple(slice(*slice(span.start, span.stop).indices(length)[:2]) for span, length in axes)
    if len(spans) != grid.ndim or any(part.start >= part.stop for part in box):
        raise SourceError(
            f"--crop {crop_text(rules)} leaves nothing of a grid with {grid}. Give one start:stop "
            "within it for each spatial axis."
        )
    return grid.crop(box)


def target_grid(reference: Grid, rules: GridRules) -> Grid:
    """Crop the first image's grid, then reproject, reorient, and respace or resize it."""
    grid = cropped(reference, rules)
    if rules.frame is not None:
        if grid.ndim != rules.frame.ndim or grid.located != rules.frame.located:
            raise SourceError(f"It has {grid}, and --like has {rules.frame}. Use --resize instead.")
        part = covering(rules.frame, grid) if rules.crop else rules.frame
        if part is None:
            raise SourceError("--crop lies outside --like. Change one of them.")
        grid = part
    if rules.crs:
        grid = reprojected(grid, rules.crs)
    if rules.orient:
        if not grid.orientation:
            raise SourceError("Only a 3D volume has an orientation. Drop --orient.")
        grid = grid.reorient(rules.orient)
    elif rules.directions and grid.located and grid.ndim == len(rules.directions):
        grid = grid.turned_to(rules.directions)
    if rules.resize:
        grid = grid.resize(_resized_shape(grid.shape, rules.resize))
    if rules.target_spacing:
        if rules.unit and grid.crs and unit_of(grid.crs) != rules.unit:
            raise SourceError(
                f"Its spacing is by the {unit_of(grid.crs)}, and that of --like by the "
                f"{rules.unit}. Add --crs with a CRS in that unit."
            )
        grid = _respaced(grid, rules.target_spacing)
    return grid


def fitted_to_finest(target: Grid, files: Sequence[Grid]) -> Grid:
    """Move a grid by up to half a voxel, if a file of its spacing then needs no resampling."""
    comparable = [
        grid
        for grid in files
        if grid.located and grid.ndim == target.ndim and same_crs(grid.crs, target.crs)
    ]
    if any(placement(grid, target) is not None for grid in comparable):
        return target
    for grid in comparable:
        first_voxel = index_map(target, grid)[:-1, -1]
        shift = np.eye(target.ndim + 1)
        shift[:-1, -1] = first_voxel - np.rint(first_voxel)
        moved = target.remap(target.shape, shift)
        if placement(grid, moved) is not None:
            return moved
    return target


def _spans(rules: GridRules) -> tuple[Span, ...]:
    return rules.crop if isinstance(rules.crop, tuple) else ()


def _resized_shape(shape: Shape, resize: Patch | Edge) -> Shape:
    if not isinstance(resize, Edge):
        return resolve(parse_extent(resize, "--resize", len(shape)), shape)
    factor = resize.length / (min(shape) if resize.end == "min" else max(shape))
    return tuple(max(1, math.floor(length * factor + 0.5)) for length in shape)


def _respaced(grid: Grid, spacing: tuple[float, ...]) -> Grid:
    if len(spacing) not in (1, grid.ndim):
        raise UsageError(
            f"--spacing {listing(spacing)} does not fit {grid.ndim} axes. Give one number, or one "
            "each."
        )
    if not grid.has_spacing:
        raise SourceError(
            "It has no spacing to change. Give it one with --voxel-size, or use --resize."
        )
    check_spacing(grid, spacing)
    steps = np.divide(spacing, grid.spacing)
    steps[np.abs(steps - 1) * grid.shape < 0.01] = 1  # The same spacing, but for rounding.
    return grid.rescale(
        [max(1, math.floor(n + 0.5 - 1e-6)) for n in grid.shape / steps], steps.tolist()
    )
