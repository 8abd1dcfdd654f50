"""Segments (SEG) and contours (RTSTRUCT), as one mask for each name on their image's slices."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry.boxes import Box, box_shape
from chunkify.geometry.grids import TOLERANCE, Grid
from chunkify.sources.formats.dicom.files import DicomFile
from chunkify.sources.formats.dicom.frames import Frame, first_tag, frames_of, groups_of
from chunkify.sources.formats.dicom.series import ROUNDING_MM
from chunkify.sources.formats.raster import gdal_settings
from chunkify.sources.source import (
    Band,
    Content,
    Origin,
    Read,
    Segment,
    Series,
    Slab,
    Source,
    Workspace,
    blaming,
    checked_grid,
    volume_grid,
)

_BYTE = np.dtype(np.uint8)
_OFF_PLANE = 0.3  # Of the gap between slices.


@dataclass(frozen=True, eq=False)
class Drawing:
    """What one file holds. Each part has a name, and either frames or closed contours."""

    path: str
    series: frozenset[str]
    """Those that it says it was drawn on."""
    parts: tuple[tuple[str, tuple[Any, ...]], ...]
    has_contours: bool
    values: tuple[tuple[int, int], ...] = ()
    """For each part with frames, the lowest and highest value that belong to it."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Contours(Content):
    """Labels that were drawn on DICOM series. They have no grid until they meet their image."""

    drawings: tuple[Drawing, ...]

    def on_images(self, images: Sequence[Source]) -> list[Source]:
        """Return the masks of the drawing that is for one of a case's images."""
        first, *others = _on_images(self.path, self.drawings, images)
        return [first.noting(stamps=self.origin.stamps), *others]


def read_contours(path: str, files: Sequence[DicomFile]) -> Contours:
    drawings = []
    for file in files:
        with blaming(file.path):
            drawings.append(_contours(file) if file.has_contours else _segments(file))
    return Contours(path, tuple(drawings), origin=Origin(files=tuple(file.path for file in files)))


def _segments(file: DicomFile) -> Drawing:
    tags, frames, kind = file.tags, frames_of(file), file.text("SegmentationType")
    numbers = [first_tag(groups_of(file, n), "ReferencedSegmentNumber") for n in range(len(frames))]
    half = int(tags.get("MaximumFractionalValue", 255)) // 2 + 1 if kind == "FRACTIONAL" else 1
    parts, values = [], []
    for segment in tags.SegmentSequence:
        number = int(segment.SegmentNumber)
        part = [
            f for f, n in zip(frames, numbers, strict=True) if kind == "LABELMAP" or n == number
        ]
        if number:  # A label map lists its background too.
            parts.append((str(segment.get("SegmentLabel") or f"Segment_{number}"), tuple(part)))
            values.append((number, number) if kind == "LABELMAP" else (half, 1 << 16))
    series = frozenset(
        str(item.SeriesInstanceUID) for item in tags.get("ReferencedSeriesSequence", ())
    )
    notes = (f"{file.path} holds fractions. A voxel is labelled where more than half of it is.",)
    return Drawing(file.path, series, tuple(parts), False, tuple(values), notes * (half > 1))


def _contours(file: DicomFile) -> Drawing:
    tags = file.tags
    drawn = {int(roi.ReferencedROINumber): roi for roi in tags.get("ROIContourSequence", ())}
    parts, open_ones = [], []
    for region in tags.get("StructureSetROISequence", ()):
        name = str(region.get("ROIName") or f"ROI_{region.ROINumber}")
        contours = drawn.get(int(region.ROINumber), {}).get("ContourSequence") or ()
        closed = [item for item in contours if item.ContourGeometricType.startswith("CLOSED")]
        open_ones += [name] * (len(closed) < len(contours))
        if closed or not contours:
            parts.append((name, tuple(_points(item) for item in closed)))
    series = frozenset(
        str(series.SeriesInstanceUID)
        for frame in tags.get("ReferencedFrameOfReferenceSequence", ())
        for study in frame.get("RTReferencedStudySequence", ())
        for series in study.get("RTReferencedSeriesSequence", ())
    )
    notes = (f"The points and lines of {listing(open_ones)} in {file.path} enclose no voxels.",)
    return Drawing(file.path, series, tuple(parts), True, notes=notes * bool(open_ones))


