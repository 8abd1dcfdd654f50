"""TIFF stacks: plain pages, ImageJ's and OME's. One page is a raster like any other."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.geometry.boxes import Box, Shape, box_shape
from chunkify.sources.failures import unreadable
from chunkify.sources.formats.arrays import chosen_names, source_of_arrays
from chunkify.sources.formats.axes import ArrayHeader
from chunkify.sources.formats.payload import Payload, check_room, open_values
from chunkify.sources.formats.pictures import picture_grid
from chunkify.sources.formats.raster import opened_raster, raster_source
from chunkify.sources.formats.tiff_metadata import axis_letters, spacing_and_names, spacing_beside
from chunkify.sources.gdal import gdal_name, gdal_settings, reading
from chunkify.sources.source import MultiCase, Source, Workspace, given_options
from chunkify.spec.rules import FieldRules

_BIG_TIFF = 43
_TRUNCATED = "it is truncated: some of its pages are missing"
_UNDESCRIBED = ("generic", "shaped", "uniform")
"""The kinds of series in which only a page's own mark tells an overview."""


def inspect_tiff(path: str, rules: FieldRules) -> Source | MultiCase:
    with opened_raster(path) as file:
        if not _may_be_stack(file):
            if file.driver == "GTiff" and _page_after(path, None) >= access.size(path):
                raise unreadable(path, _TRUNCATED)
            source = raster_source(path, file, rules)
            unused = given_options(rules, ("array", "case_axis"))
            text = file.get_tag_item("TIFFTAG_IMAGEDESCRIPTION") or ""
            may_have_spacing = "PhysicalSizeX" in text or "\nunit=" in text
            may_have_spacing |= path.lower().endswith(".lsm")
            if may_have_spacing and not source.grid.located and not rules.has_early_defaults:
                source = replace(source, grid=picture_grid(file.shape, _page_spacing(path, rules)))
            return source.noting(ignored=unused)
        if file.crs:
            raise SourceError(
                f"{path} holds {len(file.subdatasets)} pages with a position on a map. Save each "
                "as a file, with gdal_translate -sds, and stack those with {channel}."
            )
    return _inspect_stack(path, rules)


def _page_spacing(path: str, rules: FieldRules) -> tuple[float, float] | None:
    with _tiff_file(path) as file:
        spacing, _ = spacing_and_names(file, 0, rules)
    return (spacing["y"], spacing["x"]) if spacing.get("y") and spacing.get("x") else None


def _may_be_stack(file: Any) -> bool:
    """Guess if it is a stack. Large ImageJ files list one page; OME pages may be elsewhere."""
    if file.subdatasets:
        return True
    text = file.get_tag_item("TIFFTAG_IMAGEDESCRIPTION") or ""
    if text.startswith("ImageJ="):
        return "images=" in text and "images=1\n" not in text and file.count == 1
    is_ome = "<OME" in text
    return '"truncated": true' in text or (is_ome and text.count("TiffData ") > 1)


def _inspect_stack(path: str, rules: FieldRules) -> Source | MultiCase:
    with _tiff_file(path) as file:
        # Pages that were added one by one are a series each, though they make one stack.
        is_appended = (
            file.is_shaped and len(file.series) > 1 and all(len(n) == 1 for n in file.series)
        )
    with _tiff_file(path, is_shaped=False if is_appended else None) as file:
        _check_whole(path, file)
        found = _all_series(path, file, rules)
        names = [series.name for _, series in found]
        if not all(names) or len(set(names)) < len(names):
            names = [str(number) for number in range(len(names))]
        headers = {
            name: _header(path, file, *found[names.index(name)], rules)
            for name in chosen_names(path, names, rules)
        }
    return source_of_arrays(headers, rules)


def _all_series(path: str, file: Any, rules: FieldRules) -> list[tuple[int, Any]]:
    """Return each image with the number of its series. Thumbnails and overviews are no images.

    tifffile takes any page of half the size for an overview, and passes over undescribed pages.
    """
    if rules.has_early_defaults:
        return list(enumerate(file.series))
    levels = [(n, level) for n, series in enumerate(file.series) for level in series.levels]
    planes = sum(_plane_count(level) for _, level in levels)
    if file.series[0].kind in ("imagej", "ome"):
        others = (file.pages[at].aspage() for at in range(planes, len(file.pages)))
        if not all(page.is_reduced for page in others):
            raise SourceError(
                f"{path} has {len(file.pages):,} pages, and its description only {planes:,}. Save "
                "it again, with all its pages described or with no description."
            )
    images = [
        (n, level)
        for n, level in levels
        if not level.keyframe.is_reduced
        if level is file.series[n] or (level.kind in _UNDESCRIBED and not level.keyframe.is_subifd)
    ]
    return images or levels[:1]


def _plane_count(series: Any) -> int:
    return math.prod(series.shape) // math.prod(series.keyframe.shape)


