"""Join the parts of one field: channels into an image, and masks into a label."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from chunkify.conversion.align.aligner import Aligner
from chunkify.conversion.inspect.parts import Part, sources_of
from chunkify.errors import SourceError, counted, listing
from chunkify.geometry.grids import Grid
from chunkify.sources.ops import combine, labels
from chunkify.sources.ops.burn import Shapes, burnt, keeping_small_shapes
from chunkify.sources.ops.channels import chosen, default_channel_name, named, renamed
from chunkify.sources.ops.mosaic import is_map
from chunkify.sources.source import Source
from chunkify.spec.rules import FieldRules


def joined_image(
    name: str, parts: Sequence[Part], rules: FieldRules, bring: Callable[[Source], Source]
) -> Source:
    """Stack a field's files, and choose and name its channels. `bring` puts a file on the grid."""
    keys = [part.key for part in parts]
    sources = sources_of(parts)
    channels = rules.channels
    lacking = set(channels) - {band.name for band in sources[0].bands}
    if not keys[0] and lacking and lacking <= set(combine.RGB):
        sources = [combine.in_colour(sources[0])]
    by_key = {key: named(key, source) for key, source in zip(keys, sources, strict=True)}
    picks_files = bool(keys[0] and channels) and set(channels) <= set(keys)
    sources = [by_key[key] for key in channels] if picks_files else list(by_key.values())
    is_named_alike = bool(rules.channel_names and channels) and set(channels) <= _names(sources)
    described = () if picks_files or is_named_alike else rules.names_by_position
    image = combine.stack([*map(bring, _with_class_layers(name, sources, rules, described))])
    has_bands = rules.band_order and set(rules.band_order) <= _names([image])
    is_all_wanted = len(rules.band_order) == len(image.bands) or rules.follows_first_image
    if has_bands and is_all_wanted and not (described or channels):
        image = chosen(image, rules.band_order)
    if described:
        image = _renamed(image, described, "dataset.json names")
    if picks_files and rules.channel_names and set(rules.channel_names) <= _names([image]):
        return chosen(image, rules.channel_names)
    if channels and not picks_files:
        image = chosen(image, channels, by_position=not keys[0])
    return _renamed(image, rules.channel_names, "--like has") if rules.channel_names else image


def _names(sources: Sequence[Source]) -> set[str | None]:
    return {band.name for source in sources for band in source.bands}


def _renamed(image: Source, names: Sequence[str], whose: str) -> Source:
    if len(names) != len(image.bands):
        raise SourceError(
            f"{image.path} has {counted(len(image.bands), 'channel')}, and {whose} {len(names)} "
            f"({listing(names)}). Correct one of them, or choose with --channels."
        )
    return renamed(image, names)


def _with_class_layers(
    name: str, sources: Sequence[Source], rules: FieldRules, described: Sequence[str]
) -> Iterator[Source]:
    """Mark the channels that `--categorical` names by their field, file, position or data set."""
    stored_as = dict(zip(rules.channels, rules.channel_names, strict=False))
    places = itertools.count()
    for source in sources:
        bands = []
        for band, at in zip(source.bands, places, strict=False):
            names = [
                name,
                str(band.name),
                default_channel_name(source, at),
                *described[at : at + 1],
            ]
            names += [stored_as[known] for known in names if known in stored_as]
            names += () if rules.channels else rules.channel_names[at : at + 1]
            is_layer = not set(names).isdisjoint(rules.categorical)
            bands.append(replace(band, holds_classes=True) if is_layer else band)
        yield replace(source, bands=tuple(bands)) if bands != list(source.bands) else source


def joined_label(parts: Sequence[Part], rules: FieldRules, aligner: Aligner) -> Source:
    """Merge a label's files into one map, or into a channel for each class."""
    classes = rules.class_numbers
    sources = []
    for part in parts:
        key, content = part
        if isinstance(content, Shapes) and not key:
            return _burnt(content, aligner.target, classes, rules)
        if isinstance(content, Shapes):
            if content.segments:
                raise SourceError(f"{content.path} is all of the class {key!r}. Drop --burn.")
            source = _burnt(content, aligner.target, None, replace(rules, overlap="last"))
            sources.append(replace(source, segments=part.segments))
            continue
        source = replace(labels.as_label(content), segments=part.segments)
        if classes is not None and source.segments is None:
            raise SourceError(
                f"{source.path} has only class numbers, while other labels name their classes, so "
                "they cannot be matched. Save all labels in one form."
            )
        sources.append(_on_grid(source, rules, aligner))
    return sources[0] if classes is None else labels.merge(sources, classes, rules.overlap)


def _on_grid(label: Source, rules: FieldRules, aligner: Aligner) -> Source:
    """Bring a label to the grid. A map's tag of 0 may mean background, so it cannot fill gaps."""
    is_tagged = all(band.nodata == 0 for band in label.bands) and not rules.nodata
    if not (is_tagged and is_map(label)) or rules.has_early_defaults:
        return aligner.bring(label, rules)
    untagged = tuple(replace(band, nodata=math.nan) for band in label.bands)
    return replace(aligner.bring(replace(label, bands=untagged), rules), bands=label.bands)


def _burnt(shapes: Shapes, grid: Grid, classes: dict[str, int] | None, rules: FieldRules) -> Source:
    label = burnt(shapes, grid, classes, rules.overlap)
    return label if rules.has_early_defaults else keeping_small_shapes(label, shapes, classes)