def _points(contour: Any) -> np.ndarray:
    """Parse a contour's points from raw text, as pydicom would make an object of each number."""
    value = contour.get_item("ContourData").value
    numbers = value.strip(b" \0").split(b"\\") if isinstance(value, bytes) else contour.ContourData
    return np.array(list(map(float, numbers))).reshape(-1, 3)


def _on_images(path: str, drawings: Sequence[Drawing], images: Sequence[Source]) -> list[Source]:
    drawing, image = _choose(path, drawings, images)
    if image.grid.ndim != 3 or not image.grid.located:
        raise SourceError(
            f"{drawing.path} is placed in space, and {image.path} ({image.grid}) is not. Give it "
            "the series that it was drawn on."
        )
    with blaming(drawing.path):
        sources = (_contour_sources if drawing.has_contours else _segment_sources)(drawing, image)
    empty = _mask(drawing, image.grid, None, functools.partial(_open_contours, {}))
    first, *others = sources or [empty]
    return [first.noting(notes=(*drawing.notes, *first.origin.notes)), *others]


def _choose(
    path: str, drawings: Sequence[Drawing], images: Sequence[Source]
) -> tuple[Drawing, Source]:
    if not images:
        raise SourceError(f"{path} is drawn on an image. Give that too, with --image.")
    pairs = []
    for drawing in drawings:
        uids = {image: image.origin.series and image.origin.series.uid for image in images}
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


def _planes(image: Source, normal: np.ndarray) -> tuple[Grid, Series]:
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


def _slice_at(grid: Grid, series: Series, points: np.ndarray) -> int | None:
    """Return the slice that the points lie on, None beyond the ends, or raise ValueError."""
    across = np.linalg.inv(grid.affine)[0, :3]
    depths, point_depths = series.positions @ across, points @ across
    nearest = int(np.abs(depths - point_depths.mean()).argmin())
    gap = np.abs(np.delete(depths, nearest) - depths[nearest]).min(initial=np.inf)
    if np.abs(point_depths - depths[nearest]).max() <= _OFF_PLANE * (gap if gap < np.inf else 1):
        return nearest
    if point_depths.max() < depths.min() or point_depths.min() > depths.max():
        return None
    raise ValueError


def _contour_sources(drawing: Drawing, image: Source) -> list[Source]:
    contours = [points for _, part in drawing.parts for points in part]
    areas = [np.cross(xyz - xyz[0], np.roll(xyz - xyz[0], 1, 0)).sum(axis=0) for xyz in contours]
    grid, series = _planes(image, max(areas, key=np.linalg.norm, default=image.grid.affine[:3, 0]))
    inverse, sources, beyond = np.linalg.inv(grid.affine), [], 0
    for name, part in drawing.parts:
        by_slice: dict[int | None, list[np.ndarray]] = {}
        for points in part:
            try:
                at = _slice_at(grid, series, points)
            except ValueError:
                raise SourceError(
                    f"The contours of {name!r} in {drawing.path} lie between or across the slices "
                    f"of {image.path}. Give the image that they were drawn on."
                ) from None
            by_slice.setdefault(at, []).append(points @ inverse[1:3, :3].T + inverse[1:3, 3])
        beyond += len(by_slice.pop(None, ()))
        planes = {z: by_slice[at] for z, at in enumerate(series.nearest) if at in by_slice}
        sources.append(_mask(drawing, grid, name, functools.partial(_open_contours, planes)))
    return _with_losses(sources, drawing, image, beyond, len(contours), "contours")


def _segment_sources(drawing: Drawing, image: Source) -> list[Source]:
    frames = list({id(frame): frame for _, part in drawing.parts for frame in part}.values())
    if not frames:
        return []
    grid, series = _planes(image, frames[0].steps[:, 0])
    try:
        slices = {id(frame): _slice_of_frame(grid, series, frame) for frame in frames}
    except ValueError:  # It is cropped, turned or finer, and is placed as any other label is.
        grid, series = _planes_of_frames(drawing.path, frames, grid)
        slices = {id(frame): _slice_at(grid, series, frame.position[None]) for frame in frames}
    sources = []
    for (name, part), values in zip(drawing.parts, drawing.values, strict=True):
        by_slice = {slices[id(frame)]: frame for frame in part}
        planes = {z: by_slice[at] for z, at in enumerate(series.nearest) if at in by_slice}
        sources.append(_mask(drawing, grid, name, functools.partial(_open_frames, planes, values)))
    beyond = sum(at is None for at in slices.values())
    return _with_losses(sources, drawing, image, beyond, len(frames), "frames")


