"""Checks of pictures, maps and vectors whose values may not mean what they seem to."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, warning
from chunkify.errors import SourceError, listing
from chunkify.sources.ops.burn import Shapes
from chunkify.sources.ops.colours import palette_of
from chunkify.sources.ops.values import is_valid
from chunkify.sources.source import Source, Workspace
from chunkify.store.format.schema import FieldSpec

_MOST_CLASSES = 40
_SAMPLED_EDGE, _SAMPLED_CASES = 512, 3


def turned_pictures(subject: Subject) -> Iterator[Diagnostic]:
    undecided = [name for name, rules in subject.spec.fields.items() if not rules.exif]
    if turned := [file.path for file in subject.files(*undecided) if file.origin.orientation > 1]:
        yield warning(
            f"Viewers turn {listing(turned, 3)} by an EXIF orientation, and masks or points may "
            "have been drawn either way. Add --exif apply to turn them, or --exif ignore."
        )


def stray_shapes(subject: Subject) -> Iterator[Diagnostic]:
    parts = (part for case in subject.cases for listed in case.parts.values() for part in listed)
    files = [part.content for part in parts if isinstance(part.content, Shapes)]
    reaching = {shapes.path for shapes in files if not shapes.misses}
    if missed := dict.fromkeys(shapes.path for shapes in files if shapes.path not in reaching):
        yield warning(
            f"No shape of {listing(missed, 3)} lies on an image. Check the pairing and the CRS."
        )
    if holed := dict.fromkeys(shapes.path for shapes in files if shapes.layer.has_shapeless):
        yield warning(
            f"Some features of {listing(holed, 3)} have no shape that can be read, and are left "
            "out. Check their geometry's type and coordinates."
        )


def lossy_labels(subject: Subject) -> Iterator[Diagnostic]:
    files = subject.files(*(field.name for field in subject.schema.labels))
    if lossy := [file.path for file in files if file.origin.is_lossy]:
        yield warning(
            f"JPEG is lossy, so the edges in {listing(lossy, 3)} become classes of their own. Add "
            "--threshold 127, or name the colours with --classes NAME=#RRGGBB."
        )


def mixed_depths(subject: Subject) -> Iterator[Diagnostic]:
    for field in (field for field in subject.schema.fields if not field.role.holds_classes):
        pictures = (file for file in subject.files(field.name) if file.rgb is not None)
        by_type = {file.dtype.name: file.path for file in pictures if not file.grid.located}
        if {"uint8", "uint16"} <= by_type.keys():
            yield warning(
                f"{by_type['uint8']} has 8 bits and {by_type['uint16']} has 16, so the same white "
                'is 255 in one and 65,535 in the other. Load with normalize="case", or save them '
                "alike."
            )


def mixed_palettes(subject: Subject) -> Iterator[Diagnostic]:
    for at, field in enumerate(subject.schema.fields):
        yield from map(
            warning, _mixed_palettes([case.sources[at] for case in subject.cases], field)
        )


def _mixed_palettes(sources: Sequence[Source], spec: FieldSpec) -> Iterator[str]:
    """Check that a number keeps its colour from file to file, and a colour its number."""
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
                    is_label = spec.role.holds_classes
                    fix = "--classes NAME=#RRGGBB" if is_label else "--channels red,green,blue"
                    yield (
                        f"The palettes of {other} and {path} disagree, so a number stands for "
                        f"different colours. To go by colour, add {fix}."
                    )
                    return


def blended_classes(subject: Subject) -> Iterator[Diagnostic]:
    found: dict[str, set[float]] = {}
    for case in [case for case in subject.cases if case.blended][:_SAMPLED_CASES]:
        for source in case.blended:
            with contextlib.suppress(SourceError):  # The conversion reports it.
                for name, values in _sampled_values(source):
                    found.setdefault(name, set()).update(values)
    suspects = [
        name
        for name, values in found.items()
        if 1 < len(values) <= _MOST_CLASSES and all(value % 1 == 0 for value in values)
    ]
    if suspects:
        yield warning(
            f"{listing(suspects)} has few values, as classes do, and resampling blends them. Add "
            f"--categorical {','.join(suspects)}; or --interpolation linear, if they are amounts."
        )


def _sampled_values(source: Source) -> Iterator[tuple[str, list[float]]]:
    """Yield the values in each channel's middle. Few values among few pixels tell nothing."""
    starts = [max(0, n - _SAMPLED_EDGE) // 2 for n in source.grid.shape]
    box = tuple(
        slice(at, min(at + _SAMPLED_EDGE, n))
        for at, n in zip(starts, source.grid.shape, strict=True)
    )
    with Workspace() as workspace:
        slab = source.open(workspace)(box)
    for band, data, valid in zip(source.bands, slab.data, is_valid(source, slab), strict=True):
        values = np.unique(data[valid])[: _MOST_CLASSES + 1].tolist()
        if not band.holds_classes and 4 * len(values) <= valid.sum():
            yield str(band.name), values
