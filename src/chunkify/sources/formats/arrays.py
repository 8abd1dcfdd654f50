"""Anything that can be sliced, as a source: which axes are space, channels and cases."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from chunkify.errors import SourceError, listing, suggestion
from chunkify.geometry.boxes import Box, Shape, format_shape, round_up
from chunkify.geometry.grids import Grid
from chunkify.runtime.sizes import MIB
from chunkify.sources.ops.combine import stack
from chunkify.sources.source import (
    MOST_CASES,
    MOST_CHANNELS,
    Band,
    Hints,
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

_HELD_BYTES = 256 * MIB
SPACE, UNKNOWN = "zyx", "?"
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
    """For each axis: z, y or x; `s` for a pixel's samples; `?` if unknown; or any other letter."""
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


class _Axes(NamedTuple):
    case: int | None
    channels: tuple[int, ...]
    space: tuple[int, ...]


def array_source(header: ArrayHeader, hints: Hints) -> Source:
    path, shape = header.path, header.shape
    dtype, axes = stored_dtype(path, header.dtype), _axes(header, hints)
    spatial = checked_shape(path, tuple(shape[axis] for axis in axes.space))
    count = math.prod(shape[axis] for axis in axes.channels)
    if not count or (axes.case is not None and not shape[axes.case]):
        raise SourceError(f"{path} has the shape {format_shape(shape)}, so it holds nothing.")
    check_count(path, count, MOST_CHANNELS, "channels")
    check_count(path, 1 if axes.case is None else shape[axes.case], MOST_CASES, "cases")
    letters = [header.letters[axis] if header.letters else UNKNOWN for axis in axes.space]
    known = [header.spacing.get(letter) for letter in letters]
    grid, notes = Grid.plain(spatial), header.notes
    if all(known):
        grid = spaced_grid(spatial, [float(own or 1) for own in known])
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
        functools.partial(_open, header, axes, held, 0),
        files=header.files,
        memory=(held * row if held > 1 else 0) + 2 * math.prod(chunks) * dtype.itemsize,
        notes=notes,
    )
    if axes.case is None:
        return source
    opener = functools.partial(_open, header, axes, held)
    return replace(source, members=_Cases(source, shape[axes.case], opener))


def letters_of(dimensions: Iterable[object]) -> str:
    """From the names that a file gives its axes."""
    names = (str(name).rpartition("/")[2].lower() for name in dimensions)
    return "".join(_LETTERS.get(name, UNKNOWN) for name in names)


def chosen_names(path: str, names: list[str], hints: Hints) -> list[str]:
    """The arrays that were asked for, of those that a file has."""
    whole_name = ",".join(hints.array)
    wanted = [whole_name] if whole_name in names else [name.strip("/") for name in hints.array]
    if not wanted and len(names) != 1:
        raise SourceError(
            f"{path} holds {len(names)} arrays ({listing(names)}). Choose one with --array NAME, "
            "or several channels with --array A,B."
        )
    for name in wanted:
        if name not in names:
            raise SourceError(f"{path} has no array {name!r}. {suggestion(name, names)}")
    return wanted or names


def as_channels(sources: Mapping[str, Source]) -> Source:
    """Several arrays of one file, each of which names its channels."""
    first, *others = sources.values()
    if not others:
        return replace(first, arrays=tuple(sources))
    for name, source in sources.items():
        if (source.grid.shape, len(source.members or ())) != (
            first.grid.shape,
            len(first.members or ()),
        ):
            raise SourceError(
                f"The arrays {next(iter(sources))!r} and {name!r} of {first.path} differ in shape, "
                "so they cannot be channels. Make each a field, as in --array FIELD:NAME."
            )
    joined = stack([_named(name, source) for name, source in sources.items()])
    files = tuple(dict.fromkeys(file for source in sources.values() for file in source.files))
    members = None if first.members is None else _Joined(dict(sources))
    return replace(joined, files=files, members=members, arrays=tuple(sources))


def _named(name: str, source: Source) -> Source:
    names = [name] if len(source.bands) == 1 else [f"{name}_{n}" for n in range(len(source.bands))]
    bands = (replace(band, name=own) for band, own in zip(source.bands, names, strict=True))
    return replace(source, bands=tuple(bands), members=None)


