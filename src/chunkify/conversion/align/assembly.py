"""From a case's parts to its fields, all on one grid."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from chunkify.conversion.align import grids
from chunkify.conversion.align.aligner import Aligner, PlacedLabel
from chunkify.conversion.align.anchors import Anchor, extent_of_dates, losses
from chunkify.conversion.align.joining import joined_image, joined_label
from chunkify.conversion.align.nonzero import data_grid
from chunkify.conversion.diagnostics import Diagnostic, note, warning
from chunkify.conversion.find.findings import Files, FoundCase
from chunkify.conversion.inspect.parts import (
    Part,
    Parts,
    reference_of,
    respelt,
    segments_of,
    sources_of,
)
from chunkify.errors import SourceError
from chunkify.geometry.crs import same_crs
from chunkify.geometry.grids import Grid, placement, same_grid
from chunkify.numeric.digests import digest
from chunkify.sources.failures import blaming
from chunkify.sources.ops import values
from chunkify.sources.ops.burn import Shapes, burnt
from chunkify.sources.ops.colours import as_grey, in_16_bits, thresholded
from chunkify.sources.ops.jpeg import as_jpeg
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.masks import masked_by, validity
from chunkify.sources.ops.rare_classes import keeping_classes, places_in
from chunkify.sources.ops.resample import covering, scales_between
from chunkify.sources.source import Band, Source
from chunkify.sources.stamps import Stamp
from chunkify.spec.dates import Date
from chunkify.spec.roles import IMAGE, MASK
from chunkify.spec.rules import FieldRules, StoreSpec
from chunkify.store.format.cases import CaseHeader, Provenance
from chunkify.store.format.records import BAND
from chunkify.store.format.schema import JPEG

_Content = TypeVar("_Content", bound=Source | Shapes)


@dataclass(frozen=True)
class CasePlan:
    """A case, or one date of a case, that is ready to be read."""

    name: str
    grid: Grid
    fields: dict[str, Source]
    """In the store's order. A date has the fields with dates, and a case has the others."""
    provenance: Provenance
    attrs: dict[str, Any]
    diagnostics: tuple[Diagnostic, ...]
    parts: Parts
    """What its files gave, before that was aligned."""
    placed: tuple[PlacedLabel, ...]
    blended: tuple[Source, ...]
    keypoints: np.ndarray | None = None
    date: Date | None = None

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(self.fields.values())

    @property
    def path(self) -> str:
        """What a message calls its first file."""
        return (self.sources or [reference_of(self.parts)])[0].path

    def header(self) -> CaseHeader:
        bands = {
            name: np.array([(b.nodata, b.scale, b.offset) for b in source.bands], BAND)
            for name, source in self.fields.items()
        }
        return CaseHeader(
            self.name,
            self.grid,
            self.attrs,
            self.provenance,
            bands,
            keypoints=self.keypoints,
            date=self.date,
        )

    @property
    def files(self) -> set[str]:
        """Every file that the case is read from, sidecars included."""
        return {stamp.path for source in self.sources for stamp in source.origin.stamps}


