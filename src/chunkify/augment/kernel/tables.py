"""The records that Python and the augmentation kernel share. Shapes have three axes.

A sample's **box** is the part of its case that is decoded before it is resampled. Between the
read and the last step, an image's padding and nodata are NaN, which is called a **gap**.
"""

from typing import NamedTuple

import numpy as np

GAIN, OFFSET, CONTRAST, GAMMA, NOISE, BLUR, LOW_RESOLUTION = range(7)
INTO_WINDOW, INTO_MIRRORED_ROWS, INTO_TURNED_ROWS, INTO_BOX = range(4)
"""The ways to read a sample. The first three are exact, and need no box."""

SAMPLE = np.dtype(
    [
        ("case", "i8"),
        ("seed", "u8"),
        ("way", "i8"),
        ("mirrored", "i8"),  # Whether left and right are exchanged.
        ("has_gaps", "i8"),  # Whether it may have gaps.
        ("has_nodata", "i8"),  # Whether its box may have gaps.
        ("is_padded", "i8"),  # Whether its box reaches past the case.
        ("low", "i8", 3),  # The box's corner in the case,
        ("size", "i8", 3),  # its shape,
        ("strides", "i8", 3),  # and the values to the next channel, slice and row, if any.
        ("matrix", "f8", (3, 4)),  # From an index of the window to one of the box.
        ("smoothing", "f8", 3),  # Above 1, the half-width of a tent that the box is filtered with.
        ("bend", "f8", 3),  # The largest elastic displacement, in the window's voxels.
    ]
)

FIELD = np.dtype(
    [
        ("channels", "i8"),  # Each date of a band counts as one, and a band's lie together.
        ("dates", "i8"),  # At least 1.
        ("itemsize", "i8"),  # Of its box and its work array.
        ("interpolated", "i8"),  # Whether those are float32 with gaps. Else values are copied.
        ("votes", "i8"),  # Whether it takes the class of most weight.
        ("may_have_gaps", "i8"),  # Whether a label has voxels that nobody labelled.
        ("first_channel", "i8"),  # Its place among the channels of all fields.
        ("gap", "i8"),  # The bits of a gap in its box,
        ("fill", "i8"),  # and those that it becomes; a float64's if the field is interpolated.
        ("paddings", "i8"),  # The address of each case's own fill, or 0.
        ("swaps", "i8"),  # The address of the pairs of classes that a mirror exchanges.
        ("swap_count", "i8"),
        ("work", "i8"),  # Where its work array is in `Scratch.work`, or -1 if the output is it.
        ("output_itemsize", "i8"),
        ("is_brain_float", "i8"),  # Whether an output of 16-bit floats is bfloat16.
        ("interleaved", "i8"),  # With channels last: how many values each voxel of the output has.
    ]
)
"""One output of a batch."""

INTENSITY_STEP = np.dtype(
    [
        ("kind", "i8"),
        ("stream", "i8"),  # Which of a sample's random streams it draws from.
        ("p", "f8"),
        ("channel_p", "f8"),
        ("low", "f8"),
        ("high", "f8"),
        ("per_channel", "i8"),
        ("invert", "i8"),
        ("keep_stats", "i8"),
        ("axes", "i8", 3),  # Whether it filters along each.
    ]
)
"""One intensity step."""


class Masking(NamedTuple):
    """What a `Mask` does."""

    label: int
    """The number of that field, or -1 without such a step."""
    outside: int
    becomes: int


class Program(NamedTuple):
    """The tables that describe a pipeline to the kernel. They are the same for every sample."""

    steps: np.ndarray
    """The read kernel's table of steps, for each way to read."""
    fields: np.ndarray
    intensity_steps: np.ndarray
    step_applies: np.ndarray
    """Whether each intensity step applies to each field."""
    class_layers: np.ndarray
    """For the channels of all fields, whether each holds classes within an interpolated field."""
    blanked: np.ndarray
    """For the same channels, whether a `Mask` blanks each."""
    masking: Masking
    fills_first: bool
    """Whether gaps are filled before the intensity steps."""
    size: np.ndarray
    bend_scale: np.ndarray
    """The voxels between the control points of an elastic displacement, on each axis."""
    may_separate: bool
    """Whether every field can be resampled by `zoom`, which votes only among bytes."""
    takes_nearest: bool
    """Whether any channel needs the nearest voxel."""


class Scratch(NamedTuple):
    """One thread's memory, as bytes."""

    boxes: np.ndarray
    """Each field's channels in turn, and then room for one more slice and row of any type."""
    work: np.ndarray
    spare: np.ndarray
    """Room for `filters.SPARE_COPIES` of the largest channel that is filtered, or for cells."""
    places: np.ndarray
    """One `locate.PLACES`, at the start of a line of the cache."""
