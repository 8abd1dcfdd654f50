"""Whether a store was prepared as a model's training data was."""

from collections.abc import Iterator, Sequence

import numpy as np

from chunkify.errors import UsageError, bullets, counted, listing
from chunkify.geometry.boxes import format_shape
from chunkify.geometry.crs import crs_name, same_crs, unit_of
from chunkify.geometry.grids import Grid
from chunkify.sources.units import same_unit
from chunkify.spec.roles import MASK
from chunkify.spec.rules import FieldRules, GridRules, StoreSpec
from chunkify.store.format.index import Index
from chunkify.store.view import View

_SPACING_TOLERANCE = 0.011  # Converting keeps a spacing that is within 1% of the one asked for.
_READING_RULES = ("nodata", "interpolation", "exif", "alpha")


def matched_images(
    view: View, trained: StoreSpec, images: Sequence[str], is_raw: bool
) -> dict[str, str]:
    """Return the store's name for each of a model's images, or refuse with all that differs.

    `is_raw` says that the model takes values that are not normalised.
    """
    index, spec = view.index, view.index.history.spec
    names = {name: found for name in images if (found := spec.partner_of(name, trained.roles))}
    problems = [f"It has no image {name!r}." for name in images if name not in names]
    for name, found in names.items():
        problems += _value_problems(index, found, trained.fields[name], is_raw)
    problems += _grid_problems(view, trained)
    # A store that was converted `--like` the training's may differ in rules that its files needed.
    if spec.model_digest != trained.model_digest:
        problems += _rule_problems(spec, trained, names)
    if problems:
        raise UsageError(
            f"{index.storage.url} was not prepared as the setup says. {bullets(problems)}\n"
            "Convert its files with the setup as --like, into a new store."
        )
    return names


def _differs(what: str, found: object, wanted: object) -> str:
    found, wanted = (
        listing(value, 16) if isinstance(value, tuple) else value for value in (found, wanted)
    )
    return f"{what} is {found or 'none'}, and was {wanted or 'none'} in training."


def _value_problems(index: Index, name: str, trained: FieldRules, is_raw: bool) -> Iterator[str]:
    field = index.schema.fields[index.field_number(name)]
    if field.channels != trained.channel_names:
        yield _differs(f"The list of channels of {name}", field.channels, trained.channel_names)
        return
    if field.has_dates != trained.has_dates:
        yield f"{name} has {'dates' if field.has_dates else 'no dates'}, unlike in training."
    layers = tuple(field.channels[at] for at in field.class_layers)
    if layers != trained.categorical:
        yield _differs(f"The list of class layers of {name}", layers, trained.categorical)
    if is_raw and not np.allclose(index.raw_units(field), trained.raw_units, atol=0):
        yield _differs(f"The scale and offset of {name}", index.raw_units(field), trained.raw_units)
    rules = index.history.spec.fields[name]
    for channel, unit in rules.declared_units.items():
        if not same_unit(unit, wanted := trained.declared_units.get(channel, unit)):
            yield _differs(f"The unit of {channel}", unit, wanted)
    white = rules.white
    if white and trained.white and white != trained.white:
        yield _differs(f"White in {name}", white, trained.white)


def _grid_problems(view: View, trained: StoreSpec) -> Iterator[str]:
    """Yield a message for each property of a grid that differs, naming the first such case."""
    index, axes = view.index, len(trained.layout.patch)
    if index.ndim != axes:
        yield _differs("The number of axes", index.ndim, axes)
        return
    found: dict[str, str] = {}
    for case in view.cases.tolist():
        for what, value, wanted in _grid_differences(index.grid(case), trained.grid):
            if what not in found:
                found[what] = _differs(f"The {what} of {index.describe([case])}", value, wanted)
    yield from found.values()


def _grid_differences(grid: Grid, trained: GridRules) -> Iterator[tuple[str, object, object]]:
    """Yield each property that differs, with its value here and its value in training."""
    spacing = trained.target_spacing
    if spacing and not np.allclose(grid.spacing, spacing, _SPACING_TOLERANCE, 0):
        yield "spacing", grid.has_spacing and format_shape(grid.spacing), format_shape(spacing)
    elif spacing and trained.unit and grid.crs and unit_of(grid.crs) != trained.unit:
        yield "spacing's unit", unit_of(grid.crs), trained.unit
    if trained.orient and grid.orientation != trained.orient:
        yield "orientation", grid.orientation, trained.orient
    elif not trained.orient and grid.located and trained.directions not in (None, grid.directions):
        yield "direction of the axes", grid.directions, trained.directions
    if trained.crs and not same_crs(grid.crs, trained.crs):
        yield "CRS", grid.crs and crs_name(grid.crs), crs_name(trained.crs)


def _rule_problems(spec: StoreSpec, trained: StoreSpec, names: dict[str, str]) -> Iterator[str]:
    for rule in ("crop", "resize"):
        if getattr(spec.grid, rule) != getattr(trained.grid, rule):
            yield _differs(f"--{rule}", getattr(spec.grid, rule), getattr(trained.grid, rule))
    masks, trained_masks = ([*side.roles.values()].count(MASK) for side in (spec, trained))
    if masks < trained_masks:
        yield f"It has {counted(masks, 'mask')}, and the training had {trained_masks}."
    for name, found in names.items():
        for rule in _READING_RULES:
            value, wanted = getattr(spec.fields[found], rule), getattr(trained.fields[name], rule)
            if value != wanted:
                yield _differs(f"--{rule} of {found}", value, wanted)
