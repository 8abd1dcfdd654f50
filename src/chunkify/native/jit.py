"""The decorators that compile a function."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import numba
from numba.core import types

from chunkify.native.cache import CheckedCache
from chunkify.native.helpers import helper_options
from chunkify.runtime.threads import cached_property, first_use, hold_across_forks

_known_options: Collection[str] = ("nogil", "error_model", "fastmath")
"""The options that this numba accepts. Any others only save time, and are left out."""

with contextlib.suppress(ImportError, AttributeError):  # numba promises nothing of these names.
    from numba.core.compiler_lock import global_compiler_lock

    hold_across_forks(first_use, global_compiler_lock)
with contextlib.suppress(ImportError):
    from numba.core.cpu import CPUTargetOptions

    _known_options = dir(CPUTargetOptions)


class _Compiled:
    """A function that is an entry point when Python calls it, and else a helper of its caller."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, options

    @cached_property
    def entry(self) -> Any:
        compiled = _dispatcher(self._function, self._options | {"nogil": True})
        compiled._cache = CheckedCache(self._function, self._options)
        return compiled

    @cached_property
    def _helper(self) -> Any:
        options = self._options | {"no_cpython_wrapper": True}
        return _dispatcher(self._function, options, **helper_options("stays_apart" in options))

    @property
    def _numba_type_(self) -> Any:
        return numba.typeof(self._helper)

    def __call__(self, *arguments: Any) -> Any:
        return self.entry(*arguments)

    def __reduce__(self) -> str:
        return self._function.__qualname__


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, to run without the GIL, and keep the code on disk."""
    # Unless it is told, numba inlines all that an inlined function calls.
    return _Compiled(
        function,
        {"forceinline": False} | options | {"error_model": "numpy", "no_cfunc_wrapper": True},
    )


def lean_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jit` for a helper that allocates nothing, and whose caller keeps its arrays alive.

    It counts no references, which would cost two atomic operations for each array in each call.
    """
    return jit(function, _nrt=False, **options)


def inlined_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`lean_jit` for a helper in an inner loop, whose arguments would cost more than its work."""
    return lean_jit(function, forceinline=True, **options)


def loop_jit(function: Callable[..., Any]) -> Any:
    """`lean_jit` for a hot loop over a few numbers. It is never inlined, to keep its registers."""
    return lean_jit(function, stays_apart=True)


def _dispatcher(function: Callable[..., Any], options: dict[str, Any], **others: Any) -> Any:
    """A numba dispatcher that does not recompile the function for each constant argument."""
    options = {name: value for name, value in options.items() if name in _known_options}
    compiled: Any = numba.njit(function, **options, **others)
    if template_for := getattr(compiled, "get_call_template", None):
        compiled.get_call_template = lambda kinds, keywords: template_for(
            tuple(map(_without_value, kinds)), keywords
        )
    return compiled


def _without_value(kind: Any) -> Any:
    if isinstance(kind, types.Tuple | types.UniTuple):
        return types.Tuple(tuple(map(_without_value, kind.types)))
    return types.unliteral(kind)
