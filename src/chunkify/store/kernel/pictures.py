"""Write windows of pictures that a library has decoded, as if they were pieces of chunks."""

from typing import Any

import numpy as np

from chunkify.native.jit import jit, lean_jit, loop_jit
from chunkify.native.memory import address_of, copy, peek8, poke8
from chunkify.store.format.schema import DTYPES
from chunkify.store.kernel.pieces import write_piece
from chunkify.store.kernel.tables import PIECE, Request

_BAND_BYTES = 24 << 10  # A band of this size stays in the first-level cache between two passes.
_BYTE_CODE = DTYPES.index(np.dtype(np.uint8))


@jit
def write_pictures(
    request: Request,
    pictures: np.ndarray,
    targets: np.ndarray,
    progress: np.ndarray,
    arguments: np.ndarray,
) -> None:
    piece, size = np.zeros(1, PIECE), request.size
    planes = np.empty(_BAND_BYTES + 3 * size[2] + 64, np.uint8)
    piece[0].length, piece[0].type_code = 1, _BYTE_CODE
    progress[0].planes[0] = address_of(planes)
    for window in range(len(request.cases)):
        piece[0].window, piece[0].case = window, request.cases[window]
        corner = request.starts[window, 1], request.starts[window, 2]
        for number in range(len(request.steps)):
            step = request.steps[number]
            if step.is_picture:
                picture, target = pictures[window, step.field], targets[step.output]
                _write_window(
                    picture, corner, size, piece[0], step, target, progress[0], arguments[0]
                )


@lean_jit
def _write_window(
    picture: Any,
    corner: Any,
    size: np.ndarray,
    piece: Any,
    step: Any,
    target: Any,
    progress: Any,
    arguments: Any,
) -> None:
    """Write a window in bands of rows. Each band is first split into one plane a channel."""
    top, bottom = max(corner[0], 0), min(corner[0] + size[1], picture.shape[0])
    left, width = max(corner[1], 0), min(corner[1] + size[2], picture.shape[1]) - max(corner[1], 0)
    if width <= 0:
        return
    band = _BAND_BYTES // (3 * width) + 1
    for first in range(top, bottom, band):
        rows = min(band, bottom - first)
        for row in range(rows):
            source = picture.address + (first + row) * picture.steps[1] + left * picture.steps[2]
            source += step.first_channel * picture.steps[0]
            _split_row(
                progress.planes[0] + row * width,
                rows * width,
                source,
                picture,
                step.channels,
                width,
            )
        piece.at[2], piece.at[3] = first - corner[0], left - corner[1]
        for axis, count in enumerate((step.channels, 1, rows, width)):
            piece.counts[axis] = piece.edges[axis] = count
        write_piece(piece, step, target, progress, arguments)


@lean_jit
def _split_row(
    target: int, plane: int, source: int, picture: Any, channels: int, width: int
) -> None:
    if channels == 3 and picture.steps[0] == 1 and picture.steps[2] == 3:
        _split_rgb(target, target + plane, target + 2 * plane, source, width)
        return
    for channel in range(channels):
        first, out = source + channel * picture.steps[0], target + channel * plane
        if picture.steps[2] == 1:
            copy(out, first, width)
        else:
            for x in range(width):
                poke8(out + x, peek8(first + x * picture.steps[2]))


@loop_jit
def _split_rgb(red: int, green: int, blue: int, source: int, width: int) -> None:
    for x in range(width):
        r, g, b = peek8(source + 3 * x), peek8(source + 3 * x + 1), peek8(source + 3 * x + 2)
        poke8(red + x, r)
        poke8(green + x, g)
        poke8(blue + x, b)
