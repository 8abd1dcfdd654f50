"""The grid that a case is stored on, and the choices that hold for a whole store."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from chunkify.conversion.align.projection import check_spacing, reprojected
from chunkify.conversion.channels import by_field, joined, with_channels
from chunkify.conversion.find.patterns import natural
from chunkify.conversion.options.declarations import Settings
from chunkify.conversion.options.parsers import NONZERO, parse_crop
from chunkify.errors import SourceError, UsageError, listing, suggestion
from chunkify.files.urls import address_of, is_url
from chunkify.geometry.boxes import Patch, Shape, parse_extent, resolve
from chunkify.geometry.crs import parse_crs
from chunkify.geometry.grids import Grid
from chunkify.sources.ops.resample import covering, scales_between
from chunkify.sources.readers import has_source_suffix, inspect
from chunkify.sources.source import Hints, Segment
from chunkify.store.format.root import open_index
from chunkify.store.format.schema import PRIVATE
from chunkify.store.storage.locations import open_storage


@dataclass(frozen=True)
class ResolvedSettings:
    """What the settings come to. They are kept in the store, so that added cases match."""

    patch: Patch = ()
    spacing: tuple[float, ...] | None = None
    orient: str | None = None
    resize: Patch | str | None = None
    grid: Grid | None = None
    channels: tuple[str, ...] | None = None
    classes: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each label that has named classes, their numbers."""
    crs: str | None = None
    unit: str | None = None
    """The unit of a raster spacing that was taken from another store."""
    added: dict[str, Any] = field(default_factory=dict)
    """What only format 2 has, by these keys.

    `dataset`: what a `dataset.json` says. `blanks`: the type and channels of each optional field.
    `like`: the settings that came from another store. `parts`: that some case is a part of a file,
    is made of slices, or came from memory. `mask`: that `--mask` was given.
    """

    def to_json(self) -> dict[str, Any]:
        grid = self.grid and {**vars(self.grid), "affine": self.grid.affine.tolist()}
        used = {key: value for key, value in asdict(self).items() if key != "added" or value}
        return used | {"grid": grid}

    def adding(self, **values: Any) -> "ResolvedSettings":
        return replace(self, added=self.added | {key: own for key, own in values.items() if own})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ResolvedSettings":
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in data.items()
        }
        if grid := values.get("grid"):
            values["grid"] = Grid(
                **{**grid, "shape": tuple(grid["shape"]), "affine": np.array(grid["affine"])}
            )
        return cls(**values)


def resolve_settings(settings: Settings, images: Sequence[str]) -> ResolvedSettings:
    """The choices that need no source's header. `images` are the recipe's image fields."""
    spacing = None if isinstance(settings.spacing, str) else settings.spacing
    resolved = ResolvedSettings(
        settings.patch or (),
        spacing,
        settings.orient,
        settings.resize,
        channels=settings.channels,
        crs=settings.crs,
    )
    if settings.like and _is_store(settings.like):
        return _like_store(settings.like, resolved, images)
    if settings.like and not settings.patch:
        raise UsageError("Give the size of a training window with --patch, such as --patch 96.")
    if settings.like:
        hints = Hints(channel_axis=settings.channel_axis, exif=settings.exif)
        return replace(resolved, grid=inspect(settings.like, hints).grid)
    return resolved


def _is_store(path: str) -> bool:
    if is_url(path):
        return path.endswith(".zarr") or not has_source_suffix(path)
    return os.path.isdir(f"{path}/{PRIVATE}")


