"""The C functions that the kernel calls, and the self-test that vouches for them."""

import ctypes
import functools
import os
import sys
import threading
import warnings
from typing import NamedTuple

import numpy as np

from chunkify.errors import ChunkifyWarning
from chunkify.store import frames
from chunkify.store.outputs import Op

_first_use = threading.Lock()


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


def native_calls() -> Calls | None:
    """The native functions, or None where the portable path must be used."""
    if os.environ.get("CHUNKIFY_PORTABLE", "0") not in ("", "0"):
        return None
    with _first_use:
        return _tested_calls()


@functools.cache
def _tested_calls() -> Calls | None:
    try:
        calls = _bind()
        _self_test(calls)
    except Exception as error:  # Whatever went wrong, the portable path gives the same results.
        warnings.warn(
            f"chunkify's native kernel cannot be used here ({error!r}), so the slower portable "
            "path is. Installing the binary wheels of numcodecs and google-crc32c may fix that.",
            ChunkifyWarning,
            stacklevel=1,
        )
        return None
    return calls


def _bind() -> Calls:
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


def _self_test(calls: Calls) -> None:
    """Have the kernel decode, and refuse when damaged, frames that numcodecs made."""
    from chunkify.store.kernel.converters import converter
    from chunkify.store.kernel.inflate import inflate_one

    converter(Op.FILL, np.dtype("u1"), np.dtype("u1"), False, False, False)
    values = (np.arange(4096) // 5).astype("<u2")
    expected = values.view(np.uint8).reshape(-1, 2).T
    for codec in frames.COMPRESSORS:
        frame = np.frombuffer(frames.encode(values, codec), np.uint8).copy()
        planes = np.zeros(expected.shape, np.uint8)
        status = inflate_one(calls, frame, planes)
        frame[30] ^= 1
        if status or not np.array_equal(planes, expected) or not inflate_one(calls, frame, planes):
            raise ValueError(f"it failed its self-test for the {codec} codec")
