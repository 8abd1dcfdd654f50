"""The options of `convert`. Each is declared once, here: its flag, recipe key, check and help.

`chunkify --help` imports this module, so it imports nothing heavy.
"""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from chunkify.conversion.options import parsers
from chunkify.conversion.options.parsers import Parser
from chunkify.errors import without_secrets
from chunkify.files.urls import is_whole
from chunkify.runtime.threads import MOST_THREADS
from chunkify.spec.roles import IMAGE, LABEL, MASK, TARGET, Role
from chunkify.store.format.versions import FORMAT_1_SETTINGS

Size = tuple[int | None, ...]

GROUPS = STORE, FINDING, READING, GRID, LAYOUT, RUNNING, UPDATING = (
    "The store",
    "Finding the cases",
    "Reading images and labels",
    "Bringing them to one grid",
    "Codec and layout",
    "Where the work runs",
    "Checks and updates",
)
"""The sections of `--help`. An option without one gets its flag elsewhere."""


@dataclass(frozen=True)
class Option:
    group: str | None
    parse: Parser
    metavar: str | None
    """What the help calls the value. A switch has none."""
    help: str
    repeats: bool = False
    short: str | None = None


def _option(*declaration: Any, default: Any = None, **details: Any) -> Any:
    metadata = {"option": Option(*declaration, **details)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def _switch(group: str | None, help: str) -> Any:
    return _option(group, parsers.switch, None, help, default=False)


def _per_field(group: str, check: Callable[[str], object], metavar: str, help: str) -> Any:
    return _option(group, parsers.per_field(check), f"[FIELD:]{metavar}", help, repeats=True)


def _choice(group: str, choices: tuple[str, ...], help: str, default: str | None) -> Any:
    return _option(group, parsers.one_of(choices), "|".join(choices), help, default=default)


@dataclass(frozen=True)
class Settings:
    """The options that decide voxels and layout. A store keeps them, and refuses others."""

    patch: Size | None = _option(
        STORE, parsers.size, "SIZE", "The training window in z,y,x order: 96, 7,7 or 32,all."
    )
    codec: str = _choice(LAYOUT, ("fast", "small"), "LZ4 (the default) or zstd.", "fast")
    chunks: Size | None = _option(LAYOUT, parsers.size, "SIZE", "Override the planner's chunks.")
    shards: Size | None = _option(LAYOUT, parsers.size, "SIZE", "Override the planner's shards.")
    slow_storage: bool = _switch(LAYOUT, "Plan larger chunks, as for a network drive.")
    channels: tuple[str, ...] | None = _option(
        READING,
        parsers.channels,
        "[FIELD:]A,B,...",
        "Select and order an image's channels, by default the first's.",
        repeats=True,
    )
    channel_axis: int | None = _option(
        READING, parsers.whole_number(-64, 64), "N", "The channel axis of an image's array."
    )
    case_axis: tuple[str, ...] | None = _per_field(
        READING, parsers.axis, "N", "The axis of an array that counts cases."
    )
    array: str | tuple[str, ...] | None = _option(
        READING,
        parsers.arrays,
        "[FIELD:]A,B,...",
        "The arrays to take from a file that has several. More than one are channels.",
        repeats=True,
    )
    series: tuple[str, ...] | None = _option(
        READING,
        parsers.series,
        "[FIELD:]TAG=VALUE",
        "Choose among DICOM series, as in Modality=CT.",
        repeats=True,
    )
    voxel_size: tuple[float, ...] | None = _option(
        READING, parsers.lengths, "Z,Y,X", "The spacing, in millimetres, of files that have none."
    )
    dtype: tuple[str, ...] | None = _per_field(
        READING, parsers.type_name, "TYPE", "The images' stored type, which must hold their values."
    )
    nodata: tuple[str, ...] | None = _per_field(
        READING,
        parsers.number,
        "N",
        "The images' value for no data; label:N for a class to ignore.",
    )
    categorical: tuple[str, ...] | None = _option(
        READING,
        parsers.scoped_names,
        "[FIELD:]A,B,...",
        "Image channels that hold classes: never blended, normalised or brightened.",
        repeats=True,
    )
    invalid: tuple[float, ...] | None = _option(
        READING, parsers.numbers, "N,N,...", "The values of --mask that mean no data; by default 0."
    )
    exif: str | None = _choice(
        READING, ("apply", "ignore"), "Whether pictures are turned upright.", None
    )
    threshold: tuple[str, ...] | None = _per_field(
        READING, parsers.number, "N", "Make a label 1 where it is above this, and else 0."
    )
    burn: tuple[str, ...] | None = _per_field(
        READING, str, "COLUMN", "The column with each shape's class. By default, 1 is burnt."
    )
    optional: tuple[str, ...] | None = _option(
        FINDING, parsers.names, "FIELD", "A field that cases may lack.", repeats=True
    )
    alpha: str | None = _choice(
        READING, ("mask", "channel"), "What a band tagged as alpha is.", None
    )
    classes: tuple[str, ...] | None = _option(
        READING,
        parsers.classes,
        "[FIELD:]A,B|A=N|A=#RGB",
        "Select named classes and number them; or name a label's numbers, or its colours.",
        repeats=True,
    )
    overlap: str = _choice(
        READING,
        ("refuse", "first", "last", "channels"),
        "Where classes overlap: which wins, or keep all.",
        "refuse",
    )
    crop: str | None = _option(
        GRID, parsers.crop, "A:B,...|nonzero", "Keep this part of each source: 1700:2300,:"
    )
    align: bool = _switch(GRID, "Resample every field onto the first image's grid.")
    like: str | None = _option(
        GRID, parsers.source, "FILE|STORE", "Take a file's grid, or prepare as for a store."
    )
    spacing: tuple[float, ...] | str | None = _option(
        GRID, parsers.spacing, "Z,Y,X|median|finest", "Resample to this spacing."
    )
    orient: str | None = _option(
        GRID, parsers.orientation, "CODE", "Turn volumes to this orientation, such as LPS."
    )
    crs: str | None = _option(GRID, parsers.crs, "CRS", "Reproject rasters, such as to EPSG:3857.")
    resize: Size | str | None = _option(
        GRID,
        parsers.resize,
        "SIZE|min=N|max=N",
        "Resample to this shape; or keep the aspect, with this shortest or longest edge.",
    )
    interpolation: tuple[str, ...] | None = _per_field(
        GRID, parsers.method, "METHOD", "linear, cubic, area or nearest; label:linear to vote."
    )

    def to_json(self) -> dict[str, Any]:
        used = {k: v for k, v in asdict(self).items() if v is not None or k in FORMAT_1_SETTINGS}
        return dict(json.loads(json.dumps(used)))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Settings":
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in data.items()
        }
        return cls(**values)