def _slice_of_frame(grid: Grid, series: Series, frame: Frame) -> int | None:
    """Return the slice that a frame covers. Raise ValueError unless their pixels coincide."""
    at = _slice_at(grid, series, frame.position[None])
    drift = np.abs(frame.steps - grid.affine[:3, :3])[:, 1:] @ frame.shape
    shift = 0 if at is None else np.abs(frame.position - series.positions[at]).max()
    limit = TOLERANCE * min(grid.spacing[1:])
    if frame.shape != grid.shape[1:] or drift.max() > limit or shift > max(limit, ROUNDING_MM):
        raise ValueError
    return at


def _planes_of_frames(path: str, frames: Sequence[Frame], image: Grid) -> tuple[Grid, Series]:
    """Fit a grid to frames. Empty slices are omitted, so the gaps alone do not give the step."""
    steps = frames[0].steps.copy()
    normal = steps[:, 0] / np.linalg.norm(steps[:, 0])
    first = min(frames, key=lambda frame: frame.position @ normal).position
    offsets = np.array([frame.position for frame in frames]) - first
    gaps = np.diff(np.unique((offsets @ normal).round(2)))
    image_step = image.affine[:3, 0] * np.sign(image.affine[:3, 0] @ normal)
    for step in (image_step, steps[:, 0].copy(), normal * gaps.min(initial=np.inf)):
        counts = np.rint(offsets @ normal / (step @ normal))
        if np.abs(offsets - np.outer(counts, step)).max() <= ROUNDING_MM:
            steps[:, 0], count = step, int(counts.max()) + 1
            grid = checked_grid(path, volume_grid((count, *frames[0].shape), steps, first))
            return grid, Series("", first + np.outer(range(count), step), tuple(range(count)))
    raise SourceError(f"The frames of {path} lie on no even grid. Export it on its image's slices.")


def _with_losses(
    sources: list[Source], drawing: Drawing, image: Source, beyond: int, total: int, what: str
) -> list[Source]:
    if not beyond:
        return sources
    message = f"{beyond:,} of the {total:,} {what} of {drawing.path} lie beyond {image.path}."
    if beyond == total:
        raise SourceError(f"{message} Check that they belong together.")
    return [sources[0].noting(notes=(message,)), *sources[1:]]


def _mask(drawing: Drawing, grid: Grid, name: str | None, opener: Any) -> Source:
    segments = () if name is None else (Segment(name),)
    return Source(drawing.path, grid, _BYTE, (Band(),), opener, segments=segments)


def _open_frames(planes: Mapping[int, Frame], values: tuple[int, int], _: Workspace) -> Read:
    def read(box: Box) -> Slab:
        out = np.zeros((1, *box_shape(box)), _BYTE)
        for z in planes.keys() & range(box[0].start, box[0].stop):
            stored = planes[z].pixels.open()(planes[z].number)[box[1], box[2], 0]
            out[0, z - box[0].start] = (stored >= values[0]) & (stored <= values[1])
        return Slab(out)

    return read


def _open_contours(planes: Mapping[int, Sequence[np.ndarray]], _: Workspace) -> Read:
    """Open contours as a mask: voxel centres within an odd number are inside, making holes."""
    from rasterio import Affine
    from rasterio.features import rasterize

    def read(box: Box) -> Slab:
        out = np.zeros((1, *box_shape(box)), _BYTE)
        corner = Affine.translation(box[2].start - 0.5, box[1].start - 0.5)
        for z in planes.keys() & range(box[0].start, box[0].stop):
            rings = [[*points[:, ::-1].tolist(), points[0, ::-1].tolist()] for points in planes[z]]
            if rings := [ring for ring in rings if len(ring) > 3]:
                with gdal_settings():
                    shape = {"type": "Polygon", "coordinates": rings}
                    rasterize([shape], out=out[0, z - box[0].start], transform=corner)
        return Slab(out)

    return read
