"""What tells one run of `predict` from another, so that a resume never mixes two."""

import re
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.store.format.history import Trial

_PLAIN = (int, float, str)
_TRIAL_VALUES = 48
_TOLERANCE = 2e-3  # Relative to the largest value, since GPUs differ in their rounding.


@dataclass(frozen=True)
class Identity:
    """Identifies a run by a digest and by the model's result on a trial window.

    The trial is needed because a model may hold state that the digest does not cover.
    """

    digest: str
    """Of the weights and the settings."""
    trial: Trial
    try_again: Callable[[], Trial]

    def settled_trial(self, earlier: Iterable[Trial]) -> Trial:
        """Return an earlier run's trial if this one agrees with it, and else its own."""
        earlier = list(filter(None, earlier))
        agreeing = [trial for trial in earlier if _agree(trial, self.trial)]
        if earlier and not agreeing and not _agree(self.try_again(), self.trial):
            return earlier[0]  # The model is random, so only its digest can tell.
        return agreeing[0] if agreeing else self.trial


def summary(array: np.ndarray) -> list[float]:
    """Return some of an array's values, with the mean and deviation of all."""
    values = np.nan_to_num(array.ravel(), posinf=0, neginf=0).astype(float)
    chosen = values[np.random.default_rng(0).integers(len(values), size=_TRIAL_VALUES)]
    return [float(f"{value:.4g}") for value in (*chosen, values.mean(), values.std())]


def _agree(first: Trial, second: Trial) -> bool:
    return len(first) == len(second) and all(
        np.abs(np.subtract(a, b)).max() <= _TOLERANCE * np.abs(a).max()
        for a, b in zip(first, second, strict=True)
    )


def described(value: Any) -> str:
    """Describe a value alike in every process. For a function, this covers its code and closure."""
    if isinstance(value, types.CodeType):
        return repr([value.co_code.hex(), value.co_names, *map(described, value.co_consts)])
    if isinstance(value, types.FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        plain = [item for item in (*held, *(value.__defaults__ or ())) if isinstance(item, _PLAIN)]
        return described(value.__code__) + repr(plain)
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
