"""Bring the sources of a case to its grid, or say why they cannot be."""

import os
from dataclasses import dataclass, field, replace

import numpy as np

from chunkify.conversion.diagnostics import Diagnostic, ambiguity, note
from chunkify.errors import SourceError
from chunkify.geometry.boxes import corners, whole
from chunkify.geometry.grids import TOLERANCE, Grid, index_map, placement, same_grid
from chunkify.sources.failures import blaming
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.mosaic import is_map
from chunkify.sources.ops.resample import overlaps, regrid, scales_between
from chunkify.sources.source import Source
from chunkify.spec.roles import IMAGE, LABEL, MASK
from chunkify.spec.rules import FieldRules

_ALIASING_SCALE = 2.01  # Shrinking by up to 2, linear interpolation still uses every voxel.


@dataclass(frozen=True)
class PlacedLabel:
    """A label that is on another grid than its image."""

    source: Source
    image: Grid


@dataclass
class Aligner:
    """Brings each source of a case to the target grid, and remembers what that took."""

    reference: Source
    target: Grid
    may_resample: bool
    may_stretch: bool
    date_grid: Grid | None = None
    """A date's grid, which may differ from its case's without any option."""
    placed: list[PlacedLabel] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    blended: list[Source] = field(default_factory=list)
    """The located images that get interpolated by default, which would blend any classes."""

    def bring(self, source: Source, rules: FieldRules) -> Source:
        """Put a source on the target grid."""
        role = rules.role
        method = rules.interpolation
        source = facing(self.in_reference_frame(source), self.reference.grid)
        grid, reference = source.grid, self.reference.grid
        if not same_grid(grid, reference):
            self._check_forms(source)
            matrix = placement(grid, reference)
            # A label that is only flipped or cropped is common, and needs no option.
            lossless = role.holds_classes and matrix is not None
            finer = np.prod(grid.spacing) < np.prod(reference.spacing) / 2
            loses_detail = finer and grid.crs == reference.crs and role.interpolated
            is_tile = rules.is_tiled and is_map(source)
            is_expected = (is_tile and not loses_detail) or (
                self.date_grid and same_grid(grid, self.date_grid)
            )
            if not (self.may_resample or lossless or is_expected or role == MASK):
                advice = "Resample it onto that grid with --align"
                if loses_detail:
                    advice = "Keep its detail with --spacing finest, or lose it with --align"
                raise self._mismatch(source, f"{advice}; name classes with --categorical.")
            with blaming(source.path):
                if not overlaps(grid, reference):
                    raise self._mismatch(
                        source, "The two do not overlap: check that they belong together."
                    )
            if role is LABEL and not is_tile:
                self.placed.append(PlacedLabel(source, reference))
            if loses_detail and self.target is reference:
                self._note(
                    f"--align uses the grid of {self.reference.path}, which is coarser than other "
                    "images. To keep their detail, add --spacing finest."
                )
        if bool(grid.crs) != bool(self.target.crs):
            raise SourceError(f"Only one of {source.path} and --like has a CRS. Give both one.")
        if source.grid is self.target:
            return source
        with blaming(source.path):
            source = facing(source, self.target)
            grid = source.grid
            has_default_method = not (source.categorical or method)
            is_located_image = role == IMAGE and grid.located
            if is_located_image and has_default_method and placement(grid, self.target) is None:
                self.blended.append(source)
            if source.path == self.reference.path and not overlaps(grid, self.target):
                raise SourceError(
                    f"{source.path} ({grid}) lies outside the target grid ({self.target}). Check "
                    "--like."
                )
            may_alias = has_default_method and grid.kind != "raster"
            if may_alias and not rules.has_early_defaults:
                shrinks = max(scales_between(grid, self.target)) > _ALIASING_SCALE
                method = "area" if shrinks else None
            return regrid(source, self.target, method, by_itk=rules.has_early_defaults)

    def _note(self, text: str) -> None:
        self.diagnostics.append(note(text))

    def _check_forms(self, source: Source) -> None:
        """Add an ambiguity if the two NIfTI transforms place a source differently on its image."""
        pair = source, self.reference
        file = next((file for file in pair if file.origin.other_grid), None)
        if file is None:
            return
        by_qform = index_map(*(file.origin.other_grid or file.grid for file in pair))
        moves = (by_qform - index_map(source.grid, self.reference.grid)) @ corners(
            whole(self.reference.grid.shape)
        )
        if np.abs(moves).max() > TOLERANCE:
            text = (
                f"The qform and the sform of {file.path} disagree, so the place of {source.path} "
                "on its image depends on the tool. Make the two forms alike. chunkify would "
                "follow the sform, as nibabel does."
            )
            self.diagnostics.append(ambiguity(None, text, "sform"))

    def in_reference_frame(self, source: Source) -> Source:
        """Place a source in the reference's world. One without a position goes by its shape."""
        grid, reference = source.grid, self.reference.grid
        if grid.ndim != reference.ndim:
            raise self._mismatch(source, "The fields of a case need the same number of axes.")
        if self._is_on_other_form(source):
            self._note(
                f"The qform and the sform of {self.reference.path} or of {source.path} disagree. "
                "By a qform the two lie voxel on voxel, so they are stored so."
            )
            return replace(source, grid=reference).noting(
                frame=self.reference.origin.frame, other_grid=None
            )
        if grid.located and reference.located:
            if grid.kind != reference.kind or (
                bool(grid.crs) != bool(reference.crs)
                and not same_grid(replace(grid, crs=reference.crs), reference)
            ):
                raise self._mismatch(source, "They share no coordinate system: give both one.")
            return replace(
                source,
                grid=replace(grid, crs=grid.crs if grid.crs and reference.crs else reference.crs),
            )
        if grid.shape != reference.shape and not self.may_stretch:
            raise self._mismatch(
                source, "Without a position, only --resize can bring them together."
            )
        pair = self.reference, source
        if any(file.origin.is_of_slices for file in pair) and any(
            file.origin.series and file.origin.series.is_reversed for file in pair
        ):
            text = (
                f"The slices of {self.reference.path} and {source.path} may run either way, since "
                "the DICOM files are numbered from the top down. chunkify would match slice "
                "numbers from the lowest slice up: renumber the pictures if they follow the DICOM "
                "files' numbers."
            )
            self.diagnostics.append(ambiguity(None, text, "slice-order"))
        flipped = next((file for file in pair if file.origin.is_flipped), None)
        if flipped and not all(file.origin.has_coordinates for file in pair):
            [bare] = (file for file in pair if file is not flipped)
            text = (
                f"{flipped.path} is flipped to follow its coordinates, and {bare.path} has none, "
                "so it may run either way. Save it with coordinates. chunkify would take it as it "
                "is, for a map with north at the top."
            )
            self.diagnostics.append(ambiguity(None, text, "row-order"))
        if grid.located != reference.located:
            self._note(
                f"Only one of {source.path} and {self.reference.path} has a position, so they are "
                "matched by index."
            )
        return replace(
            source,
            grid=reference if grid.shape == reference.shape else reference.resize(grid.shape),
        )

    def _is_on_other_form(self, source: Source) -> bool:
        """Whether a source and the reference match under either NIfTI transform."""
        targets = self.reference.grid, self.reference.origin.other_grid
        forms = source.grid, source.origin.other_grid
        if not (targets[1] or forms[1]) or same_grid(source.grid, self.reference.grid):
            return False
        return any(a and b and same_grid(a, b) for a in targets for b in forms)

    def _mismatch(self, source: Source, fix: str) -> SourceError:
        pair = self.reference, source
        for file in pair:
            if file.origin.orientation > 1 and not file.origin.is_turned:
                fix = f"Viewers turn {file.path} by its EXIF tag: add --exif apply to do so. {fix}"
        if nifti := next((file for file in pair if file.origin.other_grid), None):
            fix = f"The qform and the sform of {nifti.path} disagree, and the sform counts. {fix}"
        return SourceError(
            f"{source.path} is not on the grid of {self.reference.path}.\n"
            f"      {os.path.basename(source.path)}: {source.grid}\n"
            f"      {os.path.basename(self.reference.path)}: {self.reference.grid}\n      {fix}"
        )
