"""Segments (SEG) and contours (RTSTRUCT), as one mask for each name on their image's slices."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry.grids import TOLERANCE, Grid
from chunkify.sources.declared import checked_grid, volume_grid
from chunkify.sources.failures import blaming
from chunkify.sources.formats.dicom.drawings import Drawing, read_drawing
from chunkify.sources.formats.dicom.files import DicomFile
from chunkify.sources.formats.dicom.frames import Frame
from chunkify.sources.formats.dicom.painting import open_contours, open_frames
from chunkify.sources.formats.dicom.series import ROUNDING_MM
from chunkify.sources.source import Band, Content, Origin, Segment, Series, Source
from chunkify.spec.rules import FieldRules

_OFF_PLANE = 0.3  # Of the gap between slices.
_THICK = 1.5  # Times that gap.
_ON_CENTRE = 0.02  # Of a pixel.

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class Contours(Content):
    """Labels that were drawn on DICOM series. They have no grid until they meet their image."""

    drawings: tuple[Drawing, ...]

    def on_images(self, images: Sequence[Source]) -> list[Source]:
        """Return the masks of the drawing that is for one of a case's images."""
        first, *others = _on_images(self.path, self.drawings, images)
        return [first.noting(stamps=self.origin.stamps), *others]


def read_contours(path: str, files: Sequence[DicomFile], rules: FieldRules) -> Contours:
    drawings = [read_drawing(file, rules) for file in files]
    return Contours(path, tuple(drawings), origin=Origin(files=tuple(file.path for file in files)))


def _on_images(path: str, drawings: Sequence[Drawing], images: Sequence[Source]) -> list[Source]:
    drawing, image = _drawing_and_image(path, drawings, images)
    if image.grid.ndim != 3 or not image.grid.located:
        raise SourceError(
            f"{drawing.path} is placed in space, and {image.path} ({image.grid}) is not. Give it "
            "the series that it was drawn on."
        )
    with blaming(drawing.path):
        sources = (_contour_sources if drawing.has_contours else _segment_sources)(drawing, image)
    empty = _mask(drawing, image.grid, None, functools.partial(open_contours, {}, False))
    first, *others = sources or [empty]
    return [first.noting(notes=(*drawing.notes, *first.origin.notes)), *others]


def _drawing_and_image(
    path: str, drawings: Sequence[Drawing], images: Sequence[Source]
) -> tuple[Drawing, Source]:
    if not images:
        raise SourceError(f"{path} is drawn on an image. Give that too, with --image.")
    uids = {image: image.origin.series and image.origin.series.uid for image in images}
    pairs = []
    for drawing in drawings:
        named = [image for image in images if uids[image] in drawing.series]
        unknown = [image for image in images if not (uids[image] and drawing.series)]
        pairs += [(drawing, image) for image in (named or unknown)[:1]]
    if not pairs:
        raise SourceError(
            f"{listing(drawing.path for drawing in drawings)} refers to another series than "
            f"{images[0].path}. Give the one that it was drawn on, as with --series "
            f"SeriesInstanceUID={min(drawings[0].series)}."
        )
    if len(pairs) > 1:
        raise SourceError(
            f"{listing(d.path for d, _ in pairs)} are all drawn on {images[0].path}. Name one "
            "in the pattern, or choose by a tag, as in --series label:Modality=SEG."
        )
    return pairs[0]


def _slices_along(image: Source, normal: np.ndarray) -> tuple[Grid, Series]:
    """Return the image's grid with the axis along a normal first, and its slices."""
    grid = image.grid
    cosines = np.abs(normal @ grid.affine[:3, :3]) / grid.spacing
    first = int(cosines.argmax())
    if first == 0 and image.origin.series:
        return grid, image.origin.series
    axes = [first, *(axis for axis in range(3) if axis != first)]
    grid = grid.remap([grid.shape[axis] for axis in axes], np.eye(4)[:, [*axes, 3]])
    positions = grid.affine[:3, 3] + np.outer(range(grid.shape[0]), grid.affine[:3, 0])
    return grid, Series("", positions, tuple(range(grid.shape[0])))


def _depths(grid: Grid, points: np.ndarray) -> np.ndarray:
    """Return how far points lie along a grid's first axis, in millimetres."""
    across = np.linalg.inv(grid.affine)[0, :3]
    return np.asarray(points @ (across / np.linalg.norm(across)))


