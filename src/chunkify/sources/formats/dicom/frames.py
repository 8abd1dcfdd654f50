"""The slices in a DICOM file: where each lies, what its values mean, and when it was taken."""

import functools
import math
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.geometry.boxes import box_shape
from chunkify.sources.failures import blaming
from chunkify.sources.formats.dicom.files import DicomFile
from chunkify.sources.formats.dicom.pixels import Pixels, as_gdcm_gives, stored_pixels
from chunkify.sources.formats.itk import read_information

_ORDER_TAGS = (
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "FrameReferenceTime"),
    *("NominalCardiacTriggerDelayTime", "TriggerTime"),
    *("EffectiveEchoTime", "EchoNumbers", "EchoTime"),
    *("AcquisitionNumber", "AcquisitionDate", "AcquisitionTime", "DiffusionBValue"),
    "InstanceNumber",
)
"""What tells apart the slices at one position, the most significant first."""
_VOLUME_TAGS = (
    *("ImageType", "FrameType", "ComplexImageComponent", "InversionTime", "InversionTimes"),
    *("FlipAngle", "DiffusionBValue", "DiffusionGradientOrientation", "EchoNumbers", "EchoTime"),
    *("EffectiveEchoTime", "TemporalPositionIndex", "TemporalPositionIdentifier"),
)
"""What may be the same in all slices of one volume, and differ between a series' volumes."""
_WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"
_SIEMENS_PROTOCOL = 0x0029, 0x1020
_SIEMENS_AXES = ("Sag", "Cor", "Tra")


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: Pixels
    number: int
    position: np.ndarray
    """The world position of its first pixel."""
    steps: np.ndarray
    """As columns: to the next slice (a guess), to the next row, and to the next value."""
    order: tuple[float, ...]
    dimensions: tuple[int, ...]
    """Its index along each dimension of an enhanced file."""
    identity: tuple[str, ...]
    tile: tuple[slice, slice] | None = None
    """Its part of a mosaic."""
    slope: float = 1.0
    intercept: float = 0.0
    table: np.ndarray | None = None
    """A modality LUT, for stored values from `-intercept` on."""

    def with_white_highest(self) -> "Frame":
        """Invert MONOCHROME1, as GDCM has already done for the frames that it decodes."""
        options = self.pixels.options
        if self.pixels.by_gdcm or options.get("photometric_interpretation") != "MONOCHROME1":
            return self
        if self.table is not None:
            return replace(self, table=self.table.max() - self.table)
        white = 2 ** options["bits_stored"] - 1 if self.pixels.dtype.kind == "u" else -1
        return replace(self, slope=-self.slope, intercept=self.intercept + self.slope * white)

    @property
    def shape(self) -> tuple[int, ...]:
        return box_shape(self.tile) if self.tile else self.pixels.shape

    @property
    def dtype(self) -> np.dtype:
        """The smallest integer type that holds every possible value, or float64, as in GDCM."""
        stored = self.pixels.dtype
        if self.table is not None:
            return self.table.dtype
        if (self.slope, self.intercept) == (1, 0):
            return stored
        if stored.kind == "f" or not (self.slope.is_integer() and self.intercept.is_integer()):
            return np.dtype(np.float64)
        count = 2 ** self.pixels.options["bits_stored"]
        low = -count // 2 if stored.kind == "i" else 0
        ends = [int(n * self.slope + self.intercept) for n in (low, low + count - 1)]
        for name in ("u1", "i1", "u2", "i2", "u4", "i4"):
            if np.iinfo(name).min <= min(ends) and max(ends) <= np.iinfo(name).max:
                return np.dtype(name)
        return np.dtype(np.float64)

    def values(self, decoded: np.ndarray) -> np.ndarray:
        """Return `(samples, rows, columns)` values from the frame as `pixels` decoded it."""
        values = np.moveaxis(decoded[self.tile or ...], -1, 0)
        if self.table is not None:
            return self.table.take(values.astype(np.int64) + int(self.intercept), mode="clip")
        if (self.slope, self.intercept) == (1, 0):
            return values
        return values.astype(np.float64) * self.slope + self.intercept


