"""Decide whether the kernel can be used here, by a test on first use."""

import functools
import os
import warnings

import numpy as np

from chunkify.errors import ChunkifyWarning
from chunkify.native.calls import Calls, bind
from chunkify.runtime.threads import first_use
from chunkify.store.format import frames
from chunkify.store.format.outputs import Op, Rows
from chunkify.store.kernel.converters import converter
from chunkify.store.kernel.inflate import inflate_one
from chunkify.store.kernel.tables import PROGRESS


def native_calls(codec: str) -> Calls | None:
    """The native functions, or None where the portable path must be used."""
    if os.environ.get("CHUNKIFY_PORTABLE", "0") not in ("", "0"):
        return None
    with first_use:
        calls = _tested_calls()
    return calls if calls and calls.can_do(codec) else None


@functools.cache
def _tested_calls() -> Calls | None:
    try:
        calls = bind()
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


def _self_test(calls: Calls) -> None:
    """Check that the kernel decodes frames that numcodecs made, and refuses damaged ones."""
    converter(Op.FILL, np.dtype("u1"), np.dtype("u1"), False, False, Rows.PACKED)
    values = (np.arange(4096) // 5).astype("<u2")
    expected = values.view(np.uint8).reshape(-1, 2).T
    for codec in filter(calls.can_do, frames.COMPRESSORS):
        frame = np.frombuffer(frames.encode(values, codec), np.uint8).copy()
        planes = np.zeros(expected.shape, np.uint8)
        progress = np.zeros(1, PROGRESS)
        decoded = not inflate_one(calls, frame, planes, progress)
        right = decoded and np.array_equal(planes, expected)
        frame[30] ^= 1
        if not right or not inflate_one(calls, frame, planes, progress):
            raise ValueError(f"it failed its self-test for the {codec} codec")
