"""`--crop nonzero`: the box around a case's data."""

from collections.abc import Sequence

from chunkify.conversion.align.aligner import Aligner
from chunkify.conversion.inspect.parts import Parts, sources_of
from chunkify.geometry.boxes import Box
from chunkify.geometry.grids import Grid, same_grid
from chunkify.sources.ops import values
from chunkify.sources.ops.resample import box_of
from chunkify.sources.source import Source
from chunkify.spec.roles import IMAGE, LABEL, Role
from chunkify.spec.rules import StoreSpec


def data_grid(parts: Parts, spec: StoreSpec, aligner: Aligner) -> Grid:
    """Crop the reference grid to the images' data and the labels. Blank images keep it whole."""
    reference = aligner.reference

    def boxes(role: Role) -> list[Box]:
        fields = (parts[name] for name in parts if spec.fields[name].role is role)
        sources = (
            aligner.in_reference_frame(source) for listed in fields for source in sources_of(listed)
        )
        return list(filter(None, (_extent_on(source, reference.grid) for source in sources)))

    images, labels = boxes(IMAGE), boxes(LABEL)
    if not images:
        return reference.grid
    is_early = next(iter(spec.fields.values())).has_early_defaults
    return reference.grid.crop(_around(images if is_early else images + labels))


def _extent_on(source: Source, grid: Grid) -> Box | None:
    box = source.origin.extent or values.nonzero_extent(source)
    if box is None or same_grid(source.grid, grid):
        return box
    return box_of(source.grid.crop(box), grid)


def _around(boxes: Sequence[Box]) -> Box:
    axes = zip(*boxes, strict=True)
    return tuple(slice(min(n.start for n in spans), max(n.stop for n in spans)) for spans in axes)
