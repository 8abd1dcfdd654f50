"""The table of formats, which says what reads a file, and which files are not sources at all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.urls import is_http
from chunkify.sources.failures import blaming
from chunkify.sources.formats.blosc import inspect_b2nd
from chunkify.sources.formats.dicom.files import is_dicom
from chunkify.sources.formats.dicom.folders import inspect_dicom
from chunkify.sources.formats.hdf5 import inspect_hdf5, is_hdf5
from chunkify.sources.formats.itk import inspect_metaimage
from chunkify.sources.formats.mrc import inspect_mrc
from chunkify.sources.formats.netcdf import inspect_netcdf, is_classic_netcdf
from chunkify.sources.formats.nifti import inspect_nifti, pair_of
from chunkify.sources.formats.nrrd import inspect_nrrd
from chunkify.sources.formats.numpy import inspect_in_memory, inspect_npy, inspect_npz
from chunkify.sources.formats.pictures import upright
from chunkify.sources.formats.raster import inspect_raster
from chunkify.sources.formats.tiff import inspect_tiff
from chunkify.sources.formats.vectors import VECTOR_SUFFIXES, inspect_vectors, is_vectors
from chunkify.sources.formats.zarr import inspect_zarr, is_zarr
from chunkify.sources.ops.dates import channels_as_dates
from chunkify.sources.source import Content, MultiCase, Source, given_options
from chunkify.sources.stamps import stamps_of
from chunkify.spec.rules import FieldRules

_TIFFS = (".tif", ".tiff", ".btf", ".gtiff", ".cog", ".lsm")
_RASTERS = (
    *(".vrt", ".jp2", ".j2k", ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".img", ".asc"),
    *(".hgt", ".bil", ".bsq", ".bip", ".pgm", ".ppm", ".pbm", ".pnm"),
)
_MRC = (".mrc.gz", ".mrc.bz2", ".map.gz", ".mrc", ".mrcs", ".rec")
READER_OPTIONS = ("array", "channel_axis", "case_axis", "time_axis", "series", "alpha", "burn")
_AXES = ("channel_axis", "case_axis", "time_axis")
_SIDECARS = (
    *(".xml", ".ovr", ".msk", ".aux", ".prj", ".wld", ".tfw", ".tifw", ".pgw", ".jgw", ".j2w"),
    *(".hdr.gz", ".raw", ".raw.gz", ".raw.bz2", ".zraw", ".hdr", ".rpb", ".imd", ".qml"),
    *(".dbf", ".shx", ".qix", ".cpg", ".json", ".bval", ".bvec"),
    *(".txt", ".md", ".csv", ".tsv", ".toml", "thumbs.db", "desktop.ini"),
)


@dataclass(frozen=True)
class _Format:
    suffixes: tuple[str, ...]
    """The suffixes that mark a file as a source when a folder is searched, the longest first."""
    read_header: Callable[[str, FieldRules], Content]
    recognises: Callable[[str], bool] = lambda path: False
    """Whether a file with another suffix is of this format."""
    takes: tuple[str, ...] = ()
    """The options that this reader supports."""


def _is_dicom_source(path: str) -> bool:
    return access.is_folder(path) or is_dicom(path)


def _is_tiff(path: str) -> bool:
    return access.read_start(path, 4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _is_mrc(path: str) -> bool:
    return access.read_start(path, 212)[208:] == b"MAP "


def _inspect_unknown(path: str, rules: FieldRules) -> Source:
    """Try GDAL, which knows many more formats than have a suffix here."""
    from rasterio.errors import RasterioIOError

    try:
        return inspect_raster(path, rules)
    except RasterioIOError as error:
        if "not recognized" not in str(error):
            raise
        raise SourceError(
            f"{path} is in a format that chunkify does not support. Save it as NIfTI, NRRD, "
            "OME-TIFF, GeoTIFF, HDF5 or .npy, or pass its array to chunkify.convert."
        ) from None


_NIFTI = _Format((".nii.gz", ".nii.bz2", ".nii"), lambda path, _: inspect_nifti(path))
_VECTORS = _Format(VECTOR_SUFFIXES, inspect_vectors, takes=("array", "burn"))
FORMATS = (
    _Format((".ome.zarr", ".zarr"), inspect_zarr, is_zarr, ("array", *_AXES)),
    _Format((".seg.nrrd", ".nrrd", ".nhdr"), inspect_nrrd),
    _NIFTI,
    _Format((".npy",), inspect_npy, takes=_AXES),
    _Format((".npz",), inspect_npz, takes=("array", *_AXES)),
    _Format((".b2nd",), inspect_b2nd, takes=_AXES),
    _Format((".mha", ".mhd"), lambda path, _: inspect_metaimage(path)),
    _Format((), inspect_dicom, _is_dicom_source, ("series",)),
    _Format(_TIFFS, inspect_tiff, _is_tiff, ("array", "alpha", *_AXES)),
    _Format((".nc", ".nc4"), inspect_netcdf, is_classic_netcdf, ("array", *_AXES)),
    _Format((".h5", ".hdf5", ".he5"), inspect_hdf5, is_hdf5, ("array", *_AXES)),
    _Format(_MRC, inspect_mrc, _is_mrc, _AXES),
    _Format(_RASTERS, inspect_raster, takes=("alpha",)),
    _Format((), _inspect_unknown, lambda path: True, ("alpha",)),
)
"""A file's suffix chooses its format. Failing that, the first that recognises it is used."""
_SUFFIXES = (*(suffix for entry in FORMATS for suffix in entry.suffixes), ".img.gz")


