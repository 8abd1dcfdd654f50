"""Find DICOM files, read their tags, and choose among their series. No patient tag is stored."""

import fnmatch
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from chunkify.errors import UsageError, suggestion
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.sources.failures import blaming
from chunkify.spec.values import Condition

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_DEFERRED_BYTES = 64  # Longer values, such as the pixels, are read only when they are used.
_SEG_CLASSES = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")
_RTSTRUCT_CLASS = "1.2.840.10008.5.1.4.1.1.481.3"
_UIH_TILES = 0x0065, 0x51, "Image Private Header"
_NEVER_IMAGES = ("DICOMDIR", "DIRFILE")


@dataclass(frozen=True, eq=False)
class DicomFile:
    path: str
    tags: Any
    """A pydicom dataset."""

    @property
    def series(self) -> str:
        return self.text("SeriesInstanceUID")

    @property
    def has_segments(self) -> bool:
        return self.text("SOPClassUID") in _SEG_CLASSES

    @property
    def has_contours(self) -> bool:
        return self.text("SOPClassUID") == _RTSTRUCT_CLASS

    @property
    def is_label(self) -> bool:
        return self.has_segments or self.has_contours

    @property
    def is_image(self) -> bool:
        """Whether it is an image. One cut off before its pixels counts, so it is not skipped."""
        from pydicom.uid import UID

        names_image = "Image Storage" in UID(self.text("SOPClassUID")).name
        has_pixels = any(keyword in self.tags for keyword in PIXEL_KEYWORDS)
        is_cut = not self.text("SOPClassUID") and not self.tags.file_meta.get("TransferSyntaxUID")
        return (has_pixels or names_image or is_cut) and not self.is_label

    @property
    def is_localiser(self) -> bool:
        return "LOCALIZER" in self.text("ImageType").upper()

    @functools.cached_property
    def tiles(self) -> Sequence[Any]:
        """The tags of each slice, if it is a mosaic from United Imaging."""
        from pydicom.values import convert_SQ

        try:
            value = self.tags.get_private_item(*_UIH_TILES).value
        except KeyError:
            return ()
        items = convert_SQ(value, True, True) if isinstance(value, bytes) else value or ()
        return items if all("ImagePositionPatient" in item for item in items) else ()

    def text(self, keyword: str) -> str:
        value = self.tags.get(keyword)
        if value is None and keyword == "SOPClassUID":
            value = self.tags.file_meta.get("MediaStorageSOPClassUID")
        if value is None:
            return ""
        is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
        return "\\".join(map(str, value)) if is_list else str(value).strip()

    def describe(self) -> str:
        words = (self.text(name) for name in ("SeriesNumber", "Modality", "SeriesDescription"))
        return " ".join(filter(None, words)) or os.path.basename(self.path)

    def matches(self, conditions: Sequence[Condition]) -> bool:
        """Test the tags. Conditions on one tag are alternatives; values take `*` and any case."""
        wanted: dict[str, list[str]] = {}
        for condition in conditions:
            pattern = condition.value.lower().replace("[", "[[]")
            wanted.setdefault(_keyword(condition.tag), []).append(pattern)
        return all(
            any(fnmatch.fnmatchcase(self.text(keyword).lower(), value) for value in values)
            for keyword, values in wanted.items()
        )


def is_dicom(path: str) -> bool:
    name = os.path.basename(path)
    if name.startswith(".") or name.upper() in _NEVER_IMAGES or not access.is_file(path):
        return False
    if access.is_special(path):
        return False
    if name.lower().endswith((".dcm", ".dicom", ".ima")):
        return True
    try:
        return access.read_start(path, 132)[128:] == b"DICM"
    except (FileNotFoundError, PermissionError):
        return False


def read_file(path: str) -> DicomFile:
    import pydicom

    # Scanners break the standard's rules for text all the time, and none of it matters here.
    warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")
    with blaming(path):
        if access.is_plain(path):
            return DicomFile(path, pydicom.dcmread(path, defer_size=_DEFERRED_BYTES, force=True))
        stream: Any = _Reopening(path)
        tags = pydicom.dcmread(stream, defer_size=_DEFERRED_BYTES, force=True)
        stream.release()
        return DicomFile(path, tags)


class _Reopening:
    """A stream that pydicom keeps for deferred values. It holds nothing until they are read."""

    def __init__(self, path: str) -> None:
        self._path = path

    @functools.cached_property
    def _file(self) -> Any:
        return access.open_file(self._path)

    def release(self) -> None:
        vars(self).pop("_file").close()

    def read(self, count: int = -1) -> bytes:
        return self._file.read(count)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


def files_in(folder: str) -> list[DicomFile]:
    paths = (join(folder, name) for name in sorted(access.listing(folder)))
    return [read_file(path) for path in paths if is_dicom(path)]


def files_below(folder: str) -> Iterator[DicomFile]:
    """Yield the DICOM files in a folder's subfolders, at any depth."""
    for name, is_folder in sorted(access.listing(folder).items()):
        path = join(folder, name)
        if is_folder and not name.startswith((".", "__MACOSX")) and not access.leads_back(path):
            yield from files_in(path)
            yield from files_below(path)


def _keyword(name: str) -> str:
    from pydicom.datadict import keyword_dict

    if name in keyword_dict:
        return name
    for keyword in keyword_dict:
        if keyword.lower() == name.lower():
            return keyword
    raise UsageError(
        f"--series names {name!r}, which is no DICOM tag. {suggestion(name, keyword_dict)}"
    )
