"""`--crop nonzero`: the box around a case's data."""

from collections.abc import Sequence

import numpy as np

from chunkify.conversion.align.aligner import Aligner
from chunkify.conversion.fields import Fields
from chunkify.conversion.inspect.parts import Parts
from chunkify.geometry.boxes import Box, box_at
from chunkify.geometry.grids import Grid, index_map, same_grid
from chunkify.sources.ops import values
from chunkify.sources.ops.resample import covering
from chunkify.sources.source import Source
from chunkify.spec.roles import IMAGE, LABEL


def data_grid(parts: Parts, fields: Fields, frame: Aligner) -> Grid:
    """The part of the reference where any image has data, or all of it if none has."""
    reference = frame.reference
    images: list[Box] = []
    labels: list[Box] = []
    for name, own in parts.items():
        pixels = [s for _, s in own if not s.burn and fields[name].role in (IMAGE, LABEL)]
        boxes = (_extent_on(frame.in_reference_frame(s), reference.grid) for s in pixels)
        is_label = fields[name].role.holds_classes
        (labels if is_label else images).extend(filter(None, boxes))
    if not images:
        return reference.grid
    box = _around(images)
    if _around([box, *labels]) != box:
        frame.doubts["cropped label"] = (
            f"--crop nonzero cuts off labelled voxels where {reference.path} is 0. Drop it to "
            "keep them."
        )
    return reference.grid.crop(box)


def _extent_on(source: Source, grid: Grid) -> Box | None:
    box = source.extent or values.nonzero_extent(source)
    if box is None or same_grid(source.grid, grid):
        return box
    part = covering(grid, source.grid.crop(box))
    if part is None:
        return None
    corner = np.rint(index_map(grid, part)[:-1, -1]).astype(int).tolist()
    return box_at(corner, part.shape)


def _around(boxes: Sequence[Box]) -> Box:
    axes = zip(*boxes, strict=True)
    return tuple(slice(min(n.start for n in own), max(n.stop for n in own)) for own in axes)