@contextlib.contextmanager
def _tiff_file(path: str, **options: Any) -> Iterator[Any]:
    """Open a TIFF. An OME set is put on disk, since only there tifffile finds its other files."""
    import tifffile

    with contextlib.ExitStack() as stack:
        given, name = path, os.path.basename(path)
        if not access.is_plain(path):
            given = stack.enter_context(access.open_file(path))
            with tifffile.TiffFile(given, name=name) as file:
                named = set(re.findall(r'FileName="([^"]+)"', file.ome_metadata or "")) - {name}
            given.seek(0)
            folder = os.path.dirname(path)
            if others := sorted(other for other in named if access.may_exist(join(folder, other))):
                given = stack.enter_context(access.on_disk(path, others))
        yield stack.enter_context(tifffile.TiffFile(given, **options))


def _path_of(page: Any, file: Any, path: str) -> str:
    """Return where a page's file really is, if `file` is a stream or a copy."""
    if page.parent is file:
        return path
    name = os.path.relpath(page.parent.filehandle.path, file.filehandle.dirname)
    return join(os.path.dirname(path), name)


def _check_whole(path: str, file: Any) -> None:
    """Refuse a file that ends within its page list. tifffile only logs it, and reads the start."""
    promised = (file.imagej_metadata or {}).get("images", 0)
    planes = sum(map(_plane_count, file.series))
    is_short = promised > planes * file.pages[0].samplesperpixel
    if is_short or _page_after(path, file.pages[len(file.pages) - 1].offset):
        raise unreadable(path, _TRUNCATED)


def _page_after(path: str, page: int | None) -> int:
    """Return the offset of the page after `page`, or after the first page. 0 for none."""
    with access.open_file(path) as file:
        order: Any = "little" if file.read(2) == b"II" else "big"

        def number(size: int) -> int:
            return int.from_bytes(file.read(size), order)

        width, count_width, entry = (8, 8, 20) if number(2) == _BIG_TIFF else (4, 2, 12)
        file.seek(width)
        file.seek(page or number(width))
        file.seek(entry * number(count_width), os.SEEK_CUR)
        return number(width)


def _header(path: str, file: Any, number: int, series: Any, rules: FieldRules) -> ArrayHeader:
    shape, dtype, keyframe = series.shape, series.dtype, series.keyframe
    letters = axis_letters(series, rules)
    sidecars: tuple[str, ...] = ()
    spacing, names = spacing_and_names(file, number, rules)
    is_volume = len(shape) == 3 and letters[1:] == "yx" and not rules.has_early_defaults
    if is_volume and (beside := spacing_beside(path)):
        sidecar, spacing = beside
        sidecars = (sidecar,)
        letters = "zyx"
    details: dict[str, Any] = {"letters": letters, "spacing": spacing, "channel_names": names}
    if series.dataoffset is not None and not series.is_multifile:
        payload = Payload(
            path, series.dataoffset, "raw", dtype.newbyteorder(file.byteorder), shape, ()
        )
        check_room(path, payload)
        opener = functools.partial(open_values, path, payload)
        return ArrayHeader(path, shape, dtype, opener, files=sidecars, **details)
    pages = list(series)
    is_complete = len(pages) * math.prod(keyframe.shape) == math.prod(shape)
    if not is_complete or not all(page and page.offset for page in pages):
        raise SourceError(f"Some planes of {path} are missing. Put all its files in one folder.")
    if keyframe.imagedepth > 1:
        raise SourceError(
            f"{path} has tiles in 3D, which chunkify does not read. Save it as pages."
        )
    places = tuple((_path_of(page, file, path), page.offset) for page in pages)
    opener = functools.partial(_open_pages, places, shape, keyframe.shape, keyframe.axes, dtype)
    files = tuple(dict.fromkeys(name for name, _ in places if name != path))
    return ArrayHeader(path, shape, dtype, opener, files=files + sidecars, **details)


def _open_pages(
    places: tuple[tuple[str, int], ...],
    shape: Shape,
    page_shape: Shape,
    page_axes: str,
    dtype: np.dtype,
    workspace: Workspace,
) -> Callable[[Box], np.ndarray]:
    """Open pages with GDAL, which has every compression and reads only the strips it needs."""
    import rasterio

    workspace.enter_context(gdal_settings())
    lead = shape[: len(shape) - len(page_shape)]

    def read(box: Box) -> np.ndarray:
        out = np.empty(box_shape(box), dtype)
        parts = dict(zip(page_axes, box[len(lead) :], strict=True))
        window = tuple((parts[letter].start, parts[letter].stop) for letter in "YX")
        for at in np.ndindex(out.shape[: len(lead)]):
            index = [part.start + n for part, n in zip(box, at, strict=False)]
            file, offset = places[int(np.ravel_multi_index(index, lead)) if lead else 0]
            with reading(file), rasterio.open(f"GTIFF_DIR:off:{offset}:{gdal_name(file)}") as page:
                values = page.read(window=window)[parts.get("S", 0)]
            out[at] = np.moveaxis(values, 0, -1) if page_axes == "YXS" else values
        return out

    return read
