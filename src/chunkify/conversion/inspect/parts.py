"""From the headers of a case's files to the parts of its fields."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkify.conversion.find.findings import FoundCase, two_files
from chunkify.errors import SourceError, listing
from chunkify.geometry.grids import Grid
from chunkify.sources.declared import spaced_grid
from chunkify.sources.formats.dicom.labels import Contours
from chunkify.sources.formats.pictures import exchanges_axes, upright
from chunkify.sources.formats.vectors import placed_on
from chunkify.sources.ops import colours
from chunkify.sources.ops.burn import Shapes
from chunkify.sources.ops.channels import chosen, named
from chunkify.sources.ops.class_names import spellings
from chunkify.sources.ops.dates import at_time
from chunkify.sources.ops.masks import masked_by, validity
from chunkify.sources.ops.mosaic import footprint, is_map, mosaic
from chunkify.sources.ops.planes import as_plane, as_volume
from chunkify.sources.ops.units import with_one_unit
from chunkify.sources.ops.values import lacks_nodata, with_nodata
from chunkify.sources.source import Content, MultiCase, Segment, Source
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.spec.rules import FieldRules, StoreSpec


class Part(NamedTuple):
    """What one file, or one stack of slices, gives a field."""

    key: str
    """The channel or the class that it stands for, or else ''."""
    content: Source | Shapes

    @property
    def segments(self) -> tuple[Segment, ...] | None:
        """A label's named classes: the one that it stands for, or those in its header."""
        if not self.key:
            return self.content.segments
        channels = len(self.content.bands) if isinstance(self.content, Source) else 1
        return tuple(Segment(self.key, channel) for channel in range(channels))


Parts = dict[str, list[Part]]
"""A case's parts, by field."""


def sources_of(parts: Iterable[Part]) -> list[Source]:
    """Return the parts that have pixels."""
    return [part.content for part in parts if isinstance(part.content, Source)]


def segments_of(parts: Iterable[Part]) -> list[Segment]:
    """Return the named classes of all of a label's parts."""
    return [segment for part in parts for segment in part.segments or ()]


def grid_key(grid: Grid) -> Hashable:
    """Return a key that only identical grids share."""
    return grid.shape, grid.crs, grid.affine.tobytes()


def respelt(parts: Sequence[Part], rules: FieldRules) -> list[Part]:
    """Rename a label's segments to the store's spelling of their classes."""
    names = [segment.name for segment in segments_of(parts)]
    stored_names = spellings(names, rules) if names else {}

    def renamed(part: Part) -> Part:
        key, content = part
        if key or not content.segments:
            return Part(stored_names.get(key, key), content)
        segments = (replace(s, name=stored_names.get(s.name, s.name)) for s in content.segments)
        content = replace(content, segments=tuple(segments))
        return Part(
            key,
            replace(content, spellings=stored_names) if isinstance(content, Shapes) else content,
        )

    return [renamed(part) if stored_names else part for part in parts]


def reference_of(parts: Parts) -> Source:
    """Return the source whose grid is the case's: the first one."""
    return next(source for listed in parts.values() for source in sources_of(listed))


def parts_of(case: FoundCase, spec: StoreSpec, header: Callable[[str, str], Content]) -> Parts:
    """Sort a case's headers into parts. `header` gives one from its field and its path."""
    contents = {
        name: [
            (key, _as_shown(_of_date(header(name, path), case), rules))
            for key, path in case.files[name]
        ]
        for name, rules in spec.fields.items()
    }
    if not any(contents.values()):
        raise SourceError("A case has none of its fields. Remove it.")
    first = next(content for pairs in contents.values() for _, content in pairs)
    contents = {
        name: [
            (key, _turned_with(content, first))
            for key, content in _stacked(name, pairs, case, first, spec.fields[name])
        ]
        for name, pairs in contents.items()
    }
    images = [
        content
        for name, pairs in contents.items()
        for _, content in pairs
        if isinstance(content, Source) and not spec.fields[name].is_label
    ]
    parts = {
        name: [Part(key, placed) for key, content in pairs for placed in _placed(content, images)]
        for name, pairs in contents.items()
    }
    is_flat = any(
        source.grid.ndim == 2 for listed in parts.values() for source in sources_of(listed)
    )
    is_flat |= len(spec.layout.patch) == 2
    return {
        name: [_finished(part, spec.fields[name], is_flat) for part in listed]
        for name, listed in parts.items()
    }


def _of_date(content: Content, case: FoundCase) -> Content:
    """Pick the case's date from a file that has an axis of dates."""
    if not (isinstance(content, Source) and content.dates):
        return content
    is_on_axis = case.date and case.date.time in content.dates.positions
    return at_time(content, case.date.time if case.date and is_on_axis else None)


def _as_shown(content: Content, rules: FieldRules) -> Content:
    """Give an image its palette's colours. A map's palette stands for classes, and stays."""
    if not isinstance(content, Source) or content.grid.located or rules.has_early_defaults:
        return content
    if rules.role is IMAGE and not rules.categorical:
        return colours.as_shown(content)
    is_undecided = rules.is_label and rules.threshold is None and not rules.colours
    return colours.two_toned(content) if is_undecided and content.origin.is_lossy else content


def _turned_with(content: Content, image: Content) -> Content:
    """Turn a mask upright as its picture was, if its shape fits only the unturned picture."""
    if not (isinstance(content, Source) and isinstance(image, Source) and image.origin.is_turned):
        return content
    shape = image.grid.shape
    tag = image.origin.orientation
    is_as_saved = exchanges_axes(tag) and content.grid.shape == shape[::-1] != shape
    if is_as_saved and content.origin.orientation == 1:
        return upright(content.noting(orientation=tag))
    return content