class Assembler:
    """Makes the fields of one case, or of one date."""

    def __init__(
        self,
        spec: StoreSpec,
        parts: Parts,
        anchor: Anchor | None = None,
        dates: Sequence[Parts] = (),
    ) -> None:
        """`anchor` is for a date, or a case that is stored. `dates` are for a new case."""
        self._spec = spec
        self._first = self._reference = reference_of(parts)
        if dates and not anchor:
            extent = extent_of_dates(self._first, map(reference_of, dates))
            self._reference = replace(self._first, grid=extent)
        self._parts = {
            name: respelt(listed, rules) if (rules := spec.fields[name]).class_numbers else listed
            for name, listed in parts.items()
        }
        self._masks = [name for name in parts if spec.fields[name].role is MASK and parts[name]]
        self._crop: Grid | None = None
        self._aligner = self._anchored(anchor) if anchor else self._make_aligner()
        self._reference = self._aligner.reference

    def plan(self, name: str, found: FoundCase, store: str) -> CasePlan:
        """Assemble every field. `store` is the store's location."""
        aligner = self._aligner
        grid = self._aligner.target
        spec = self._spec
        is_date = found.date is not None
        names = [name for name, rules in spec.stored_fields.items() if rules.has_dates == is_date]
        fields = {name: self.field(name) for name in names}
        before = self._grids_to_export_on(names, is_date)
        moved = {name: old for name, old in before.items() if old and not same_grid(old, grid)}
        read = [name for name in self._parts if is_date or not spec.fields[name].has_dates]
        origins = [part.content.origin for name in read for part in self._parts[name]]
        stamps = [stamp for origin in origins for stamp in origin.stamps]
        files = {name: found.files[name] for name in read}
        facts: list[object] = [found.member] if found.member else []
        if spec.has_dates:
            facts += [found.date and found.date.time, grid.affine.tolist()]
        framed = {name: s for name in before for s in sources_of(self._parts[name][:1])} | fields
        provenance = Provenance(
            found.files,
            moved,
            *_fingerprints(files, facts, stamps, store),
            regridded=not same_grid(self._reference.grid, grid),
            member=found.member,
            frames={name: frame for name in framed if (frame := framed[name].origin.frame)},
            segments=self._optional_segments(),
            crop=self._crop,
            reference=self._reference.grid if spec.has_dates else None,
        )
        diagnostics = [
            *(note(text) for origin in origins for text in origin.notes),
            *aligner.diagnostics,
        ]
        if is_date and not same_grid(self._first.grid, self._reference.grid):
            first = aligner.in_reference_frame(self._first)
            diagnostics += losses(first, self._reference.grid, spec.grid.may_resample)
        return CasePlan(
            name,
            grid,
            fields,
            provenance,
            {} if is_date else self._reference.origin.attrs | found.attrs,
            tuple(replace(diagnostic, case=name) for diagnostic in diagnostics),
            self._parts,
            tuple(aligner.placed),
            tuple(aligner.blended),
            date=found.date,
        )

    def field(self, name: str) -> Source:
        """Return a field on the case's grid."""
        rules = self._spec.fields[name]
        parts = self._parts[name]
        masks = self._masks if rules.role is IMAGE else []
        masks = [mask for mask in masks if rules.has_dates or not self._spec.fields[mask].has_dates]
        if not parts:
            source = self._absent(name, rules)
        elif rules.is_label:
            source = self._label(name)
        else:
            source = self._image(name, masks)
        if rules.role is IMAGE and self._spec.layout.codec == JPEG:
            source = as_jpeg(source)
        read_from = [part for field in (name, *masks) for part in self._parts[field]]
        stamps = (stamp for part in read_from for stamp in part.content.origin.stamps)
        return source.noting(stamps=tuple(stamps))

    def _anchored(self, anchor: Anchor) -> Aligner:
        """Make an aligner onto the grids that the case already has."""
        rules = self._spec.grid
        first = self._reference
        reference = first
        if not same_grid(first.grid, anchor.reference):
            reference = replace(first, path="its case's other dates").noting(other_grid=None)
        reference = replace(reference, grid=anchor.reference)
        return Aligner(reference, anchor.target, rules.may_resample, bool(rules.resize), first.grid)

    def _make_aligner(self) -> Aligner:
        rules = self._spec.grid
        reference = self._reference
        own = self._first.grid if self._spec.has_dates else None
        aligner = Aligner(reference, reference.grid, rules.may_resample, bool(rules.resize), own)
        if grids.is_clipped(reference.grid, rules):
            text = (
                f"--crop {grids.crop_text(rules)} reaches past {reference.path} "
                f"({reference.grid}), and is clipped to it. Its axes are in z, y, x order."
            )
            aligner.diagnostics.append(warning(text, "crop"))
        start = reference.grid
        if rules.crop == "nonzero":
            start = self._crop = data_grid(self._parts, self._spec, aligner)
        try:
            with blaming(reference.path):
                target = grids.target_grid(start, rules)
        except SourceError as error:
            raise SourceError(f"{reference.path}: {error}") from error
        if rules.directions and target is not start and target.directions != start.directions:
            aligner.diagnostics.append(
                note(
                    "Some cases are flipped or transposed, without loss, to share one orientation."
                )
            )
        if rules.follows_finest:
            images = (self._parts[name] for name, role in self._spec.roles.items() if role is IMAGE)
            files = [source.grid for listed in images for source in sources_of(listed)]
            target = grids.fitted_to_finest(target, files)
        return replace(aligner, target=target)

    def _absent(self, name: str, rules: FieldRules) -> Source:
        if rules.blank is None:
            raise SourceError(f"No case has a usable {name}. Check its files, or drop it.")
        dtype, channels = rules.blank
        bands = tuple(Band(channel, (*rules.nodata, math.nan)[0]) for channel in channels)
        return values.absent(self._reference.path, self._aligner.target, np.dtype(dtype), bands)

    def _label(self, name: str) -> Source:
        rules = self._spec.fields[name]
        grid = self._aligner.target
        parts = [Part(key, _like_the_others(key, file, rules)) for key, file in self._parts[name]]
        label = _with_value_rules(joined_label(parts, rules, self._aligner), rules)
        if rules.has_early_defaults or not (self._spec.grid.may_resample and sources_of(parts)):
            return label
        before = self._grid_of_files(name)
        if not (finer := before and _finer_part(before, grid)):
            return label
        unshrunk = joined_label(parts, rules, Aligner(self._reference, finer, True, True))
        places = functools.partial(places_in, _with_value_rules(unshrunk, rules), grid)
        return keeping_classes(label, places)

    def _image(self, name: str, masks: Sequence[str]) -> Source:
        rules = self._spec.fields[name]
        aligner = self._aligner

        def masked(source: Source) -> Source:
            for mask in masks:
                source = masked_by(source, self._validity(mask, source.grid))
            return source

        def bring(source: Source) -> Source:
            placed = aligner.in_reference_frame(source)
            if masks and placement(placed.grid, aligner.target) is None:
                source = masked(placed)  # Before resampling, so that no cloud is blended in.
            return aligner.bring(source, rules)

        parts = [
            Part(key, _with_value_rules(_like_the_others(key, content, rules), rules))
            for key, content in self._parts[name]
            if isinstance(content, Source)
        ]
        return masked(joined_image(name, parts, rules, bring))

    def _validity(self, name: str, grid: Grid) -> Source:
        """Return where a mask says that there is data, on a grid."""
        rules = self._spec.fields[name]
        parts = self._parts[name]
        if isinstance(shapes := parts[0].content, Shapes):
            if shapes.segments:
                raise SourceError(f"--burn gives {shapes.path} names, and --invalid takes numbers.")
            return validity(burnt(shapes, grid, None, "last"), rules.invalid)
        mask = joined_image(name, parts, rules, lambda source: source)
        mask = as_grey(mask) if rules.threshold is None else thresholded(mask, rules.threshold)
        if len(mask.bands) > 1:
            raise SourceError(
                f"{mask.path} has {len(mask.bands)} channels, and a mask has one. Choose it, as in "
                f"--channels {name}:{mask.bands[-1].name}."
            )
        nearest = replace(rules, interpolation=None)
        return replace(self._aligner, target=grid).bring(validity(mask, rules.invalid), nearest)

    def _grids_to_export_on(self, own: Sequence[str], is_date: bool) -> dict[str, Grid | None]:
        """Return a grid for each field. For a case, that of a field with dates holds them all."""
        names = own if is_date else self._spec.stored_fields
        found = {name: self._grid_of_files(name) for name in names}
        for name, grid in found.items():
            if name not in own and grid and same_grid(grid, self._first.grid):
                found[name] = grids.cropped(self._reference.grid, self._spec.grid)
        return found

    def _grid_of_files(self, name: str) -> Grid | None:
        """Return the grid to export a field on: that of its files, cut to the case's extent."""
        reference = self._reference.grid
        placed = map(self._aligner.in_reference_frame, sources_of(self._parts[name]))
        first, *others = [facing(source, reference).grid for source in placed] or [reference]
        kept = grids.cropped(reference, self._spec.grid)
        if not all(same_grid(grid, first) for grid in others):
            return kept if self._spec.fields[name].is_label else None
        return kept if same_grid(first, reference) else covering(first, kept) or kept

    def _optional_segments(self) -> dict[str, list[str]]:
        return {
            name: sorted({segment.name for segment in segments_of(self._parts[name])})
            for name, rules in self._spec.fields.items()
            if rules.optional and rules.class_numbers is not None
        }


