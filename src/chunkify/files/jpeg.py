"""JPEG files, through libjpeg-turbo, which runs without the GIL."""

import io
import re
from typing import NamedTuple

import numpy as np

from chunkify.geometry.boxes import ceil_div

_QUALITY = 95
_BASELINE_FRAME, _SCAN = 0xC0, 0xDA
_EXTRA_ROWS = 4  # A row's colours are interpolated from the rows around it.
TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}
"""By EXIF's number: whether the axes are exchanged, and how the file's rows and columns run."""

_HARMLESS_ERRORS = re.compile(
    r"before marker 0x(?!d[0-79])|: \d extraneous|JFIF|Adobe|Invalid SOS param|subsampling"
)
"""What libjpeg-turbo says of the oddities that cameras and editors leave. They change no pixel."""


class Part(NamedTuple):
    """How much of a picture is needed."""

    shrink: int = 1
    """The factor by which it may be scaled down: 1, 2, 4 or 8."""
    rows: int = 1 << 16
    """How many rows from the top, at that scale."""


WHOLE = Part()


class Jpeg(NamedTuple):
    data: bytes
    turn: int = 1
    """The EXIF orientation that is applied to it."""

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Jpeg":
        """Encode `(channels, rows, columns)` bytes, of grey or of RGB."""
        import simplejpeg

        space, sampling = ("GRAY", "Gray") if len(pixels) == 1 else ("RGB", "420")
        interleaved = np.ascontiguousarray(np.moveaxis(pixels, 0, -1))
        return cls(simplejpeg.encode_jpeg(interleaved, _QUALITY, space, sampling, fastdct=False))

    def pixels(
        self, channels: int, part: Part = WHOLE, room: np.ndarray | None = None
    ) -> np.ndarray:
        """Decode to a view of `(channels, rows, columns)`, in `room` if that has enough bytes.

        Damaged data raises ValueError or OSError.
        """
        is_exchanged, down, across = TURNS[self.turn]
        try:
            runs_down = down > 0 and not is_exchanged
            decoded = _decode_with_turbo(self.data, part if runs_down else Part(part.shrink), room)
        except ValueError as error:
            if not _HARMLESS_ERRORS.search(str(error)):
                raise
            decoded = _decode_with_pillow(self.data, part.shrink)
        view = decoded[::down, ::across].transpose((2, 1, 0) if is_exchanged else (2, 0, 1))
        return view if len(view) == channels else np.broadcast_to(view, (channels, *view.shape[1:]))


def _decode_with_turbo(data: bytes, part: Part, room: np.ndarray | None) -> np.ndarray:
    import simplejpeg

    height, width, space, _ = simplejpeg.decode_jpeg_header(data)
    space = {"Gray": "GRAY", "CMYK": "CMYK", "YCCK": "CMYK"}.get(space, "RGB")
    rows = (part.rows + _EXTRA_ROWS) * part.shrink
    shortened = _with_height(data, rows) if rows < height else None
    new_height, new_width = ceil_div(height, part.shrink), ceil_div(width, part.shrink)
    decoded: np.ndarray = simplejpeg.decode_jpeg(
        shortened or data,
        space,
        min_width=new_width if part.shrink > 1 else 0,
        buffer=room if room is not None and len(room) >= 4 * new_height * new_width else None,
        strict=not shortened,  # It has bytes left over, which a strict decoder calls damage.
    )
    if space == "CMYK":  # Its inks are stored inverted.
        return (decoded[..., :3].astype(np.uint16) * decoded[..., 3:] // 255).astype(np.uint8)
    return decoded


def _with_height(data: bytes, rows: int) -> bytes | None:
    """Return a baseline JPEG with fewer rows in its header, so that its decoder stops early."""
    at = 2
    while data[at] == 0xFF and data[at + 1] not in (_BASELINE_FRAME, _SCAN, 0xFF):
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    if data[at : at + 2] != bytes([0xFF, _BASELINE_FRAME]):
        return None
    return b"".join([data[: at + 5], rows.to_bytes(2), memoryview(data)[at + 7 :]])


def _decode_with_pillow(data: bytes, shrink: int) -> np.ndarray:
    from PIL.JpegImagePlugin import JpegImageFile

    picture = JpegImageFile(io.BytesIO(data))
    picture.draft(None, (picture.width // shrink, picture.height // shrink))
    return np.atleast_3d(np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture))
