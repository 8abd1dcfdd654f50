"""The decorators that compile a function."""

from collections.abc import Callable
from typing import Any

import numba

from chunkify.native.cache import CheckedCache


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, to run without the GIL, and keep the code on disk."""
    options |= {"nogil": True, "error_model": "numpy"}
    compiled: Any = numba.njit(function, **options)
    compiled._cache = CheckedCache(function, options)
    return compiled


def lean_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jit` for a helper that allocates nothing, and whose caller keeps its arrays alive.

    It counts no references, which would cost two atomic operations for each array in each call.
    """
    return jit(function, _nrt=False, **options)


def inlined_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`lean_jit` for a helper in an inner loop, whose arguments would cost more than its work."""
    return lean_jit(function, forceinline=True, **options)
