"""Join the parts of one field: channels into an image, and masks into a label."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from chunkify.conversion.align.aligner import Aligner
from chunkify.conversion.options.declarations import Settings
from chunkify.errors import SourceError, suggestion
from chunkify.sources.ops import combine, labels
from chunkify.sources.source import Segment, Source
from chunkify.spec.roles import LABEL


def segments_of(key: str, source: Source) -> tuple[Segment, ...] | None:
    """The named classes of a label's file: the one that it stands for, or those in its header."""
    return (
        tuple(Segment(key, channel) for channel in range(len(source.bands)))
        if key
        else source.segments
    )


def joined_image(
    parts: Sequence[tuple[str, Source]],
    channels: Sequence[str] | None,
    described: Sequence[str] | None,
    is_class_layer: Callable[[str], bool],
    bring: Callable[[Source], Source],
) -> Source:
    """`described` are the names that a data set gives all the channels.

    `bring` puts one part on the case's grid.
    """
    [(key, source), *_] = parts
    lacking = set(channels or ()) - {band.name for band in source.bands}
    if not key and lacking and lacking <= set(combine.RGB):
        parts = [(key, combine.in_colour(source))]
    named = [_with_names(key, source) for key, source in parts]
    if channels and parts[0][0] and set(channels) <= {key for key, _ in parts}:
        by_key = {key: source for (key, _), source in zip(parts, named, strict=True)}
        named, channels = [by_key[key] for key in channels], None
    stacked = combine.stack([*map(bring, _with_class_layers(named, described, is_class_layer))])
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


def _with_class_layers(
    sources: Sequence[Source], described: Sequence[str] | None, is_named: Callable[[str], bool]
) -> Iterator[Source]:
    """A channel may be named as its file, its position or a data set calls it."""
    places = itertools.count()
    for source in sources:
        bands = []
        for band, at in zip(source.bands, places, strict=False):
            names = [band.name, default_channel_name(source, at), *(described or ())[at : at + 1]]
            is_layer = any(is_named(str(name)) for name in names)
            bands.append(replace(band, holds_classes=True) if is_layer else band)
        yield replace(source, bands=tuple(bands)) if bands != list(source.bands) else source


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
        if source.burn and not key:
            return source.burn(aligner.target, classes, settings.overlap)
        if source.burn:
            if source.segments:
                raise SourceError(f"{source.path} is all of the class {key!r}. Drop --burn.")
            burnt = source.burn(aligner.target, None, "last")
            sources.append(replace(burnt, segments=segments_of(key, burnt)))
            continue
        source = replace(labels.as_label(source), segments=segments_of(key, source))
        if classes is not None and source.segments is None:
            raise SourceError(
                f"{source.path} has only class numbers, while other labels name their classes, so "
                "they cannot be matched. Save all labels in one form."
            )
        sources.append(aligner.bring(source, LABEL))
    return sources[0] if classes is None else labels.merge(sources, classes, settings.overlap)
