"""The C functions that compiled code calls: the system's, and those of the codecs."""

import ctypes
import sys
from typing import NamedTuple


class Calls(NamedTuple):
    """The addresses of C functions. An optional function that is missing has address 0."""

    crc32c_value: int
    LZ4_decompress_safe: int
    ZSTD_createDCtx: int
    ZSTD_freeDCtx: int
    ZSTD_decompressDCtx: int
    ZSTD_createCCtx: int
    ZSTD_freeCCtx: int
    ZSTD_compressCCtx: int
    open: int
    close: int
    pread: int
    memcmp: int
    sched_yield: int
    preadv2: int
    posix_fadvise: int

    def can_do(self, codec: str) -> bool:
        """Whether the kernel supports a codec. It has a fallback for LZ4, but none for zstd."""
        return codec != "small" or bool(self.ZSTD_decompressDCtx and self.ZSTD_compressCCtx)


_OPTIONAL = ("LZ4", "ZSTD", "preadv2", "posix_fadvise")
"""numcodecs' wheel for Windows exports no codec, and only Linux has the other two."""

_ON_WINDOWS = {
    "crc32c_value": ("crc32c.dll", "crc32c_value"),  # google_crc32c has loaded it.
    "open": ("kernel32", "CreateFileW"),
    "close": ("kernel32", "CloseHandle"),
    "pread": ("kernel32", "ReadFile"),
    "memcmp": ("ucrtbase", "memcmp"),
    "sched_yield": ("kernel32", "SwitchToThread"),
    "preadv2": ("kernel32", "preadv2"),
    "posix_fadvise": ("kernel32", "posix_fadvise"),
}
"""Each function's library and name on Windows. `system.py` adapts the arguments."""


def bind() -> Calls:
    from google_crc32c import _crc32c
    from numcodecs import lz4, zstd

    if sys.byteorder != "little" or sys.maxsize < 2**32:
        raise OSError("the kernel needs a 64-bit little-endian processor")
    modules = {"crc32c": _crc32c.__file__, "LZ4": lz4.__file__, "ZSTD": zstd.__file__}
    places = {name: (modules.get(name.partition("_")[0]), name) for name in Calls._fields}
    if sys.platform == "win32":
        places |= _ON_WINDOWS
    return Calls(*(_address(*places[name]) for name in Calls._fields))


def _address(path: str | None, name: str) -> int:
    library = ctypes.CDLL(path)
    if name.startswith(_OPTIONAL) and not hasattr(library, name):
        return 0
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
