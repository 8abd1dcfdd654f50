"""Check and normalise the value of an option, as a flag, a recipe or an argument gives it.

A parser raises a `UsageError` of its own, or a `ValueError` for the general message. Those that
need NumPy import it when they run, which keeps `--help` quick.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from chunkify.conversion.channels import parse_channels
from chunkify.conversion.classes import parse_classes
from chunkify.conversion.scopes import as_texts, entries
from chunkify.errors import UsageError, check_choice, shown, suggestion
from chunkify.files.urls import is_url, name_of, with_slashes
from chunkify.runtime import slurm
from chunkify.runtime.sizes import parse_size

FIELD_NAME = r"[A-Za-z][A-Za-z0-9_-]*"
MAX_PARTS = 1_000_000
NONZERO = "nonzero"


class Context(NamedTuple):
    """What a value may depend on."""

    flag: str
    folder: str
    """What a relative path starts from."""
    has_manifest: bool
    images: list[str]
    fields: list[str]


Parser = Callable[[Any, Context], Any]


def as_given(value: Any, context: Context) -> Any:
    return value


def text(value: Any, context: Context) -> str:
    return str(value)


def switch(value: Any, context: Context) -> bool:
    _require(isinstance(value, bool))
    return bool(value)


def one_of(choices: tuple[str, ...]) -> Parser:
    def parse(value: Any, context: Context) -> Any:
        check_choice(context.flag, value, choices)
        return value

    return parse


def whole_number(low: int, high: int) -> Parser:
    def parse(value: Any, context: Context) -> int:
        _require(low <= int(value) <= high)
        return int(str(value))  # By way of text, which refuses 1.5 and True.

    return parse


def names(value: Any, context: Context) -> tuple[str, ...]:
    found = tuple(str(name).strip() for item in _texts(value) for name in item.split(","))
    _require(all(found) and len(set(found)) == len(found))
    return found


def scoped_names(value: Any, context: Context) -> tuple[str, ...]:
    found = list(entries(context.flag, value, context.fields))
    _require(bool(found) and all(name for _, name in found))
    return as_texts(found)


def numbers(value: Any, context: Context) -> tuple[float, ...]:
    _require(bool(_items(value)))
    return tuple(sorted({number(str(item)) for item in _items(value)}))


def per_field(check: Callable[[str], object]) -> Parser:
    """One value for each field, which `check` returns in its standard spelling."""

    def parse(value: Any, context: Context) -> tuple[str, ...]:
        found = list(entries(context.flag, value, context.fields))
        for _, own in found:
            if ":" in own:
                name = own.partition(":")[0]
                hint = suggestion(name, context.fields)
                raise UsageError(f"{context.flag} names {name!r}, which is no field. {hint}")
        _require(0 < len(found) == len(dict(found)))
        return as_texts([(field, str(check(own))) for field, own in found])

    return parse


def number(text: str) -> float | int:
    _require(math.isfinite(float(text)))
    if re.fullmatch(r"\s*[-+]?\d{16,20}\s*", text) and int(text) != float(text):
        return int(text)  # A 64-bit integer that no float holds.
    return (
        int(float(text)) if float(text).is_integer() and abs(float(text)) < 2**53 else float(text)
    )


def axis(text: str) -> int:
    _require(-64 <= int(text) <= 64)
    return int(text)


def type_name(text: str) -> str:
    import numpy as np

    dtype = np.dtype(text)
    _require(dtype.kind in "biuf" and dtype.itemsize <= 8)
    return dtype.name


def method(text: str) -> str:
    check_choice("--interpolation", text, ("linear", "cubic", "area", "nearest"))
    return text


def arrays(value: Any, context: Context) -> str | tuple[str, ...]:
    """One name for all fields stays plain text, as format 1 has it."""
    found = list(entries(context.flag, value, [*context.fields, "keypoints"]))
    _require(bool(found) and all(name for _, name in found))
    return found[0][1] if len(found) == 1 and not found[0][0] else as_texts(found)


def series(value: Any, context: Context) -> tuple[str, ...]:
    """`TAG=VALUE` conditions. A further value without a tag is an alternative."""
    if isinstance(value, Mapping) and not value.keys() <= set(context.fields):
        value = [f"{tag}={wanted}" for tag, own in value.items() for wanted in _texts(own)]
    found, tag = [], ""
    for field, own in entries(context.flag, value, context.fields):
        tag, _, wanted = own.partition("=") if "=" in own else (tag, "", own)
        _require(bool(re.fullmatch(r"\w+", tag.strip())))
        found.append((field, f"{tag.strip()}={wanted.strip()}"))
    return as_texts(found)


def classes(value: Any, context: Context) -> tuple[str, ...]:
    return parse_classes(context.flag, value, context.fields)


def channels(value: Any, context: Context) -> tuple[str, ...]:
    return parse_channels(value, context.images)


def byte_size(value: Any, context: Context) -> int:
    return parse_size(value)


def size(value: Any, context: Context) -> tuple[int | None, ...]:
    from chunkify.geometry.boxes import parse_extent

    return parse_extent(value, context.flag)


def resize(value: Any, context: Context) -> tuple[int | None, ...] | str:
    """A shape, or `min=N` or `max=N`."""
    if isinstance(value, Mapping):
        [(end, length)] = value.items()
    elif isinstance(value, str) and "=" in value:
        end, length = value.split("=")
    else:
        return size(value, context)
    _require(end.strip().lower() in ("min", "max"))
    return f"{end.strip().lower()}={whole_number(1, 2**31 - 1)(length, context)}"


def spacing(value: Any, context: Context) -> tuple[float, ...] | str:
    if isinstance(value, str) and value in ("median", "finest"):
        return value
    return lengths(value, context)


def lengths(value: Any, context: Context) -> tuple[float, ...]:
    found = tuple(float(item) for item in _items(value))
    _require(bool(found) and all(0 < length < math.inf for length in found))
    return found


def orientation(value: Any, context: Context) -> str:
    from chunkify.geometry.grids import is_orientation

    _require(is_orientation(value.upper()))
    return str(value.upper())


def crs(value: Any, context: Context) -> str:
    from chunkify.geometry.crs import parse_crs

    parse_crs(str(value))
    return str(value)


def crop(value: Any, context: Context) -> str:
    unspaced = str(value.replace(" ", ""))
    if unspaced != NONZERO:
        parse_crop(unspaced)
    return unspaced


def parse_crop(crop: str) -> tuple[slice, ...]:
    """`1700:2300,:` as slices."""
    parts = [re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?", part) for part in crop.split(",")]
    if not all(parts):
        raise UsageError(
            f"--crop cannot be {crop!r}. Give nonzero, or start:stop for each axis: 1700:2300,:"
        )
    return tuple(slice(*(end and int(end) for end in m.groups())) for m in parts if m)


def part(value: Any, context: Context) -> tuple[int, int]:
    return parse_part(value)


def parse_part(value: Any, ranks: tuple[int, int] | None = None) -> tuple[int, int]:
    if value == "auto":
        return slurm.automatic_part(None, ranks)
    index, count = value.split("/") if isinstance(value, str) else value
    if index == "auto" and 1 <= int(count) <= MAX_PARTS:
        return slurm.automatic_part(int(count), ranks)
    if index != "auto" and 1 <= int(index) <= int(count) <= MAX_PARTS:
        return int(index), int(count)
    raise UsageError(
        f"--part cannot be {shown(value)}. Give I/N, with I from 1 to N and N up to "
        f"{MAX_PARTS:,}; or auto, or auto/N."
    )


def path(value: Any, context: Context) -> str:
    """Of the output. A URL stays as it is."""
    text = os.fspath(value).removeprefix("file://")
    return text if is_url(text) else _absolute(text, context.folder)


def source(value: Any, context: Context) -> str:
    return _absolute(value, context.folder)


def paths(value: Any, context: Context) -> tuple[str, ...]:
    given = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(_absolute(own, context.folder) for own in given)


def pattern(value: Any, context: Context) -> str:
    """With a manifest it is a column."""
    return os.fspath(value) if context.has_manifest else _absolute(value, context.folder)


def fields(value: Any, context: Context) -> dict[str, str]:
    """Each field's name, with its pattern or, with a manifest, its columns."""
    specs = _fields(context.flag.removeprefix("--"), value, context.folder)
    if context.has_manifest:
        return {name: os.fspath(spec) for name, spec in specs.items()}
    return {name: _absolute(spec, context.folder) for name, spec in specs.items()}


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _texts(value: Any) -> list[str]:
    return [str(item) for item in ([value] if isinstance(value, str) else _items(value))]


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if hasattr(value, "__iter__") else [value]


def _absolute(path: str | os.PathLike[str], folder: str) -> str:
    text = os.path.expanduser(os.fspath(path)).removeprefix("file://")
    if not text:
        raise ValueError
    return name_of(with_slashes(text, folder), folder)


def _fields(role: str, value: Any, folder: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    specs: dict[str, Any] = {}
    for item in [value] if isinstance(value, str | os.PathLike) else value:
        text = os.fspath(item)
        named = re.fullmatch(rf"({FIELD_NAME})=(.+)", text)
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
