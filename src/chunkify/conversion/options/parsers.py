"""Check and normalise the value of an option, as a flag, a recipe or an argument gives it.

A parser raises a `UsageError` of its own, or a `ValueError` for the general message. Those that
need NumPy import it when they run, which keeps `--help` quick.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

from chunkify.conversion.options.per_field import PerField, entries
from chunkify.errors import UsageError, check_choice, listing, shown, suggestion
from chunkify.files.urls import is_url, name_of, with_slashes
from chunkify.runtime import slurm
from chunkify.runtime.sizes import parse_size
from chunkify.spec.roles import LABEL, MASK, Role
from chunkify.spec.values import ClassChoice, Condition, Edge, Span

T = TypeVar("T")

FIELD_NAME = r"[A-Za-z][A-Za-z0-9_-]*"
_MOST_PARTS = 1_000_000


class Context(NamedTuple):
    """What a value may depend on."""

    flag: str
    folder: str
    """What a relative path starts from."""
    has_manifest: bool
    fields: dict[str, Role]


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


def some_of(choices: tuple[str, ...]) -> Parser:
    def parse(value: Any, context: Context) -> tuple[str, ...]:
        return tuple(one_of(choices)(name, context) for name in _names(value))

    return parse


def optional(value: Any, context: Context) -> PerField[bool]:
    for name in _names(value):
        if name not in context.fields:
            raise _no_such_field(context.flag, name, context.fields)
    return PerField(named=dict.fromkeys(_names(value), True))


def list_per_field(parse_text: Callable[[str], object], extra_field: str = "") -> Parser:
    """Make a parser of several values for each field. Repeats add up."""

    def parse(value: Any, context: Context) -> PerField[tuple[Any, ...]]:
        fields = [*context.fields, *filter(None, [extra_field])]
        texts = _by_field(entries(context.flag, value, fields))
        for text in (text for listed in texts.values() for text in listed):
            if ":" in text and parse_text is not str:
                raise _no_such_field(context.flag, text.partition(":")[0], fields)
        return _per_field(texts, lambda listed: tuple(dict.fromkeys(map(parse_text, listed))))

    return parse


def one_per_field(parse_text: Callable[[str], object]) -> Parser:
    """Make a parser of one value for each field. A second, different one is refused."""

    def parse(value: Any, context: Context) -> PerField[Any]:
        lists = list_per_field(parse_text)(value, context)
        by_field = lists.named | ({"": lists.usual} if lists.usual else {})
        return _per_field(by_field, lambda values: only_one(context.flag, values))

    return parse


def only_one(flag: str, values: Sequence[T]) -> T:
    if any(value != values[0] for value in values):
        raise UsageError(
            f"{flag} takes one value, and has {listing(map(as_text, values))}. Drop all but one."
        )
    return values[0]


def as_text(value: object) -> str:
    """Spell a parsed value as it is typed."""
    if isinstance(value, tuple):
        return ",".join("all" if part is None else str(part) for part in value)
    return str(value)


def number(text: str) -> float | int:
    value = float(text)
    _require(math.isfinite(value))
    if re.fullmatch(r"\s*[-+]?\d{16,20}\s*", text) and int(text) != value:
        return int(text)  # A 64-bit integer that no float holds.
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def number_or_bit(text: str) -> float | int | str:
    bit = re.fullmatch(r"bit\s*(\d{1,2})", text.lower())
    return f"bit{int(bit[1])}" if bit else number(text)


def axis(text: str) -> int:
    _require(-64 <= int(text) <= 64)
    return int(text)


def axis_or_name(text: str) -> int | str:
    return axis(text) if re.fullmatch(r"-?\d+", text) else text


def overlap(text: str) -> str:
    check_choice("--overlap", text, ("refuse", "first", "last", "channels"))
    return text


def type_name(text: str) -> str:
    import numpy as np

    dtype = np.dtype(text)
    _require(dtype.kind in "biuf" and dtype.itemsize <= 8)
    return dtype.name


def method(text: str) -> str:
    check_choice("--interpolation", text, ("linear", "cubic", "area", "nearest"))
    return text


def series(value: Any, context: Context) -> PerField[tuple[Condition, ...]]:
    """Parse `TAG=VALUE` conditions. A further value without a tag is an alternative."""
    if isinstance(value, Mapping) and not value.keys() <= set(context.fields):
        value = [f"{tag}={text}" for tag, wanted in value.items() for text in _texts(wanted)]
    conditions = []
    tag = ""
    for name, text in entries(context.flag, value, list(context.fields)):
        tag, _, wanted = text.partition("=") if "=" in text else (tag, "", text)
        _require(bool(re.fullmatch(r"\w+", tag.strip())))
        conditions.append((name, Condition(tag.strip(), wanted.strip())))
    return _per_field(_by_field(conditions), tuple)


def classes(value: Any, context: Context) -> PerField[tuple[ClassChoice, ...]]:
    """Parse each field's classes: all as plain names, all as `NAME=N`, or all as colours."""
    value = _class_texts(value)
    if isinstance(value, Mapping):
        value = {name: _class_texts(chosen) for name, chosen in value.items()}
    texts = _by_field(entries(context.flag, value, list(context.fields), split=False))
    return _per_field(texts, _class_choices)


