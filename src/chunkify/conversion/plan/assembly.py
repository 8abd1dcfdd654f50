"""From a case's files to its fields, all on one grid."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkify.conversion.channels import by_field
from chunkify.conversion.find.findings import Files
from chunkify.conversion.options import Settings
from chunkify.conversion.plan.alignment import Aligner, PlacedLabel
from chunkify.conversion.plan.target import ResolvedSettings, cropped, target_grid
from chunkify.errors import SourceError, suggestion
from chunkify.geometry import Grid, same_grid
from chunkify.roles import IMAGE, LABEL, Role
from chunkify.sources.ops import combine, labels
from chunkify.sources.ops.resample import covering
from chunkify.sources.place import Place
from chunkify.sources.readers import Hints, inspect
from chunkify.sources.source import Segment, Source, blaming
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


def hints_for(settings: Settings, resolved: ResolvedSettings) -> Hints:
    axes = len(resolved.patch) if len(resolved.patch) > 1 else None
    return Hints(axes, settings.channel_axis, settings.array, settings.alpha)


def segments_of(key: str, source: Source) -> tuple[Segment, ...] | None:
    """The named classes of a label's file: the one that it stands for, or those in its header."""
    return (
        tuple(Segment(key, channel) for channel in range(len(source.bands)))
        if key
        else source.segments
    )


def assemble(
    name: str,
    files: Files,
    roles: Mapping[str, Role],
    header: Callable[[Role, str], Source],
    settings: Settings,
    resolved: ResolvedSettings,
    store: str,
) -> CasePlan:
    """`header` gives a source from its role and its path. `store` is the store's location."""
    parts = {
        field: [(key, header(role, path)) for key, path in files[field]]
        for field, role in roles.items()
    }
    everything = [source for own in parts.values() for _, source in own]
    reference = everything[0]
    try:
        with blaming(reference.path):
            grid = target_grid(reference.grid, settings, resolved)
    except SourceError as error:
        raise SourceError(f"{reference.path}: {error}") from error
    chosen = any((resolved.grid, resolved.spacing, resolved.orient, resolved.resize, resolved.crs))
    aligner = Aligner(reference, grid, settings.align or chosen, resolved.resize is not None)
    sources, grids = [], {}
    channels = by_field(resolved.channels, [name for name in roles if roles[name] == IMAGE])
    for field_name, own in parts.items():
        if roles[field_name].holds_classes:
            joined = _label(own, aligner, resolved.classes.get(field_name), settings)
        else:
            joined = _image(own, aligner, channels.get(field_name))
        stamps = tuple(stamp for _, source in own for stamp in source.stamps)
        sources.append(replace(joined, stamps=stamps))
        theirs = [aligner.in_reference_frame(source).grid for _, source in own]
        before = _own_grid(theirs, roles[field_name], reference.grid, settings)
        if before is not None and not same_grid(before, grid):
            grids[field_name] = before
    fingerprints, size = _fingerprints(files, everything, store)
    ordered = {field_name: files[field_name] for field_name in roles}
    provenance = Provenance(ordered, grids, fingerprints, size, not same_grid(reference.grid, grid))
    notes = (*(note for source in everything for note in source.notes), *aligner.notes)
    return CasePlan(
        name, grid, tuple(sources), provenance, placed=tuple(aligner.placed), notes=notes
    )


def _own_grid(grids: list[Grid], role: Role, reference: Grid, settings: Settings) -> Grid | None:
    """The grid that a field is exported on: that of its files, as far as the case reaches."""
    kept = cropped(reference, settings)
    if not all(same_grid(grid, grids[0]) for grid in grids):
        return kept if role.holds_classes else None
    return kept if same_grid(grids[0], reference) else covering(grids[0], kept) or kept


def _image(
    parts: Sequence[tuple[str, Source]], aligner: Aligner, channels: Sequence[str] | None
) -> Source:
    [(key, source), *_] = parts
    lacking = set(channels or ()) - {band.name for band in source.bands}
    if not key and lacking and lacking <= set(combine.RGB):
        parts = [(key, combine.in_colour(source))]
    named = [_with_names(key, source) for key, source in parts]
    if channels and parts[0][0] and set(channels) <= {key for key, _ in parts}:
        by_key = {key: source for (key, _), source in zip(parts, named, strict=True)}
        named, channels = [by_key[key] for key in channels], None
    stacked = combine.stack([aligner.bring(source, IMAGE) for source in named])
    if not channels:
        return stacked
    names = {str(band.name): at for at, band in enumerate(stacked.bands)}
    places = {default_channel_name(stacked, at): at for at in range(len(stacked.bands))}
    numbers = names if parts[0][0] else places | names
    for channel in channels:
        if channel not in numbers:
            hint = suggestion(channel, names)
            raise SourceError(f"{stacked.path} has no channel {channel!r}. {hint}")
    picked = combine.pick(stacked, [numbers[channel] for channel in channels])
    bands = (replace(band, name=name) for band, name in zip(picked.bands, channels, strict=True))
    return replace(picked, bands=tuple(bands))


def default_channel_name(source: Source, at: int) -> str:
    return f"band{at + 1}" if source.grid.kind == "raster" else f"c{at}"


def _with_names(key: str, source: Source) -> Source:
    """A file's bands under the names that they get as channels. `key` is the file's own."""
    names = [band.name or "" for band in source.bands]
    if len(names) == 1:
        names = [key or default_channel_name(source, 0)]
    else:
        if not all(names) or len(set(names)) < len(names):
            names = [default_channel_name(source, at) for at in range(len(names))]
        names = [f"{key}_{name}" if key else name for name in names]
    bands = (replace(band, name=name) for band, name in zip(source.bands, names, strict=True))
    return replace(source, bands=tuple(bands))


def _label(
    parts: Sequence[tuple[str, Source]],
    aligner: Aligner,
    classes: dict[str, int] | None,
    settings: Settings,
) -> Source:
    sources = []
    for key, source in parts:
        source = replace(labels.as_label(source), segments=segments_of(key, source))
        if classes is not None and source.segments is None:
            raise SourceError(
                f"{source.path} has only class numbers, while other labels name their classes, so "
                "they cannot be matched. Save all labels in one form."
            )
        sources.append(aligner.bring(source, LABEL))
    return sources[0] if classes is None else labels.merge(sources, classes, settings.overlap)


def _fingerprints(
    files: Files, sources: Sequence[Source], store: str
) -> tuple[tuple[str, ...], int]:
    """Digests of the files' sizes and times, and their total size.

    There are two, by absolute path and by path from the store, so that the store can be moved
    alone or together with its sources.
    """
    stamps = {stamp.path: stamp for source in sources for stamp in source.stamps}
    states = [(stamps[path].size, stamps[path].modified) for path in sorted(stamps)]
    digests = tuple(
        digest(
            states,
            [(name, key, spell(path)) for name, own in sorted(files.items()) for key, path in own],
        )
        for spell in (str, functools.partial(_from_store, store))
    )
    return digests, sum(size for size, _ in states)


def _from_store(store: str, path: str) -> str:
    return path if "://" in store else f"./{os.path.relpath(path, store)}"


def inspect_as(role: Role, path: str, hints: Hints) -> Source:
    """A label array has no channel axis, whatever its image has."""
    return inspect(
        Place.of(path), replace(hints, channel_axis=None) if role.holds_classes else hints
    )