def _stacked(
    name: str, pairs: list[tuple[str, Content]], case: FoundCase, first: Content, rules: FieldRules
) -> list[tuple[str, Content]]:
    """Join the files that stand for the same channel or class, which are slices or tiles."""
    stacked: list[tuple[str, Content]] = []
    for key, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        contents = [_of_date(_member(content, case.member, first), case) for _, content in group]
        slices = [content for content in contents if isinstance(content, Source)]
        if len(slices) > 1 and not rules.is_label:
            slices = with_one_unit(slices)
        if len(contents) > 1 and rules.is_tiled:
            if not all(map(is_map, contents)):
                whose = case.date.name if case.date else "one case"
                paths = [content.path for content in contents[:2]]
                if isinstance(contents[0], Shapes):
                    raise SourceError(
                        f"Several files of shapes are the {name} of {whose}: {listing(paths)}. "
                        "Join them into one file, as with ogrmerge -single; or name each after "
                        "its case, and put {case} in the pattern."
                    )
                raise SourceError(two_files(f"{name} {key}".strip(), whose, *paths))
            stacked.append((key, _mosaic(slices, first, rules)))
            continue
        if len(slices) < len(contents) > 1:
            raise SourceError(f"{contents[0].path} has no pixels to stack as slices. Drop {{z}}.")
        has_two_depths = {255, 65535} <= set(map(colours.white_of, slices))
        if has_two_depths and not (rules.is_label or rules.has_early_defaults):
            slices = list(map(colours.in_16_bits, slices))
        stacked.append((key, as_volume(slices) if len(slices) > 1 else contents[0]))
    return stacked


def _mosaic(tiles: list[Source], first: Content, rules: FieldRules) -> Source:
    """Join tiles. One that lacks a nodata tag gets that of the others."""
    declared = {band.nodata for tile in tiles for band in tile.bands if not math.isnan(band.nodata)}
    if len(declared) == 1 and not (rules.is_label and declared == {0}):
        tiles = [with_nodata(tile, min(declared)) if lacks_nodata(tile) else tile for tile in tiles]
    for nodata in reversed(rules.nodata):
        tiles = [with_nodata(tile, nodata) for tile in tiles]
    is_other_field = isinstance(first, Source) and all(first.path != tile.path for tile in tiles)
    onto = first.grid if isinstance(first, Source) and is_other_field and is_map(first) else None
    may_blend = not (rules.is_label or rules.categorical)
    method = rules.interpolation if may_blend and rules.interpolation else "nearest"
    joined = mosaic(tiles, rules.overlap, method, onto)
    if rules.role is LABEL and declared == {0} and not rules.nodata:
        # A tag of 0 may mean background, which the ground between the tiles is not.
        return masked_by(joined, validity(mosaic(footprint(tiles), "first", onto=onto), (0,)))
    return joined


def _member(content: Content, member: str, first: Content) -> Content:
    """Take a case out of a file of several. A file of one case is shared by all of them."""
    if not isinstance(content, MultiCase):
        return content
    expected = len(first.members) if isinstance(first, MultiCase) else 1
    if member not in content.members or len(content.members) != expected:
        what, fix = "cases", "Check --case-axis"
        if content.first.origin.series:
            what, fix = "DICOM series", "Choose one with --series [FIELD:]TAG=VALUE"
        raise SourceError(
            f"{content.path} holds {len(content.members):,} {what} "
            f"({listing(content.members, 4)}), and {first.path} gives {expected:,}. {fix}."
        )
    source = content.members[member]
    stamps = source.origin.stamps or content.origin.stamps
    return source.noting(stamps=stamps, ignored=content.origin.ignored)


def _placed(content: Content, images: Sequence[Source]) -> Sequence[Source | Shapes]:
    """Place contours or shapes on the images that they were drawn on."""
    if isinstance(content, Contours):
        return content.on_images(images)
    if isinstance(content, Shapes):
        return [placed_on(content, images)]
    assert isinstance(content, Source)
    return [content]


def _finished(part: Part, rules: FieldRules, is_flat: bool) -> Part:
    key, source = part
    if not isinstance(source, Source):
        return part
    source = _with_voxel_size(as_plane(source) if is_flat else source, rules.voxel_size)
    return Part(key, _with_classes(source, rules) if rules.role is LABEL else source)


def _with_classes(source: Source, rules: FieldRules) -> Source:
    """Turn a label's channels or colours into one channel of classes."""
    if rules.channels:
        source = replace(chosen(named("", source), rules.channels), rgb=None)
        source = replace(source, bands=tuple(replace(band, name=None) for band in source.bands))
    if rules.colours:
        return colours.by_colour(source, rules.colours)
    if rules.threshold is not None:
        return colours.thresholded(source, rules.threshold)
    return colours.as_grey(source)


def _with_voxel_size(source: Source, voxel_size: tuple[float, ...] | None) -> Source:
    grid = source.grid
    if voxel_size is None:
        return source
    if grid.located:
        return source.noting(ignored=(*source.origin.ignored, "voxel_size"))
    if len(voxel_size) not in (1, grid.ndim):
        raise SourceError(
            f"{source.path} has {grid.ndim} axes. Give --voxel-size one number, or one for each."
        )
    return replace(source, grid=spaced_grid(grid.shape, np.resize(voxel_size, grid.ndim).tolist()))
