"""The grids that all the dates of a case follow."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chunkify.conversion.diagnostics import Diagnostic, ambiguity, note
from chunkify.conversion.inspect.parts import grid_key
from chunkify.geometry.grids import Grid
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.mosaic import extended, is_map
from chunkify.sources.ops.resample import covering, overlaps, scales_between
from chunkify.sources.source import Source
from chunkify.store.format.cases import Provenance

_LEAST_KEPT = 0.9  # The scenes of one place shift a little from date to date.
_MOST_SHRINKING = 1.4


class Anchor(NamedTuple):
    """A case's grid before and after the options. Dates that later runs add follow it too."""

    reference: Grid
    target: Grid

    @classmethod
    def of(cls, provenance: Provenance, grid: Grid) -> "Anchor | None":
        return cls(provenance.reference, grid) if provenance.reference else None


def extent_of_dates(usual: Source, dates: Iterable[Source]) -> Grid:
    """Return the grid of a map's usual date, grown to hold the other dates that overlap it."""
    if not is_map(usual):
        return usual.grid
    maps = (date for date in dates if is_map(date) and bool(date.grid.crs) == bool(usual.grid.crs))
    distinct = {grid_key(date.grid): date for date in maps}.values()
    grids = (facing(date, usual.grid).grid for date in distinct)
    return extended(usual.grid, (grid for grid in grids if overlaps(grid, usual.grid)))


def losses(date: Source, grid: Grid, may_resample: bool) -> Iterator[Diagnostic]:
    """Report the area and the detail that a date loses on its case's grid."""
    own = facing(date, grid).grid
    part = covering(own, grid)
    kept = math.prod(part.shape) / math.prod(own.shape) if part else 0
    if kept < _LEAST_KEPT:
        text = (
            f"{1 - kept:.0%} of {date.path} lies outside its case's grid ({grid}). To make a "
            "map's grid anew, convert all its dates with --overwrite."
        )
        yield ambiguity(None, text, "date-grids")
    elif kept < 1:
        yield note("Some dates reach a little past their case's grid, and are cut to it.")
    if not may_resample and max(scales_between(own, grid)) > _MOST_SHRINKING:
        text = (
            f"{date.path} ({own}) is finer than its case's other dates ({grid}). To keep its "
            "detail, give its --spacing, in a new store or with --overwrite."
        )
        yield ambiguity(None, text, "date-grids")
