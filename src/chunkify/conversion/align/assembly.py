"""From a case's files to its fields, all on one grid."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkify.conversion.align.aligner import Aligner, PlacedLabel
from chunkify.conversion.align.grids import (
    ResolvedSettings,
    cropped,
    crops_to_data,
    is_clipped,
    target_grid,
)
from chunkify.conversion.align.joining import joined_image, joined_label, segments_of
from chunkify.conversion.align.nonzero import data_grid
from chunkify.conversion.channels import by_field, with_channels
from chunkify.conversion.fields import FieldPlan, Fields
from chunkify.conversion.find.findings import Files
from chunkify.conversion.inspect.parts import Parts
from chunkify.conversion.options.declarations import Settings
from chunkify.errors import SourceError
from chunkify.geometry.grids import Grid, placement, same_grid
from chunkify.sources.ops import values
from chunkify.sources.ops.colours import as_grey, thresholded
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.masks import masked_by, validity
from chunkify.sources.ops.resample import covering, scales_between
from chunkify.sources.source import Band, Source, blaming
from chunkify.spec.roles import IMAGE, MASK, Role
from chunkify.store.format.records import BAND
from chunkify.store.format.schema import CaseHeader, Provenance, Schema, digest


@dataclass(frozen=True)
class CasePlan:
    """A case that is ready to be read. Its sources are in the order of the store's fields."""

    name: str
    grid: Grid
    sources: tuple[Source, ...]
    provenance: Provenance
    attrs: dict[str, Any] = field(default_factory=dict)
    placed: tuple[PlacedLabel, ...] = ()
    notes: tuple[str, ...] = ()
    keypoints: np.ndarray | None = None
    doubts: dict[str, str] = field(default_factory=dict)
    """Warnings by their kind."""
    unshrunk: dict[str, Source] = field(default_factory=dict)
    """Each label that loses voxels to resampling, as it was before."""
    parts: tuple[tuple[str, Source], ...] = ()
    """What its files gave, by field, if any is a picture or holds vectors."""
    blended: tuple[Source, ...] = ()

    def header(self, schema: Schema) -> CaseHeader:
        bands = {
            spec.name: np.array([(b.nodata, b.scale, b.offset) for b in source.bands], BAND)
            for spec, source in zip(schema.fields, self.sources, strict=True)
        }
        return CaseHeader(
            self.name, self.grid, self.attrs, self.provenance, bands, keypoints=self.keypoints
        )

    @property
    def files(self) -> set[str]:
        """Every file that the case is read from, sidecars included."""
        return {stamp.path for source in self.sources for stamp in source.stamps}


