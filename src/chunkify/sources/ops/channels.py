"""Name a source's channels, and choose among them by name."""

from collections.abc import Sequence
from dataclasses import replace

from chunkify.errors import SourceError, suggestion
from chunkify.sources.ops.combine import pick
from chunkify.sources.source import Source


def default_channel_name(source: Source, at: int) -> str:
    return f"band{at + 1}" if source.grid.kind == "raster" else f"c{at}"


def renamed(source: Source, names: Sequence[str]) -> Source:
    bands = (replace(band, name=name) for band, name in zip(source.bands, names, strict=True))
    return replace(source, bands=tuple(bands))


def named(key: str, source: Source) -> Source:
    """Name a file's bands as channels. `key` tells the file from the field's others."""
    names = [band.name or "" for band in source.bands]
    if len(names) == 1:
        return renamed(source, [key or default_channel_name(source, 0)])
    if not all(names) or len(set(names)) < len(names):
        names = [default_channel_name(source, at) for at in range(len(names))]
    return renamed(source, [f"{key}_{name}" if key else name for name in names])


def chosen(source: Source, channels: Sequence[str], by_position: bool = True) -> Source:
    """Take some channels, by their names or by those of their positions, such as `band2`."""
    names = {str(band.name): at for at, band in enumerate(source.bands)}
    positions = {default_channel_name(source, at): at for at in range(len(source.bands))}
    numbers = positions | names if by_position else names
    for channel in channels:
        if channel not in numbers:
            hint = suggestion(channel, names)
            raise SourceError(f"{source.path} has no channel {channel!r}. {hint}")
    return renamed(pick(source, [numbers[channel] for channel in channels]), channels)
