"""What a SEG or an RTSTRUCT holds: named parts, each of frames or of closed contours."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.errors import listing
from chunkify.sources.failures import blaming
from chunkify.sources.formats.dicom.files import DicomFile
from chunkify.sources.formats.dicom.frames import first_tag, frames_of, groups_of
from chunkify.sources.ops.class_names import told_apart
from chunkify.spec.rules import FieldRules


@dataclass(frozen=True, eq=False)
class Drawing:
    """What one file holds. Each part has a name, and either frames or closed contours."""

    path: str
    series: frozenset[str]
    """The UIDs of the series that it says it was drawn on."""
    parts: tuple[tuple[str, tuple[Any, ...]], ...]
    has_contours: bool
    values: tuple[tuple[int, int], ...] = ()
    """For each part with frames, the lowest and highest value that belong to it."""
    notes: tuple[str, ...] = ()
    thickness: float = 0.0
    """The thickness of its frames, if it declares one."""


def read_drawing(file: DicomFile, rules: FieldRules) -> Drawing:
    with blaming(file.path):
        drawing, descriptions = _contours(file) if file.has_contours else _segments(file)
    names, notes = told_apart(file.path, [name for name, _ in drawing.parts], descriptions, rules)
    parts = tuple((name, part) for name, (_, part) in zip(names, drawing.parts, strict=True))
    return replace(drawing, parts=parts, notes=drawing.notes + notes)


def _segments(file: DicomFile) -> tuple[Drawing, list[str]]:
    """Read a SEG, and the description of each part."""
    tags = file.tags
    frames = frames_of(file)
    kind = file.text("SegmentationType")
    numbers = [first_tag(groups_of(file, n), "ReferencedSegmentNumber") for n in range(len(frames))]
    lowest = int(tags.get("MaximumFractionalValue", 255)) // 2 + 1 if kind == "FRACTIONAL" else 1
    parts, values, descriptions = [], [], []
    for segment in tags.SegmentSequence:
        number = int(segment.SegmentNumber)
        part = [
            f for f, n in zip(frames, numbers, strict=True) if kind == "LABELMAP" or n == number
        ]
        if number:  # A label map lists its background too.
            parts.append((str(segment.get("SegmentLabel") or f"Segment_{number}"), tuple(part)))
            values.append((number, number) if kind == "LABELMAP" else (lowest, 1 << 16))
            descriptions.append(str(segment.get("SegmentDescription") or ""))
    series = frozenset(
        str(item.SeriesInstanceUID) for item in tags.get("ReferencedSeriesSequence", ())
    )
    notes = (f"{file.path} holds fractions. A voxel is labelled where more than half of it is.",)
    groups = groups_of(file, 0)
    declared = first_tag(groups, "SpacingBetweenSlices") or first_tag(groups, "SliceThickness")
    drawing = Drawing(
        file.path, series, tuple(parts), False, tuple(values), notes if lowest > 1 else ()
    )
    return replace(drawing, thickness=abs(float(declared or 0))), descriptions


def _contours(file: DicomFile) -> tuple[Drawing, list[str]]:
    """Read an RTSTRUCT, and the description of each part."""
    tags = file.tags
    drawn = {int(roi.ReferencedROINumber): roi for roi in tags.get("ROIContourSequence", ())}
    parts, unclosed, descriptions = [], [], []
    for region in tags.get("StructureSetROISequence", ()):
        name = str(region.get("ROIName") or f"ROI_{region.ROINumber}")
        contours = drawn.get(int(region.ROINumber), {}).get("ContourSequence") or ()
        closed = [item for item in contours if item.ContourGeometricType.startswith("CLOSED")]
        if len(closed) < len(contours):
            unclosed.append(name)
        if closed or not contours:
            parts.append((name, tuple(_points(item) for item in closed)))
            descriptions.append(str(region.get("ROIDescription") or ""))
    series = frozenset(
        str(series.SeriesInstanceUID)
        for frame in tags.get("ReferencedFrameOfReferenceSequence", ())
        for study in frame.get("RTReferencedStudySequence", ())
        for series in study.get("RTReferencedSeriesSequence", ())
    )
    notes = (f"The points and lines of {listing(unclosed)} in {file.path} enclose no voxels.",)
    drawing = Drawing(file.path, series, tuple(parts), True, notes=notes if unclosed else ())
    return drawing, descriptions


def _points(contour: Any) -> np.ndarray:
    """Parse a contour's points from raw text, as pydicom would make an object of each number."""
    value = contour.get_item("ContourData").value
    numbers = value.strip(b" \0").split(b"\\") if isinstance(value, bytes) else contour.ContourData
    return np.array(list(map(float, numbers))).reshape(-1, 3)
