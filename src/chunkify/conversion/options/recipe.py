"""Make a recipe from arguments and a TOML file, and check that its options go together."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from chunkify.conversion.options.declarations import (
    OPTIONS,
    SETTINGS,
    Option,
    Recipe,
    Settings,
    flag,
)
from chunkify.conversion.options.parsers import FIELD_NAME, Context
from chunkify.errors import UsageError, listing, shown, suggestion
from chunkify.files import access
from chunkify.files.tables import read_table
from chunkify.files.text import Note, given_name, print_note, read_text
from chunkify.files.urls import ARRAY_PREFIX, is_http, is_url, join
from chunkify.spec.roles import ROLES

_RESERVED = ("case", "start", "center", "target", "valid", "labels", "spatial_ref", *"cxyz")
_OWN_OPTIONS = {".toml": "--config", ".csv": "--manifest or --attrs"}
_NEEDS = {
    "keypoint_coords": "keypoints",
    "invalid": "mask",
    "mask": "image",
    "categorical": "image",
}
_EXCLUSIVE = {
    "spacing": ("resize",),
    "like": ("spacing", "resize", "orient"),
    "part": ("overwrite", "prune", "repair"),
}


def make_recipe(arguments: Mapping[str, Any], config: str | os.PathLike[str] | None) -> Recipe:
    """Arguments that are not None override the recipe file's keys."""
    given: dict[str, tuple[Any, str]] = {}  # Each value, with the folder that its paths start from.
    if config:
        note = (lambda text: None) if arguments.get("quiet") else print_note
        config = given_name(config)
        folder = os.path.dirname(config if is_url(config) else os.path.abspath(config))
        given = {key: (value, folder) for key, value in _read_config(config, note).items()}
    given |= {key: (value, os.getcwd()) for key, value in arguments.items() if value is not None}
    values: dict[str, Any] = {"arrays": _take_arrays(given), "dataset": _take_dataset(given)}
    for key, option in OPTIONS.items():  # In their order, since later ones need the fields' names.
        if key in given:
            value, folder = given[key]
            images = [*(values.get("image") or ["image"]), *values.get("target", ())]
            images += ["mask"] if "mask" in given else []
            names = [*images, *values.get("label", ())]
            context = Context(flag(key), folder, "manifest" in given, images, names)
            values[key] = _parsed(option, value, context)
    settings = Settings(**{key: values.pop(key) for key in SETTINGS if key in values})
    recipe = Recipe(settings, **values)
    _check_together(recipe)
    return recipe


def _take_arrays(given: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    """Put patterns in place of the arrays in memory, and return those by their new names."""
    arrays: dict[str, Any] = {}
    if "sources" in given and "image" not in given and _by_case(given["sources"][0]):
        given["image"] = given.pop("sources")
    for role in given.keys() & ROLES.keys():
        value, folder = given[role]
        specs = {role: value} if _by_case(value) else value
        if isinstance(specs, Mapping):
            specs = dict(specs)
            for name, spec in specs.items():
                if cases := _by_case(spec):
                    arrays |= {f"{ARRAY_PREFIX}{name}/{case}": own for case, own in cases.items()}
                    specs[name] = f"{ARRAY_PREFIX}{name}/{{case}}"
            given[role] = specs, folder
    return arrays


def _by_case(value: Any) -> Mapping[Any, Any]:
    """An array, or a list or a mapping of them, as a mapping. Anything else gives an empty one."""
    if _is_array(value):
        return {"case": value}
    cases = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    are_arrays = isinstance(cases, Mapping) and all(map(_is_array, cases.values()))
    return cases if are_arrays else {}


def _is_array(value: Any) -> bool:
    """An array of text, such as a table's column, holds paths."""
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    return hasattr(value, "shape") and kind not in ("O", "U", "T")


def _take_dataset(given: dict[str, tuple[Any, str]]) -> str | None:
    """A `dataset.json` among the sources becomes an image and a label field."""
    if "sources" not in given:
        return None
    value, folder = given["sources"]
    value = list(value) if isinstance(value, Iterator) else value
    given["sources"] = value, folder
    paths = _parsed(OPTIONS["sources"], value, Context("--sources", folder, False, [], []))
    for path in paths:
        described = join(path, "dataset.json")
        is_listed = not is_http(path) and "*" not in path and access.is_folder(path)
        if is_listed and {"dataset.json", "imagesTr"} <= access.listing(path).keys():
            raise UsageError(
                f"{path} is an nnU-Net or Decathlon data set. Give {described} in its place, which "
                "pairs its images and labels."
            )
    if len(paths) != 1 or not paths[0].lower().endswith(".json"):
        return None
    if others := [
        flag(key) for key in ("image", "label", "target", "mask", "manifest") if key in given
    ]:
        raise UsageError(f"{paths[0]} names the images and labels. Drop {listing(others)}.")
    del given["sources"]
    [as_typed] = [value] if isinstance(value, str | os.PathLike) else value
    given["image"] = {"image": as_typed}, folder
    given["label"] = {"label": as_typed}, folder
    return str(paths[0])


def _parsed(option: Option, value: Any, context: Context) -> Any:
    try:
        return option.parse(value, context)
    except UsageError:
        raise
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{context.flag} cannot be {shown(value)}. `chunkify convert --help` shows its form."
        ) from error


