"""Give each thread its own copy of the user's transform, and reseed that for each sample."""

import copy
import functools
import gc
import inspect
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from chunkify.errors import UsageError, shown
from chunkify.numeric.counters import key_of

Sample = dict[str, Any]
Transform = Callable[..., Sample]
_Reseed = Callable[[int], object]

_RESEED_METHODS = ("set_random_state", "set_random_seed")  # MONAI's and Albumentations'.
# A function's variables are searched for generators so deep, in containers below this length.
_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 100
_MOST_OBJECTS = 20_000  # How many `reseed_in_place` looks at.


class PerThread:
    """Calls a per-thread copy of a transform. A shared random one would misalign image and label.

    Without `threaded`, the caller is the user's own thread, and a transform that holds no
    generator is called directly, so that later changes to it take effect.
    """

    def __init__(self, transform: Transform, threaded: bool = True) -> None:
        if not callable(transform):
            raise UsageError(
                f"transform cannot be {shown(transform)}. Give a function of one sample."
            )
        self._transform = transform
        self._threaded = threaded
        self._local = threading.local()
        try:
            self._takes_rng = "rng" in inspect.signature(transform).parameters
        except (TypeError, ValueError):
            self._takes_rng = False

    def __call__(self, sample: Sample, seed: int) -> Sample:
        if not hasattr(self._local, "state"):
            self._set_up_thread()
        transform, reseeders = self._local.state
        for name, reseed in reseeders:
            reseed(key_of(seed, name) % 2**32)
        options = {"rng": np.random.default_rng(seed)} if self._takes_rng else {}
        try:
            return transform(sample, **options)
        finally:
            for scope in self._local.scopes:
                scope.write_through()

    def _set_up_thread(self) -> None:
        """Copy the transform for this thread, and find the generators in the copy."""
        copies: dict[int, Any] = {}
        copied = _copy(self._transform, copies)
        reseeders = list(_reseeders(list(copies.values())))
        transform = copied if reseeders or self._threaded else self._transform
        self._local.state = transform, reseeders
        scopes = (f.__globals__ for f in copies.values() if type(f) is types.FunctionType)
        self._local.scopes = [scope for scope in scopes if type(scope) is _LiveGlobals]


def reseed_in_place(transform: Transform | None, seed: int) -> None:
    """Reseed the generators that copying does not reach, which every new worker would repeat."""
    found, seen = [transform], {id(transform)}
    for number, item in enumerate(found):
        if reseed := _plain_reseeder(item) or _numpy_reseeder(item):
            reseed(key_of(seed, number) % 2**32)
        elif len(found) < _MOST_OBJECTS:
            new = {id(part): part for part in _referents(item) if id(part) not in seen}
            seen.update(new)
            found += new.values()


def _referents(item: Any) -> list[Any]:
    """List what an object refers to. Of a module, only globals that a function names count."""
    if isinstance(item, types.FunctionType):
        defaults = [item.__defaults__, item.__kwdefaults__]
        return [*map(_contents, item.__closure__ or ()), *_globals(item).values(), *defaults]
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__]
    parts = [] if isinstance(item, types.ModuleType) else gc.get_referents(item)
    return parts if len(parts) < _MOST_OBJECTS // 10 else []  # A larger container holds data.


def _reseeders(items: list[Any]) -> Iterator[tuple[int | str, _Reseed]]:
    """Yield each reseeding function with its stream's name. Seeded runs depend on the names."""
    plain = filter(None, map(_plain_reseeder, items))
    yield from ((f"plain {number}", reseed) for number, reseed in enumerate(plain))
    # An object's reseeding method comes last, so that it overrides the generators inside it.
    yield from enumerate(
        filter(None, [*map(_numpy_reseeder, items), *map(_method_reseeder, items)])
    )


