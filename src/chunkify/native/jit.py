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