def _class_texts(value: Any) -> Any:
    """Spell out a mapping of names to numbers or to colours. Anything else stays as it is."""
    if isinstance(value, Mapping) and all(isinstance(n, Integral) for n in value.values()):
        return [f"{name}={number}" for name, number in value.items()]
    if isinstance(value, Mapping) and all(map(_is_colour, value.values())):
        return [
            f"{name}={colour if isinstance(colour, str) else '#' + bytes(map(int, colour)).hex()}"
            for name, colour in value.items()
        ]
    return value


def _is_colour(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("#")
    is_triple = hasattr(value, "__len__") and len(value) == 3
    return is_triple and all(isinstance(level, Integral) for level in value)


def _class_choices(texts: list[str]) -> tuple[ClassChoice, ...]:
    choices = tuple(map(ClassChoice.parse, texts))
    names, numbers, colours = map(set, zip(*map(astuple, choices), strict=True))

    def are_distinct(values: set[Any]) -> bool:
        return len(values - {None, ""}) == len(choices)

    is_by_name = colours == {None} and are_distinct(names)
    _require(are_distinct(colours) or (is_by_name and (numbers == {None} or None not in numbers)))
    return choices


def channels(value: Any, context: Context) -> PerField[tuple[str, ...]]:
    """Parse the channels of each field. Those without a prefix are the first image's."""
    fields = list(context.fields)
    first = next((name for name in fields if context.fields[name] is not LABEL), fields[0])
    prefixes = tuple(f"{name}:" for name in fields)
    # A plain list holds names, which may have commas in them.
    split = isinstance(value, list | tuple) and any(str(n).startswith(prefixes) for n in value)
    named = entries(context.flag, value, fields, split)
    chosen = _by_field((name or first, text) for name, text in named)
    if any(len(set(names)) < len(names) for names in chosen.values()):
        raise UsageError(
            f"--channels cannot be {shown(value)}. Name each channel once, as in B04,B03 or "
            "FIELD:B04,B03."
        )
    return _per_field(chosen, tuple)


def byte_size(value: Any, context: Context) -> int:
    return parse_size(value)


def size(value: Any, context: Context) -> tuple[int | None, ...]:
    from chunkify.geometry.boxes import parse_extent

    return parse_extent(value, context.flag)


def resize(value: Any, context: Context) -> tuple[int | None, ...] | Edge:
    if isinstance(value, Mapping):
        [value] = (f"{end}={length}" for end, length in value.items())
    return Edge.parse(value) if isinstance(value, str) and "=" in value else size(value, context)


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


def crop(value: Any, context: Context) -> tuple[Span, ...] | str:
    text = str(value.replace(" ", ""))
    try:
        return text if text == "nonzero" else tuple(map(Span.parse, text.split(",")))
    except ValueError:
        raise UsageError(
            f"--crop cannot be {text!r}. Give nonzero, or start:stop for each axis: 1700:2300,:"
        ) from None


def part(value: Any, context: Context) -> tuple[int, int]:
    return parse_part(value)


def parse_part(value: Any, ranks: tuple[int, int] | None = None) -> tuple[int, int]:
    if value == "auto":
        return slurm.automatic_part(None, ranks)
    index, count = value.split("/") if isinstance(value, str) else value
    if index == "auto" and 1 <= int(count) <= _MOST_PARTS:
        return slurm.automatic_part(int(count), ranks)
    if index != "auto" and 1 <= int(index) <= int(count) <= _MOST_PARTS:
        return int(index), int(count)
    raise UsageError(
        f"--part cannot be {shown(value)}. Give I/N, with I from 1 to N and N up to "
        f"{_MOST_PARTS:,}; or auto, or auto/N."
    )


def path(value: Any, context: Context) -> str:
    """Make the output's path absolute. A URL stays as it is, with its secrets."""
    text = os.fspath(value).removeprefix("file://")
    return text if is_url(text) else _absolute(text, context.folder)


def source(value: Any, context: Context) -> str:
    return _absolute(value, context.folder)


def paths(value: Any, context: Context) -> tuple[str, ...]:
    given = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(_absolute(path, context.folder) for path in given)


def pattern(value: Any, context: Context) -> str:
    """Make a pattern absolute. With a manifest it is a column."""
    return os.fspath(value) if context.has_manifest else _absolute(value, context.folder)


def fields(value: Any, context: Context) -> dict[str, str]:
    """Return each field's name, with its pattern or, with a manifest, its columns."""
    specs = _patterns_by_name(context.flag.removeprefix("--"), value, context.folder)
    return {name: pattern(spec, context) for name, spec in specs.items()}


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _no_such_field(flag: str, name: str, fields: Iterable[str]) -> UsageError:
    return UsageError(f"{flag} names {name!r}, which is no field. {suggestion(name, fields)}")


def _names(value: Any) -> tuple[str, ...]:
    return tuple(name.strip() for item in _texts(value) for name in item.split(","))


def _by_field(found: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    lists: dict[str, list[T]] = {}
    for name, value in found:
        _require(value != "")
        lists.setdefault(name, []).append(value)
    _require(bool(lists))
    return lists


def _per_field(by_field: Mapping[str, Any], finish: Callable[[Any], T]) -> PerField[T]:
    finished = {name: finish(values) for name, values in by_field.items()}
    return PerField(finished.pop("", None), finished)


def _texts(value: Any) -> list[str]:
    return [str(item) for item in ([value] if isinstance(value, str) else _items(value))]


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if hasattr(value, "__iter__") else [value]


def _absolute(path: str | os.PathLike[str], folder: str) -> str:
    text = os.path.expanduser(os.fspath(path)).removeprefix("file://")
    _require(bool(text))
    return name_of(with_slashes(text, folder), folder)


def _patterns_by_name(role: str, value: Any, folder: str) -> dict[str, Any]:
    """Split each `[NAME=]PATTERN`. A field without a name is called after its role."""
    if isinstance(value, Mapping):
        return dict(value)
    specs: dict[str, Any] = {}
    for item in [value] if isinstance(value, str | os.PathLike) else value:
        text = os.fspath(item)
        named = re.fullmatch(rf"({FIELD_NAME})=(.+)", text)
        if named and os.path.lexists(os.path.join(folder, text.partition("/")[0])):
            named = None  # A folder such as year=2020.
        name, spec = named.groups() if named else (role, text)
        if name in specs and not named and role == MASK.name:
            name = f"{role}{len(specs) + 1}"
        if name in specs:
            raise UsageError(
                f"Two fields are called {name!r}. Name each one, as in --{role} NAME=PATTERN, or "
                "put {channel} in one pattern to stack files as channels."
            )
        specs[name] = spec
    return specs
