"""Join the parts of one field: channels into an image, and masks into a label."""

from collections.abc import Sequence
from dataclasses import replace

from chunkify.conversion.options import Settings
from chunkify.conversion.plan.alignment import Aligner
from chunkify.errors import SourceError, suggestion
from chunkify.roles import IMAGE, LABEL
from chunkify.sources.ops import combine, labels
from chunkify.sources.source import Segment, Source


def segments_of(key: str, source: Source) -> tuple[Segment, ...] | None:
    """The named classes of a label's file: the one that it stands for, or those in its header."""
    return (
        tuple(Segment(key, channel) for channel in range(len(source.bands)))
        if key
        else source.segments
    )


def joined_image(
    parts: Sequence[tuple[str, Source]],
    aligner: Aligner,
    channels: Sequence[str] | None,
    described: Sequence[str] | None,
) -> Source:
    """`described` are the names that a data set gives all the channels."""
    [(key, source), *_] = parts
    lacking = set(channels or ()) - {band.name for band in source.bands}
    if not key and lacking and lacking <= set(combine.RGB):
        parts = [(key, combine.in_colour(source))]
    named = [_with_names(key, source) for key, source in parts]
    if channels and parts[0][0] and set(channels) <= {key for key, _ in parts}:
        by_key = {key: source for (key, _), source in zip(parts, named, strict=True)}
        named, channels = [by_key[key] for key in channels], None
    stacked = combine.stack([aligner.bring(source, IMAGE) for source in named])
    if described:
        if len(described) != len(stacked.bands):
            raise SourceError(
                f"{stacked.path} has {len(stacked.bands)} channels, and dataset.json names "
                f"{len(described)}. Correct one of them."
            )
        bands = (replace(band, name=n) for band, n in zip(stacked.bands, described, strict=True))
        stacked = replace(stacked, bands=tuple(bands))
    if not channels:
        return stacked
    names = {str(band.name): at for at, band in enumerate(stacked.bands)}
    places = {default_channel_name(stacked, at): at for at in range(len(stacked.bands))}
    numbers = names if parts[0][0] else places | names
    for channel in channels:
        if channel not in numbers:
            hint = suggestion(channel, names)
            raise SourceError(f"{stacked.path} has no channel {channel!r}. {hint}")
    picked = combine.pick(stacked, [numbers[channel] for channel in channels])
    bands = (replace(band, name=name) for band, name in zip(picked.bands, channels, strict=True))
    return replace(picked, bands=tuple(bands))


def default_channel_name(source: Source, at: int) -> str:
    return f"band{at + 1}" if source.grid.kind == "raster" else f"c{at}"


def _with_names(key: str, source: Source) -> Source:
    """A file's bands under the names that they get as channels. `key` is the file's own."""
    names = [band.name or "" for band in source.bands]
    if len(names) == 1:
        names = [key or default_channel_name(source, 0)]
    else:
        if not all(names) or len(set(names)) < len(names):
            names = [default_channel_name(source, at) for at in range(len(names))]
        names = [f"{key}_{name}" if key else name for name in names]
    bands = (replace(band, name=name) for band, name in zip(source.bands, names, strict=True))
    return replace(source, bands=tuple(bands))


def joined_label(
    parts: Sequence[tuple[str, Source]],
    aligner: Aligner,
    classes: dict[str, int] | None,
    settings: Settings,
) -> Source:
    sources = []
    for key, source in parts:
        source = replace(labels.as_label(source), segments=segments_of(key, source))
        if classes is not None and source.segments is None:
            raise SourceError(
                f"{source.path} has only class numbers, while other labels name their classes, so "
                "they cannot be matched. Save all labels in one form."
            )
        sources.append(aligner.bring(source, LABEL))
    return sources[0] if classes is None else labels.merge(sources, classes, settings.overlap)
