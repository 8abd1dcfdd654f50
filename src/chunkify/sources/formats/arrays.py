"""Anything that can be sliced, as a source: which axes are space, channels, dates and cases."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from chunkify.errors import SourceError, listing, suggestion
from chunkify.geometry.boxes import Box, Shape, format_shape, round_up
from chunkify.geometry.grids import Grid, same_grid
from chunkify.runtime.sizes import MIB
from chunkify.sources.ops.dates import (
    OpenRun,
    open_in_runs,
    positions_of,
    run_length,
    stacked_dates,
)
from chunkify.sources.source import (
    MOST_CASES,
    MOST_CHANNELS,
    Band,
    Dates,
    MultiCase,
    Origin,
    Read,
    Slab,
    Source,
    Workspace,
    blaming,
    check_count,
    checked_shape,
    spaced_grid,
    stored_dtype,
)
from chunkify.spec.rules import FieldRules

_HELD_BYTES = 256 * MIB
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
    """Likewise, if the format gives a position."""
    chunks: Shape = ()
    """What must be decoded at once."""
    band: Band = field(default_factory=Band)
    channel_names: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    is_stream: bool = False
    grid: Grid | None = None
    """That of its axes y and x, or z, y and x, if a spacing and an origin do not tell it."""
    backwards: tuple[int, ...] = ()
    """The axes that are read from their end, if they lie in space."""
    has_coordinates: bool = False
    time_axis: int | None = None
    """The axis that `--time-axis` names, if it does so by a name that only coordinates know."""
    times: tuple[int, ...] = ()


class Axes(NamedTuple):
    """Which axes of a file count cases and dates, are channels, and lie in space."""

    case: int | None
    time: int | None
    channels: tuple[int, ...]
    space: tuple[int, ...]


def array_source(header: ArrayHeader, rules: FieldRules) -> Source | MultiCase:
    path, shape = header.path, header.shape
    dtype, axes = stored_dtype(path, header.dtype), axes_of(header, rules)
    spatial = tuple(shape[axis] for axis in axes.space)
    count = math.prod(shape[axis] for axis in axes.channels)
    letters = [header.letters[axis] if header.letters else UNKNOWN for axis in axes.space]
    known = [header.spacing.get(letter) for letter in letters]
    grid, notes = Grid.plain(spatial), header.notes
    if header.grid and "".join(letters) == SPACE[-header.grid.ndim :]:
        grid = header.grid
    elif all(known):
        grid = spaced_grid(spatial, [float(step or 1) for step in known])
        if header.origin is not None:
            grid.affine[:-1, -1] = [header.origin.get(letter, 0) for letter in reversed(letters)]
            grid = replace(grid, located=True)
    elif any(known):
        notes += (f"{path} gives a spacing for only some axes. Give all with --voxel-size.",)
    if set(letters) - set(SPACE + UNKNOWN):
        notes += (f"The patch has an axis more than {path}, so its frames are taken as slices.",)
    names = header.channel_names if len(header.channel_names) == count else (None,) * count
    chunks = header.chunks or (1,) * len(shape)
    row = count * math.prod(spatial[1:]) * dtype.itemsize
    held = chunks[axes.space[0]] if chunks[axes.space[0]] * row <= _HELD_BYTES else 1
    source = Source(
        path,
        grid,
        dtype,
        tuple(replace(header.band, name=name) for name in names),
        functools.partial(_open, header, axes, held, 0, range(1)),
        sequential=header.is_stream and axes.case is None and axes.time is None,
        memory=(held * row if held > 1 else 0) + 2 * math.prod(chunks) * dtype.itemsize,
        origin=Origin(
            files=header.files,
            notes=notes,
            has_coordinates=header.has_coordinates,
            is_flipped=header.has_coordinates and not set(axes.space).isdisjoint(header.backwards),
        ),
    )
    run, positions = 1, {}
    if axes.time is not None:
        check_count(path, shape[axes.time], MOST_CASES, "dates")
        run = run_length(chunks[axes.time], source.nbytes)
        positions = positions_of(path, header.times or range(shape[axes.time]))
        source = replace(source, memory=source.memory + run * source.nbytes)
    of_case = functools.partial(_of_case, source, header, axes, held, positions, run)
    if axes.case is None:
        return of_case(0)
    return MultiCase(path, _Cases(shape[axes.case], of_case), origin=source.origin)


def _of_case(
    first: Source,
    header: ArrayHeader,
    axes: Axes,
    held: int,
    positions: Mapping[int, int],
    run: int,
    case: int,
) -> Source:
    opener = functools.partial(_open, header, axes, held, case)
    dates = Dates(
        positions, functools.partial(_open_date, opener, header, case, len(positions), run)
    )
    return replace(
        first, open=functools.partial(opener, range(1)), dates=dates if positions else None
    )


def _open_date(
    opener: OpenRun,
    header: ArrayHeader,
    case: int,
    count: int,
    run: int,
    position: int,
    workspace: Workspace,
) -> Read:
    return open_in_runs(opener, (id(header), case), range(count), run, position, workspace)


def letters_of(dimensions: Iterable[object]) -> str:
    """Return the axis letters for the names that a file gives its axes."""
    names = (str(name).rpartition("/")[2].lower() for name in dimensions)
    return "".join(_LETTERS.get(name, UNKNOWN) for name in names)


def chosen_names(path: str, names: list[str], rules: FieldRules) -> list[str]:
    """Return the arrays that were asked for, of those that a file has."""
    whole_name = ",".join(rules.array)
    wanted = [whole_name] if whole_name in names else [name.strip("/") for name in rules.array]
    if rules.is_inherited and len(names) == len(wanted) == 1:
        return names
    if not wanted and len(names) != 1:
        raise SourceError(
            f"{path} holds {len(names)} arrays ({listing(names)}). Choose one with --array NAME, "
            "or several channels with --array A,B."
        )
    for name in wanted:
        if name not in names:
            raise SourceError(f"{path} has no array {name!r}. {suggestion(name, names)}")
    return wanted or names


def as_channels(arrays: Mapping[str, Source | MultiCase]) -> Source | MultiCase:
    """Join several arrays of one file, each of which names its channels."""
    first, *others = arrays.values()
    if not others:
        return first.noting(arrays=tuple(arrays))
    for name, content in arrays.items():
        if _extent(content) != _extent(first):
            raise SourceError(
                f"The arrays {next(iter(arrays))!r} and {name!r} of {first.path} differ in shape, "
                "so they cannot be channels. Make each a field, as in --array FIELD:NAME."
            )
        grids = [
            one.first.grid if isinstance(one, MultiCase) else one.grid for one in (first, content)
        ]
        if all(grid.located for grid in grids) and not same_grid(*grids):
            raise SourceError(
                f"The arrays {next(iter(arrays))!r} and {name!r} of {first.path} lie on different "
                "grids. Make each a field, as in --array FIELD:NAME, and add --align."
            )
    multiple = {name: cases for name, cases in arrays.items() if isinstance(cases, MultiCase)}
    single = {name: source for name, source in arrays.items() if isinstance(source, Source)}
    joined = MultiCase(first.path, _Joined(multiple)) if multiple else _stacked(single)
    files = dict.fromkeys(file for content in arrays.values() for file in content.origin.files)
    return joined.noting(files=tuple(files), arrays=tuple(arrays))


def _extent(content: Source | MultiCase) -> tuple[Shape, int | None]:
    if isinstance(content, Source):
        return content.grid.shape, None
    return content.first.grid.shape, len(content.members)


def _stacked(arrays: Mapping[str, Source]) -> Source:
    return stacked_dates([_named(name, source) for name, source in arrays.items()])


def _named(name: str, source: Source) -> Source:
    names = [name] if len(source.bands) == 1 else [f"{name}_{n}" for n in range(len(source.bands))]
    bands = (replace(band, name=name) for band, name in zip(source.bands, names, strict=True))
    return replace(source, bands=tuple(bands))


class _Cases(Mapping[str, Source]):
    """An array's cases, named by their index. Each is made when it is asked for."""

    def __init__(self, count: int, of_case: Callable[[int], Source]) -> None:
        self._count, self._of_case = count, of_case

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self._count))

    def __getitem__(self, name: str) -> Source:
        if not name.isdecimal() or int(name) >= self._count:
            raise KeyError(name)
        return self._of_case(int(name))