def _like_store(
    location: str, resolved: ResolvedSettings, images: Sequence[str]
) -> ResolvedSettings:
    index = open_index(open_storage(address_of(location) if is_url(location) else location))
    own = ResolvedSettings.from_json(index.history.resolved)
    grids = [index.grid(case) for case in range(len(index))]
    spacings, orientations = (
        np.array([grid.spacing for grid in grids]),
        {grid.orientation for grid in grids},
    )
    uniform = grids[0].has_spacing and np.allclose(spacings, spacings[0], rtol=1e-3)
    if not uniform and grids[0].has_spacing and not own.resize:
        raise SourceError(
            f"The cases of {location} differ in spacing, so there is none to take. Convert it with "
            "--spacing median, or convert the new cases without --like."
        )
    theirs = {spec.name: spec.channels for spec in index.schema.images}
    their_fields = with_channels({spec.name: spec.role for spec in index.schema.fields})
    their_fields += ["mask"] if own.added.get("mask") else []
    channels: dict[str, Sequence[str]] = dict(by_field(own.channels, their_fields))
    if theirs and images:  # The first images are partners, whatever their names.
        channels[images[0]] = next(iter(theirs.values()))
    channels |= by_field(resolved.channels, images)
    theirs_given = own.added.get("like", {}) | {
        k: v for k, v in index.history.settings.items() if v
    }
    like: dict[str, Any] = {"crop": NONZERO} if theirs_given.get("crop") == NONZERO else {}
    if methods := [text for text in theirs_given.get("interpolation", ()) if ":" not in text]:
        like["interpolation"] = methods[0]
    like |= {"exif": "apply"} if theirs_given.get("exif") == "apply" else {}
    layers = [
        f"{images[0] if at == 0 else spec.name}:{spec.channels[n]}"
        for at, spec in enumerate(index.schema.images if images else ())
        for n in spec.class_layers
    ]
    like |= {"categorical": layers} if layers else {}
    return replace(
        resolved.adding(like=like),
        patch=resolved.patch or index.schema.patch,
        spacing=(own.spacing or grids[0].spacing) if uniform and not own.resize else None,
        orient=orientations.pop() or None if len(orientations) == 1 else None,
        resize=own.resize,
        channels=joined(channels, images) or None if images else None,
        classes=own.classes,
        crs=resolved.crs or own.crs,
        unit=_unit(grids[0]),
    )


def _unit(grid: Grid) -> str | None:
    return parse_crs(grid.crs).units_factor[0] if grid.crs else None


def median_spacing(
    grids: Iterable[Grid], settings: Settings, resolved: ResolvedSettings
) -> tuple[float, ...]:
    spacings = [target_grid(grid, settings, resolved).spacing for grid in grids]
    return tuple(np.median(spacings, axis=0).tolist())


def finest_spacing(
    cases: Iterable[Sequence[Grid]], settings: Settings, resolved: ResolvedSettings
) -> tuple[float, ...]:
    """From the grids of each case's channels, in the units and axes that the case will have."""
    spacings = []
    for grids in cases:
        target = target_grid(grids[0], settings, resolved)
        fitting = [own for own in grids if own.located and bool(own.crs) == bool(target.crs)]
        scales = [scales_between(target, own) for own in fitting if own.ndim == target.ndim]
        spacings.append(
            np.min(scales or 1.0, axis=0 if scales else None) * np.array(target.spacing)
        )
    return tuple(float(f"{length:.12g}") for length in np.min(spacings, axis=0))


def number_classes(
    known: Mapping[str, int],
    segments: Sequence[Segment],
    chosen: Mapping[str, int | None],
    settings: Settings,
) -> dict[str, int]:
    """Number classes by name. Known ones keep theirs, and a segment its value if that is free."""
    names = list(dict.fromkeys(segment.name for segment in segments))
    if chosen:
        given = {
            name: at if n is None else n for at, (name, n) in enumerate(chosen.items(), 1) if n != 0
        }
        if settings.overlap == "channels" and list(given.values()) != list(
            range(1, len(given) + 1)
        ):
            raise UsageError(
                "With --overlap channels, classes count from 1 in order. Drop the numbers."
            )
        return given
    numbers, taken = dict(known), set(known.values())
    keep_values = settings.overlap != "channels"  # Channels are numbered by their position.
    for segment in segments:
        value = segment.value or 0
        if keep_values and value > 0 and value not in taken and segment.name not in numbers:
            numbers[segment.name] = value
            taken.add(value)
    if all(segment.value is None for segment in segments):
        names.sort(key=natural)
    unnumbered = [name for name in names if name not in numbers]
    numbers |= {name: n for n, name in enumerate(unnumbered, max(taken, default=0) + 1)}
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def check_classes(wanted: Sequence[str], names: set[str]) -> None:
    for name in wanted:
        if name not in names:
            hint = suggestion(name, names) if names else "To name a number, write NAME=N."
            raise SourceError(f"--classes names {name!r}, but no label has it. {hint}")


