"""Checks of pictures whose values may not mean what they seem to."""

import contextlib
from collections.abc import Iterator, Sequence

from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, ambiguity
from chunkify.conversion.inspect.parts import reference_of, sources_of
from chunkify.errors import SourceError, listing
from chunkify.sources.formats.pictures import exchanges_axes
from chunkify.sources.ops.colours import palette_of, white_of
from chunkify.sources.ops.values import slabs_of
from chunkify.sources.source import Content, Source

_SAMPLED_PICTURES = 8
_FEW_BITS = 1 << 14  # A 16-bit picture that stays below this is from a sensor with fewer bits.


def turned_pictures(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse what was drawn on a turned picture, if it fits both as saved and as it is shown."""
    rules = next(iter(subject.spec.fields.values()))
    for case in () if rules.exif else subject.fresh:
        picture = reference_of(case.parts)
        if picture.origin.orientation == 1:
            continue
        cause = f"Viewers turn {picture.path} by its EXIF tag"
        contents = (part.content for parts in case.parts.values() for part in parts)
        drawn = [content.path for content in contents if _fits_both_ways(content, picture)]
        drawn += ["its keypoints"] if subject.request.keypoints else []
        if not picture.origin.is_turned:
            text = (
                f"{cause}, and this store's rules leave pictures as they were saved. To turn them, "
                "add --exif apply, and --overwrite for an update."
            )
            yield ambiguity(case.name, text, "unturned")
        elif drawn:
            text = (
                f"{cause}, and {listing(drawn)} may have been made either way. Add --exif apply if "
                "on the upright picture, or --exif ignore if on the picture as it was saved."
            )
            yield ambiguity(case.name, text)


def _fits_both_ways(content: Content, picture: Source) -> bool:
    shape = picture.grid.shape
    turn_changes_shape = exchanges_axes(picture.origin.orientation) and shape != shape[::-1]
    fits_only_upright = (
        turn_changes_shape and isinstance(content, Source) and content.grid.shape == shape
    )
    return not (content.origin.is_turned or fits_only_upright)


def lossy_labels(subject: Subject) -> Iterator[Diagnostic]:
    for case in subject.fresh:
        parts = (part for field in subject.schema.labels for part in case.parts[field.name])
        for file in (file for file in sources_of(parts) if file.origin.is_lossy):
            text = (
                f"JPEG is lossy, so the edges in {file.path} would become classes of their own. "
                "Add --threshold 127, or name the colours with --classes NAME=#RRGGBB."
            )
            yield ambiguity(case.name, text)


def mixed_depths(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse pictures of 8 and 16 bits, unless widening the former makes them alike."""
    for name, rules in subject.spec.stored_fields.items():
        files = [] if rules.is_label else subject.files(name)
        shallow, deep = ([f for f in files if white_of(f) == white] for white in (255, 65535))
        if deep and rules.white != 65535 and (shallow or rules.white):
            text = (
                f"{deep[0].path} has 16 bits, and the store's other pictures have 8, so white is "
                "65,535 in one and 255 in the others. Save it with 8 bits, or convert all the "
                "pictures together with --overwrite."
            )
            yield ambiguity(None, text, "mixed-depths")
        elif deep and shallow and subject.fresh and _are_dark(deep[:_SAMPLED_PICTURES]):
            text = (
                f"{shallow[0].path} has 8 bits. {deep[0].path} has 16 and uses only the lower "
                "ones, so its white is unknown. Save them alike: no --dtype can. chunkify would "
                "take 65,535 for white."
            )
            yield ambiguity(None, text, "mixed-depths")


def _are_dark(pictures: Sequence[Source]) -> bool:
    with contextlib.suppress(SourceError):  # The conversion reports it.
        return all(slab.data.max() < _FEW_BITS for file in pictures for _, slab in slabs_of(file))
    return False


def mixed_palettes(subject: Subject) -> Iterator[Diagnostic]:
    for field in subject.schema.fields:
        rules = subject.spec.fields[field.name]
        if rules.classes or rules.categorical or (rules.class_names and not rules.palette):
            continue  # The options say what the values mean, so palettes do not matter.
        sources = [case.fields[field.name] for case in subject.cases if field.name in case.fields]
        if rules.is_label:
            fix = "--classes NAME=#RRGGBB, or by number, --classes NAME=N"
        else:
            fix = f"--channels red,green,blue, or by number, --categorical {field.name}"
        if clash := _palette_clash(sources):
            text = f"The palettes of {listing(clash)} disagree. To go by colour, add {fix}."
            yield ambiguity(None, text)
        elif not rules.is_label and len({source.categorical for source in sources}) > 1:
            path = next(source.path for source in sources if source.categorical)
            text = f"{path} has a palette, unlike other images. To go by colour, add {fix}."
            yield ambiguity(None, text)


def _palette_clash(sources: Sequence[Source]) -> tuple[str, ...]:
    """Return two files in which a number has different colours, or a colour different numbers."""
    colours: dict[int, tuple[int, str]] = {}
    numbers: dict[int, tuple[int, str]] = {}
    for palette, path in {palette_of(source): source.path for source in sources}.items():
        for number, colour in enumerate(palette):
            first = palette.index(colour)
            seen = (
                colours.setdefault(number, (colour, path)),
                numbers.setdefault(colour, (first, path)),
            )
            for (known, other), here in zip(seen, (colour, first), strict=True):
                if known != here:
                    return other, path
    return ()