def _read_config(config: str, note: Note) -> dict[str, Any]:
    try:
        data = tomllib.loads(read_text(config, note).replace("\r\n", "\n").replace("\r", "\n"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{config} is not valid TOML: {error}. Put text in straight quotes, and write paths "
            "with / or in 'single quotes'."
        ) from error
    except (RecursionError, ValueError) as error:
        nested = isinstance(error, RecursionError)
        cause = (
            "is nested hundreds of levels deep" if nested else "has a number of over 4,300 digits"
        )
        raise UsageError(
            f"{config} {cause}. A recipe holds text, ordinary numbers and plain lists of them."
        ) from None
    values = {key.replace("-", "_"): value for key, value in data.items()}
    for key in values:
        if key not in OPTIONS:
            raise UsageError(f"{config} has the unknown key {key!r}. {suggestion(key, OPTIONS)}")
    return values


def _check_together(recipe: Recipe) -> None:
    settings = recipe.settings
    names = [*recipe.image_fields, *recipe.label, *recipe.target]
    if len(recipe.sources) == 1:  # Among several, such a file may only have matched a glob.
        [path] = recipe.sources
        if option := _OWN_OPTIONS.get(os.path.splitext(path)[1].lower()):
            raise UsageError(f"{path} is no volume, raster or array. Give it with {option}.")
    if not recipe.output:
        raise UsageError("Say where the store goes, with -o STORE.")
    if recipe.sources and (recipe.image or recipe.manifest):
        raise UsageError(
            f"Both {'--manifest' if recipe.manifest else '--image'} and loose files are given, "
            f"such as {recipe.sources[0]}. If the shell expanded a pattern, put it in 'single "
            "quotes'. Join sizes and columns with commas, not spaces. Otherwise use one of the two."
        )
    folders = {os.path.dirname(path) for path in recipe.label.values() if os.path.isfile(path)}
    if sum(os.path.dirname(path) in folders for path in recipe.sources) > 1:
        raise UsageError(
            "--label names one file, and others beside it are given loose. If the shell expanded "
            "a pattern, put it in 'single quotes', with {case} to pair the files."
        )
    if not names and recipe.manifest:
        columns = listing(read_table(recipe.manifest, []).columns, 16)
        raise UsageError(f"Name the manifest's columns of paths with --image. It has {columns}.")
    if not names:
        raise UsageError("Name the sources: files or folders, --image PATTERN, or --config FILE.")
    for name in names:
        is_taken = name.lower() in _RESERVED and not (name == "target" and name in recipe.target)
        if not re.fullmatch(FIELD_NAME, name) or is_taken or len(name) > 64:
            raise UsageError(
                f"A field cannot be called {name!r}. Use letters, digits, _ and -, beginning with "
                f"a letter, and none of {', '.join(_RESERVED)}."
            )
    if len({name.lower() for name in names}) < len(names):
        raise UsageError(f"The fields {names} repeat a name. Give each its own: NAME=PATTERN.")
    for name in settings.optional or ():
        if name not in recipe.roles:
            raise UsageError(
                f"--optional names {name!r}, which is no field. {suggestion(name, names)}"
            )
    for key in ("keypoints", "mask"):
        if recipe.value(key) and key in names:
            raise UsageError(f"With {flag(key)}, no field can be called so. Give it another name.")
    for key, needed in _NEEDS.items():
        has_needed = recipe.image_fields if needed == "image" else recipe.value(needed)
        if recipe.value(key) and not has_needed:
            raise UsageError(f"{flag(key)} is for {flag(needed)}. Give that too, or drop it.")
    if settings.patch is None and not settings.like:
        raise UsageError("Give the size of a training window with --patch, such as --patch 96.")
    for first, others in _EXCLUSIVE.items():
        for second in others:
            if recipe.value(first) and recipe.value(second):
                raise UsageError(f"{flag(first)} and {flag(second)} do not go together. Drop one.")
