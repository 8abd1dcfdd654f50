"""The read path on numcodecs and NumPy. It gives the kernel's results, bit for bit."""

import numpy as np

from chunkify.geometry.boxes import box_at, intersect, relative, whole
from chunkify.store.format.nodata import valid_values
from chunkify.store.format.outputs import Input, Op, Output, as_type, compute_type
from chunkify.store.kernel.tables import Request


def pad(
    output: Output, target: np.ndarray, request: Request, shapes: np.ndarray, column: int
) -> None:
    """Fill `(windows, channels, z, y, x)` with padding, before its pieces are written."""
    starts = request.starts
    for window, case in zip(target, request.cases, strict=True):
        window[...] = output.padding(case)
    if output.op is Op.VALID:
        for window, low, high in zip(target, -starts, shapes - starts, strict=True):
            window[(0, *map(slice, np.maximum(low, 0), np.maximum(high, 0)))] = True
        if column >= 0:
            target[request.dates[:, column] < 0] = False


def write_piece(
    piece: np.void, chunk: np.ndarray, output: Output, source: Input, mask: bool, batch: np.ndarray
) -> None:
    """Write the part of a flat, decoded chunk that a piece names."""
    at, counts, edges = (piece[name].tolist() for name in ("at", "counts", "edges"))
    values = chunk.reshape(edges)[box_at(np.unravel_index(piece["source"], edges), counts)]
    window = batch[piece["window"]]
    for offset, plane in enumerate(values):
        channel = at[0] + offset
        target = window[0 if output.op is Op.VALID else channel][box_at(at[1:], counts[1:])]
        parameters = source.parameters[piece["case"], source.channels[channel]]
        if mask:
            target[plane == 0] = as_type(np.array(output.fill), output.dtype)
        else:
            _convert(plane, output, parameters, target)


def write_picture(
    pixels: np.ndarray,
    request: Request,
    window: int,
    output: Output,
    source: Input,
    batch: np.ndarray,
) -> None:
    """Write the part of a decoded picture that a window has."""
    wanted = box_at(request.starts[window, 1:].tolist(), request.size[1:].tolist())
    if inside := intersect(wanted, whole(pixels.shape[1:])):
        for at, channel in enumerate(source.channels):
            target = batch[window, 0 if output.op is Op.VALID else at, 0][relative(inside, wanted)]
            parameters = source.parameters[request.cases[window], channel]
            _convert(pixels[channel][inside], output, parameters, target)


def _convert(
    values: np.ndarray, output: Output, parameters: np.ndarray, target: np.ndarray
) -> None:
    if output.op is Op.COPY:
        target[...] = values
        return
    if output.classes is not None:
        classes, numbers = output.classes.T
        wide = values.astype(np.int64)
        nearest = np.minimum(np.searchsorted(classes, wide), len(classes) - 1)
        target[...] = np.where(classes[nearest] == wide, numbers[nearest], output.fill)
    elif output.op is Op.CAST:
        target[...] = values
    elif output.op is Op.SCALE:
        with np.errstate(over="ignore", invalid="ignore"):
            real = compute_type(values.dtype, output.dtype)
            low, high, centre, gain = (
                real.type(parameters[name]) for name in ("low", "high", "centre", "gain")
            )
            scaled = (np.clip(values.astype(real), low, high) - centre) * gain
            wide = scaled if output.dtype.itemsize == 8 else scaled.astype(np.float32)
            target[...] = as_type(wide, output.dtype)
    valid = valid_values(values, float(parameters["nodata"]))
    if valid is not None:
        target[~valid] = as_type(np.array(output.fill), output.dtype)
