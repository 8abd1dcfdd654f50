"""Decode one frame of a DICOM file, without reading its header again."""

import functools
import io
import math
import os
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.errors import missing_extra
from chunkify.files import access
from chunkify.files.temporary import needing_room
from chunkify.sources.failures import blaming, unreadable
from chunkify.sources.formats.dicom.files import PIXEL_KEYWORDS, DicomFile
from chunkify.sources.formats.itk import pixel_dtype, read_information
from chunkify.sources.simple_itk import simple_itk

_Decode = Callable[[int], np.ndarray]
"""From a frame's number to its `(rows, columns, samples)`."""

_RLE, _DEFLATED_FRAMES = "1.2.840.10008.1.2.5", "1.2.840.10008.1.2.8.1"
_JPEG_LS = ("1.2.840.10008.1.2.4.80", "1.2.840.10008.1.2.4.81")
_PACKBITS, _RLE_HEADER_BYTES = 32773, 64  # A segment of DICOM's RLE is in TIFF's PackBits.


@dataclass(frozen=True, eq=False)
class Pixels:
    """Where a file's frames are, and what pydicom must know to decode them."""

    path: str
    offset: int
    syntax: str
    options: dict[str, Any]
    dtype: np.dtype
    samples: int
    by_gdcm: bool = False
    """Whether GDCM decodes it, which also rescales. Otherwise its values are the stored ones."""

    @property
    def frames(self) -> int:
        return int(self.options["number_of_frames"])

    @property
    def shape(self) -> tuple[int, int]:
        return self.options["rows"], self.options["columns"]

    @property
    def memory(self) -> int:
        frames = self.frames if self.by_gdcm else 1
        return 2 * frames * math.prod(self.shape) * self.samples * self.dtype.itemsize

    @property
    def suits_gdcm(self) -> bool:
        """Whether GDCM can decode it. It lacks deflated frames, and JPEG-LS of few bits."""
        is_shallow = self.syntax in _JPEG_LS and self.options["bits_stored"] < 8
        return not is_shallow and self.syntax != _DEFLATED_FRAMES

    def open(self) -> _Decode:
        if self.by_gdcm:
            with blaming(self.path):
                return _decode_with_gdcm(self.path, (self.frames, *self.shape, -1)).__getitem__
        return self._decode

    def _decode(self, frame: int) -> np.ndarray:
        from pydicom.encaps import get_frame
        from pydicom.pixels import get_decoder
        from pydicom.uid import UID

        with blaming(self.path), self._file() as file:
            file.seek(self.offset)
            options = self.options
            is_bits = options["bits_allocated"] == 1
            if self.syntax == _DEFLATED_FRAMES or (is_bits and self.syntax == _RLE):
                return self._unpacked(get_frame(file, frame, number_of_frames=self.frames))
            decoder = get_decoder(UID(self.syntax))
            if decoder.is_native and is_bits:
                values = _read_bit_frame(file, frame, math.prod(self.shape))
            elif decoder.is_available and not _is_deep_jpeg(self.syntax, options):
                values = decoder.as_array(file, index=frame, **options)[0]
            elif self.suits_gdcm:
                values = self._decode_frame_with_gdcm(file, frame)
            else:
                need = f"{self.path} is JPEG-LS of fewer than 8 bits, which needs pyjpegls"
                raise missing_extra(need, "jpegls")
            return values.reshape(*self.shape, self.samples)

    def _unpacked(self, frame: bytes) -> np.ndarray:
        """Decode a deflated frame, or single bits in RLE. pydicom has neither."""
        if self.syntax == _RLE:
            import tifffile

            data = tifffile.TIFF.DECOMPRESSORS[_PACKBITS](frame[_RLE_HEADER_BYTES:])
        else:
            data = zlib.decompress(frame, -zlib.MAX_WBITS)
        count = math.prod(self.shape) * self.samples
        values = np.frombuffer(data, self.dtype.newbyteorder("<"))
        if self.options["bits_allocated"] == 1 and len(values) < count:
            values = np.unpackbits(values, bitorder="little")
        return values[:count].reshape(*self.shape, self.samples)

    def _file(self) -> Any:
        from pydicom.uid import DeflatedExplicitVRLittleEndian

        if self.syntax == DeflatedExplicitVRLittleEndian:
            return io.BytesIO(_inflated(self))
        return access.open_file(self.path)

    def _decode_frame_with_gdcm(self, file: Any, frame: int) -> np.ndarray:
        """Decode a frame via a file, which SimpleITK needs. pydicom lacks most JPEG decoders."""
        import pydicom
        from pydicom.encaps import encapsulate, get_frame

        alone = pydicom.Dataset()
        alone.file_meta = pydicom.dataset.FileMetaDataset()
        alone.file_meta.TransferSyntaxUID = pydicom.uid.UID(self.syntax)
        alone.SOPClassUID, alone.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1"
        for name, value in self.options.items():
            if name not in ("number_of_frames", "pixel_keyword", "pixel_vr", "extended_offsets"):
                setattr(alone, name.title().replace("_", ""), value)
        alone.HighBit = alone.BitsStored - 1
        if alone.PhotometricInterpretation == "MONOCHROME1":  # It would invert those.
            alone.PhotometricInterpretation = "MONOCHROME2"
        alone.PixelData = encapsulate([get_frame(file, frame, number_of_frames=self.frames)])
        with needing_room(), tempfile.TemporaryDirectory() as folder:
            alone.save_as(path := os.path.join(folder, "frame.dcm"), enforce_file_format=True)
            return _decode_with_gdcm(path, (-1,))


