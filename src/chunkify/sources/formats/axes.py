"""An array's header, and which of its axes are space, channels, dates and cases."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box, Shape, format_shape
from chunkify.geometry.grids import Grid
from chunkify.sources.declared import MOST_CASES, MOST_CHANNELS, check_count, checked_shape
from chunkify.sources.source import Band, Workspace
from chunkify.spec.rules import FieldRules

SPACE, CASES, UNKNOWN = "zyx", "#", "?"
_LETTERS = {
    **dict.fromkeys(("c", "channel", "channels", "band", "bands", "variable"), "c"),
    **dict.fromkeys(("t", "time"), "t"),
    **dict.fromkeys(("y", "lat", "latitude"), "y"),
    **dict.fromkeys(("x", "lon", "longitude"), "x"),
    "z": "z",
}


@dataclass(frozen=True, eq=False)
class ArrayHeader:
    """What a format knows of one array."""

    path: str
    shape: Shape
    dtype: np.dtype
    open: Callable[[Workspace], Callable[[Box], Any]]
    """Gives a function from a box with all the file's axes to its values."""
    letters: str = ""
    """For each axis: z, y or x; `s` for samples; `#` for cases; `?` if unknown; or another."""
    spacing: Mapping[str, float] = field(default_factory=dict)
    """In millimetres, by letter."""
    origin: Mapping[str, float] | None = field(default=None, kw_only=True)
    """The first voxel's position in millimetres, by letter, if the format gives one."""
    chunks: Shape = ()
    """The shape of the blocks that must be decoded at once."""
    band: Band = field(default_factory=Band)
    channel_names: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    is_stream: bool = False
    grid: Grid | None = None
    """The grid of its axes y and x, or z, y and x, if a spacing and an origin cannot give it."""
    backwards: tuple[int, ...] = ()
    """The axes that are read from their end, if they lie in space."""
    has_coordinates: bool = False
    time_axis: int | None = None
    """The axis that `--time-axis` names, if it does so by a name that only coordinates know."""
    times: tuple[int, ...] = ()

    @property
    def all_letters(self) -> str:
        """`letters`, or `?` for each axis if the format names none."""
        return self.letters or UNKNOWN * len(self.shape)


class Axes(NamedTuple):
    """Which axes of a file count cases and dates, are channels, and lie in space."""

    case: int | None
    time: int | None
    channels: tuple[int, ...]
    space: tuple[int, ...]


def letters_of(dimensions: Iterable[object]) -> str:
    """Return the axis letters for the names that a file gives its axes."""
    names = (str(name).rpartition("/")[2].lower() for name in dimensions)
    return "".join(_LETTERS.get(name, UNKNOWN) for name in names)


def axes_of(header: ArrayHeader, rules: FieldRules) -> Axes:
    """Assign a file's axes, by the user's options first. An axis that nobody names is spatial."""
    path, shape, count = header.path, header.shape, len(header.shape)
    letters = header.all_letters
    case, channel = _named_axes(header, rules)
    time = _time_axis(header, rules, (case, channel))
    rest = [axis for axis in range(count) if axis not in (case, channel, time)]
    space = [axis for axis in rest if letters[axis] in SPACE + UNKNOWN]
    others = [
        axis for axis in rest if axis not in space and letters[axis] != "s" and shape[axis] > 1
    ]
    # If the patch has one axis more than the file's space, a single other axis serves as slices.
    is_short = rules.spatial_axes == len(space) + 1 and len(others) == 1
    if is_short and not (letters[others[0]] == "c" and any(header.channel_names)):
        space = sorted(space + others)
    while len(space) > (rules.spatial_axes or 3) and header.letters and shape[space[0]] == 1:
        del space[0]
    if len(space) > (rules.spatial_axes or 3):
        raise SourceError(
            f"{path} has the shape {format_shape(shape)}, with more axes than the patch. "
            "Name an axis of channels with --channel-axis N, one of cases with --case-axis N, or "
            "one of dates with --time-axis N."
        )
    named = {letters[axis] for axis in space}
    if named <= set(SPACE) or ({"y", "x"} <= named and not rules.has_early_defaults):
        space.sort(key=lambda axis: SPACE.find(letters[axis]))
    channels = tuple(axis for axis in range(count) if axis not in (case, time, *space))
    checked_shape(path, tuple(shape[axis] for axis in space))
    if not math.prod(shape):
        raise SourceError(f"{path} has the shape {format_shape(shape)}, so it holds nothing.")
    check_count(path, math.prod(shape[axis] for axis in channels), MOST_CHANNELS, "channels")
    check_count(path, 1 if case is None else shape[case], MOST_CASES, "cases")
    return Axes(case, time, channels, tuple(space))


def _named_axes(header: ArrayHeader, rules: FieldRules) -> tuple[int | None, int | None]:
    """Return the axes of cases and of channels that the rules give this file, counted from 0."""
    path, count = header.path, len(header.shape)
    case, channel = rules.case_axis, rules.channel_axis
    if rules.is_label and not rules.channels and not _has_single_channel_axis(header.shape, rules):
        channel = None
    if rules.is_inherited and rules.spatial_axes:  # A new file may be one case, or one channel.
        spare = count - rules.spatial_axes
        case = case if spare > (channel is not None) else None
        channel = channel if spare > 0 else None
    if case is None and CASES in header.letters and channel != header.letters.index(CASES):
        case = header.letters.index(CASES)
    for flag, axis in (("--channel-axis", channel), ("--case-axis", case)):
        if axis is not None and not -count <= axis < count:
            raise SourceError(f"{path} has no axis {axis}. Correct {flag}.")
    case, channel = (None if axis is None else axis % count for axis in (case, channel))
    if case is not None and case == channel:
        raise SourceError(
            f"--case-axis and --channel-axis are the same axis of {path}. Change one."
        )
    return case, channel


def _time_axis(header: ArrayHeader, rules: FieldRules, taken: tuple[int | None, ...]) -> int | None:
    """Return the axis of dates. An array that lacks it, such as a height map, has no dates."""
    given, count = rules.time_axis, len(header.shape)
    axis = header.time_axis
    if axis is None and letters_of([given]) == "t" and "t" in header.letters:
        axis = header.letters.index("t")
    elif isinstance(given, int):
        others = count - sum(axis is not None for axis in taken)
        if not -count <= given < count:
            raise SourceError(f"{header.path} has no axis {given}. Correct --time-axis.")
        is_spare = others > (rules.spatial_axes or 1)
        is_spatial = header.all_letters[given] in "yx"
        axis = given % count if is_spare and not is_spatial else None
    if axis is not None and axis in taken:
        raise SourceError(
            f"--time-axis is the axis of cases or channels of {header.path}. Change one."
        )
    return axis


def _has_single_channel_axis(shape: Shape, rules: FieldRules) -> bool:
    """Return whether a label has the images' channel axis too, with a length of 1."""
    axis = rules.channel_axis
    others = len(shape) - (rules.case_axis is not None)
    if axis is None or not -len(shape) <= axis < len(shape) or shape[axis] != 1:
        return False
    if rules.spatial_axes:
        return others > rules.spatial_axes
    # A first axis of 1 may as well be a single slice, which is sorted out later.
    return others > 3 or axis % len(shape) > 0
