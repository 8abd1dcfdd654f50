"""The options of a conversion, from arguments and from a TOML file, checked and normalised."""

import json
import math
import os
import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from chunkify import slurm
from chunkify.conversion.channels import parse_channels
from chunkify.errors import UsageError, check_choice, listing, shown, suggestion
from chunkify.geometry import Patch, is_orientation, parse_crs, parse_extent
from chunkify.sizes import parse_size
from chunkify.sources.ops.labels import OVERLAPS
from chunkify.store.format.frames import COMPRESSORS
from chunkify.tables import read_table
from chunkify.text import Note, print_note, read_text

_FIELD_NAME = r"[A-Za-z][A-Za-z0-9_-]*"
_RESERVED = (
    "case",
    "start",
    "center",
    "target",
    "valid",
    "labels",
    "spatial_ref",
    "c",
    "x",
    "y",
    "z",
)
MAX_PARTS = 1_000_000
_OWN_OPTIONS = {".toml": "--config", ".csv": "--manifest or --attrs"}
_PATHS = ("output", "manifest", "attrs", "like")
_FLAGS = ("align", "slow_storage", "skip_bad", "prune", "repair", "overwrite", "dry_run", "quiet")


@dataclass(frozen=True)
class Settings:
    """The options that decide voxels and layout. A store keeps them, and refuses others."""

    patch: Patch | None = None
    codec: str = "fast"
    chunks: Patch | None = None
    shards: Patch | None = None
    slow_storage: bool = False
    channels: tuple[str, ...] | None = None
    """The first image's, and then those of any other as `FIELD:NAME`."""
    channel_axis: int | None = None
    array: str | None = None
    alpha: str | None = None
    classes: tuple[str, ...] | None = None
    overlap: str = "refuse"
    crop: str | None = None
    align: bool = False
    like: str | None = None
    spacing: tuple[float, ...] | str | None = None
    orient: str | None = None
    crs: str | None = None
    resize: Patch | None = None

    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(asdict(self))))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Settings":
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in data.items()
        }
        return cls(**values)


@dataclass(frozen=True)
class Recipe:
    """A whole call. Paths are absolute; `image` and `label` map names to patterns or columns."""

    output: str
    settings: Settings
    sources: tuple[str, ...]
    image: dict[str, str]
    label: dict[str, str]
    manifest: str | None = None
    case_column: str | None = None
    attrs: str | None = None
    stack: str = "auto"
    skip_bad: bool = False
    prune: bool = False
    repair: bool = False
    overwrite: bool = False
    dry_run: bool = False
    quiet: bool = False
    workers: int | None = None
    memory: int | None = None
    scheduler: Any = None
    part: tuple[int, int] | None = None

    @property
    def image_fields(self) -> list[str]:
        return ["image"] if self.sources else list(self.image)

    def command(self) -> str:
        """The command line that finishes this conversion."""
        words = ["chunkify", "convert", *self.sources, "-o", self.output]
        for role, specs in (("image", self.image), ("label", self.label)):
            for name, spec in specs.items():
                words += [f"--{role}", spec if name == role else f"{name}={spec}"]
        own = {
            k: getattr(self, k) for k in ("manifest", "case_column", "attrs", "stack", "skip_bad")
        }
        defaults = {**asdict(Settings()), "stack": "auto", "skip_bad": False}
        for key, value in {**asdict(self.settings), **own}.items():
            if value != defaults.get(key):
                words += [flag(key)] if value is True else [flag(key), option_text(value)]
        return shlex.join(words)


_SETTINGS = tuple(field.name for field in fields(Settings))
KEYS = (*_SETTINGS, *(field.name for field in fields(Recipe) if field.name != "settings"))


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def option_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join("all" if part is None else str(part) for part in value)
    return str(value)


def make_recipe(arguments: Mapping[str, Any], config: str | os.PathLike[str] | None) -> Recipe:
    """Arguments that are not None override the recipe file's keys."""
    note = (lambda text: None) if arguments.get("quiet") else print_note
    layers = (
        [(_read_config(config, note), os.path.dirname(os.path.abspath(config)))] if config else []
    )
    layers.append(({k: v for k, v in arguments.items() if v is not None}, os.getcwd()))
    columns = any("manifest" in layer for layer, _ in layers)
    values: dict[str, Any] = {"sources": (), "image": {}, "label": {}}
    for layer, folder in layers:
        for key, value in layer.items():
            try:
                values[key] = _normalise(key, value, folder, columns)
            except UsageError:
                raise
            except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
                raise UsageError(
                    f"{flag(key)} cannot be {shown(value)}. `chunkify convert --help` shows its "
                    "form."
                ) from error
    for path in values["sources"] if len(values["sources"]) == 1 else ():  # A glob may hold them.
        if option := _OWN_OPTIONS.get(os.path.splitext(path)[1].lower()):
            raise UsageError(f"{path} is no volume, raster or array. Give it with {option}.")
    if "output" not in values:
        raise UsageError("Say where the store goes, with -o STORE.")
    if "channels" in values:
        values["channels"] = parse_channels(values["channels"], list(values["image"]) or ["image"])
    settings = Settings(**{key: values.pop(key) for key in _SETTINGS if key in values})
    recipe = Recipe(settings=settings, **values)
    _check_together(recipe)
    return recipe