def inspect(path: str, rules: FieldRules) -> Content:
    """Read and check a file's header. No voxel is read."""
    access.check_not_special(path)
    access.check_not_in_other_archive(path)
    with blaming(path):
        # Stamp first, to notice a change while the header is read. Zarr on the web is a folder,
        # which a web server cannot report.
        stamps = () if _is_zarr_on_the_web(path) else stamps_of([path])
        chosen = _format_of(path, rules)
        content = chosen.read_header(path, rules)
        stamps += content.origin.stamps
        stamped = {path, *(stamp.path for stamp in stamps)}
        stamps += stamps_of(file for file in content.origin.files if file not in stamped)
    if isinstance(content, Source) and rules.turns_pictures and content.origin.orientation != 1:
        content = upright(content)
    takes = (*chosen.takes, "time_axis")
    if rules.time_axis is not None:
        content = _with_dates(content, rules.time_axis, "time_axis" in chosen.takes)
    ignored = given_options(rules, (name for name in READER_OPTIONS if name not in takes))
    return content.noting(stamps=stamps, ignored=content.origin.ignored + ignored)


def _with_dates(content: Content, axis: int | str, is_array: bool) -> Content:
    """Take a volume's fourth axis for dates; and a raster's bands, if `--time-axis` says so."""
    if isinstance(content, MultiCase) and not is_array:
        members = {name: _with_dates(one, axis, is_array) for name, one in content.members.items()}
        return replace(content, members=members)  # type: ignore[arg-type]
    if not isinstance(content, Source) or content.dates or len(content.bands) == 1:
        return content
    is_meant = axis in ("band", 0) if content.grid.kind == "raster" else not is_array
    return channels_as_dates(content) if is_meant else content


def inspect_array(name: str, array: Any, rules: FieldRules) -> Content:
    with blaming(name):
        content = inspect_in_memory(name, array, rules)
    unsupported = (option for option in READER_OPTIONS if option not in _AXES)
    return content.noting(ignored=given_options(rules, unsupported))


def _is_zarr_on_the_web(path: str) -> bool:
    return is_http(path) and is_zarr(path)


def _format_of(path: str, rules: FieldRules) -> _Format:
    if pair_of(path):
        return _NIFTI
    if is_vectors(path, rules):
        return _VECTORS
    if access.is_folder(path):  # Whatever its name.
        return next(entry for entry in FORMATS if entry.recognises(path))
    by_suffix = (entry for entry in FORMATS if path.lower().endswith(entry.suffixes))
    return next(by_suffix, None) or next(entry for entry in FORMATS if entry.recognises(path))


def has_source_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_clutter(name: str) -> bool:
    """Return whether a name is that of a hidden file, a sidecar or a note."""
    return name.startswith((".", "__MACOSX")) or name.lower().endswith(_SIDECARS)


def stem(name: str) -> str:
    """Return a file's name without its format's suffix. Other dots stay."""
    known = (*_SUFFIXES, *VECTOR_SUFFIXES, ".dcm")
    suffix = next((suffix for suffix in known if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]
