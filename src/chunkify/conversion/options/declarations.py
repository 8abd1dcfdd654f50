"""The options of `convert`. Each is declared once, here: its flag, recipe key, parser and help.

`chunkify --help` imports this module, so it imports nothing heavy.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from chunkify.conversion.options import parsers
from chunkify.conversion.options.parsers import Parser, list_per_field, one_of, one_per_field
from chunkify.runtime.threads import MOST_THREADS
from chunkify.spec.roles import IMAGE, LABEL, MASK, TARGET, Role

ACCEPTABLE = (
    "case-count",
    "date-grids",
    "frame-order",
    "missing-classes",
    "mixed-depths",
    "mixed-units",
    "no-mask",
    "row-order",
    "sform",
    "shapeless-features",
    "slice-gaps",
    "slice-order",
    "stray-keypoints",
    "stray-shapes",
    "uneven-keypoints",
    "unmatched-mask",
    "untagged-nodata",
    "unturned",
)
"""The kinds of refusal that `--accept` lifts."""


@dataclass(frozen=True)
class Option:
    parse: Parser
    metavar: str | None
    """What the help calls the value. A switch has none."""
    help: str
    sets: Literal["grid", "layout"] | Collection[Role] | None = None
    """Where the value goes.

    "grid" or "layout" is the part of the `StoreSpec` that has a rule of this name. Roles mean a
    rule of each field, and say which fields get a value without `FIELD:`. None means a field of the
    `Request`.
    """
    adds_up: bool = False
    """Whether the parser takes all the repeats of a flag. Otherwise they must agree."""
    short: str | None = None


def _switch(help: str, sets: Literal["grid", "layout"] | None = None) -> Option:
    return Option(parsers.switch, None, help, sets)


def _choice(
    choices: str, help: str, sets: Literal["layout"] | Collection[Role] | None = None
) -> Option:
    return Option(one_of(tuple(choices.split("|"))), choices, help, sets)


def _field_rule(parse: Parser, metavar: str, help: str, roles: Collection[Role]) -> Option:
    return Option(parse, f"[FIELD:]{metavar}", help, roles, adds_up=True)


def _fields(help: str) -> Option:
    return Option(parsers.fields, "[NAME=]PATTERN", help, adds_up=True)


_ALL = tuple(Role)

OPTIONS = {
    "sources": Option(
        parsers.paths, "PATH", "Files, folders or globs: one case a file.", adds_up=True
    ),
    "output": Option(
        parsers.path, "STORE", "Where the store goes: a folder, or a URL such as s3://.", short="-o"
    ),
    "patch": Option(
        parsers.size,
        "SIZE",
        "The training window in z,y,x order: 96, 7,7 or 32,all.",
        "layout",
    ),
    "image": _fields("The images: a pattern such as 'ct/{case}.nii.gz', or a manifest's columns."),
    "label": _fields("The masks or polygons to learn, likewise."),
    "target": _fields("A continuous field to learn, such as a height."),
    "mask": _fields("A cloud mask, or polygons, which says where the images have data."),
    "keypoints": Option(
        parsers.pattern,
        "PATTERN",
        "A file of points for each case, such as CSV, JSON or .mat; or one CSV for all cases.",
    ),
    "manifest": Option(
        parsers.source, "CSV", "A table with a row for each case. Fields then name its columns."
    ),
    "case_column": Option(parsers.text, "NAME", "The column that names the cases."),
    "attrs": Option(
        parsers.paths, "CSV", "A table of values to keep with the cases.", adds_up=True
    ),
    "optional": Option(parsers.optional, "FIELD", "A field that cases may lack.", (), adds_up=True),
    "channels": _field_rule(
        parsers.channels, "A,B,...", "Select and order an image's channels.", ()
    ),
    "channel_axis": Option(
        parsers.whole_number(-64, 64), "N", "The channel axis of an array.", _ALL
    ),
    "case_axis": _field_rule(
        one_per_field(parsers.axis), "N", "The axis of an array that counts cases.", _ALL
    ),
    "time_axis": _field_rule(
        one_per_field(parsers.axis_or_name),
        "NAME|N",
        "The axis of a file that counts dates, such as time.",
        [IMAGE, TARGET, MASK],
    ),
    "array": _field_rule(
        list_per_field(str, "keypoints"),
        "A,B,...",
        "The arrays to take from a file that has several. More than one are channels.",
        _ALL,
    ),
    "series": _field_rule(
        parsers.series, "TAG=VALUE", "Choose among DICOM series, as in Modality=CT.", [IMAGE]
    ),
    "voxel_size": Option(
        parsers.lengths,
        "Z,Y,X",
        "The spacing, in millimetres, of files that have none.",
        _ALL,
    ),
    "dtype": _field_rule(
        one_per_field(parsers.type_name),
        "TYPE",
        "The images' stored type, which must hold their values.",
        [IMAGE],
    ),
    "nodata": _field_rule(
        list_per_field(parsers.number),
        "N",
        "The images' value for no data; label:N for a class to ignore.",
        [IMAGE],
    ),
    "categorical": _field_rule(
        list_per_field(str),
        "A,B,...",
        "Image channels that hold classes: never blended, normalised or brightened.",
        [IMAGE],
    ),
    "invalid": _field_rule(
        list_per_field(parsers.number_or_bit),
        "N,bitN,...",
        "The values or bits of --mask that mean no data; by default 0.",
        [MASK],
    ),
    "exif": _choice(
        "apply|ignore",
        "Turn pictures upright, if labels were made so (apply); or not (ignore).",
        _ALL,
    ),
    "alpha": _choice("mask|channel", "What a band tagged as alpha is.", _ALL),
    "threshold": _field_rule(
        one_per_field(parsers.number),
        "N",
        "Make a label 1 where it is above this, and else 0.",
        [LABEL],
    ),
    "burn": _field_rule(
        one_per_field(str),
        "COLUMN",
        "The column with each shape's class. By default, 1 is burnt.",
        [LABEL],
    ),
    "classes": _field_rule(
        parsers.classes,
        "A,B|A=N|A=#RGB",
        "Name a mask's numbers or colours. Of named segments or polygons, keep only these.",
        [LABEL],
    ),
    "overlap": _field_rule(
        one_per_field(parsers.overlap),
        "refuse|first|last|channels",
        "Where classes or tiles overlap: which wins, or keep all classes.",
        [LABEL],
    ),
    "keypoint_coords": _choice(
        "xy|matlab|index|world|lps|ras",
        "How keypoints count: x first from 0, or from 1; in array order; in map units; or in mm.",
    ),
    "crop": Option(
        parsers.crop, "A:B,...|nonzero", "Keep this part of each source: 1700:2300,:", "grid"
    ),
    "align": _switch(
        "Resample everything onto the grid of the first image's first channel.", "grid"
    ),
    "like": Option(
        parsers.source,
        "FILE|STORE|SETUP",
        "Prepare the files as a store or a model's setup did; or take a file's grid.",
    ),
    "spacing": Option(parsers.spacing, "Z,Y,X|median|finest", "Resample to this spacing.", "grid"),
    "orient": Option(
        parsers.orientation, "CODE", "Turn volumes to this orientation, such as LPS.", "grid"
    ),
    "crs": Option(parsers.crs, "CRS", "Reproject rasters, such as to EPSG:3857.", "grid"),
    "resize": Option(
        parsers.resize,
        "SIZE|min=N|max=N",
        "Resample to this shape; or keep the aspect, with this shortest or longest edge.",
        "grid",
    ),
    "interpolation": _field_rule(
        one_per_field(parsers.method),
        "METHOD",
        "linear, cubic, area or nearest; label:linear to vote.",
        [IMAGE],
    ),
    "codec": _choice(
        "fast|small|jpeg",
        "LZ4 (the default), zstd, or photographs as their JPEGs.",
        "layout",
    ),
    "chunks": Option(parsers.size, "SIZE", "Override the planner's chunks.", "layout"),
    "shards": Option(parsers.size, "SIZE", "Override the planner's shards.", "layout"),
    "slow_storage": _switch("Plan larger chunks, as for a network drive.", "layout"),
    "stack": _choice("auto|never", "Whether many small cases share files."),
    "workers": Option(
        parsers.whole_number(1, MOST_THREADS),
        "N",
        "How many threads. By default, one for each core.",
    ),
    "memory": Option(
        parsers.byte_size, "SIZE", "What the tasks of one process may use, such as 8GB."
    ),
    "scheduler": Option(parsers.as_given, "ADDRESS", "Run on a dask.distributed cluster."),
    "part": Option(
        parsers.part,
        "I/N|auto[/N]",
        "Do one share of a job array. A last run without --part finishes the store.",
    ),
    "accept": Option(
        parsers.some_of(ACCEPTABLE),
        "KIND",
        "Lift the refusal that names this kind.",
        adds_up=True,
    ),
    "skip_bad": _switch("Leave out the cases that cannot be converted."),
    "prune": _switch("Delete cases without sources, and old revisions."),
    "repair": _switch("Check every file and source, and mend what differs."),
    "overwrite": _switch("Replace the store."),
    "dry_run": _switch("Print the plan and write nothing."),
    "quiet": _switch("Show no progress or notes."),
}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")
