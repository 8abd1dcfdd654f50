"""Compile a helper only as far as LLVM code, for the entry point that calls it to finish.

Left alone, numba optimises and emits a helper again at every level of its callers, which is most
of a first start. This relies on numba's private names. Without them, it compiles as it always does.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

_NEEDED = ("finalize", "_get_module_for_linking", "get_pointer_to_function", "codegen")


def helper_options(stays_apart: bool) -> dict[str, Any]:
    """Return the options that make numba leave a function unfinished, if it can."""
    try:
        return {"pipeline_class": _pipeline(stays_apart)}
    except (ImportError, AttributeError):
        return {}


@functools.cache
def _pipeline(stays_apart: bool) -> type:
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler

    for name in _NEEDED:
        getattr(JITCodeLibrary, name)
    library = type("Unfinished", (_Unfinished, JITCodeLibrary), {"stays_apart": stays_apart})

    class Pipeline(Compiler):
        def compile_extra(self, function: Any) -> Any:
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            with _without_collecting():
                return super().compile_extra(function)

    return Pipeline


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would go over all of torch's objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _WithoutEngine:
    """Wraps numba's code generator for a helper, which has no machine code to set up."""

    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _Unfinished:
    """A library that holds one function's code, and links its callees only for an entry point."""

    stays_apart: bool
    """Whether the function is never inlined."""
    _codegen: Any
    _final_module: Any
    _linking_libraries: list[Any]

    @property
    def codegen(self) -> Any:
        return _WithoutEngine(self._codegen)

    def finalize(self) -> None:
        self._finalized = True
        for function in self._final_module.functions if self.stays_apart else ():
            if not function.is_declaration and function.linkage.name == "external":
                function.add_function_attribute("noinline")

    def get_pointer_to_function(self, name: str) -> int:
        self.finalize()
        return 0

    def _get_module_for_linking(self) -> Any:
        module = self._final_module.clone()
        finished: dict[Any, None] = {}
        seen, waiting = {self}, list(self._linking_libraries)
        while waiting:
            library = waiting.pop()
            if not isinstance(library, _Unfinished):
                finished[library] = None
            elif library not in seen:
                seen.add(library)
                module.link_in(library._final_module, preserve=True)
                waiting += library._linking_libraries
        for library in finished:
            module.link_in(library._get_module_for_linking(), preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage.name == "external":
                function.linkage = "linkonce_odr"  # So it is dropped once it has been inlined.
        return module