class _Cases(Mapping[str, Source]):
    """Named by their index. Each is made when it is asked for."""

    def __init__(self, first: Source, count: int, opener: Callable[..., Read]) -> None:
        self._first, self._count, self._opener = first, count, opener

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self._count))

    def __getitem__(self, name: str) -> Source:
        if not name.isdecimal() or int(name) >= self._count:
            raise KeyError(name)
        return replace(self._first, open=functools.partial(self._opener, int(name)))


class _Joined(Mapping[str, Source]):
    def __init__(self, arrays: dict[str, Source]) -> None:
        self._members = {name: source.members or {} for name, source in arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self._members.values())))

    def __iter__(self) -> Iterator[str]:
        return iter(next(iter(self._members.values())))

    def __getitem__(self, case: str) -> Source:
        return as_channels({name: members[case] for name, members in self._members.items()})


def _axes(header: ArrayHeader, hints: Hints) -> _Axes:
    """The user's word comes first, then the file's. An axis that neither names is in space."""
    path, count = header.path, len(header.shape)
    letters = header.letters or UNKNOWN * count
    for flag, axis in (("--channel-axis", hints.channel_axis), ("--case-axis", hints.case_axis)):
        if axis is not None and not -count <= axis < count:
            raise SourceError(f"{path} has no axis {axis}. Correct {flag}.")
    case, channel = (
        None if n is None else n % count for n in (hints.case_axis, hints.channel_axis)
    )
    if case is not None and case == channel:
        raise SourceError(
            f"--case-axis and --channel-axis are the same axis of {path}. Change one."
        )
    rest = [axis for axis in range(count) if axis not in (case, channel)]
    space = [axis for axis in rest if letters[axis] in SPACE + UNKNOWN]
    others = [
        axis
        for axis in rest
        if axis not in space and letters[axis] != "s" and header.shape[axis] > 1
    ]
    is_short = hints.axes == len(space) + 1 and len(others) == 1
    if is_short and not (letters[others[0]] == "c" and any(header.channel_names)):
        space = sorted(space + others)
    while len(space) > (hints.axes or 3) and header.letters and header.shape[space[0]] == 1:
        del space[0]
    if len(space) > (hints.axes or 3):
        raise SourceError(
            f"{path} has the shape {format_shape(header.shape)}, with more axes than the patch. "
            "Name an axis of channels with --channel-axis N, or one of cases with --case-axis N."
        )
    if all(letters[axis] in SPACE for axis in space):
        space.sort(key=lambda axis: SPACE.index(letters[axis]))
    channels = tuple(axis for axis in range(count) if axis != case and axis not in space)
    return _Axes(case, channels, tuple(space))


def _open(header: ArrayHeader, axes: _Axes, held: int, case: int, workspace: Workspace) -> Read:
    """Read whole chunks along the first axis, and keep the rest for the next slab."""
    with blaming(header.path):
        values = header.open(workspace)
    dtype, length = stored_dtype(header.path, header.dtype), header.shape[axes.space[0]]
    lead = () if axes.case is None else (axes.case,)
    kept: dict[tuple[int, ...], np.ndarray] = {}

    def load(box: Box) -> np.ndarray:
        parts = dict(zip(axes.space, box, strict=True)) | dict.fromkeys(lead, slice(case, case + 1))
        wanted = tuple(parts.get(axis, slice(0, n)) for axis, n in enumerate(header.shape))
        with blaming(header.path):
            data = np.asarray(values(wanted)).transpose(*lead, *axes.channels, *axes.space)
        return data.reshape(-1, *data.shape[-len(box) :]).astype(dtype, copy=False)

    def block(start: int, box: Box) -> np.ndarray:
        key = start, *(end for part in box[1:] for end in (part.start, part.stop))
        if key not in kept:
            kept.clear()
            kept[key] = load((slice(start, min(start + held, length)), *box[1:]))
        return kept[key][:, max(box[0].start - start, 0) : box[0].stop - start].copy()

    def read(box: Box) -> Slab:
        if held <= box[0].stop - box[0].start:
            return Slab(load(box))
        starts = range(box[0].start // held * held, round_up(box[0].stop, held), held)
        return Slab(np.concatenate([block(start, box) for start in starts], axis=1))

    return read
