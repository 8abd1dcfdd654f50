"""Make a source of anything that can be sliced, or of several such arrays in one file."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError, listing, suggestion
from chunkify.geometry.boxes import Box, Shape, round_up
from chunkify.geometry.grids import Grid, same_grid
from chunkify.runtime.sizes import MIB
from chunkify.sources.declared import MOST_CASES, check_count, spaced_grid, stored_dtype
from chunkify.sources.failures import blaming
from chunkify.sources.formats.axes import SPACE, UNKNOWN, ArrayHeader, Axes, axes_of
from chunkify.sources.ops.channels import renamed
from chunkify.sources.ops.dates import (
    OpenRun,
    open_in_runs,
    positions_of,
    run_length,
    stacked_dates,
)
from chunkify.sources.source import Dates, MultiCase, Origin, Read, Slab, Source, Workspace
from chunkify.spec.rules import FieldRules

_HELD_BYTES = 256 * MIB


def array_source(header: ArrayHeader, rules: FieldRules) -> Source | MultiCase:
    path, shape = header.path, header.shape
    dtype = stored_dtype(path, header.dtype)
    axes = axes_of(header, rules)
    grid, notes = _grid_and_notes(header, axes)
    count = math.prod(shape[axis] for axis in axes.channels)
    names = header.channel_names if len(header.channel_names) == count else (None,) * count
    chunks = header.chunks or (1,) * len(shape)
    row_bytes = count * math.prod(shape[axis] for axis in axes.space[1:]) * dtype.itemsize
    held_rows = chunks[axes.space[0]] if chunks[axes.space[0]] * row_bytes <= _HELD_BYTES else 1
    source = Source(
        path,
        grid,
        dtype,
        tuple(replace(header.band, name=name) for name in names),
        functools.partial(_open, header, axes, held_rows, 0, range(1)),
        sequential=header.is_stream and axes.case is None and axes.time is None,
        memory=(held_rows * row_bytes if held_rows > 1 else 0)
        + 2 * math.prod(chunks) * dtype.itemsize,
        origin=Origin(
            files=header.files,
            notes=header.notes + notes,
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
    of_case = functools.partial(_of_case, source, header, axes, held_rows, positions, run)
    if axes.case is None:
        return of_case(0)
    return MultiCase(path, _Cases(shape[axes.case], of_case), origin=source.origin)


def _grid_and_notes(header: ArrayHeader, axes: Axes) -> tuple[Grid, tuple[str, ...]]:
    path = header.path
    shape = tuple(header.shape[axis] for axis in axes.space)
    letters = [header.all_letters[axis] for axis in axes.space]
    spacing = [header.spacing.get(letter) for letter in letters]
    grid = Grid.plain(shape)
    notes = []
    if header.grid and "".join(letters) == SPACE[-header.grid.ndim :]:
        grid = header.grid
    elif all(spacing):
        grid = spaced_grid(shape, [float(step or 1) for step in spacing])
        if header.origin is not None:
            grid.affine[:-1, -1] = [header.origin.get(letter, 0) for letter in reversed(letters)]
            grid = replace(grid, located=True)
    elif any(spacing):
        notes.append(f"{path} gives a spacing for only some axes. Give all with --voxel-size.")
    if set(letters) - set(SPACE + UNKNOWN):
        notes.append(f"The patch has an axis more than {path}, so its frames are taken as slices.")
    return grid, tuple(notes)


def _of_case(
    first: Source,
    header: ArrayHeader,
    axes: Axes,
    held_rows: int,
    positions: Mapping[int, int],
    run: int,
    case: int,
) -> Source:
    opener = functools.partial(_open, header, axes, held_rows, case)
    open_date = functools.partial(_open_date, opener, header, case, len(positions), run)
    dates = Dates(positions, open_date) if positions else None
    return replace(first, open=functools.partial(opener, range(1)), dates=dates)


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


def source_of_arrays(headers: Mapping[str, ArrayHeader], rules: FieldRules) -> Source | MultiCase:
    """Make one source of the chosen arrays of a file, by their names."""
    return as_channels({name: array_source(header, rules) for name, header in headers.items()})


def as_channels(arrays: Mapping[str, Source | MultiCase]) -> Source | MultiCase:
    """Join several arrays of one file, each of which names its channels."""
    first, *others = arrays.values()
    if not others:
        return first.noting(arrays=tuple(arrays))
    for name, content in arrays.items():
        if _shape_and_cases(content) != _shape_and_cases(first):
            raise SourceError(
                f"The arrays {next(iter(arrays))!r} and {name!r} of {first.path} differ in shape, "
                "so they cannot be channels. Make each a field, as in --array FIELD:NAME."
            )
        grids = _grid_of(first), _grid_of(content)
        if all(grid.located for grid in grids) and not same_grid(*grids):
            raise SourceError(
                f"The arrays {next(iter(arrays))!r} and {name!r} of {first.path} lie on different "
                "grids. Make each a field, as in --array FIELD:NAME, and add --align."
            )
    multiple = {name: cases for name, cases in arrays.items() if isinstance(cases, MultiCase)}
    single = {name: source for name, source in arrays.items() if isinstance(source, Source)}
    joined = MultiCase(first.path, _StackedCases(multiple)) if multiple else _stacked(single)
    files = dict.fromkeys(file for content in arrays.values() for file in content.origin.files)
    return joined.noting(files=tuple(files), arrays=tuple(arrays))


def _grid_of(content: Source | MultiCase) -> Grid:
    return content.grid if isinstance(content, Source) else content.first.grid


def _shape_and_cases(content: Source | MultiCase) -> tuple[Shape, int | None]:
    cases = len(content.members) if isinstance(content, MultiCase) else None
    return _grid_of(content).shape, cases


def _stacked(arrays: Mapping[str, Source]) -> Source:
    return stacked_dates([_named(name, source) for name, source in arrays.items()])


def _named(name: str, source: Source) -> Source:
    names = [f"{name}_{band.name or n}" for n, band in enumerate(source.bands)]
    return renamed(source, names if len(names) > 1 else [name])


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


class _StackedCases(Mapping[str, Source]):
    """The cases of several arrays, each with the arrays stacked as its channels."""

    def __init__(self, arrays: dict[str, MultiCase]) -> None:
        self._members = {name: cases.members for name, cases in arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self._members.values())))

    def __iter__(self) -> Iterator[str]:
        return iter(next(iter(self._members.values())))

    def __getitem__(self, case: str) -> Source:
        return _stacked({name: members[case] for name, members in self._members.items()})


def _open(
    header: ArrayHeader, axes: Axes, held_rows: int, case: int, dates: range, workspace: Workspace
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
            kept[key] = load((slice(start, min(start + held_rows, sizes[0])), *box[1:]))
        return kept[key][:, max(box[0].start - start, 0) : box[0].stop - start].copy()

    def in_file_order(box: Box) -> np.ndarray:
        if held_rows <= box[0].stop - box[0].start:
            return load(box)
        starts = range(
            box[0].start // held_rows * held_rows, round_up(box[0].stop, held_rows), held_rows
        )
        blocks = [block(start, box) for start in starts[:: steps[0]]]
        return np.concatenate(blocks[:: steps[0]], axis=1)

    def read(box: Box) -> Slab:
        mirrored = tuple(
            part if step > 0 else slice(size - part.stop, size - part.start)
            for part, step, size in zip(box, steps, sizes, strict=True)
        )
        return Slab(in_file_order(mirrored)[:, *(slice(None, None, step) for step in steps)])

    return read
