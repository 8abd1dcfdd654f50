"""Give each thread its own copy of the user's transform, and reseed that for each sample."""

import copy
import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from chunkify.errors import UsageError
from chunkify.sampling.counters import key_of

Sample = dict[str, Any]
Transform = Callable[..., Sample]

_RESEEDERS = ("set_random_state", "set_random_seed")  # MONAI's and Albumentations'.


class PerThread:
    """Calls a transform. Shared between threads, a random one would misalign image and label."""

    def __init__(self, transform: Transform) -> None:
        if not callable(transform):
            raise UsageError(f"transform cannot be {transform!r}. Give a function of one sample.")
        self._transform, self._local = transform, threading.local()
        try:
            self._takes_rng = "rng" in inspect.signature(transform).parameters
        except (TypeError, ValueError):
            self._takes_rng = False

    def __call__(self, sample: Sample, seed: int) -> Sample:
        if not hasattr(self._local, "own"):
            self._local.own = _own_copy(self._transform)
        transform, reseeders = self._local.own
        for number, reseed in enumerate(reseeders):
            reseed(key_of(seed, number) % 2**32)
        return (
            transform(sample, rng=np.random.default_rng(seed))
            if self._takes_rng
            else transform(sample)
        )


def _own_copy(transform: Transform) -> tuple[Transform, list[Callable[[int], object]]]:
    memo: dict[int, Any] = {}
    own = _copy(transform, memo, {})
    reseeders: list[Callable[[int], object]] = []
    for item in memo.values():
        if isinstance(item, np.random.Generator):
            reseeders.append(functools.partial(_reseed_generator, item))
        elif isinstance(item, np.random.RandomState):
            reseeders.append(item.seed)
    # Last, so that an object's own way of reseeding wins over that of the generators inside it.
    for item in memo.values():
        reseeders += [getattr(item, name) for name in _RESEEDERS if hasattr(type(item), name)][:1]
    return own, reseeders


def _reseed_generator(generator: np.random.Generator, seed: int) -> None:
    generator.bit_generator.state = type(generator.bit_generator)(seed).state


def _copy(item: Any, memo: dict[int, Any], functions: dict[int, Any]) -> Any:
    """A deep copy. A function is rebuilt around copies of the random objects that it refers to."""
    if isinstance(item, functools.partial):
        return functools.partial(
            _copy(item.func, memo, functions),
            *copy.deepcopy(item.args, memo),
            **copy.deepcopy(item.keywords, memo),
        )
    if not isinstance(item, types.FunctionType):
        return copy.deepcopy(item, memo)
    if id(item) in functions:
        return functions[id(item)]
    functions[id(item)] = item

    def replaced(value: Any) -> Any:
        helper = isinstance(value, types.FunctionType) and value.__module__ == item.__module__
        return _copy(value, memo, functions) if helper or _is_random(value) else value

    cells = []
    for cell in item.__closure__ or ():
        value = cell.cell_contents if cell != types.CellType() else None
        new = replaced(value)
        cells.append(cell if new is value else types.CellType(new))
    used = {
        name: item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__
    }
    changed = {name: new for name, value in used.items() if (new := replaced(value)) is not value}
    defaults = tuple(map(replaced, item.__defaults__ or ()))
    scope = item.__globals__ | changed if changed else item.__globals__
    function = types.FunctionType(item.__code__, scope, item.__name__, defaults, tuple(cells))
    function.__kwdefaults__ = {k: replaced(v) for k, v in (item.__kwdefaults__ or {}).items()}
    functions[id(item)] = function
    return function


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for own in inner for name in _names(own))]


def _is_random(value: Any, depth: int = 3) -> bool:
    """Whether a value keeps random state, or holds something that does."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return True
    if any(hasattr(type(value), name) for name in _RESEEDERS):
        return True
    if callable(value) and not isinstance(value, type):
        value = getattr(value, "__dict__", None)  # A wrapper, such as torchvision's Compose.
    parts = list(value.values()) if isinstance(value, dict) else value
    small = isinstance(parts, list | tuple) and len(parts) < 100
    return small and depth > 0 and any(_is_random(part, depth - 1) for part in parts)