def frames_of(file: DicomFile) -> list[Frame]:
    with blaming(file.path):
        if file.text("SOPClassUID") == _WHOLE_SLIDE or "TotalPixelMatrixRows" in file.tags:
            raise SourceError(
                f"{file.path} is a whole-slide image, whose frames are tiles and not slices. Save "
                "the level that you need as a tiled TIFF, as with `vips tiffsave`."
            )
        tags, pixels = file.tags, stored_pixels(file)
        has_groups = "PerFrameFunctionalGroupsSequence" in tags
        if has_groups and first_tag(groups_of(file, 0), "ImagePositionPatient"):
            return [_from_tags(pixels, n, groups_of(file, n)) for n in range(pixels.frames)]
        if "DoseGridScaling" in tags:
            return list(_dose(file, pixels))
        if file.tiles:
            return list(_united_imaging_mosaic(file, pixels))
        if "MOSAIC" in file.text("ImageType").upper():
            return list(_siemens_mosaic(file, pixels))
        return list(_ordinary(file, pixels))


def groups_of(file: DicomFile, number: int) -> list[Any]:
    """Return the datasets that may hold a frame's tags, the most particular first."""
    tags = file.tags
    per_frame = tags.get("PerFrameFunctionalGroupsSequence") or ()
    items = [*per_frame[number : number + 1], *(tags.get("SharedFunctionalGroupsSequence") or ())]
    groups = (element for item in items for element in item if not element.is_private)
    return [*(group.value[0] for group in groups if group.VR == "SQ" and group.value), tags]


def first_tag(groups: list[Any], keyword: str) -> Any:
    values = (group[keyword].value for group in groups if keyword in group)
    return next((value for value in values if value is not None and value != ""), None)


def _from_tags(pixels: Pixels, number: int, groups: list[Any]) -> Frame:
    """Make a frame with the position and the scaling that its tags give."""
    return _scaled(_placed(pixels, number, groups), groups)


def _dose(file: DicomFile, pixels: Pixels) -> Iterator[Frame]:
    frame = replace(_placed(pixels, 0, [file.tags]), slope=float(file.tags.DoseGridScaling))
    offsets = np.array(file.tags.get("GridFrameOffsetVector") or 0, float, ndmin=1)
    if len(offsets) != pixels.frames:
        raise ValueError(f"it has {pixels.frames} frames, and {len(offsets)} offsets for them")
    normal = frame.steps[:, 0] / np.linalg.norm(frame.steps[:, 0])
    for number, offset in enumerate(offsets - offsets[0]):  # They may also be absolute.
        yield replace(frame, number=number, position=frame.position + offset * normal)


def _siemens_mosaic(file: DicomFile, pixels: Pixels) -> Iterator[Frame]:
    """Yield the slices tiled in a Siemens mosaic. Its position tag is the whole picture's."""
    frame = _from_tags(pixels, 0, [file.tags])
    count, normal = _from_image_header(file) or _from_protocol(file)
    if not count or normal is None:
        raise SourceError(
            f"{file.path} is a Siemens mosaic without the private tags that place its slices. "
            "Export it again, and keep those when you anonymise it."
        )
    across = math.ceil(math.sqrt(count))
    size = np.array(pixels.shape) // across
    corner = frame.position + frame.steps[:, 1:] @ ((pixels.shape - size) / 2)
    step = frame.steps[:, 0] * np.sign(frame.steps[:, 0] @ normal)
    for number in range(count):
        yield replace(frame, position=corner + number * step, tile=_tile(size, number, across))


def _united_imaging_mosaic(file: DicomFile, pixels: Pixels) -> Iterator[Frame]:
    """Yield the slices of United Imaging's mosaic, which has as few rows as it can."""
    across = math.ceil(math.sqrt(len(file.tiles)))
    size = np.array(pixels.shape) // (math.ceil(len(file.tiles) / across), across)
    for number, item in enumerate(file.tiles):
        frame = _from_tags(pixels, 0, [item, file.tags])
        yield replace(frame, tile=_tile(size, number, across))


def _tile(size: np.ndarray, number: int, across: int) -> tuple[slice, slice]:
    top, left = (size * divmod(number, across)).tolist()
    return slice(top, top + int(size[0])), slice(left, left + int(size[1]))


def _from_image_header(file: DicomFile) -> tuple[int, Any] | None:
    """Read a mosaic's number of slices, and their normal, from Siemens's image header."""
    warnings.filterwarnings("ignore", "The DICOM readers are highly experimental")
    from nibabel.nicom import csareader

    header = csareader.get_csa_header(file.tags)
    return (csareader.get_n_mosaic(header), csareader.get_slice_normal(header)) if header else None


