"""The table of formats, which says what reads a file, and which files are not sources at all."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from chunkify.errors import SourceError
from chunkify.sources.formats.dicom import inspect_dicom, is_dicom
from chunkify.sources.formats.itk import inspect_metaimage
from chunkify.sources.formats.nifti import inspect_nifti
from chunkify.sources.formats.nrrd import inspect_nrrd
from chunkify.sources.formats.numpy import inspect_numpy
from chunkify.sources.formats.raster import inspect_raster
from chunkify.sources.place import Place, PlaceKind
from chunkify.sources.source import Source, blaming
from chunkify.sources.stamps import stamps_of

_RASTERS = (
    *(".tif", ".tiff", ".gtiff", ".cog", ".vrt", ".jp2", ".j2k", ".png", ".jpg", ".jpeg", ".webp"),
    *(".bmp", ".gif", ".img", ".asc", ".nc", ".hgt", ".bil", ".bsq", ".bip", ".pgm", ".ppm"),
)
_SIDECARS = (
    *(".xml", ".ovr", ".msk", ".aux", ".prj", ".wld", ".tfw", ".tifw", ".pgw", ".jgw", ".j2w"),
    *(".raw", ".raw.gz", ".raw.bz2", ".zraw", ".hdr", ".rpb", ".imd", ".qml", ".dbf", ".cpg"),
    *(
        ".json",
        ".bval",
        ".bvec",
        ".txt",
        ".md",
        ".csv",
        ".tsv",
        ".toml",
        "thumbs.db",
        "desktop.ini",
    ),
)


@dataclass(frozen=True)
class Hints:
    """What the user said about things that a file does not."""

    axes: int | None = None
    channel_axis: int | None = None
    array: str | None = None
    alpha: str | None = None


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    """Those by which a search of a folder takes a file for a source, the longest first."""
    read_header: Callable[[str, Hints], Source]
    recognises: Callable[[str], bool] = lambda path: False
    """Whether a file with another suffix is of this format."""
    places: tuple[PlaceKind, ...] = (PlaceKind.PATH,)


def _is_dicom_source(path: str) -> bool:
    return os.path.isdir(path) or (not path.lower().endswith(_RASTERS) and is_dicom(path))


def _is_nifti_pair(path: str) -> bool:
    """`.img` is also the suffix of ERDAS and ENVI rasters."""
    base, suffix = os.path.splitext(path)
    if suffix not in (".img", ".hdr") or not os.path.isfile(f"{base}.hdr"):
        return False
    with open(f"{base}.hdr", "rb") as file:
        return file.read(4) in [
            n.to_bytes(4, order) for n in (348, 540) for order in ("little", "big")
        ]


FORMATS = (
    Format((".seg.nrrd", ".nrrd", ".nhdr"), lambda path, _: inspect_nrrd(path)),
    Format((".nii.gz", ".nii.bz2", ".nii"), lambda path, _: inspect_nifti(path), _is_nifti_pair),
    Format(
        (".npy", ".npz"),
        lambda path, hints: inspect_numpy(path, hints.axes, hints.channel_axis, hints.array),
    ),
    Format((".mha", ".mhd"), lambda path, _: inspect_metaimage(path)),
    Format((), lambda path, _: inspect_dicom(path), _is_dicom_source),
    Format(_RASTERS, lambda path, hints: inspect_raster(path, hints.alpha), lambda path: True),
)
"""The first that takes a file reads it. GDAL is last, and tries all that is left."""
_SUFFIXES = tuple(suffix for own in FORMATS for suffix in own.suffixes)


def inspect(place: Place, hints: Hints) -> Source:
    """Read and check a source's header. No voxel is read."""
    candidates = [own for own in FORMATS if place.kind in own.places]
    if not candidates:
        raise SourceError(f"{place} is {place.kind.value}. Save it as a file, and convert that.")
    path = place.location
    with blaming(path):
        stamps = stamps_of([path])  # First, so that a change while the header is read shows.
        chosen = next(
            own for own in candidates if path.lower().endswith(own.suffixes) or own.recognises(path)
        )
        source = chosen.read_header(path, hints)
        others = (file for file in source.files if file != path)
        return replace(source, stamps=stamps + stamps_of(others))


def has_source_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_clutter(name: str) -> bool:
    """Whether a name is that of a hidden file, a sidecar or a note."""
    return name.startswith((".", "__MACOSX")) or name.lower().endswith(_SIDECARS)


def stem(name: str) -> str:
    """A file's name without its format's suffix. Other dots stay."""
    suffix = next((s for s in (*_SUFFIXES, ".dcm") if name.lower().endswith(s)), "")
    return name[: len(name) - len(suffix)]
