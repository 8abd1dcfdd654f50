"""Bring the sources of a case to its grid, or say why they cannot be."""

import os
from dataclasses import dataclass, field, replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import intersect, whole
from chunkify.geometry.grids import Grid, placement, same_grid
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.place import mapped_box
from chunkify.sources.ops.resample import overlaps, regrid, scales_between
from chunkify.sources.ops.values import count_labelled
from chunkify.sources.source import Source, blaming
from chunkify.spec.roles import IMAGE, MASK, Role

_ALIASING_SCALE = 2.01  # Up to twice, each voxel still has some weight.


@dataclass(frozen=True)
class PlacedLabel:
    """A label that was put on its image's grid without loss."""

    source: Source
    matrix: np.ndarray
    shape: tuple[int, ...]


@dataclass
class Aligner:
    """Brings each source of a case to the target grid, and remembers what that took."""

    reference: Source
    target: Grid
    may_resample: bool
    may_stretch: bool
    placed: list[PlacedLabel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)
    """Warnings by their kind, of which a run shows the first."""
    blended: list[Source] = field(default_factory=list)
    """The rasters that are interpolated though nothing says that they may be."""

    def bring(self, source: Source, role: Role) -> Source:
        source = facing(self.in_reference_frame(source), self.reference.grid)
        own, reference = source.grid, self.reference.grid
        if not same_grid(own, reference):
            self._doubt_forms(source)
            matrix = placement(own, reference)
            # A label that is only flipped or cropped is common, and needs no option.
            lossless = role.holds_classes and matrix is not None
            if not (self.may_resample or lossless or role == MASK):
                advice = "Resample it onto that grid with --align; name classes with --categorical."
                raise self._mismatch(source, advice)
            with blaming(source.path):
                if not overlaps(own, reference):
                    raise self._mismatch(
                        source, "The two do not overlap: check that they belong together."
                    )
            if lossless and matrix is not None and role != MASK:
                self.placed.append(PlacedLabel(source, matrix, reference.shape))
            finer = np.prod(own.spacing) < np.prod(reference.spacing) / 2
            if (
                finer
                and self.target is reference
                and own.crs == reference.crs
                and role.interpolated
            ):
                self.notes.append(
                    f"--align uses the grid of {self.reference.path}, which is coarser than other "
                    "images. To keep their detail, add --spacing finest."
                )
        if bool(own.crs) != bool(self.target.crs):
            raise SourceError(f"Only one of {source.path} and --like has a CRS. Give both one.")
        if source.grid is self.target:
            return source
        with blaming(source.path):
            source = facing(source, self.target)
            own = source.grid
            is_usual = role == IMAGE and own.kind == "raster" and own.located
            if is_usual and not (source.categorical or source.interpolation):
                self.blended += [source] if placement(own, self.target) is None else []
            if source.path == self.reference.path and not overlaps(own, self.target):
                raise SourceError(
                    f"{source.path} ({own}) lies outside the target grid ({self.target}). Check "
                    "--like."
                )
            may_alias = not (source.categorical or source.interpolation or own.kind == "raster")
            if may_alias and (scale := max(scales_between(own, self.target))) > _ALIASING_SCALE:
                self.doubts["aliasing"] = (
                    f"{source.path} shrinks {scale:.3g} times, so linear interpolation skips "
                    "voxels and aliases. Add --interpolation area; or linear, if that is meant."
                )
            return regrid(source, self.target)

    def _doubt_forms(self, source: Source) -> None:
        for own in (self.reference, source):
            if own.other_grid:
                self.doubts["forms"] = (
                    f"The qform and the sform of {own.path} disagree. chunkify follows the sform, "
                    f"as nibabel does and ITK may not, and that moved {source.path} against its "
                    "image. Check it with `chunkify preview`, or make the two forms alike."
                )

    def in_reference_frame(self, source: Source) -> Source:
        """Files without a position can be matched only by their shape."""
        own, reference = source.grid, self.reference.grid
        if own.ndim != reference.ndim:
            raise self._mismatch(source, "The fields of a case need the same number of axes.")
        if self._is_on_other_form(source):
            self.notes.append(
                f"The qform and the sform of {self.reference.path} or of {source.path} disagree. "
                "By a qform the two lie voxel on voxel, so they are stored so."
            )
            return replace(source, grid=reference, frame=self.reference.frame, other_grid=None)
        if own.located and reference.located:
            if own.kind != reference.kind or (
                bool(own.crs) != bool(reference.crs)
                and not same_grid(replace(own, crs=reference.crs), reference)
            ):
                raise self._mismatch(source, "They share no coordinate system: give both one.")
            return replace(
                source,
                grid=replace(own, crs=own.crs if own.crs and reference.crs else reference.crs),
            )
        if own.shape != reference.shape and not self.may_stretch:
            raise self._mismatch(
                source, "Without a position, only --resize can bring them together."
            )
        pair = self.reference, source
        if any(n.is_of_slices for n in pair) and any(
            n.series and n.series.is_reversed for n in pair
        ):
            self.doubts["slice order"] = (
                f"{self.reference.path} and {source.path} are matched from the lowest slice up, "
                "and the DICOM files are numbered from the top down. If the other slices follow "
                "those numbers, they are upside down: check with `chunkify preview`, and renumber "
                "them."
            )
        if own.located != reference.located:
            self.notes.append(
                f"Only one of {source.path} and {self.reference.path} has a position, so they are "
                "matched by index."
            )
        return replace(
            source, grid=reference if own.shape == reference.shape else reference.resize(own.shape)
        )

    def _is_on_other_form(self, source: Source) -> bool:
        """As a mask is that one tool saved for an image which another tool places elsewhere."""
        ours, theirs = (
            (self.reference.grid, self.reference.other_grid),
            (source.grid, source.other_grid),
        )
        if not (ours[1] or theirs[1]) or same_grid(source.grid, self.reference.grid):
            return False
        return any(a and b and same_grid(a, b) for a in ours for b in theirs)

    def _mismatch(self, source: Source, fix: str) -> SourceError:
        if turned := next((own for own in (self.reference, source) if own.orientation > 1), None):
            fix = f"Viewers turn {turned.path} by its EXIF tag: add --exif apply to do so. {fix}"
        if forms := next((own for own in (self.reference, source) if own.other_grid), None):
            fix = f"The qform and the sform of {forms.path} disagree, and the sform counts. {fix}"
        return SourceError(
            f"{source.path} is not on the grid of {self.reference.path}.\n"
            f"      {os.path.basename(source.path)}: {source.grid}\n"
            f"      {os.path.basename(self.reference.path)}: {self.reference.grid}\n      {fix}"
        )


def describe_placement(label: PlacedLabel, is_shared: bool) -> tuple[str, int]:
    """What was done to a label, and how many labelled voxels fall outside its image.

    What lies outside one of the cases that share a label is no loss.
    """
    if is_shared:
        return f"{label.source.path} is shared, and each case gets the part that it covers.", 0
    linear, source = label.matrix[:-1, :-1], label.source
    needed, everything = mapped_box(label.matrix, whole(label.shape)), whole(source.grid.shape)
    ways = {
        "flipped": (linear < 0).any(),
        "transposed": not linear.diagonal().all(),
        "offset or of another extent": needed != everything,
    }
    outside, inside = 0, intersect(needed, everything)
    if inside != everything:
        outside = count_labelled(source, everything)
        outside -= count_labelled(source, inside) if inside else 0
    how = " and ".join(way for way, applies in ways.items() if applies)
    return (
        f"{source.path} is {how} against its image, and was placed on the image's grid without "
        f"resampling. {outside:,} labelled voxels fall outside.",
        outside,
    )