def _from_protocol(file: DicomFile) -> tuple[int, Any]:
    """Read a mosaic's number of slices, and their normal, from the scanner's settings.

    Anonymisers often keep these. A setting that is 0 is left out of them.
    """
    text = (
        bytes(file.tags[_SIEMENS_PROTOCOL].value or b"") if _SIEMENS_PROTOCOL in file.tags else b""
    )

    def setting(name: str) -> float:
        found = re.search(rb"\nsSliceArray\.%s\s*=\s*(\S+)" % re.escape(name).encode(), text)
        value = found[1].decode() if found else "0"
        return float.fromhex(value) if value.startswith("0x") else float(value)

    normal = np.array([setting(f"asSlice[0].sNormal.d{axis}") for axis in _SIEMENS_AXES])
    is_reversed = setting(f"ucImageNumb{_SIEMENS_AXES[np.abs(normal).argmax()]}")
    return int(setting("lSize")) if normal.any() else 0, -normal if is_reversed else normal


def _ordinary(file: DicomFile, stored: Pixels) -> Iterator[Frame]:
    """Yield frames by GDCM, which knows each image kind's geometry and decodes most correctly."""
    from pydicom.uid import RLELossless

    if not stored.suits_gdcm and "ImagePositionPatient" in file.tags and stored.frames == 1:
        yield _from_tags(stored, 0, [file.tags])
        return
    tags = file.tags
    with access.on_disk(file.path) as local:
        reader = read_information(local, "GDCMImageIO")
    steps = (np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing())[:, ::-1]
    frame = Frame(stored, 0, np.array(reader.GetOrigin()), steps, *_sorting_keys([tags]))
    is_deep_colour = stored.samples > 1 and stored.dtype.itemsize > 1
    is_scrambled = is_deep_colour and stored.syntax == RLELossless
    if "ModalityLUTSequence" in tags or is_scrambled or not stored.suits_gdcm:
        frame = _scaled(frame, [tags])
    else:
        frame = replace(frame, pixels=as_gdcm_gives(stored, reader))
    for number in range(stored.frames):
        yield replace(frame, number=number, position=frame.position + number * steps[:, 0])


def _placed(pixels: Pixels, number: int, groups: list[Any]) -> Frame:
    tag = functools.partial(first_tag, groups)
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        if tag(keyword) is None:
            raise ValueError(f"its frame {number + 1} has no {keyword}")
    along_row, along_column = np.array(tag("ImageOrientationPatient"), float).reshape(2, 3)
    thickness = abs(float(tag("SpacingBetweenSlices") or tag("SliceThickness") or 1))
    directions = np.stack([np.cross(along_row, along_column), along_column, along_row], axis=1)
    spacing = [thickness, *map(float, tag("PixelSpacing"))]
    steps = directions / np.linalg.norm(directions, axis=0) * spacing
    position = np.array(tag("ImagePositionPatient"), float)
    return Frame(pixels, number, position, steps, *_sorting_keys(groups))


def _scaled(frame: Frame, groups: list[Any]) -> Frame:
    from pydicom.pixels import apply_modality_lut

    for group in groups:
        if group.get("ModalityLUTSequence"):
            count, first, _ = group.ModalityLUTSequence[0].LUTDescriptor
            table = apply_modality_lut(np.arange(first, first + (count or 1 << 16)), group)
            return replace(frame, table=table, intercept=-float(first))
    slope, intercept = (first_tag(groups, name) for name in ("RescaleSlope", "RescaleIntercept"))
    return replace(frame, slope=float(slope or 1), intercept=float(intercept or 0))


def _sorting_keys(groups: list[Any]) -> tuple[tuple[float, ...], tuple[int, ...], tuple[str, ...]]:
    """Return a frame's `order`, `dimensions` and `identity`."""

    def number(keyword: str) -> float:
        try:
            return float(first_tag(groups, keyword))
        except (TypeError, ValueError):
            return 0.0

    dimensions = tuple(np.ravel(first_tag(groups, "DimensionIndexValues") or ()).tolist())
    identity = tuple(sys.intern(str(first_tag(groups, keyword))) for keyword in _VOLUME_TAGS)
    return tuple(map(number, _ORDER_TAGS)), dimensions, identity