def _usual_gap(slices: np.ndarray, grid: Grid) -> float:
    return float(np.median(np.abs(np.diff(slices)))) if len(slices) > 1 else grid.spacing[0]


def _on_slices(
    planes: Mapping[float, list[_Item]], slices: np.ndarray, gap: float, thickness: float
) -> tuple[dict[int, list[_Item]], int]:
    """Give each slice what was drawn at its depth, and count what lies beyond all slices.

    A plane with a `thickness` fills the slices within it. Raise ValueError if one without lies
    between two slices.
    """
    by_slice: dict[int, list[_Item]] = {}
    beyond = 0
    low, high = slices.min(), slices.max()
    for depth in sorted(planes, key=lambda depth: max(low - depth, depth - high)):
        offsets = slices - depth
        nearest = int(np.abs(offsets).argmin())
        near_gap = np.abs(np.delete(slices, nearest) - slices[nearest]).min(initial=np.inf)
        share = abs(offsets[nearest]) / (near_gap if len(slices) > 1 else gap)
        if thickness:
            taken = np.flatnonzero(np.abs(offsets + gap * 1e-3) < thickness / 2).tolist()
        elif share <= _OFF_PLANE:
            taken = [nearest]
        elif low < depth < high:
            raise ValueError
        else:  # An end slice reaches half a gap outward.
            taken = [nearest] if share <= 0.5 and nearest not in by_slice else []
        for at in taken:
            by_slice.setdefault(at, []).extend(planes[depth])
        beyond += 0 if taken else len(planes[depth])
    return by_slice, beyond


def _stride(depths: Sequence[float], gap: float) -> float:
    """Return how far apart contours are, if that is mostly the same and they skip slices."""
    steps = np.diff(sorted(depths))
    steps = steps[steps > _OFF_PLANE * gap]
    if len(steps) < 2 or steps.min() < _THICK * gap:
        return 0.0
    usual = steps[steps < steps.min() + _OFF_PLANE * gap]
    return float(usual.mean()) if 2 * len(usual) > len(steps) else 0.0


def _contour_sources(drawing: Drawing, image: Source) -> list[Source]:
    contours = [points for _, part in drawing.parts for points in part]
    areas = [np.cross(xyz - xyz[0], np.roll(xyz - xyz[0], 1, 0)).sum(axis=0) for xyz in contours]
    grid, series = _slices_along(
        image, max(areas, key=np.linalg.norm, default=image.grid.affine[:3, 0])
    )
    slices = _depths(grid, series.positions)
    gap = _usual_gap(slices, grid)
    stride = _stride([_depths(grid, points).mean() for points in contours], gap)
    in_plane = grid.to_indexes(np.vstack([np.empty((0, 3)), *contours]))[:, 1:]
    has_rims = bool((np.abs(in_plane - np.rint(in_plane)) < _ON_CENTRE).all())
    sources, beyond = [], 0
    for name, part in drawing.parts:
        planes: dict[float, list[np.ndarray]] = {}
        try:
            for points in part:
                depths = _depths(grid, points)
                if np.ptp(depths) > 2 * _OFF_PLANE * gap:
                    raise ValueError
                planes.setdefault(depths.mean().round(2), []).append(grid.to_indexes(points)[:, 1:])
            by_slice, part_beyond = _on_slices(
                planes, slices, gap, stride or _stride([*planes], gap)
            )
        except ValueError:
            raise SourceError(
                f"The contours of {name!r} in {drawing.path} lie between or across the slices "
                f"of {image.path}. Give the image that they were drawn on."
            ) from None
        beyond += part_beyond
        by_plane = {z: by_slice[at] for z, at in enumerate(series.nearest) if at in by_slice}
        opener = functools.partial(open_contours, by_plane, has_rims)
        sources.append(_mask(drawing, grid, name, opener))
    return _noting_losses(sources, drawing, image, beyond, len(contours), "contours")


