"""One series as a source: its slices in order, and its volumes as channels."""

import functools
import hashlib
import os
import re
from collections.abc import Sequence

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box, box_shape
from chunkify.geometry.grids import TOLERANCE
from chunkify.sources.declared import checked_grid, volume_grid
from chunkify.sources.formats.dicom.files import DicomFile
from chunkify.sources.formats.dicom.frames import Frame, frames_of
from chunkify.sources.formats.dicom.pixels import Pixels
from chunkify.sources.formats.dicom.volumes import Slices, by_volume
from chunkify.sources.source import Band, Origin, Question, Read, Series, Slab, Source, Workspace
from chunkify.spec.rules import FieldRules

ROUNDING_MM = 0.1001  # Positions may be written to a tenth of a millimetre.
_SAME_PLACE_MM, _SAME_STEP_MM = 0.01, 1e-3
_GAP = 1.5  # Times the usual step: a slice would fit in between.
_NOBODY = re.compile(r"[\W0_]*|(anon(ymous|ymi[sz]ed)?|unknown|none|null|n/?a)\W*", re.IGNORECASE)
"""What anonymisers write in place of an ID or a name."""
_COPY_TAGS = ("SOPInstanceUID", "ImagePositionPatient", "InstanceNumber")
"""Two files that agree in all of these are copies of each other."""
_ATTRS = {"modality": "Modality", "series_description": "SeriesDescription"}


def series_source(path: str, files: Sequence[DicomFile], rules: FieldRules) -> Source:
    frames = [frame for file in files for frame in frames_of(file)]
    if not (rules.is_label or rules.has_early_defaults):
        frames = [frame.with_white_highest() for frame in frames]
    _check_alike(path, files, frames)
    slices, is_settled = by_volume(_by_position(path, frames))
    text = (
        f"{path} has {len(slices[0])} volumes, and no tag tells which frames belong together. "
        "Export it again with all its tags. chunkify would follow the order of the frames."
    )
    questions = [] if is_settled else [Question("frame-order", text)]
    first = slices[0][0]
    positions = np.array([plane[0].position for plane in slices])
    steps = first.steps.copy()
    places = np.arange(len(slices), dtype=float)
    notes: tuple[str, ...] = ()
    if len(slices) > 1:
        steps[:, 0] = (positions[-1] - positions[0]) / (len(slices) - 1)
    if not _is_even(positions, steps[:, 0]):
        steps[:, 0], places = _evened(path, slices, positions, rules)
        notes = (f"{path} has uneven slices, which are resampled to an even spacing.",)
        if gap := _missing_slices(slices, positions):
            text = (
                f"{path} lacks slices: {gap}, and interpolation would invent what lies between. "
                "Add the missing slices."
            )
            questions.append(Question("slice-gaps", text))
    grid = volume_grid((len(places), *first.shape), steps, positions[0])
    dtype = np.result_type(*{frame.dtype for frame in frames})
    nearest = tuple(np.rint(places).astype(int).tolist())
    return Source(
        path,
        checked_grid(path, grid),
        dtype,
        (Band(),) * (len(slices[0]) * first.pixels.samples),
        functools.partial(_open, slices, tuple(places.tolist()), dtype, rules.is_label),
        sequential=first.pixels.by_gdcm and first.pixels.frames > 1,
        memory=first.pixels.memory * len(slices[0]),
        origin=Origin(
            files=tuple(file.path for file in files),
            notes=notes,
            questions=tuple(questions),
            attrs={name: text for name, tag in _ATTRS.items() if (text := files[0].text(tag))},
            series=Series(
                files[0].series,
                positions,
                nearest,
                _is_reversed(slices),
                _patient_digests(files[0]),
            ),
        ),
    )


def _patient_digests(file: DicomFile) -> tuple[str, ...]:
    texts = (file.text(keyword) for keyword in ("PatientID", "PatientName", "StudyInstanceUID"))
    return tuple(
        "" if _NOBODY.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()
        for text in texts
    )


def _missing_slices(slices: Slices, positions: np.ndarray) -> str:
    """Describe the widest gap that is no mere change of the slices' thickness, if there is one."""
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    beside = np.pad(gaps, 1)
    steps = np.abs(np.diff([plane[0].order[-1] for plane in slices]))
    skips_numbers = (steps > steps.min()) & (gaps > _GAP * gaps.min())
    is_missing = skips_numbers | (gaps > _GAP * np.maximum(beside[:-2], beside[2:]))
    if not is_missing.any():
        return ""
    at = int((gaps * is_missing).argmax())
    return f"{_name(slices[at][0])} and {_name(slices[at + 1][0])} are {gaps[at]:.4g} mm apart"


