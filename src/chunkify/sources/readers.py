"""Which reader a file needs, and which files are not sources at all."""

import os
from dataclasses import dataclass, replace

from chunkify.sources.formats.dicom import inspect_dicom, is_dicom
from chunkify.sources.formats.itk import inspect_metaimage
from chunkify.sources.formats.nifti import inspect_nifti
from chunkify.sources.formats.nrrd import inspect_nrrd
from chunkify.sources.formats.numpy import inspect_numpy
from chunkify.sources.formats.raster import inspect_raster
from chunkify.sources.source import Source, blaming
from chunkify.sources.stamps import stamps_of

NRRD = (".seg.nrrd", ".nrrd", ".nhdr")
NIFTI = (".nii.gz", ".nii.bz2", ".nii")
NUMPY = (".npy", ".npz")
_METAIMAGE = (".mha", ".mhd")
_RASTERS = (
    *(".tif", ".tiff", ".gtiff", ".cog", ".vrt", ".jp2", ".j2k", ".png", ".jpg", ".jpeg", ".webp"),
    *(".bmp", ".gif", ".img", ".asc", ".nc", ".hgt", ".bil", ".bsq", ".bip", ".pgm", ".ppm"),
)
_SUFFIXES = (*NRRD, *NIFTI, *NUMPY, *_METAIMAGE, *_RASTERS)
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


def inspect(path: str, hints: Hints) -> Source:
    """Read and check a source's header. No voxel is read."""
    with blaming(path):
        stamps = stamps_of([path])  # First, so that a change while the header is read shows.
        source = _read_header(path, hints)
        others = (file for file in source.files if file != path)
        return replace(source, stamps=stamps + stamps_of(others))


def _read_header(path: str, hints: Hints) -> Source:
    name = path.lower()
    if name.endswith(NRRD):
        return inspect_nrrd(path)
    if name.endswith(NIFTI) or _is_nifti_pair(path):
        return inspect_nifti(path)
    if name.endswith(NUMPY):
        return inspect_numpy(path, hints.axes, hints.channel_axis, hints.array)
    if name.endswith(_METAIMAGE):
        return inspect_metaimage(path)
    if os.path.isdir(path) or (not name.endswith(_RASTERS) and is_dicom(path)):
        return inspect_dicom(path)
    return inspect_raster(path, hints.alpha)


def has_source_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_clutter(name: str) -> bool:
    """Whether a name is that of a hidden file, a sidecar or a note."""
    return name.startswith((".", "__MACOSX")) or name.lower().endswith(_SIDECARS)


def stem(name: str) -> str:
    """A file's name without its format's suffix. Other dots stay."""
    suffix = next((s for s in (*_SUFFIXES, ".dcm") if name.lower().endswith(s)), "")
    return name[: len(name) - len(suffix)]


def _is_nifti_pair(path: str) -> bool:
    """`.img` is also the suffix of ERDAS and ENVI rasters."""
    base, suffix = os.path.splitext(path)
    if suffix not in (".img", ".hdr") or not os.path.isfile(f"{base}.hdr"):
        return False
    with open(f"{base}.hdr", "rb") as file:
        return file.read(4) in [
            n.to_bytes(4, order) for n in (348, 540) for order in ("little", "big")
        ]
