"""Bring the sources of a case to its grid, or say why they cannot be."""

import os
from dataclasses import dataclass, field, replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry import Grid, intersect, placement, same_grid, whole
from chunkify.roles import Role
from chunkify.sources.ops.place import count_labelled, mapped_box
from chunkify.sources.ops.resample import overlaps, regrid
from chunkify.sources.source import Source, blaming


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

    def bring(self, source: Source, role: Role) -> Source:
        source = self.in_reference_frame(source)
        own, reference = source.grid, self.reference.grid
        if not same_grid(own, reference):
            matrix = placement(own, reference)
            # A label that is only flipped or cropped is common, and needs no option.
            lossless = role.holds_classes and matrix is not None
            if not (self.may_resample or lossless):
                raise self._mismatch(source, "Resample it onto that grid with --align.")
            with blaming(source.path):
                if not overlaps(own, reference):
                    raise self._mismatch(
                        source, "The two do not overlap: check that they belong together."
                    )
            if lossless and matrix is not None:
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
                    "images. To keep their detail, put the finest first with --channels, or name "
                    "it with --like."
                )
        if bool(own.crs) != bool(self.target.crs):
            raise SourceError(f"Only one of {source.path} and --like has a CRS. Give both one.")
        if source.grid is self.target:
            return source
        with blaming(source.path):
            if source.path == self.reference.path and not overlaps(own, self.target):
                raise SourceError(
                    f"{source.path} ({own}) lies outside the target grid ({self.target}). Check "
                    "--like."
                )
            return regrid(source, self.target)

    def in_reference_frame(self, source: Source) -> Source:
        """Files without a position can be matched only by their shape."""
        own, reference = source.grid, self.reference.grid
        if own.ndim != reference.ndim:
            raise self._mismatch(source, "The fields of a case need the same number of axes.")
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
        if own.located != reference.located:
            self.notes.append(
                f"Only one of {source.path} and {self.reference.path} has a position, so they are "
                "matched by index."
            )
        return replace(
            source, grid=reference if own.shape == reference.shape else reference.resize(own.shape)
        )

    def _mismatch(self, source: Source, fix: str) -> SourceError:
        return SourceError(
            f"{source.path} is not on the grid of {self.reference.path}.\n"
            f"      {os.path.basename(source.path)}: {source.grid}\n"
            f"      {os.path.basename(self.reference.path)}: {self.reference.grid}\n      {fix}"
        )


def describe_placement(label: PlacedLabel, totals: dict[str, int]) -> tuple[str, int]:
    """What was done to a label, and how many labelled voxels fall outside its image.

    `totals` remembers the count of whole files, since many cases may share one label.
    """
    linear, source = label.matrix[:-1, :-1], label.source
    needed, everything = mapped_box(label.matrix, whole(label.shape)), whole(source.grid.shape)
    ways = {
        "flipped": (linear < 0).any(),
        "transposed": not linear.diagonal().all(),
        "offset or of another extent": needed != everything,
    }
    outside, inside = 0, intersect(needed, everything)
    if inside != everything:
        if source.path not in totals:
            totals[source.path] = count_labelled(source, everything)
        outside = totals[source.path] - (count_labelled(source, inside) if inside else 0)
    how = " and ".join(way for way, applies in ways.items() if applies)
    return (
        f"{source.path} is {how} against its image, and was placed on the image's grid without "
        f"resampling. {outside:,} labelled voxels fall outside.",
        outside,
    )
