"""Checks that the cases are alike enough to share a store and a batch."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from chunkify.conversion.align.schema import channel_names, usual_channels
from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, error, warning
from chunkify.errors import listing
from chunkify.geometry.boxes import format_shape, resolve
from chunkify.geometry.grids import mixed_spacings


def other_channels(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse a case whose channels depart from the store's, or from those of most cases."""
    in_colour = " (for photographs: red,green,blue)" if subject.schema.kind == "raster" else ""
    for at, field in enumerate(subject.schema.fields):
        sources = [case.sources[at] for case in subject.cases]
        expected = usual_channels(field.name, sources) if subject.is_new else field.channels
        places = {channel: place for place, channel in enumerate(expected)}
        for case, source in zip(subject.cases, sources, strict=True):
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
    kind, ndim = subject.schema.kind, len(subject.schema.patch)
    for case in subject.cases:
        if (case.grid.kind, case.grid.ndim) != (kind, ndim):
            yield error(
                case.name,
                f"{case.sources[0].path} is a {case.grid.ndim}D {case.grid.kind}, and the store is "
                f"of {ndim}D {kind}s. Convert it into a store of its own.",
            )


def mixed_grids(subject: Subject) -> Iterator[Diagnostic]:
    located = [case.grid for case in subject.cases if case.grid.has_spacing]
    spacings = np.array([grid.spacing for grid in located])
    orientations = [code for code, _ in Counter(grid.orientation for grid in located).most_common()]
    differences, options = [], []
    if not subject.spec.grid.resize and mixed_spacings(spacings):
        ends = (format_shape(end.tolist()) for end in (spacings.min(axis=0), spacings.max(axis=0)))
        differences.append("spacing (from {} to {})".format(*ends))
        options.append("--spacing median")
    if len(orientations) > 1:
        differences.append(f"orientation ({listing(orientations)})")
        options.append(f"--orient {orientations[0]}")
    if differences:
        where = f" in the recipe of {subject.request.like}" if subject.request.like else ""
        yield warning(
            f"The cases differ in {' and '.join(differences)}. {' '.join(options)}{where} makes "
            "them alike."
        )


def mixed_windows(subject: Subject) -> Iterator[Diagnostic]:
    patch = subject.schema.patch
    sizes = sorted({resolve(patch, case.grid.shape) for case in subject.cases})
    if len(sizes) > 1:
        yield warning(
            f"A patch of {format_shape(patch)} is {format_shape(sizes[0])} in one case and "
            f"{format_shape(sizes[-1])} in another, so they cannot share a batch. Use --resize or "
            "--crop, or give the windows a size=."
        )


def palettes_among_images(subject: Subject) -> Iterator[Diagnostic]:
    palettes = [case.sources[0].path for case in subject.cases if case.sources[0].categorical]
    if 0 < len(palettes) < len(subject.cases):
        yield warning(
            f"{listing(palettes, 3)} will be stored as a palette's numbers, unlike the other "
            "images. For its colours, give --channels red,green,blue."
        )


def unlike_images(subject: Subject) -> Iterator[Diagnostic]:
    """Warn of a second image, such as a later date, that was not given the first one's channels."""
    rules = subject.spec.fields
    for other in subject.schema.images[1:]:
        first = subject.schema.images[0]
        if rules[other.name].channels or other.channels == first.channels:
            continue
        is_meant = rules[first.name].channels or len(first.channels) == len(other.channels)
        if is_meant and set(first.channels) <= set(other.channels):
            yield warning(
                f"{first.name} has the channels {listing(first.channels)}, and {other.name} has "
                f"{listing(other.channels)}. To make them alike, add --channels "
                f"{other.name}:{','.join(first.channels)} and --overwrite."
            )