@dataclass(frozen=True)
class Assembler:
    """`store` is the store's location."""

    fields: Fields
    settings: Settings
    resolved: ResolvedSettings
    store: str

    def assemble(self, name: str, files: Files, member: str, parts: Parts) -> CasePlan:
        everything = [source for own in parts.values() for _, source in own]
        reference, doubts = everything[0], {}
        if is_clipped(reference.grid, self.settings):
            doubts["crop"] = (
                f"--crop {self.settings.crop} reaches past {reference.path} ({reference.grid}), "
                "and is clipped to it. Its axes are in z, y, x order."
            )
        start = reference.grid
        if crops_to_data(self.settings, self.resolved):
            frame = Aligner(reference, start, True, bool(self.resolved.resize), doubts=doubts)
            start = data_grid(parts, self.fields, frame)
        aligner = self._aligner(reference, start)
        grid, sources, grids, unshrunk = aligner.target, [], {}, {}
        masks = [s for n, own in parts.items() if self.fields[n].role == MASK for _, s in own]
        for field_name, own in parts.items():
            role = self.fields[field_name].role
            if role == MASK:
                continue
            read_from = [source for _, source in own] + (masks if role == IMAGE else [])
            stamps = tuple(stamp for source in read_from for stamp in source.stamps)
            sources.append(replace(self._field(field_name, own, aligner, parts), stamps=stamps))
            theirs = [facing(aligner.in_reference_frame(s), reference.grid).grid for _, s in own]
            before = _own_grid(theirs or [reference.grid], role, reference.grid, self.settings)
            if before is not None and not same_grid(before, grid):
                grids[field_name] = before
                if own and role.holds_classes and (fine := _finer_part(before, grid)):
                    unshrunk[field_name] = self._field(
                        field_name, own, Aligner(reference, fine, True, True), parts
                    )
        fingerprints, size = _fingerprints(files, member, everything, self.store)
        provenance = Provenance(
            {field_name: files[field_name] for field_name in parts},
            grids,
            fingerprints,
            size,
            regridded=not same_grid(reference.grid, grid),
            member=member,
            frames={n: own.frame for n, own in zip(parts, sources, strict=False) if own.frame},
            segments=self._optional_segments(parts),
        )
        return CasePlan(
            name,
            grid,
            tuple(sources),
            provenance,
            attrs=dict(reference.attrs),
            placed=tuple(aligner.placed),
            notes=(*(note for source in everything for note in source.notes), *aligner.notes),
            doubts=doubts | aligner.doubts,
            unshrunk=unshrunk,
            parts=tuple((n, s) for n, own in parts.items() for _, s in own if _is_doubted(s)),
            blended=tuple(aligner.blended),
        )

    def _aligner(self, reference: Source, start: Grid) -> Aligner:
        resolved = self.resolved
        try:
            with blaming(reference.path):
                grid = target_grid(start, self.settings, resolved)
        except SourceError as error:
            raise SourceError(f"{reference.path}: {error}") from error
        chosen = (resolved.grid, resolved.spacing, resolved.orient, resolved.resize, resolved.crs)
        return Aligner(reference, grid, self.settings.align or any(chosen), bool(resolved.resize))

    def _field(
        self, name: str, parts: Sequence[tuple[str, Source]], aligner: Aligner, case: Parts
    ) -> Source:
        plan, described = self.fields[name], self.resolved.added.get("dataset", {})
        if not parts:
            dtype, channels = self.resolved.added["blanks"][name]
            nodata = math.nan if plan.nodata is None else plan.nodata
            bands = tuple(Band(channel, nodata) for channel in channels)
            return values.absent(aligner.reference.path, aligner.target, np.dtype(dtype), bands)
        if plan.role.holds_classes:
            interpolated = [(key, replace(s, interpolation=plan.interpolation)) for key, s in parts]
            classes = self.resolved.classes.get(name)
            return _as_planned(joined_label(interpolated, aligner, classes, self.settings), plan)
        method = plan.interpolation
        changes = {"categorical": True} if method == "nearest" else {"interpolation": method}
        parts = [
            (key, _as_planned(replace(s, **changes) if method else s, plan)) for key, s in parts
        ]
        is_masked = plan.role == IMAGE and self.resolved.added.get("mask") and case[MASK.name]

        def masked(source: Source) -> Source:
            valid = self._validity(case[MASK.name], replace(aligner, target=source.grid))
            return masked_by(source, valid)

        def bring(source: Source) -> Source:
            own = aligner.in_reference_frame(source)
            if is_masked and placement(own.grid, aligner.target) is None:
                source = masked(own)  # First, so that a cloud gets no weight beside it.
            return aligner.bring(source, plan.role)

        def is_class_layer(channel: str) -> bool:
            return bool({channel, name} & set(plan.class_layers))

        names = described.get("channels") if plan.role == IMAGE else None
        image = joined_image(parts, self._channels(name), names, is_class_layer, bring)
        return masked(image) if is_masked else image

    def _channels(self, name: str) -> list[str] | None:
        roles = {own: plan.role for own, plan in self.fields.items()}
        return by_field(self.resolved.channels, with_channels(roles)).get(name)

    def _validity(self, parts: Sequence[tuple[str, Source]], aligner: Aligner) -> Source:
        """The mask on the aligner's grid."""
        (_, mask), invalid = parts[0], self.settings.invalid or (0,)
        if mask.burn:
            if mask.segments:
                raise SourceError(f"--burn gives {mask.path} names, and --invalid takes numbers.")
            return validity(mask.burn(aligner.target, None, "last"), invalid)
        mask = joined_image(parts, self._channels(MASK.name), None, lambda _: False, lambda s: s)
        threshold = self.fields[MASK.name].threshold
        mask = as_grey(mask) if threshold is None else thresholded(mask, threshold)
        if len(mask.bands) > 1:
            raise SourceError(
                f"{mask.path} has {len(mask.bands)} channels, and a mask has one. Choose it, as in "
                f"--channels mask:{mask.bands[-1].name}."
            )
        return aligner.bring(validity(mask, invalid), MASK)

    def _optional_segments(self, parts: Parts) -> dict[str, list[str]]:
        return {
            name: sorted({own.name for key, s in parts[name] for own in segments_of(key, s) or ()})
            for name in self.resolved.classes
            if name in parts and self.fields[name].is_optional
        }


def _is_doubted(source: Source) -> bool:
    return source.rgb is not None or source.burn is not None or source.orientation > 1


def _as_planned(source: Source, plan: FieldPlan) -> Source:
    source = source if plan.nodata is None else values.with_nodata(source, plan.nodata)
    source = values.with_exact_nodata(source)
    return source if plan.dtype is None else values.with_dtype(source, plan.dtype)


def _finer_part(before: Grid, grid: Grid) -> Grid | None:
    """What a grid covers of an earlier one, if it has fewer voxels than that along some axis."""
    is_finer = placement(before, grid) is None and max(scales_between(before, grid)) > 1.001
    return covering(before, grid) if is_finer else None


def _own_grid(grids: list[Grid], role: Role, reference: Grid, settings: Settings) -> Grid | None:
    """The grid that a field is exported on: that of its files, as far as the case reaches."""
    kept = cropped(reference, settings)
    if not all(same_grid(grid, grids[0]) for grid in grids):
        return kept if role.holds_classes else None
    return kept if same_grid(grids[0], reference) else covering(grids[0], kept) or kept


def _fingerprints(
    files: Files, member: str, sources: Sequence[Source], store: str
) -> tuple[tuple[str, ...], int]:
    """Digests of the files' sizes and times, and their total size.

    There are two, by absolute path and by path from the store, so that the store can be moved
    alone or together with its sources.
    """
    stamps = {stamp.path: stamp for source in sources for stamp in source.stamps}
    states = [(stamps[path].size, stamps[path].modified) for path in sorted(stamps)]
    size = sum(size for size, _ in states)
    digests = tuple(
        digest(
            [*states, member] if member else states,
            [(name, key, spell(path)) for name, own in sorted(files.items()) for key, path in own],
        )
        for spell in (str, functools.partial(_from_store, store))
    )
    return digests, size


def _from_store(store: str, path: str) -> str:
    drives = {os.path.splitdrive(own)[0].lower() for own in (store, path)}
    is_apart = "://" in store or "://" in path or len(drives) > 1
    return path if is_apart else f"./{os.path.relpath(path, store)}"
