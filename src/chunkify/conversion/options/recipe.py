"""Make a `Request` from arguments and a TOML recipe, and check that its options go together."""

import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from chunkify.conversion.options.declarations import OPTIONS, flag
from chunkify.conversion.options.parsers import FIELD_NAME, Context, only_one
from chunkify.conversion.options.per_field import Repeated
from chunkify.conversion.options.request import SETUP_PREFIX, Request
from chunkify.errors import UsageError, listing, shown, suggestion
from chunkify.files import access
from chunkify.files.tables import read_table
from chunkify.files.text import Note, given_name, print_note, read_text
from chunkify.files.urls import ARRAY_PREFIX, is_http, is_url, join
from chunkify.spec.roles import IMAGE, LABEL, MASK, TARGET, Role

_Given = dict[str, tuple[Any, str]]
"""Each option's value as it was given, with the folder that its paths start from."""

_RESERVED = ("case", "start", "center", "target", "valid", "labels", "spatial_ref", *"cxyz")
_OPTIONS_BY_SUFFIX = {".toml": "--config", ".csv": "--manifest or --attrs"}
_NEEDED_ROLES = {"invalid": MASK, "mask": IMAGE, "categorical": IMAGE, "classes": LABEL}
_EXCLUSIVE = {
    "spacing": ("resize",),
    "like": ("spacing", "resize", "orient"),
    "part": ("overwrite", "prune", "repair"),
}


def make_request(arguments: Mapping[str, Any], config: str | os.PathLike[str] | None) -> Request:
    """Parse each option once. Arguments that are not None override the recipe's keys."""
    given: _Given = {}
    if config:
        note = (lambda text: None) if arguments.get("quiet") else print_note
        config = given_name(config)
        folder = os.path.dirname(config if is_url(config) else os.path.abspath(config))
        given = {key: (value, folder) for key, value in _read_config(config, note).items()}
    given |= {key: (value, os.getcwd()) for key, value in arguments.items() if value is not None}
    arrays = _take_arrays(given)
    setup = _take_setup(given)
    values = setup | {key: _parsed(key, given, {}) for key in given if OPTIONS[key].sets is None}
    dataset = _take_dataset(values)
    _check_sources(values, dataset)
    roles = _roles(values, dataset)
    rules = {key: _parsed(key, given, roles) for key in given if key not in (*values, "sources")}
    _check_together(values | rules, roles)
    patterns = {name: text for role in Role for name, text in values.pop(role.name, {}).items()}
    return Request(
        roles=roles, patterns=patterns, rules=rules, dataset=dataset, arrays=arrays, **values
    )


def _take_arrays(given: _Given) -> dict[str, Any]:
    """Put patterns in place of the arrays in memory, and return those by their new names."""
    arrays: dict[str, Any] = {}
    if "sources" in given and "image" not in given and _by_case(given["sources"][0]):
        given["image"] = given.pop("sources")
    for role in given.keys() & {role.name for role in Role}:
        value, folder = given[role]
        specs = {role: value} if _by_case(value) else value
        if isinstance(specs, Mapping):
            specs = dict(specs)
            for name, spec in specs.items():
                if cases := _by_case(spec):
                    arrays |= {
                        f"{ARRAY_PREFIX}{name}/{case}": array for case, array in cases.items()
                    }
                    specs[name] = f"{ARRAY_PREFIX}{name}/{{case}}"
            given[role] = specs, folder
    return arrays


def _take_setup(given: _Given) -> dict[str, Any]:
    """Remove a `Setup` that was given as `like`, and return the request's fields for it."""
    spec = getattr(given.get("like", [None])[0], "_preparation", None)
    if spec is None:
        return {}
    del given["like"]
    return {"like": SETUP_PREFIX + spec.model_digest, "like_spec": spec}


def _by_case(value: Any) -> Mapping[Any, Any]:
    """Return an array, or a list or a mapping of them, by case. Anything else gives no case."""
    if _is_array(value):
        return {"case": value}
    cases = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    are_arrays = isinstance(cases, Mapping) and all(map(_is_array, cases.values()))
    return cases if are_arrays else {}


def _is_array(value: Any) -> bool:
    """Whether a value holds voxels. An array of text, such as a table's column, holds paths."""
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    return hasattr(value, "shape") and kind not in ("O", "U", "T")