def _segment_sources(drawing: Drawing, image: Source) -> list[Source]:
    frames = list({id(frame): frame for _, part in drawing.parts for frame in part}.values())
    if not frames:
        return []
    grid, series = _slices_along(image, frames[0].steps[:, 0])
    steps = np.diff(np.unique(_depths(grid, np.array([f.position for f in frames])).round(2)))
    is_thick = drawing.thickness > _THICK * _usual_gap(_depths(grid, series.positions), grid)
    is_thick &= steps.min(initial=np.inf) > drawing.thickness - ROUNDING_MM
    try:
        if not all(_covers_slices(grid, frame) for frame in frames):
            raise ValueError
        thickness = drawing.thickness if is_thick else 0.0
        return _masks_of_frames(drawing, image, grid, series, thickness)
    except ValueError:  # It is cropped, turned or finer, and is placed as any other label is.
        grid, series = _planes_of_frames(drawing.path, frames, grid, is_thick)
        return _masks_of_frames(drawing, image, grid, series, 0.0)


def _masks_of_frames(
    drawing: Drawing, image: Source, grid: Grid, series: Series, thickness: float
) -> list[Source]:
    slices = _depths(grid, series.positions)
    sources, beyond = [], 0
    for (name, part), values in zip(drawing.parts, drawing.values, strict=True):
        planes = {float(_depths(grid, frame.position)): [frame] for frame in part}
        by_slice, part_beyond = _on_slices(planes, slices, _usual_gap(slices, grid), thickness)
        beyond += part_beyond
        by_plane = {z: by_slice[at][-1] for z, at in enumerate(series.nearest) if at in by_slice}
        sources.append(_mask(drawing, grid, name, functools.partial(open_frames, by_plane, values)))
    total = sum(len(part) for _, part in drawing.parts)
    return _noting_losses(sources, drawing, image, beyond, total, "frames")


def _covers_slices(grid: Grid, frame: Frame) -> bool:
    """Return whether a frame's pixels coincide with a grid's, at whatever depth."""
    drift = np.abs(frame.steps - grid.affine[:3, :3])[:, 1:] @ frame.shape
    shift = np.abs(grid.to_indexes(frame.position)[1:] * grid.spacing[1:]).max()
    limit = TOLERANCE * min(grid.spacing[1:])
    is_alike = frame.shape == grid.shape[1:] and drift.max() <= limit
    return is_alike and shift <= max(limit, ROUNDING_MM)


def _planes_of_frames(
    path: str, frames: Sequence[Frame], image: Grid, is_thick: bool
) -> tuple[Grid, Series]:
    """Fit a grid to frames. Empty slices are omitted, so the gaps alone do not give the step."""
    steps = frames[0].steps.copy()
    normal = steps[:, 0] / np.linalg.norm(steps[:, 0])
    first = min(frames, key=lambda frame: frame.position @ normal).position
    offsets = np.array([frame.position for frame in frames]) - first
    gaps = np.diff(np.unique((offsets @ normal).round(2)))
    image_step = image.affine[:3, 0] * np.sign(image.affine[:3, 0] @ normal)
    choices = [steps[:, 0].copy(), normal * gaps.min(initial=np.inf)]
    for step in choices if is_thick else [image_step, *choices]:
        counts = np.rint(offsets @ normal / (step @ normal))
        if np.abs(offsets - np.outer(counts, step)).max() <= ROUNDING_MM:
            steps[:, 0] = step
            count = int(counts.max()) + 1
            grid = checked_grid(path, volume_grid((count, *frames[0].shape), steps, first))
            return grid, Series("", first + np.outer(range(count), step), tuple(range(count)))
    raise SourceError(f"The frames of {path} lie on no even grid. Export it on its image's slices.")


def _noting_losses(
    sources: list[Source], drawing: Drawing, image: Source, beyond: int, total: int, what: str
) -> list[Source]:
    """Note how many contours or frames lie beyond the image. If all do, refuse the drawing."""
    if not beyond:
        return sources
    message = f"{beyond:,} of the {total:,} {what} of {drawing.path} lie beyond {image.path}."
    if beyond == total:
        raise SourceError(f"{message} Check that they belong together.")
    return [sources[0].noting(notes=(message,)), *sources[1:]]


def _mask(drawing: Drawing, grid: Grid, name: str | None, opener: Any) -> Source:
    segments = () if name is None else (Segment(name),)
    return Source(drawing.path, grid, np.dtype(np.uint8), (Band(),), opener, segments=segments)
