"""`--like`: a file's grid, or the whole spec of another store."""

import os
import re
from dataclasses import replace

import numpy as np

from chunkify.conversion.options.request import Request
from chunkify.conversion.resolve.vocabularies import vocabularies_of
from chunkify.errors import SourceError, UsageError, counted
from chunkify.files.urls import address_of, is_url
from chunkify.geometry.crs import unit_of
from chunkify.geometry.grids import Grid
from chunkify.sources.readers import has_source_suffix, inspect
from chunkify.sources.source import MultiCase, Source
from chunkify.spec.roles import IMAGE, MASK, Role
from chunkify.spec.rules import FieldRules, GridRules, LayoutRules, StoreSpec
from chunkify.store.format.index import Index
from chunkify.store.format.root import open_index
from chunkify.store.format.schema import PRIVATE, FieldSpec
from chunkify.store.storage.locations import open_storage


def is_store(path: str) -> bool:
    if is_url(path):
        return path.endswith(".zarr") or not has_source_suffix(path)
    return os.path.isdir(f"{path}/{PRIVATE}")


def grid_of_file(path: str, first_field: FieldRules) -> Grid:
    rules = FieldRules(IMAGE, channel_axis=first_field.channel_axis, exif=first_field.exif)
    content = inspect(path, rules)
    source = content.first if isinstance(content, MultiCase) else content
    if not isinstance(source, Source):
        raise SourceError(f"{path} has no grid. Give --like an image or a store.")
    return source.grid


def inherited_spec(location: str, request: Request) -> StoreSpec:
    """Return the spec that prepares the request's fields as those of another store were."""
    index = open_index(open_storage(address_of(location) if is_url(location) else location))
    model = spec_for_others(index)
    masks, model_masks = (_named(roles, MASK) for roles in (request.roles, model.roles))
    is_masked = IMAGE in request.roles.values() and "no-mask" not in request.accept
    if is_masked and len(masks) < len(model_masks):
        raise UsageError(
            f"{location} was made with {counted(len(model_masks), 'mask')}. "
            "Give the new files theirs with --mask, or add --accept no-mask if they need none."
        )
    fields = {}
    for name, role in request.roles.items():
        partner = _partner(name, request.roles, model.roles)
        fields[name] = model.fields[partner] if partner else FieldRules(role)
    return replace(model, fields=fields)


def spec_for_others(index: Index) -> StoreSpec:
    """Return a store's spec with all that its cases settled, and without its place or layout."""
    spec = index.history.spec
    fields = {
        name: replace(rules, is_inherited=True, blank=None) for name, rules in spec.fields.items()
    }
    for stored in index.schema.fields:
        rules = _with_names(fields[stored.name], stored)
        classes = tuple(index.classes(stored)) if rules.is_label else ()
        rules = replace(rules, inherited_classes=classes if len(classes) <= 2 else ())
        fields[stored.name] = replace(rules, raw_units=index.raw_units(stored))
    layout, grid = LayoutRules(index.schema.patch), _grid_rules(index)
    return StoreSpec(fields, grid, layout, spec.keypoint_array, vocabularies_of(index))


def _named(roles: dict[str, Role], role: Role) -> list[str]:
    return [name for name in roles if roles[name] is role]


def _partner(name: str, roles: dict[str, Role], model_roles: dict[str, Role]) -> str | None:
    """Return the other store's field of this name. Those left over pair up in their order."""
    role = roles[name]
    if model_roles.get(name) is role:
        return name
    unpaired = [field for field in _named(roles, role) if model_roles.get(field) is not role]
    free = [field for field in _named(model_roles, role) if roles.get(field) is not role]
    return dict(zip(unpaired, free, strict=False)).get(name)


def _with_names(rules: FieldRules, stored: FieldSpec) -> FieldRules:
    if rules.is_label:
        return replace(rules, class_names=stored.class_names, palette=stored.palette)
    # Channels that only have numbers are all that a file holds, unless they were chosen.
    is_numbered = all(re.fullmatch(r"(band|c)\d+", name) for name in stored.channels)
    takes_all = is_numbered and (not rules.channels or bool(rules.channel_names))
    return replace(
        rules,
        channels=() if takes_all else stored.channels,
        channel_names=stored.channels,
        categorical=tuple(stored.channels[at] for at in stored.class_layers),
    )


def _grid_rules(index: Index) -> GridRules:
    """Return a store's rules, with the spacing and the orientation that all its cases share."""
    rules, grids = index.history.spec.grid, [index.grid(case) for case in range(len(index))]
    first, orientations = grids[0], {grid.orientation for grid in grids}
    spacings = np.array([grid.spacing for grid in grids])
    is_even = (
        first.has_spacing and not rules.resize and np.allclose(spacings, spacings[0], rtol=1e-3)
    )
    return replace(
        rules,
        spacing=rules.target_spacing or (first.spacing if is_even else None),
        orient=first.orientation or None if len(orientations) == 1 else None,
        crs=rules.crs or (rules.frame.crs if rules.frame else None),
        align=rules.may_resample,
        unit=unit_of(first.crs),
        frame=None,
        found_spacing=None,
    )
