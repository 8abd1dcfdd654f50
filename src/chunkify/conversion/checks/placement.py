"""Checks that labels lie on their images."""

import collections
import contextlib
from collections.abc import Iterator

import numpy as np

from chunkify.conversion.align.aligner import PlacedLabel
from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, ambiguity, note
from chunkify.errors import SourceError
from chunkify.geometry.boxes import intersect, whole
from chunkify.geometry.crs import same_crs
from chunkify.geometry.grids import placement
from chunkify.sources.ops.burn import Shapes
from chunkify.sources.ops.place import mapped_box
from chunkify.sources.ops.values import count_labelled
from chunkify.store.format.cases import hidden_path


def stray_shapes(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse a file of shapes that misses every image, or has features without a geometry."""
    files = [
        (case.name, name, part.content)
        for case in subject.cases
        for name, parts in case.parts.items()
        for part in parts
        if isinstance(part.content, Shapes)
    ]
    reaching = {shapes.path for _, _, shapes in files if not shapes.misses}
    for case, name, shapes in files:
        is_known = any(p in subject.stored_paths for p in (shapes.path, hidden_path(shapes.path)))
        is_shared = is_known and "{" not in subject.request.patterns.get(name, "")
        if shapes.path not in reaching and not is_shared:
            text = f"No shape of {shapes.path} lies on an image. Check the pairing and the CRS."
            yield ambiguity(case, text, "stray-shapes")
        if shapes.layer.has_shapeless:
            text = (
                f"Some features of {shapes.path} have no geometry that can be read, and would "
                "become background. Check their type and coordinates."
            )
            yield ambiguity(case, text, "shapeless-features")


def moved_labels(subject: Subject) -> Iterator[Diagnostic]:
    """Note how each label was put on its image, and refuse one whose position seems wrong."""
    uses = collections.Counter(
        path for case in subject.cases for path in set(case.provenance.paths)
    )
    for case in subject.fresh:
        for label in case.placed:
            path = label.source.path
            if uses[path] > 1:
                yield note(f"{path} is shared, and each case gets the part that it covers.")
                continue
            with contextlib.suppress(SourceError):  # The conversion reports it, or skips the case.
                notes, is_missed = _placed_without_loss(label)
                yield from map(note, notes)
                if (is_missed or _is_shifted(label)) and not subject.spec.grid.align:
                    text = (
                        f"{path} ({label.source.grid}) is shifted off its image ({label.image}). "
                        "If it lost its position, copy the image's header to it. To place it by "
                        "its position, add --align."
                    )
                    yield ambiguity(case.name, text)


def _is_shifted(label: PlacedLabel) -> bool:
    """Whether a label has its image's shape and spacing, and lies a voxel or more beside it."""
    grid, image = label.source.grid, label.image
    if sorted(grid.shape) != sorted(image.shape) or not same_crs(grid.crs, image.crs):
        return False
    offset = image.to_indexes(grid.middle) - (np.array(image.shape) - 1) / 2
    is_as_fine = np.allclose(sorted(grid.spacing), sorted(image.spacing), rtol=1e-3)
    return is_as_fine and bool(np.abs(offset).max() > 0.98)


def _placed_without_loss(label: PlacedLabel) -> tuple[list[str], bool]:
    """Return a note if a label needs no resampling, and whether it mostly misses its image."""
    source = label.source
    matrix = placement(label.source.grid, label.image)
    if matrix is None:
        return [], False
    needed = mapped_box(matrix, whole(label.image.shape))
    everything = whole(source.grid.shape)
    ways = {
        "flipped": (matrix[:-1, :-1] < 0).any(),
        "transposed": not matrix.diagonal().all(),
        "offset or of another extent": needed != everything,
    }
    total = kept = 0
    if (inside := intersect(needed, everything)) != everything:
        total = count_labelled(source, everything)
        kept = count_labelled(source, inside) if inside else 0
    how = " and ".join(way for way, applies in ways.items() if applies)
    text = (
        f"{source.path} is {how} against its image, and was placed on the image's grid without "
        f"resampling. {total - kept:,} labelled voxels fall outside."
    )
    is_larger = np.prod(source.grid.shape) > np.prod(label.image.shape)  # The image may be a crop.
    return [text], total > 0 and (not kept if is_larger else kept < total / 2)
