"""`--classes`: names, names with numbers, or names with colours. A wrong form is a `ValueError`."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from chunkify.conversion.scopes import as_texts, entries

_COLOUR = re.compile(r"(.+?)\s*=\s*#([0-9a-f]{6}|[0-9a-f]{3})", re.IGNORECASE)


def parse_classes(flag: str, value: Any, fields: Sequence[str]) -> tuple[str, ...]:
    """Names; or, for all of them, `NAME=N` or `NAME=#RRGGBB`."""
    if isinstance(value, Mapping) and all(isinstance(n, Integral) for n in value.values()):
        value = [f"{name}={own}" for name, own in value.items()]
    elif isinstance(value, Mapping) and all(map(_is_colour, value.values())):
        value = [f"{name}={_as_hex(own)}" for name, own in value.items()]
    found = list(entries(flag, value, fields, split=False))
    for field in dict(found):
        texts = [own for name, own in found if name == field]
        if not parse_colours(texts):
            names, numbers = zip(*map(parse_class, texts), strict=True)
            are_alike = set(numbers) == {None} or len(set(numbers) - {None}) == len(names)
            if not (all(names) and len(set(names)) == len(names) and are_alike):
                raise ValueError("a name or a number is missing, or is there twice")
    return as_texts(found)


def parse_colours(texts: Sequence[str]) -> dict[int, str]:
    """The name of each 0xRRGGBB, if the texts give colours. Several may have one name."""
    colours = {}
    for found in filter(None, map(_COLOUR.fullmatch, texts)):
        name, digits = found.groups()
        colours[int(digits if len(digits) == 6 else re.sub("(.)", r"\1\1", digits), 16)] = name
    if len(colours) < len(texts) and any(re.search(r"=\s*#", text) for text in texts):
        raise ValueError("a colour is missing, or is there twice")
    return colours


def _is_colour(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("#")
    return (
        hasattr(value, "__len__")
        and len(value) == 3
        and all(isinstance(n, Integral) for n in value)
    )


def _as_hex(colour: Any) -> str:
    return colour if isinstance(colour, str) else "#" + bytes(map(int, colour)).hex()


def parse_class(text: str) -> tuple[str, int | None]:
    numbered = re.fullmatch(r"(.*?)\s*=\s*(\d{1,18})", text)
    return (numbered[1], int(numbered[2])) if numbered else (text, None)