def _plain_reseeder(item: Any) -> _Reseed | None:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(item, torch.Generator):
        return item.manual_seed
    seedable = isinstance(item, random.Random) and not isinstance(item, random.SystemRandom)
    return item.seed if seedable else None


def _numpy_reseeder(item: Any) -> _Reseed | None:
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    return item.seed if isinstance(item, np.random.RandomState) else None


def _method_reseeder(item: Any) -> _Reseed | None:
    return next(
        (getattr(item, name) for name in _RESEED_METHODS if hasattr(type(item), name)), None
    )


def _copy(item: Any, copies: dict[int, Any]) -> Any:
    """Deep-copy a transform. A function is copied only if it refers to a random generator."""
    if isinstance(item, functools.partial):
        function = _copy(item.func, copies)
        arguments = copy.deepcopy(item.args, copies)
        return functools.partial(function, *arguments, **copy.deepcopy(item.keywords, copies))
    if not isinstance(item, types.FunctionType):
        return copy.deepcopy(item, copies)
    if id(item) not in copies:
        copies[id(item)] = item  # For a function that refers to itself.
        if _is_random(item, item.__module__, set()):
            copies[id(item)] = _rebuild(item, copies)
    return copies[id(item)]


class _LiveGlobals(dict[str, Any]):
    """A function's globals: copies of the random ones, and all others as they are now."""

    def __init__(self, module: dict[str, Any], copies: dict[str, Any]) -> None:
        # Python looks these up without asking `__missing__`.
        special = {name: value for name, value in module.copy().items() if name.startswith("__")}
        super().__init__(special | copies)
        self._module = module
        self._initial_names = set(self)

    def write_through(self) -> None:
        """Move the globals that the function has set, which Python puts here, to its module."""
        for name in self.keys() - self._initial_names:
            self._module[name] = self.pop(name)

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def _rebuild(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """Recreate a function with copies of the random closure values, globals and defaults."""

    def is_random(value: Any) -> bool:
        return _is_random(value, function.__module__, set())

    def copy_if_random(value: Any) -> Any:
        return _copy(value, copies) if is_random(value) else value

    cells = tuple(
        types.CellType(copy_if_random(cell.cell_contents)) if is_random(_contents(cell)) else cell
        for cell in function.__closure__ or ()
    )
    copied = {
        name: copy_if_random(value)
        for name, value in _globals(function).items()
        if is_random(value)
    }
    scope = _LiveGlobals(function.__globals__, copied) if copied else function.__globals__
    defaults = tuple(map(copy_if_random, function.__defaults__ or ()))
    rebuilt = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    rebuilt.__kwdefaults__ = {
        name: copy_if_random(v) for name, v in (function.__kwdefaults__ or {}).items()
    }
    return rebuilt


def _is_random(value: Any, module: str, seen: set[int], depth: int = _SEARCH_DEPTH) -> bool:
    """Whether a value keeps random state, or holds something that does."""
    if _plain_reseeder(value) or _numpy_reseeder(value) or _method_reseeder(value):
        return True
    if isinstance(value, types.FunctionType):  # Only the user's own helpers are followed.
        if value.__module__ != module or id(value) in seen:
            return False
        seen.add(id(value))
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        variables = [*map(_contents, value.__closure__ or ()), *_globals(value).values(), *defaults]
        return any(_is_random(part, module, seen) for part in variables)
    if callable(value) and not isinstance(value, type):
        value = getattr(value, "__dict__", None)  # A wrapper, such as torchvision's Compose.
    if not isinstance(value, dict | list | tuple) or len(value) >= _SEARCH_WIDTH or depth == 1:
        return False
    parts = list(value.values() if isinstance(value, dict) else value)
    # `deepcopy` would leave a function among these as it is.
    return any(_is_random(part, "", seen, depth - 1) for part in parts)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not set yet.
        return None


def _globals(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a function names."""
    codes = _codes(function.__code__)
    names = function.__globals__
    return {name: names[name] for code in codes for name in code.co_names if name in names}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