def crops_to_data(settings: Settings, resolved: ResolvedSettings) -> bool:
    return bool((settings.crop or resolved.added.get("like", {}).get("crop")) == NONZERO)


def is_clipped(grid: Grid, settings: Settings) -> bool:
    """Whether `--crop` reaches past a grid."""
    parts = parse_crop(settings.crop) if settings.crop and settings.crop != NONZERO else ()
    axes = zip(parts, grid.shape, strict=False)
    return any(abs(end or 0) > n for part, n in axes for end in (part.start, part.stop))


def cropped(grid: Grid, settings: Settings) -> Grid:
    """To the given indexes. A crop to the data needs the voxels, and is made before this."""
    if not settings.crop or settings.crop == NONZERO:
        return grid
    parts = parse_crop(settings.crop)
    box = tuple(slice(*part.indices(n)[:2]) for part, n in zip(parts, grid.shape, strict=False))
    if len(parts) != grid.ndim or any(part.start >= part.stop for part in box):
        raise SourceError(
            f"--crop {settings.crop} leaves nothing of a grid with {grid}. Give one start:stop "
            "within it for each spatial axis."
        )
    return grid.crop(box)


def target_grid(reference: Grid, settings: Settings, resolved: ResolvedSettings) -> Grid:
    """From the first image's grid: crop, then reproject, reorient, and respace or resize."""
    grid = cropped(reference, settings)
    if resolved.grid is not None:
        if grid.ndim != resolved.grid.ndim or grid.located != resolved.grid.located:
            raise SourceError(
                f"It has {grid}, and --like has {resolved.grid}. Use --resize instead."
            )
        part = covering(resolved.grid, grid) if settings.crop else resolved.grid
        if part is None:
            raise SourceError(f"--crop {settings.crop} lies outside --like. Change one of them.")
        grid = part
    if resolved.crs:
        grid = reprojected(grid, resolved.crs)
    if resolved.orient:
        if not grid.orientation:
            raise SourceError("Only a 3D volume has an orientation. Drop --orient.")
        grid = grid.reorient(resolved.orient)
    if resolved.resize:
        grid = grid.resize(_resized_shape(grid.shape, resolved.resize))
    if resolved.spacing:
        if resolved.unit and grid.crs and _unit(grid) != resolved.unit:
            raise SourceError(
                f"Its spacing is by the {_unit(grid)}, and that of --like by the {resolved.unit}. "
                "Add --crs with a CRS in that unit."
            )
        grid = _respaced(grid, resolved.spacing)
    return grid


def _resized_shape(shape: Shape, resize: Patch | str) -> Shape:
    if not isinstance(resize, str):
        return resolve(parse_extent(resize, "--resize", len(shape)), shape)
    end, _, length = resize.partition("=")
    factor = int(length) / (min(shape) if end == "min" else max(shape))
    return tuple(max(1, math.floor(n * factor + 0.5)) for n in shape)


def _respaced(grid: Grid, spacing: tuple[float, ...]) -> Grid:
    if len(spacing) not in (1, grid.ndim):
        raise UsageError(
            f"--spacing {listing(spacing)} does not fit {grid.ndim} axes. Give one number, or one "
            "each."
        )
    if not grid.has_spacing:
        raise SourceError(
            "It has no spacing to change. Give it one with --voxel-size, or use --resize."
        )
    check_spacing(grid, spacing)
    steps = np.divide(spacing, grid.spacing)
    steps[np.abs(steps - 1) * grid.shape < 0.01] = 1  # The same spacing, but for rounding.
    return grid.rescale(
        [max(1, math.floor(n + 0.5 - 1e-6)) for n in grid.shape / steps], steps.tolist()
    )
