"""Options about fields: a value is for all fields of the usual role, or after `FIELD:` for one.

A store keeps such an option as texts, each with its prefix, and those without one first.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chunkify.errors import UsageError, shown, suggestion

Entry = tuple[str, str]
"""A field's name, or '' for the usual ones, and one value."""


def entries(flag: str, value: Any, fields: Sequence[str], split: bool = True) -> Iterator[Entry]:
    """From `"A,B"`, `"FIELD:A,B"`, a list of such texts, or a mapping by field.

    Without `split`, the items of a list are whole values, which may have commas in them.
    """
    if isinstance(value, Mapping):
        for field, own in value.items():
            if field not in fields:
                hint = suggestion(field, fields)
                raise UsageError(f"{flag} names {shown(field)}, which is no field. {hint}")
            yield from ((field, text) for _, text in entries(flag, own, (), split))
        return
    is_list = hasattr(value, "__iter__") and not isinstance(value, str | type)
    for item in value if is_list else [value]:
        field, text = "", getattr(item, "__name__", str(item))  # As for numpy.float32.
        for part in text.split(",") if split or not is_list else [text]:
            named, rest = split_field(part.strip(), fields)
            field = named or field
            yield field, rest.strip()


def split_field(text: str, fields: Sequence[str]) -> Entry:
    field, colon, rest = text.partition(":")
    return (field, rest) if colon and field in fields else ("", text)


def latest_for_each_field(repeated: Sequence[str]) -> str:
    """The values of a repeated flag as one text."""
    latest = {text.partition(":")[0] if ":" in text else "": text for text in repeated}
    return ",".join(latest[field] for field in sorted(latest))


def as_texts(found: Sequence[Entry]) -> tuple[str, ...]:
    in_order = sorted(found, key=lambda entry: entry[0])
    return tuple(f"{field}:{text}" if field else text for field, text in in_order)


def for_field(
    texts: Sequence[str] | str | None, field: str, fields: Sequence[str], is_usual: bool = True
) -> tuple[str, ...]:
    """A field's own values, or else those for the usual fields if it is one."""
    found = list(entries("", [texts] if isinstance(texts, str) else texts or (), fields, False))
    own = tuple(text for name, text in found if name == field)
    return own or tuple(text for name, text in found if not name and is_usual)
