"""Checks that the cases are alike enough to share a store and a batch."""

import contextlib
from collections.abc import Iterator

import numpy as np

from chunkify.conversion.align.conventions import declared_nodata
from chunkify.conversion.align.schema import channel_names, usual_channels
from chunkify.conversion.align.units import declared_units
from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, ambiguity, error, warning
from chunkify.conversion.inspect.parts import sources_of
from chunkify.errors import SourceError, listing
from chunkify.geometry.boxes import format_shape, resolve
from chunkify.geometry.grids import mixed_spacings
from chunkify.sources.ops.values import lacks_nodata, slabs_of
from chunkify.sources.source import Source
from chunkify.sources.units import same_unit

_SAMPLED_FILES = 32
_LEAST_NODATA_SHARE = 0.02  # A smaller share of a slab may have the nodata value by chance.


def other_channels(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse a case whose channels depart from the store's, or from those of most cases."""
    in_colour = " (for photographs: red,green,blue)" if subject.schema.kind == "raster" else ""
    for field in subject.schema.fields:
        cases = [case for case in subject.cases if field.name in case.fields]
        sources = [case.fields[field.name] for case in cases]
        expected = usual_channels(field.name, sources) if subject.is_new else field.channels
        places = {channel: place for place, channel in enumerate(expected)}
        for case, source in zip(cases, sources, strict=True):
            if (names := channel_names(field.name, source)) == expected:
                continue
            # Bands described by date or by file are named differently in each case, which is fine.
            is_keyed = field.role.holds_classes or any(part.key for part in case.parts[field.name])
            has_moved = any(places.get(name, place) != place for place, name in enumerate(names))
            if len(names) != len(expected) or has_moved or is_keyed:
                yield error(
                    case.name,
                    f"{source.path} gives {field.name} the channels {listing(names)}, and the "
                    f"other cases have {listing(expected)}. Make them alike, or choose with "
                    f"--channels{in_colour}.",
                )


def other_kinds(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse a case of another kind, or with another number of axes, than the store's."""
    kind, ndim = subject.schema.kind, len(subject.schema.patch)
    for case in subject.cases:
        if (case.grid.kind, case.grid.ndim) != (kind, ndim):
            yield error(
                case.name,
                f"{case.path} is a {case.grid.ndim}D {case.grid.kind}, and the store is "
                f"of {ndim}D {kind}s. Convert it into a store of its own.",
            )


def mixed_spacing(subject: Subject) -> Iterator[Diagnostic]:
    spacings = np.array([case.grid.spacing for case in subject.cases if case.grid.has_spacing])
    if not subject.spec.grid.resize and mixed_spacings(spacings):
        low, high = (format_shape(end.tolist()) for end in (spacings.min(0), spacings.max(0)))
        where = f" in the recipe of {subject.request.like}" if subject.request.like else ""
        yield warning(
            f"The cases differ in spacing (from {low} to {high}). --spacing median{where} makes "
            "them alike."
        )


def mixed_windows(subject: Subject) -> Iterator[Diagnostic]:
    patch = subject.schema.patch
    sizes = sorted({resolve(patch, case.grid.shape) for case in subject.cases})
    if len(sizes) > 1:
        yield warning(
            f"A patch of {format_shape(patch)} is {format_shape(sizes[0])} in one case and "
            f"{format_shape(sizes[-1])} in another, so they cannot share a batch. Use --resize or "
            "--crop; or load them with a size=, or with batch_size=1."
        )


def mixed_units(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse a case or a date that gives a channel another unit than the store's."""
    others = "the other files, or those of --like," if subject.request.like else "the other files"
    for field in subject.schema.fields:
        expected = subject.spec.fields[field.name].declared_units
        for case in subject.fresh:
            for channel, unit in declared_units(case, field):
                if same_unit(unit, expected[channel]):
                    continue
                files = sources_of(case.parts[field.name])
                paths = (file.path for file in files if any(b.unit == unit for b in file.bands))
                text = (
                    f"{next(paths)} gives {channel} in {unit!r}, and {others} in "
                    f"{expected[channel]!r}. Save them in one unit."
                )
                yield ambiguity(case.name, text, "mixed-units")


def unlike_images(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse a second image, such as a later date, that was not given the first one's channels."""
    rules = subject.spec.fields
    for other in subject.schema.images[1:]:
        first = subject.schema.images[0]
        if rules[other.name].channels or other.channels == first.channels:
            continue
        is_meant = rules[first.name].channels or len(first.channels) == len(other.channels)
        if is_meant and set(first.channels) <= set(other.channels):
            text = (
                f"{first.name} has the channels {listing(first.channels)}, and {other.name} has "
                f"{listing(other.channels)}. Say which {other.name} should have, as in --channels "
                f"{other.name}:{','.join(first.channels)}."
            )
            yield ambiguity(None, text)


def untagged_nodata(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse files that lack the others' nodata tag, and yet have areas of that value."""
    for name, rules in subject.spec.stored_fields.items():
        parts = [part for case in subject.cases for part in case.parts[name]]
        for key, nodata in declared_nodata(parts, rules).items():
            files = sources_of(part for part in parts if part.key == key)
            if key in rules.assumed_nodata or rules.nodata or not subject.fresh:
                continue
            untagged = [file for file in files if lacks_nodata(file)]
            sample = untagged[:: len(untagged) // _SAMPLED_FILES + 1]
            if bare := [file.path for file in sample if _has_areas_of(file, nodata)]:
                text = (
                    f"{listing(bare, 3)} has no nodata tag, and the other files of {name} declare "
                    f"{nodata:g}. Add --nodata {name}:{nodata:g} and --overwrite."
                )
                yield ambiguity(None, text, "untagged-nodata")


def _has_areas_of(file: Source, value: float) -> bool:
    with contextlib.suppress(SourceError):  # The conversion reports it.
        return any((slab.data == value).mean() > _LEAST_NODATA_SHARE for _, slab in slabs_of(file))
    return False


def ambiguous_files(subject: Subject) -> Iterator[Diagnostic]:
    """Pass on the ambiguities that the readers found in the headers."""
    for case in subject.fresh:
        for part in (part for parts in case.parts.values() for part in parts):
            for question in part.content.origin.questions:
                yield ambiguity(case.name, question.text, question.kind)
