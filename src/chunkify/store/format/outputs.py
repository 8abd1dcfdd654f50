"""What a read is asked to produce. Both read paths follow this description."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

PARAMETERS = np.dtype([(name, "f8") for name in ("nodata", "low", "high", "centre", "gain")])
"""For one channel of one case. An image becomes `(clip(value, low, high) - centre) * gain`."""


BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""NumPy has no such type, so this holds its bits."""


class Op(enum.Enum):
    """What is done to stored values. An invalid value is nodata, NaN or infinite."""

    COPY = "the stored bits"
    SCALE = "normalised floats, and the fill where invalid"
    CAST = "integers of another width, and the fill where invalid"
    VALID = "the target as it is, and the fill where invalid"
    MASK = "the target as it is, and the fill where the mask is 0"
    FILL = "the fill"


class Rows(enum.Enum):
    """How the values of a stored row lie in a target."""

    PACKED = "one after another"
    REVERSED = "one before another"
    STRIDED = "any distance apart"


@dataclass(frozen=True, eq=False)
class Input:
    """A field that an output is made from."""

    field: int
    parameters: np.ndarray
    """`PARAMETERS` for each case and channel."""
    channels: range


@dataclass(frozen=True, eq=False)
class Output:
    """One array of a batch. Only a `VALID` output has more than one input, and one channel."""

    op: Op
    inputs: tuple[Input, ...]
    dtype: np.dtype
    fill: float = 0
    classes: np.ndarray | None = None
    """Sorted `(class, number)` rows that renumber a label. Other values become the fill."""
    folds_slices: bool = False
    """Whether, with channels last, each channel's slices lie side by side as further channels."""
    paddings: np.ndarray | None = None
    """For each case, the int64 that a label's padding is, if that is not always the fill."""
    dates: int = 0
    """The length of its axis of dates, which follows the channels. With 0 it has none."""
    column: int = 0
    """If it has no axis of dates: which of a window's dates it reads, if the field has any."""

    def padding(self, case: int) -> np.ndarray:
        value = self.fill if self.paddings is None else self.paddings[case]
        return as_type(np.array(value), self.dtype)

    @property
    def channels(self) -> int:
        return 1 if self.op is Op.VALID else len(self.inputs[0].channels)

    @property
    def lead_shape(self) -> tuple[int, ...]:
        """The axes of one sample that come before the spatial ones."""
        return (self.channels, self.dates) if self.dates else (self.channels,)

    @property
    def layers(self) -> int:
        """The number of channels times the number of dates."""
        return self.channels * max(self.dates, 1)


def as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert values as `astype` does, also to `BFLOAT16`."""
    if dtype != BFLOAT16:
        return values.astype(dtype)
    bits = values.astype(np.float32).view(np.uint32).astype(np.int64)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(BFLOAT16)


def bits_of(value: float, dtype: np.dtype) -> int:
    """Return a value's bytes in a type, as the kernels' tables hold them."""
    return int.from_bytes(
        as_type(np.array(value), dtype).tobytes().ljust(8, b"\0"), "little", signed=True
    )


def compute_type(source: np.dtype, target: np.dtype) -> np.dtype:
    """Return the float type in which values are compared and normalised."""
    return np.result_type(source, target if target.kind == "f" else np.float32, np.float32)


def plain_parameters(nodata: np.ndarray) -> np.ndarray:
    """Return parameters that change no valid value, from `(cases, channels)` nodata values."""
    parameters = np.empty(nodata.shape, PARAMETERS)
    parameters["nodata"] = nodata
    parameters["low"], parameters["high"] = -np.inf, np.inf
    parameters["centre"], parameters["gain"] = 0, 1
    return parameters


def fits(values: Sequence[float], dtype: np.dtype) -> bool:
    """Return whether an integer type holds all these values."""
    limits = np.iinfo(dtype)
    return all(limits.min <= value <= limits.max and value == int(value) for value in values)
