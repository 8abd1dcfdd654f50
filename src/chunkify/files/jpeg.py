"""JPEG files, through libjpeg-turbo, which runs without the GIL."""

import io
import re
from typing import NamedTuple

import numpy as np

QUALITY = 95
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

_HARMLESS = re.compile(
    r"before marker 0x(?!d[0-79])|: \d extraneous|JFIF|Adobe|Invalid SOS param|subsampling"
)
"""What libjpeg-turbo says of the oddities that cameras and editors leave. They change no pixel."""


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
        return cls(simplejpeg.encode_jpeg(interleaved, QUALITY, space, sampling, fastdct=False))

    def pixels(self, channels: int, shrink: int = 1) -> np.ndarray:
        """Decode to a view of `(channels, rows, columns)`, at a scale 1, 2, 4 or 8 times smaller.

        A damaged file is a ValueError or an OSError.
        """
        try:
            decoded = _by_turbo(self.data, shrink)
        except ValueError as error:
            if not _HARMLESS.search(str(error)):
                raise
            decoded = _by_pillow(self.data, shrink)
        is_exchanged, down, across = TURNS[self.turn]
        view = decoded[::down, ::across].transpose((2, 1, 0) if is_exchanged else (2, 0, 1))
        return view if len(view) == channels else np.broadcast_to(view, (channels, *view.shape[1:]))


def _by_turbo(data: bytes, shrink: int) -> np.ndarray:
    import simplejpeg

    height, width, space, _ = simplejpeg.decode_jpeg_header(data)
    space = {"Gray": "GRAY", "CMYK": "CMYK", "YCCK": "CMYK"}.get(space, "RGB")
    least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
    decoded: np.ndarray = simplejpeg.decode_jpeg(data, space, **least if shrink > 1 else {})
    if space == "CMYK":  # Its inks are stored inverted.
        return (decoded[..., :3].astype(np.uint16) * decoded[..., 3:] // 255).astype(np.uint8)
    return decoded


def _by_pillow(data: bytes, shrink: int) -> np.ndarray:
    from PIL.JpegImagePlugin import JpegImageFile

    picture = JpegImageFile(io.BytesIO(data))
    picture.draft(None, (picture.width // shrink, picture.height // shrink))
    return np.atleast_3d(picture.convert("RGB") if picture.mode == "CMYK" else picture)