class _Joined(Mapping[str, Source]):
    def __init__(self, arrays: dict[str, MultiCase]) -> None:
        self._members = {name: cases.members for name, cases in arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self._members.values())))

    def __iter__(self) -> Iterator[str]:
        return iter(next(iter(self._members.values())))

    def __getitem__(self, case: str) -> Source:
        return _stacked({name: members[case] for name, members in self._members.items()})


def axes_of(header: ArrayHeader, rules: FieldRules) -> Axes:
    """Assign a file's axes, by the user's options first. An axis that nobody names is spatial."""
    path, shape, count = header.path, header.shape, len(header.shape)
    letters = header.letters or UNKNOWN * count
    case, channel = _named_axes(header, rules)
    time = _time_axis(header, rules, (case, channel))
    rest = [axis for axis in range(count) if axis not in (case, channel, time)]
    space = [axis for axis in rest if letters[axis] in SPACE + UNKNOWN]
    others = [
        axis
        for axis in rest
        if axis not in space and letters[axis] != "s" and header.shape[axis] > 1
    ]
    is_short = rules.spatial_axes == len(space) + 1 and len(others) == 1
    if is_short and not (letters[others[0]] == "c" and any(header.channel_names)):
        space = sorted(space + others)
    while len(space) > (rules.spatial_axes or 3) and header.letters and header.shape[space[0]] == 1:
        del space[0]
    if len(space) > (rules.spatial_axes or 3):
        raise SourceError(
            f"{path} has the shape {format_shape(header.shape)}, with more axes than the patch. "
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
    if rules.is_label and not rules.channels and not _is_spare(header.shape, rules):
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
        is_spatial = (header.letters or UNKNOWN * count)[given] in "yx"
        axis = given % count if is_spare and not is_spatial else None
    if axis is not None and axis in taken:
        raise SourceError(
            f"--time-axis is the axis of cases or channels of {header.path}. Change one."
        )
    return axis


def _is_spare(shape: Shape, rules: FieldRules) -> bool:
    """Return whether a label has the images' channel axis too, with a length of 1."""
    axis, others = rules.channel_axis, len(shape) - (rules.case_axis is not None)
    if axis is None or not -len(shape) <= axis < len(shape) or shape[axis] != 1:
        return False
    # A first axis of 1 may as well be a single slice, which is sorted out later.
    return (
        others > rules.spatial_axes if rules.spatial_axes else others > 3 or axis % len(shape) > 0
    )


def _open(
    header: ArrayHeader, axes: Axes, held: int, case: int, dates: range, workspace: Workspace
) -> Read:
    """Read whole chunks along the first axis, and keep the rest for the next slab."""
    with blaming(header.path):
        values = header.open(workspace)
    dtype = stored_dtype(header.path, header.dtype)
    sizes = [header.shape[axis] for axis in axes.space]
    steps = [-1 if axis in header.backwards else 1 for axis in axes.space]
    leads = (axes.case, slice(case, case + 1)), (axes.time, slice(dates.start, dates.stop))
    lead = {axis: part for axis, part in leads if axis is not None}
    kept: dict[tuple[int, ...], np.ndarray] = {}

    def load(box: Box) -> np.ndarray:
        parts = dict(zip(axes.space, box, strict=True)) | lead
        wanted = tuple(parts.get(axis, slice(0, n)) for axis, n in enumerate(header.shape))
        with blaming(header.path):
            data = np.asarray(values(wanted)).transpose(*lead, *axes.channels, *axes.space)
        return data.reshape(-1, *data.shape[-len(box) :]).astype(dtype, copy=False)

    def block(start: int, box: Box) -> np.ndarray:
        key = start, *(end for part in box[1:] for end in (part.start, part.stop))
        if key not in kept:
            kept.clear()
            kept[key] = load((slice(start, min(start + held, sizes[0])), *box[1:]))
        return kept[key][:, max(box[0].start - start, 0) : box[0].stop - start].copy()

    def in_file_order(box: Box) -> np.ndarray:
        if held <= box[0].stop - box[0].start:
            return load(box)
        starts = range(box[0].start // held * held, round_up(box[0].stop, held), held)
        blocks = [block(start, box) for start in starts[:: steps[0]]]
        return np.concatenate(blocks[:: steps[0]], axis=1)

    def read(box: Box) -> Slab:
        mirrored = tuple(
            part if step > 0 else slice(size - part.stop, size - part.start)
            for part, step, size in zip(box, steps, sizes, strict=True)
        )
        return Slab(in_file_order(mirrored)[:, *(slice(None, None, step) for step in steps)])

    return read
