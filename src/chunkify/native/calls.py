"""The C functions that compiled code calls: the system's, and those of the codecs."""

import ctypes
import sys
from typing import NamedTuple


class Calls(NamedTuple):
    """C functions by address. The last two are 0 where the system lacks them."""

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


def bind() -> Calls:
    from google_crc32c import _crc32c
    from numcodecs import lz4, zstd

    if sys.byteorder != "little" or sys.maxsize < 2**32:
        raise OSError("the kernel needs a 64-bit little-endian processor")
    libraries = {"crc32c": _crc32c.__file__, "LZ4": lz4.__file__, "ZSTD": zstd.__file__}
    addresses = []
    for name in Calls._fields:
        library = ctypes.CDLL(libraries.get(name.partition("_")[0]))
        optional = name in Calls._fields[-2:] and not hasattr(library, name)
        addresses.append(0 if optional else ctypes.cast(library[name], ctypes.c_void_p).value or 0)
    return Calls(*addresses)