@dataclass(frozen=True)
class Recipe:
    """A whole call. Paths are absolute; the fields' options map names to patterns or columns."""

    settings: Settings
    sources: tuple[str, ...] = _option(
        None, parsers.paths, "PATH", "Files, folders or globs: one case a file.", default=()
    )
    output: str = _option(STORE, parsers.path, "STORE", "A folder or an fsspec URL.", short="-o")
    image: dict[str, str] = _option(
        FINDING,
        parsers.fields,
        "[NAME=]PATTERN",
        "An image field's files or columns.",
        default={},
        repeats=True,
    )
    label: dict[str, str] = _option(
        FINDING,
        parsers.fields,
        "[NAME=]PATTERN",
        "A label field's files or column.",
        default={},
        repeats=True,
    )
    target: dict[str, str] = _option(
        FINDING,
        parsers.fields,
        "[NAME=]PATTERN",
        "The files or columns of a continuous field that a model learns.",
        default={},
        repeats=True,
    )
    mask: str | None = _option(
        FINDING, parsers.pattern, "PATTERN", "A cloud layer or polygons: where images have data."
    )
    keypoints: str | None = _option(
        FINDING,
        parsers.pattern,
        "PATTERN",
        "Each case's points: CSV, JSON, .npy, .mat or Slicer markups.",
    )
    keypoint_coords: str | None = _choice(
        READING,
        ("xy", "matlab", "index", "world"),
        "x first, from 0 or from 1; array order; or map units or LPS.",
        None,
    )
    manifest: str | None = _option(
        FINDING, parsers.source, "CSV", "One row a case; fields then name columns."
    )
    case_column: str | None = _option(
        FINDING, parsers.text, "NAME", "The column that names the cases."
    )
    attrs: str | None = _option(FINDING, parsers.source, "CSV", "Columns to keep with the cases.")
    stack: str = _choice(LAYOUT, ("auto", "never"), "Whether many small cases share files.", "auto")
    workers: int | None = _option(
        RUNNING, parsers.whole_number(1, MOST_THREADS), "N", "By default, all the cores allowed."
    )
    memory: int | None = _option(
        RUNNING, parsers.byte_size, "SIZE", "What the tasks of one process may use, such as 8GB."
    )
    scheduler: Any = _option(
        RUNNING, parsers.as_given, "ADDRESS", "Run on a dask.distributed cluster."
    )
    part: tuple[int, int] | None = _option(
        RUNNING, parsers.part, "I/N|auto[/N]", "Do one share; a run without --part then finishes."
    )
    skip_bad: bool = _switch(UPDATING, "Leave out the cases that cannot be converted.")
    prune: bool = _switch(UPDATING, "Delete cases without sources, and old revisions.")
    repair: bool = _switch(UPDATING, "Check every file and source, and mend what differs.")
    overwrite: bool = _switch(UPDATING, "Start anew.")
    dry_run: bool = _switch(UPDATING, "Print the plan and write nothing.")
    quiet: bool = _switch(None, "Show no progress or notes.")
    dataset: str | None = None
    """The `dataset.json` that names the files of `image` and `label`."""
    arrays: dict[str, Any] = field(default_factory=dict)
    """Those in memory, by the names that stand for their paths."""

    @property
    def image_fields(self) -> list[str]:
        return ["image"] if self.sources else list(self.image)

    @property
    def roles(self) -> dict[str, Role]:
        masks = [MASK.name] if self.mask else []
        fields = {IMAGE: self.image_fields, LABEL: self.label, TARGET: self.target, MASK: masks}
        return {name: role for role, names in fields.items() for name in names}

    @property
    def patterns(self) -> dict[str, str]:
        """Of each field, and of the mask. With a manifest they are columns."""
        return self.image | self.label | self.target | ({MASK.name: self.mask} if self.mask else {})

    def value(self, key: str) -> Any:
        return getattr(self.settings if key in SETTINGS else self, key)

    def command(self) -> str:
        """The command line that finishes this conversion, or words for it where none would do."""
        sources = [self.dataset] if self.dataset else self.sources
        words = ["chunkify", "convert", *sources, "-o", self.output]
        for name, spec in self.patterns.items():
            role = self.roles[name].name
            if spec != self.dataset:
                words += [f"--{role}", spec if name == role else f"{name}={spec}"]
        defaults = Recipe(Settings())
        finding = "keypoints", "keypoint_coords", "manifest", "case_column", "attrs"
        for key in (*SETTINGS, *finding, "stack", "skip_bad"):
            value = self.value(key)
            if value != defaults.value(key):
                words += [flag(key)] if value is True else [flag(key), option_text(value)]
        values = [self.value(key) for key in (*SETTINGS, *finding)]
        items = (item for value in values if isinstance(value, tuple) for item in value)
        names = (*sources, *self.patterns.values(), *filter(None, values))
        is_faithful = (
            not self.arrays
            and not any("," in str(item) for item in items)
            and all(word.isprintable() and word == without_secrets(word) for word in words)
            and all(is_whole(name) for name in names if isinstance(name, str))
        )
        return (
            shlex.join(words)
            if is_faithful
            else "the command or call that began it, without --part"
        )


SETTINGS = tuple(own.name for own in fields(Settings))
OPTIONS: dict[str, Option] = {
    own.name: own.metadata["option"] for own in (*fields(Recipe), *fields(Settings)) if own.metadata
}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def option_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join("all" if part is None else str(part) for part in value)
    return str(value)