def _like_the_others(key: str, content: _Content, rules: FieldRules) -> _Content | Source:
    """Give a file the depth and the nodata value that the field's other files have."""
    if not isinstance(content, Source):
        return content
    source = in_16_bits(content) if rules.white == 65535 else content
    if key in rules.assumed_nodata and values.lacks_nodata(source):
        return values.with_nodata(source, rules.assumed_nodata[key])
    return source


def _with_value_rules(source: Source, rules: FieldRules) -> Source:
    """Apply `--nodata` and `--dtype`. Of several nodata values, the first is the stored one."""
    for nodata in reversed(rules.nodata):
        source = values.with_nodata(source, nodata)
    source = values.with_exact_nodata(source)
    return source if rules.dtype is None else values.with_dtype(source, np.dtype(rules.dtype))


def _finer_part(before: Grid, grid: Grid) -> Grid | None:
    """Return the part of `before` that `grid` covers, if `before` is finer along some axis."""
    least_scale = 1.001 if same_crs(before.crs, grid.crs) else 0.7  # A turn skips voxels too.
    is_finer = placement(before, grid) is None and max(scales_between(before, grid)) > least_scale
    return covering(before, grid) if is_finer else None


def _fingerprints(
    by_field: Files, facts: Sequence[object], stamps: Sequence[Stamp], store: str
) -> tuple[tuple[str, ...], int]:
    """Return digests of the files' sizes and times, and their total size.

    There are two, by absolute path and by path from the store, so that the store can be moved
    alone or together with its sources.
    """
    by_path = {stamp.path: stamp for stamp in stamps}
    states = [(by_path[path].size, by_path[path].modified) for path in sorted(by_path)]
    files = [(name, key, path) for name in sorted(by_field) for key, path in by_field[name]]
    digests = tuple(
        digest(
            [*states, *facts],
            [(name, key, spell(path)) for name, key, path in files],
        )
        for spell in (str, functools.partial(_from_store, store))
    )
    return digests, sum(size for size, _ in states)


def _from_store(store: str, path: str) -> str:
    drives = {os.path.splitdrive(place)[0].lower() for place in (store, path)}
    is_apart = "://" in store or "://" in path or len(drives) > 1
    return path if is_apart else f"./{os.path.relpath(path, store)}"