def _take_dataset(values: dict[str, Any]) -> str | None:
    """Remove a `dataset.json` from the sources, and return it."""
    paths = values.get("sources", ())
    for path in paths:
        is_listed = not is_http(path) and "*" not in path and access.is_folder(path)
        if is_listed and {"dataset.json", "imagesTr"} <= access.listing(path).keys():
            raise UsageError(
                f"{path} is an nnU-Net or Decathlon data set. Give {join(path, 'dataset.json')} in "
                "its place, which pairs its images and labels."
            )
    if len(paths) != 1 or not paths[0].lower().endswith(".json"):
        return None
    if others := [flag(key) for key in (*Role.__members__, "manifest") if key in values]:
        raise UsageError(f"{paths[0]} names the images and labels. Drop {listing(others)}.")
    return str(values.pop("sources")[0])


def _parsed(key: str, given: _Given, fields: dict[str, Role]) -> Any:
    option = OPTIONS[key]
    value, folder = given[key]
    context = Context(flag(key), folder, "manifest" in given, fields)
    try:
        if isinstance(value, Repeated) and not option.adds_up:
            return only_one(flag(key), [option.parse(text, context) for text in value])
        return option.parse(value, context)
    except UsageError:
        raise
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        typed = ",".join(value) if isinstance(value, Repeated) else value
        raise UsageError(
            f"{flag(key)} cannot be {shown(typed)}. `chunkify convert --help` shows its form."
        ) from None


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


def _check_sources(values: Mapping[str, Any], dataset: str | None) -> None:
    sources = values.get("sources", ())
    manifest = values.get("manifest")
    if len(sources) == 1:  # Among several, such a file may only have matched a glob.
        [path] = sources
        if option := _OPTIONS_BY_SUFFIX.get(os.path.splitext(path)[1].lower()):
            raise UsageError(f"{path} is no volume, raster or array. Give it with {option}.")
    if not values.get("output"):
        raise UsageError("Say where the store goes, with --output STORE.")
    if sources and (values.get("image") or manifest):
        raise UsageError(
            f"Both {'--manifest' if manifest else '--image'} and loose files are given, such as "
            f"{sources[0]}. If the shell expanded a pattern, put it in 'single quotes'. Join sizes "
            "and columns with commas, not spaces. Otherwise use one of the two."
        )
    labels = filter(os.path.isfile, values.get("label", {}).values())
    folders = set(map(os.path.dirname, labels))
    if sum(os.path.dirname(path) in folders for path in sources) > 1:
        raise UsageError(
            "--label names one file, and others beside it are given loose. If the shell expanded "
            "a pattern, put it in 'single quotes', with {case} to pair the files."
        )
    if sources or dataset or any(values.get(role.name) for role in (IMAGE, LABEL, TARGET)):
        return
    if manifest:
        columns = listing(read_table(manifest, []).columns, 16)
        raise UsageError(f"Name the manifest's columns of paths with --image. It has {columns}.")
    raise UsageError("Name the sources: files or folders, --image PATTERN, or --config FILE.")


def _roles(values: Mapping[str, Any], dataset: str | None) -> dict[str, Role]:
    """Return the role of each field, in the store's order."""
    fields = [("image", IMAGE)] * bool(values.get("sources") or dataset)
    fields += [("label", LABEL)] * bool(dataset)
    fields += [(name, role) for role in Role for name in values.get(role.name, ())]
    for name, role in fields:
        is_taken = name.lower() in _RESERVED and (name, role) != ("target", TARGET)
        if not re.fullmatch(FIELD_NAME, name) or is_taken or len(name) > 64:
            raise UsageError(
                f"A field cannot be called {name!r}. Use letters, digits, _ and -, beginning with "
                f"a letter, and none of {', '.join(_RESERVED)}."
            )
    names = [name for name, _ in fields]
    for key in ("keypoints", "mask"):
        if values.get(key) and any(name == key != role.name for name, role in fields):
            raise UsageError(f"With {flag(key)}, no field can be called so. Give it another name.")
    if len({name.lower() for name in names}) < len(names):
        raise UsageError(f"The fields {names} repeat a name. Give each its own: NAME=PATTERN.")
    return dict(fields)


def _check_together(values: Mapping[str, Any], roles: Mapping[str, Role]) -> None:
    unmet = [(key, role.name) for key, role in _NEEDED_ROLES.items() if role not in roles.values()]
    unmet += [("keypoint_coords", "keypoints")] * (not values.get("keypoints"))
    for key, needed in unmet:
        if values.get(key):
            raise UsageError(f"{flag(key)} is for {flag(needed)}. Give that too, or drop it.")
    for first, others in _EXCLUSIVE.items():
        for second in others:
            if values.get(first) and values.get(second):
                raise UsageError(f"{flag(first)} and {flag(second)} do not go together. Drop one.")
