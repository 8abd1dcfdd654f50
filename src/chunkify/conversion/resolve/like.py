"""`--like`: a file's grid, or the whole spec of another store or of a setup."""

import os
from dataclasses import replace

from chunkify.conversion.options.request import SETUP_PREFIX, Request
from chunkify.errors import SourceError, UsageError, counted
from chunkify.files.urls import address_of, is_url
from chunkify.geometry.grids import Grid
from chunkify.sources.readers import has_source_suffix, inspect
from chunkify.sources.source import MultiCase, Source
from chunkify.spec.roles import IMAGE, MASK, Role
from chunkify.spec.rules import FieldRules, StoreSpec
from chunkify.store.format.root import open_index
from chunkify.store.format.units import PRIVATE
from chunkify.store.preparation import read_setup, spec_for_others
from chunkify.store.storage.locations import open_storage


def has_spec(path: str) -> bool:
    """Whether a path is a store or a setup."""
    if _is_setup(path) or path.startswith(SETUP_PREFIX):
        return True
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
    model = request.like_spec or _model_spec(location)
    masks, model_masks = (_fields_with_role(roles, MASK) for roles in (request.roles, model.roles))
    is_masked = IMAGE in request.roles.values() and "no-mask" not in request.accept
    if is_masked and len(masks) < len(model_masks):
        raise UsageError(
            f"{location} was made with {counted(len(model_masks), 'mask')}. "
            "Give the new files theirs with --mask, or add --accept no-mask if they need none."
        )
    fields = {}
    for name, role in request.roles.items():
        partner = model.partner_of(name, request.roles)
        fields[name] = model.fields[partner] if partner else FieldRules(role)
    return replace(model, fields=fields)


def _model_spec(location: str) -> StoreSpec:
    if _is_setup(location):
        return read_setup(location)[0]
    storage = open_storage(address_of(location) if is_url(location) else location)
    return spec_for_others(open_index(storage))


def _is_setup(path: str) -> bool:
    return path.lower().endswith(".json")


def _fields_with_role(roles: dict[str, Role], role: Role) -> list[str]:
    return [name for name in roles if roles[name] is role]
