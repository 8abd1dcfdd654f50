"""What Pillow knows of pictures and GDAL does not: frames, EXIF, and some kinds of BMP and PNM."""

import functools
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.jpeg import TURNS
from chunkify.geometry.grids import Grid
from chunkify.sources.failures import blaming
from chunkify.sources.ops.place import place
from chunkify.sources.ops.values import open_whole
from chunkify.sources.source import Band, Read, Slab, Source, Workspace

PILLOW_SUFFIXES = (".bmp", ".pbm", ".pgm", ".ppm", ".pnm")
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "PPM")
_ORIENTATION_TAG = 274


def orientation(path: str, driver: str) -> int:
    """Return a picture's EXIF orientation, which is 1 if it is upright. An animation is refused."""
    from PIL import Image

    if driver == "GTiff":
        import tifffile

        with access.open_file(path) as file, tifffile.TiffFile(file, name="") as tiff:
            found = tiff.pages.first.tags.valueof(_ORIENTATION_TAG)
    elif driver in _FORMATS:
        with access.open_file(path) as file:
            picture = _open_lazily(file)
            if driver != "JPEG" and (frames := getattr(picture, "n_frames", 1)) > 1:
                raise SourceError(
                    f"{path} is an animation of {frames} frames. Save them as files of their own, "
                    "and give those as cases, or as one volume with {z} in a pattern."
                )
        exif = Image.Exif()
        try:
            exif.load(picture.info.get("exif", b""))
            found = exif.get(_ORIENTATION_TAG)
        except (SyntaxError, ValueError, struct.error):  # Viewers pass over damaged tags too.
            found = None
    else:
        found = None
    return int(found) if found in TURNS else 1


def exchanges_axes(tag: int) -> bool:
    return tag in TURNS and TURNS[tag][0]


def upright(source: Source) -> Source:
    """Turn a picture by its EXIF orientation, as a viewer shows it."""
    exchanged, *steps = TURNS[source.origin.orientation]
    matrix, shape = np.diag([0, 0, 1]), source.grid.shape
    for axis, step in enumerate(steps):
        matrix[axis, 1 - axis if exchanged else axis] = step
        matrix[axis, 2] = shape[axis] - 1 if step < 0 else 0
    order = slice(None, None, -1 if exchanged else 1)
    spacing = source.grid.spacing[order] if source.grid.is_calibrated else None
    # A stream cannot be read backwards, so a turned picture is read whole.
    held = replace(source, open=functools.partial(open_whole, source), block=shape)
    turned = place(held, picture_grid(shape[order], spacing), matrix)
    turned = replace(turned, memory=2 * source.nbytes).noting(is_turned=True, extent=None)
    return turned.as_intact_as(source)


def picture_grid(shape: tuple[int, ...], spacing: tuple[float, ...] | None = None) -> Grid:
    height, width = spacing or (1, 1)
    grid = Grid.from_transform(shape, (width, 0, 0, 0, height, 0), None)
    return replace(grid, located=False, is_calibrated=spacing is not None)


def inspect_picture(path: str) -> Source:
    from PIL import ImageMode

    with access.open_file(path) as file:
        picture = _open_lazily(file)
    mode = ImageMode.getmode(picture.mode)
    shape = picture.size[::-1]
    dtype = np.dtype({"1": "u1", "I": "u2"}.get(picture.mode, mode.typestr))
    channels = len(mode.bands) - ("A" in mode.bands)
    rgb: Any = [0, 1, 2] if channels == 3 else [0, 0, 0]
    if picture.mode == "P":
        colours = np.frombuffer(picture.palette.palette, np.uint8)
        colours = colours.reshape(-1, len(picture.palette.rawmode))[:256, 2::-1]  # BMP has BGR.
        rgb = np.pad(colours, ((0, 256 - len(colours)), (0, 0))).T
    elif picture.mode == "1":
        rgb = np.array([[0, 255]] * 3, np.uint8)
    opener = functools.partial(_open_picture, path, dtype, channels)
    source = Source(path, picture_grid(shape), dtype, (Band(),) * channels, opener, rgb=rgb)
    return replace(
        source,
        masked="A" in mode.bands,
        categorical=picture.mode == "P",
        sequential=True,
        memory=3 * source.nbytes,
    )


def _open_lazily(file: Any) -> Any:
    """Open a picture with its format's own class, which avoids Pillow's limit on size."""
    from PIL import Image

    Image.init()
    start = file.read(16)
    file.seek(0)
    for factory, accepts in (Image.OPEN[name] for name in _FORMATS):
        if accepts and accepts(start) is True:
            return factory(file, "")
    raise ValueError("it is no picture")


def _open_picture(path: str, dtype: np.dtype, channels: int, _: Workspace) -> Read:
    with blaming(path), access.open_file(path) as file:
        planes = np.moveaxis(np.atleast_3d(_open_lazily(file)).astype(dtype), -1, 0)
    data = planes[:channels]
    mask = np.broadcast_to(planes[-1] != 0, data.shape) if len(planes) > channels else None
    return lambda box: Slab(data, mask)[:, *box]
