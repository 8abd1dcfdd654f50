"""Warnings about pictures, maps and vectors whose values may not mean what they seem to."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.options.declarations import Settings
from chunkify.errors import SourceError, listing
from chunkify.sources.ops.values import is_valid
from chunkify.sources.source import Source, Workspace
from chunkify.store.format.schema import CaseRecord, FieldSpec, Schema

_MOST_CLASSES = 40
_SAMPLED_EDGE, _SAMPLED_CASES = 512, 3


def picture_doubts(cases: Sequence[CasePlan], schema: Schema, settings: Settings) -> Iterator[str]:
    everything = [source for case in cases for _, source in case.parts]
    turned = [source.path for source in everything if source.orientation > 1]
    if turned and not settings.exif:
        yield (
            f"Viewers turn {listing(turned, 3)} by an EXIF orientation, and masks or points may "
            "have been drawn either way. Add --exif apply to turn them, or --exif ignore."
        )
    reaching = {source.path for source in everything if not source.misses}
    if missed := list(dict.fromkeys(own.path for own in everything if own.path not in reaching)):
        yield f"No shape of {listing(missed, 3)} lies on an image. Check the pairing and the CRS."
    if holed := list(dict.fromkeys(own.path for own in everything if own.has_shapeless)):
        yield (
            f"Some features of {listing(holed, 3)} have no shape that can be read, and are left "
            "out. Check their geometry's type and coordinates."
        )
    for at, spec in enumerate(schema.fields):
        files = [own for case in cases for name, own in case.parts if name == spec.name]
        if spec.role.holds_classes and (lossy := [own.path for own in files if own.is_lossy]):
            yield (
                f"JPEG is lossy, so the edges in {listing(lossy, 3)} become classes of their own. "
                "Add --threshold 127, or name the colours with --classes NAME=#RRGGBB."
            )
        yield from _mixed_depths(files) if not spec.role.holds_classes else ()
        yield from _mixed_palettes([case.sources[at] for case in cases], spec)
    yield from _blended_classes(cases)


def palette_of(source: Source) -> tuple[int, ...]:
    """Each value's 0xRRGGBB, if the values are a palette's numbers, without the unused end."""
    if not (source.categorical and isinstance(source.rgb, np.ndarray) and len(source.bands) == 1):
        return ()
    red, green, blue = source.rgb.astype(int)
    return tuple(np.trim_zeros(red << 16 | green << 8 | blue, "b").tolist())


def smoothed_labels(
    cases: Sequence[CasePlan], written: Mapping[str, CaseRecord], schema: Schema
) -> Iterator[str]:
    """A mask with soft edges has much of its brightest value, and a little of many below it."""
    for spec in (own for own in schema.labels if not own.class_names):
        for case in (own for own in cases if own.name in written):
            files = [own for name, own in case.parts if name == spec.name and not own.burn]
            numbers, counts = written[case.name].totals[spec.name].T
            if not files or files[0].is_lossy or len(numbers) < 5 or numbers[-1] < 128:
                continue
            is_spread = len(np.unique(numbers[1:-1] * 4 // numbers[-1])) >= 3
            if is_spread and counts[1:-1].max() < counts[-1] / 4:
                yield (
                    f"{files[0].path} has {len(numbers)} classes, which look like the smoothed "
                    f"edge of one. Add --threshold {numbers[-1] // 2} and --overwrite."
                )
                break


def _mixed_depths(files: Sequence[Source]) -> Iterator[str]:
    by_type = {own.dtype.name: own.path for own in files if not own.grid.located}
    if {"uint8", "uint16"} <= by_type.keys():
        yield (
            f"{by_type['uint8']} has 8 bits and {by_type['uint16']} has 16, so the same white is "
            '255 in one and 65,535 in the other. Load with normalize="case", or save them alike.'
        )


def _mixed_palettes(sources: Sequence[Source], spec: FieldSpec) -> Iterator[str]:
    """A number must keep its colour from file to file, and a colour its number."""
    colours: dict[int, tuple[int, str]] = {}
    numbers: dict[int, tuple[int, str]] = {}
    for palette, path in {palette_of(source): source.path for source in sources}.items():
        for number, colour in enumerate(palette):
            first = palette.index(colour)
            seen = (
                colours.setdefault(number, (colour, path)),
                numbers.setdefault(colour, (first, path)),
            )
            for (known, other), own in zip(seen, (colour, first), strict=True):
                if known != own:
                    is_label = spec.role.holds_classes
                    fix = "--classes NAME=#RRGGBB" if is_label else "--channels red,green,blue"
                    yield (
                        f"The palettes of {other} and {path} disagree, so a number stands for "
                        f"different colours. To go by colour, add {fix}."
                    )
                    return


def _blended_classes(cases: Sequence[CasePlan]) -> Iterator[str]:
    found: dict[str, set[float]] = {}
    for case in [own for own in cases if own.blended][:_SAMPLED_CASES]:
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
        yield (
            f"{listing(suspects)} has few values, as classes do, and resampling blends them. Add "
            f"--categorical {','.join(suspects)}; or --interpolation linear, if they are amounts."
        )


def _sampled_values(source: Source) -> Iterator[tuple[str, list[float]]]:
    """Of each channel's middle. Few values among few pixels tell nothing."""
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