def _check_alike(path: str, files: Sequence[DicomFile], frames: Sequence[Frame]) -> None:
    first = frames[0]
    seen: dict[tuple[str, ...], DicomFile] = {}
    for file in files:
        other = seen.setdefault(tuple(map(file.text, _COPY_TAGS)), file)
        if other is not file and file.text("SOPInstanceUID"):
            raise SourceError(f"{file.path} is a copy of {other.path}. Remove one of them.")
    for frame in frames:
        same_size = (frame.shape, frame.pixels.samples) == (first.shape, first.pixels.samples)
        if not same_size or np.abs(frame.steps - first.steps)[:, 1:].max() > _SAME_STEP_MM:
            raise SourceError(
                f"{_name(frame)} differs in size, spacing or direction from {_name(first)} in "
                f"{path}. Move the odd one out of the folder, or choose with --series TAG=VALUE."
            )


def _by_position(path: str, frames: Sequence[Frame]) -> Slices:
    normal = np.cross(frames[0].steps[:, 2], frames[0].steps[:, 1])
    depths = np.array([frame.position for frame in frames]) @ (normal / np.linalg.norm(normal))
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_PLACE_MM) + 1)
    slices = tuple(tuple(frames[at] for at in sorted(group)) for group in groups)
    fewest, most = min(slices, key=len), max(slices, key=len)
    if len(fewest) != len(most):
        raise SourceError(
            f"{path} has {len(most)} slices at the position of {_name(most[0])}, and "
            f"{len(fewest)} at that of {_name(fewest[0])}, so its volumes are uneven. Add the "
            "missing slices, or remove the repeated ones."
        )
    for tied in slices:
        if np.ptp([frame.position for frame in tied], axis=0).max() > ROUNDING_MM:
            raise SourceError(
                f"{_name(tied[0])} and {_name(tied[-1])} of {path} lie side by side in one plane. "
                "Choose one stack with --series TAG=VALUE, or put each in a folder of its own."
            )
    return slices


def _is_even(positions: np.ndarray, step: np.ndarray) -> bool:
    errors = positions - positions[0] - np.outer(range(len(positions)), step)
    length = float(np.linalg.norm(step))
    is_rounding = np.abs(errors).max() <= min(ROUNDING_MM, length / 5)
    return bool(is_rounding or np.linalg.norm(errors, axis=1).max() <= TOLERANCE * length)


def _evened(
    path: str, slices: Slices, positions: np.ndarray, rules: FieldRules
) -> tuple[np.ndarray, np.ndarray]:
    """Return an even step, and where among the slices each of its planes lies."""
    offsets = positions - positions[0]
    direction = offsets[-1] / np.linalg.norm(offsets[-1])
    depths = offsets @ direction
    gaps = np.diff(depths)
    is_straight = np.abs(offsets - np.outer(depths, direction)).max() <= ROUNDING_MM
    if not is_straight:
        raise SourceError(f"The slices of {path} do not lie along one line. Export it again.")
    if rules.slice_spacing is None:
        at = int(np.abs(gaps - np.median(gaps)).argmax())
        raise SourceError(
            f"{path} has uneven slices: {_name(slices[at][0])} and {_name(slices[at + 1][0])} are "
            f"{gaps[at]:.4g} mm apart, and most are {np.median(gaps):.4g} mm. Add the missing "
            "slices, or resample them with --spacing."
        )
    step = rules.slice_spacing or float(np.median(gaps))
    if step > 2 * np.median(gaps) and not rules.has_early_defaults:  # It would skip slices.
        step = float(np.median(gaps))
    planes = np.arange(int(depths[-1] / step + 1e-6) + 1) * step
    return direction * step, np.interp(planes, depths, np.arange(len(depths))).round(6)


def _is_reversed(slices: Slices) -> bool:
    """Return whether the slices descend by instance number (last in `order`), then by frame."""
    first, last = ((frame.order[-1], frame.number) for frame in (slices[0][0], slices[-1][0]))
    return first > last


def _name(frame: Frame) -> str:
    name = os.path.basename(frame.pixels.path)
    return f"frame {frame.number + 1} of {name}" if frame.pixels.frames > 1 else name


def _open(
    slices: Slices, places: tuple[float, ...], dtype: np.dtype, is_label: bool, _: Workspace
) -> Read:
    volumes = len(slices[0])
    opened = functools.lru_cache(maxsize=volumes)(Pixels.open)
    # A mosaic holds all of a volume's slices.
    decoded = functools.lru_cache(maxsize=volumes)(lambda pixels, number: opened(pixels)(number))

    @functools.lru_cache(maxsize=2)
    def original(at: int) -> np.ndarray:
        return np.concatenate([f.values(decoded(f.pixels, f.number)) for f in slices[at]])

    def plane(place: float) -> np.ndarray:
        before, share = int(place), place % 1
        if is_label or not share:
            return original(round(place))
        blend = original(before) * (1 - share) + original(before + 1) * share
        return blend if dtype.kind == "f" else np.rint(blend)

    def read(box: Box) -> Slab:
        out = np.empty((volumes * slices[0][0].pixels.samples, *box_shape(box)), dtype)
        for at, place in enumerate(places[box[0]]):
            out[:, at] = plane(place)[:, *box[1:]]
        return Slab(out)

    return read
