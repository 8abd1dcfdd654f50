"""The decorators that compile a function."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import numba
from numba.core import types

from chunkify.native.cache import CheckedCache
from chunkify.runtime.threads import first_use, hold_across_forks

_known_options: Collection[str] = ("nogil", "error_model", "fastmath")
"""The options that this numba accepts. Any others only save time, and are left out."""

with contextlib.suppress(ImportError, AttributeError):  # numba promises nothing of these names.
    from numba.core.compiler_lock import global_compiler_lock

    hold_across_forks(first_use, global_compiler_lock)
with contextlib.suppress(ImportError):
    from numba.core.cpu import CPUTargetOptions

    _known_options = dir(CPUTargetOptions)


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, to run without the GIL, and keep the code on disk."""
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = _dispatcher(function, options)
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


def inner_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`inlined_jit` for a helper that Python never calls, such as one that takes vectors.

    It has no entry for Python and no file in the cache, which saves much of its compiling.
    """
    options |= {"error_model": "numpy", "_nrt": False, "forceinline": True}
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _dispatcher(function, options)


def _dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """A numba dispatcher that does not recompile the function for each constant argument."""
    options = {name: value for name, value in options.items() if name in _known_options}
    compiled: Any = numba.njit(function, **options)
    if template_for := getattr(compiled, "get_call_template", None):
        compiled.get_call_template = lambda kinds, keywords: template_for(
            tuple(map(_without_value, kinds)), keywords
        )
    return compiled


def _without_value(kind: Any) -> Any:
    if isinstance(kind, types.Tuple | types.UniTuple):
        return types.Tuple(tuple(map(_without_value, kind.types)))
    return types.unliteral(kind)
