"""What all steps share: their chance, and the checks of their arguments."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chunkify.errors import UsageError, shown

Axes = int | Sequence[int] | None
PerAxis = float | Sequence[float]


@dataclass(frozen=True, repr=False)
class Step:
    p: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        self._check_numbers("p", 0, 1)

    def __repr__(self) -> str:
        """A call that makes it, without the arguments that have their defaults."""
        words = []
        keywords_last = sorted(dataclasses.fields(self), key=lambda item: bool(item.kw_only))
        for argument in keywords_last:
            value = getattr(self, argument.name)
            if argument.default is dataclasses.MISSING:
                words.append(repr(value))
            elif repr(value) != repr(argument.default):
                words.append(f"{argument.name}={value!r}")
        return f"{type(self).__name__}({', '.join(words)})"

    def _refuse(self, name: str, fix: str) -> UsageError:
        value = shown(getattr(self, name))
        return UsageError(f"{type(self).__name__}'s {name} cannot be {value}. {fix}")

    def _check_numbers(self, name: str, least: float, most: float, several: bool = False) -> None:
        value = getattr(self, name)
        values = list(value) if several and np.iterable(value) else [value]
        if not values or not all(
            isinstance(number, float | int | np.floating | np.integer) and least <= number <= most
            for number in values
        ):
            raise self._refuse(name, f"Give a number from {least:g} to {most:g}.")

    def _check_range(self, least: float, most: float) -> None:
        """Check a step's `low` and `high`: within the limits, and in order."""
        self._check_numbers("low", least, most)
        self._check_numbers("high", vars(self)["low"], most)

    def _axes(self, ndim: int) -> list[int]:
        """A step's `axes`, checked and counted from 0. None means all."""
        given: Any = vars(self)["axes"]
        axes = list(range(ndim) if given is None else given if np.iterable(given) else [given])
        fit = all(isinstance(axis, int | np.integer) and -ndim <= axis < ndim for axis in axes)
        if not axes or not fit or len({axis % ndim for axis in axes}) < len(axes):
            raise self._refuse(
                "axes",
                f"Give different numbers from 0 to {ndim - 1}. They count the spatial axes, in "
                "array order and without the channels.",
            )
        return [int(axis) % ndim for axis in axes]

    def _per_axis(self, name: str, ndim: int) -> np.ndarray:
        values = np.ravel(getattr(self, name)).astype(float)
        if len(values) not in (1, ndim):
            raise self._refuse(name, f"Give one number, or one for each of the {ndim} axes.")
        return np.broadcast_to(values, ndim)
