"""Take single dates out of a file that has an axis of them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box, box_shape, box_start
from chunkify.runtime.sizes import MIB
from chunkify.sources.ops.combine import pick, stack
from chunkify.sources.source import Dates, Read, Slab, Source, Workspace
from chunkify.spec.dates import format_time
from chunkify.spec.times import parse_times

_USUAL_RUN_BYTES, _MOST_RUN_BYTES = 8 * MIB, 256 * MIB
OpenRun = Callable[[range, Workspace], Read]
"""Opens a run of dates. A slab holds the channels of the first date, then of the next."""


def positions_of(path: str, times: Sequence[int]) -> dict[int, int]:
    positions = {time: at for at, time in enumerate(times)}
    if len(positions) < len(times):
        repeated = next(time for at, time in enumerate(times) if positions[time] != at)
        raise SourceError(f"{path} has the time {format_time(repeated)} twice. Remove one.")
    return positions


def at_time(source: Source, time: int | None) -> Source:
    """Return one date of a source, or for None its first. One without dates stays as it is."""
    if source.dates is None:
        return source
    return _at_position(source, 0 if time is None else source.dates.positions[time])


def _at_position(source: Source, position: int) -> Source:
    if (dates := source.dates) is None:
        return source
    bands = (dates.bands[position],) if dates.bands else source.bands
    return replace(source, open=functools.partial(dates.open, position), bands=bands, dates=None)


def stacked_dates(sources: Sequence[Source]) -> Source:
    """Stack the arrays of one file as channels. An array without dates serves for every date."""
    dated = [source.dates for source in sources if source.dates]
    if any(dates.positions != dated[0].positions for dates in dated):
        raise SourceError(
            f"The arrays of {sources[0].path} differ in their dates, so they cannot be channels. "
            "Make each a field, as in --array FIELD:NAME, and add --optional FIELD."
        )
    opener = functools.partial(_open_stacked, tuple(sources))
    return replace(stack(sources), dates=Dates(dated[0].positions, opener) if dated else None)


def _open_stacked(sources: tuple[Source, ...], position: int, workspace: Workspace) -> Read:
    return stack([_at_position(source, position) for source in sources]).open(workspace)


def channels_as_dates(source: Source) -> Source:
    """Make each channel a date: the one that it is named by, or else its position."""
    count = len(source.bands)
    try:
        names = [band.name or "" for band in source.bands]
        times = list(map(parse_times(names).__getitem__, names))
    except ValueError:
        times = list(range(count))
    date_bytes = source.nbytes // count
    run = run_length(count, date_bytes)
    opener = functools.partial(_open_channel, source, run)
    bands = tuple(replace(band, name=None) for band in source.bands)
    dates = Dates(positions_of(source.path, times), opener, bands)
    memory = source.memory + min(source.nbytes, 2 * _MOST_RUN_BYTES)
    dated = replace(source, rgb=None, memory=memory, dates=dates)
    return replace(_at_position(dated, 0), dates=dates)


def _open_channel(source: Source, run: int, position: int, workspace: Workspace) -> Read:
    def open_run(positions: range, inner: Workspace) -> Read:
        return pick(source, positions).open(inner)

    everything = range(len(source.bands))
    return open_in_runs(open_run, (id(source), 0), everything, run, position, workspace)


def run_length(chunk: int, date_bytes: int) -> int:
    """Return how many dates to read at once, if the file decodes `chunk` of them together."""
    wanted = max(1, _USUAL_RUN_BYTES // (chunk * date_bytes)) * chunk
    return max(1, min(wanted, _MOST_RUN_BYTES // date_bytes))


def open_in_runs(
    open_run: OpenRun,
    key: tuple[int, int],
    positions: range,
    length: int,
    position: int,
    workspace: Workspace,
) -> Read:
    """Open a date by reading a run of them, which is kept for the next.

    `key` identifies the array and its case. Each array keeps only its latest run.
    """
    if workspace.kept is None or length == 1:
        return open_run(positions[position : position + 1], workspace)
    array, case = key
    run = positions[position - position % length :][:length]
    if workspace.kept.get(array, [None])[0] != (case, run):
        workspace.kept[array] = (case, run), {}
    slabs = workspace.kept[array][1]
    opened = functools.cache(lambda: open_run(run, workspace))

    def read(box: Box) -> Slab:
        place = box_start(box), box_shape(box)
        if place not in slabs:
            slabs[place] = opened()(box)
        channels = len(slabs[place].data) // len(run)
        first = (position - run.start) * channels
        return slabs[place][(list(range(first, first + channels)),)]

    return read