def stored_pixels(file: DicomFile) -> Pixels:
    from pydicom.pixels import as_pixel_options
    from pydicom.uid import DeflatedExplicitVRLittleEndian, ImplicitVRLittleEndian

    tags = file.tags
    keyword = next((keyword for keyword in PIXEL_KEYWORDS if keyword in tags), None)
    if keyword is None:
        raise unreadable(file.path, "it is truncated, or it has no pixels")
    syntax = tags.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian).value
    element = tags.get_item(keyword, keep_deferred=True)
    offset = getattr(element, "value_tell", None) or element.file_tell
    options = {name: _plain(value) for name, value in as_pixel_options(tags).items()}
    options |= {"pixel_keyword": keyword, "pixel_vr": _plain(element.VR)}
    kind = "f" if keyword != "PixelData" else "ui"[tags.PixelRepresentation]
    dtype = np.dtype(f"{kind}{max(1, options['bits_allocated'] // 8)}")
    samples = int(tags.get("SamplesPerPixel", 1))
    is_deflated = syntax == DeflatedExplicitVRLittleEndian
    pixels = Pixels(file.path, 0 if is_deflated else offset, str(syntax), options, dtype, samples)
    if syntax != _DEFLATED_FRAMES and not syntax.is_compressed and not is_deflated:
        share = 2 / 3 if options.get("photometric_interpretation") == "YBR_FULL_422" else 1
        bits = pixels.frames * math.prod(pixels.shape) * samples * options["bits_allocated"]
        if offset + int(bits * share) // 8 > access.size(file.path):
            raise unreadable(file.path, "it is truncated")
    return pixels


def as_gdcm_gives(stored: Pixels, reader: Any) -> Pixels:
    """Describe the pixels as GDCM decodes them. `reader` has read the file's header."""
    samples = reader.GetNumberOfComponents()
    return replace(stored, dtype=pixel_dtype(reader), samples=samples, by_gdcm=True)


def _decode_with_gdcm(path: str, shape: tuple[int, ...]) -> np.ndarray:
    with access.on_disk(path) as local:
        image = read_information(local, "GDCMImageIO").Execute()
    return np.reshape(simple_itk().GetArrayFromImage(image), shape)


def _read_bit_frame(file: Any, frame: int, count: int) -> np.ndarray:
    """Unpack a 1-bit frame. Frames have no padding, so one may begin within a byte."""
    first, skipped = divmod(frame * count, 8)
    file.seek(first, os.SEEK_CUR)
    packed = np.frombuffer(file.read((skipped + count + 7) // 8), np.uint8)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + count]


def _is_deep_jpeg(syntax: str, options: dict[str, Any]) -> bool:
    """Return whether this is JPEG Extended above 8 bits, which Pillow accepts but cannot decode."""
    from pydicom.uid import JPEGExtended12Bit

    return bool(syntax == JPEGExtended12Bit and options["bits_stored"] > 8)


@functools.lru_cache(maxsize=1)
def _inflated(pixels: Pixels) -> bytes:
    import pydicom

    with access.open_file(pixels.path) as file:
        return bytes(pydicom.dcmread(file)[pixels.options["pixel_keyword"]].value)


def _plain(value: Any) -> Any:
    """Convert pydicom's subclasses of int and str to the plain types."""
    if isinstance(value, str):
        return str(getattr(value, "value", value))
    return int(value) if isinstance(value, int) else value