def parse_crop(crop: str) -> tuple[slice, ...]:
    """`1700:2300,:` as slices."""
    parts = [re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?", part) for part in crop.split(",")]
    if not all(parts):
        raise UsageError(f"--crop cannot be {crop!r}. Give start:stop for each axis: 1700:2300,:")
    return tuple(slice(*(end and int(end) for end in m.groups())) for m in parts if m)


def _read_config(config: str | os.PathLike[str], note: Note) -> dict[str, Any]:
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
        if key not in KEYS:
            raise UsageError(f"{config} has the unknown key {key!r}. {suggestion(key, KEYS)}")
    return values


def _normalise(key: str, value: Any, folder: str, columns: bool) -> Any:
    choices = {
        "codec": tuple(COMPRESSORS),
        "overlap": OVERLAPS,
        "alpha": ("mask", "channel"),
        "stack": ("auto", "never"),
    }
    if key in choices:
        check_choice(flag(key), value, choices[key])
    elif key in _FLAGS:
        return value if isinstance(value, bool) else _refuse()
    elif key in _PATHS:
        return _absolute(value, folder)
    elif key == "sources":
        paths = [value] if isinstance(value, str | os.PathLike) else value
        return tuple(_absolute(path, folder) for path in paths)
    elif key in ("image", "label"):
        specs = _fields(key, value, folder)
        return {
            name: os.fspath(s) if columns else _absolute(s, folder) for name, s in specs.items()
        }
    elif key in ("patch", "chunks", "shards", "resize"):
        return parse_extent(value, flag(key))
    elif key == "channels":
        return value  # It may name fields, so `make_recipe` reads it once those are known.
    elif key == "classes":
        names = tuple(str(name).strip() for name in _parts(value))
        return names if all(names) and len(set(names)) == len(names) else _refuse()
    elif key == "spacing" and value != "median":
        numbers = tuple(float(part) for part in _parts(value))
        return numbers if numbers and all(0 < n < math.inf for n in numbers) else _refuse()
    elif key == "orient":
        return value.upper() if is_orientation(value.upper()) else _refuse()
    elif key == "crs":
        parse_crs(str(value))
        return str(value)
    elif key == "crop":
        parse_crop(value := value.replace(" ", ""))
    elif key in ("workers", "channel_axis"):
        low, high = (1, 1 << 16) if key == "workers" else (-64, 64)
        return int(str(value)) if low <= int(value) <= high else _refuse()
    elif key in ("array", "case_column"):
        return str(value)
    elif key == "memory":
        return parse_size(value)
    elif key == "part":
        return _part(value)
    return value


def _refuse() -> Any:
    raise ValueError


def _parts(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if hasattr(value, "__iter__") else [value]


def _absolute(path: str | os.PathLike[str], folder: str) -> str:
    text = os.path.expanduser(os.fspath(path)).removeprefix("file://")
    if not text:
        raise ValueError
    if "://" in text:
        return text
    full = os.path.join(folder, text)
    return os.path.normpath(
        full if os.path.lexists(full) else os.path.join(folder, text.replace("\\", "/"))
    )


def _fields(role: str, value: Any, folder: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    specs: dict[str, Any] = {}
    for item in [value] if isinstance(value, str | os.PathLike) else value:
        text = os.fspath(item)
        named = re.fullmatch(rf"({_FIELD_NAME})=(.+)", text)
        if named and os.path.lexists(os.path.join(folder, text.partition("/")[0])):
            named = None  # A folder such as year=2020.
        name, spec = named.groups() if named else (role, text)
        if name in specs:
            raise UsageError(
                f"Two fields are called {name!r}. Name each one, as in --{role} NAME=PATTERN, or "
                "put {channel} in one pattern to stack files as channels."
            )
        specs[name] = spec
    return specs


def _part(value: Any) -> tuple[int, int]:
    if value == "auto":
        return slurm.automatic_part()
    index, count = value.split("/") if isinstance(value, str) else value
    if index == "auto" and 1 <= int(count) <= MAX_PARTS:
        return slurm.automatic_part(int(count))
    if index != "auto" and 1 <= int(index) <= int(count) <= MAX_PARTS:
        return int(index), int(count)
    raise UsageError(
        f"--part cannot be {shown(value)}. Give I/N, with I from 1 to N and N up to "
        f"{MAX_PARTS:,}; or auto, or auto/N."
    )


def _check_together(recipe: Recipe) -> None:
    settings = recipe.settings
    names = [*["image"] * bool(recipe.sources), *recipe.image, *recipe.label]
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
        if not re.fullmatch(_FIELD_NAME, name) or name.lower() in _RESERVED or len(name) > 64:
            raise UsageError(
                f"A field cannot be called {name!r}. Use letters, digits, _ and -, beginning with "
                f"a letter, and none of {', '.join(_RESERVED)}."
            )
    if len({name.lower() for name in names}) < len(names):
        raise UsageError(f"The fields {names} repeat a name. Give each its own: NAME=PATTERN.")
    if settings.patch is None and not settings.like:
        raise UsageError("Give the size of a training window with --patch, such as --patch 96.")
    given = {key for key in KEYS if getattr(settings if key in _SETTINGS else recipe, key)}
    exclusive = [("spacing", "resize"), *(("like", key) for key in ("spacing", "resize", "orient"))]
    exclusive += [("part", key) for key in ("overwrite", "prune", "repair")]
    for first, second in exclusive:
        if {first, second} <= given:
            raise UsageError(f"{flag(first)} and {flag(second)} do not go together. Drop one.")
