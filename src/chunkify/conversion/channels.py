"""`--channels`: which channels of each image field are stored, and in which order."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chunkify.conversion.scopes import split_field
from chunkify.errors import UsageError, shown, suggestion
from chunkify.spec.roles import LABEL, Role


def parse_channels(value: Any, images: Sequence[str]) -> tuple[str, ...]:
    """The first image's channels by name, followed by those of the others as `FIELD:NAME`.

    `value` is `"A,B"`, `"FIELD:A,B"`, a list of such texts or of names, or a mapping by field.
    """
    chosen: dict[str, list[str]] = {}
    for field, name in _named(value, images):
        chosen.setdefault(field, []).append(name.strip())
    for names in chosen.values():
        if not all(names) or len(set(names)) < len(names):
            raise UsageError(
                f"--channels cannot be {shown(value)}. Name each channel once, as in B04,B03 or "
                "FIELD:B04,B03."
            )
    return joined(chosen, images)


def with_channels(roles: Mapping[str, Role]) -> list[str]:
    """The fields that `--channels` can name. Below, they are all called images."""
    return [name for name, role in roles.items() if role != LABEL]


def joined(chosen: Mapping[str, Sequence[str]], images: Sequence[str]) -> tuple[str, ...]:
    """The form in which a store keeps the choice."""
    others = (f"{field}:{name}" for field in images[1:] for name in chosen.get(field, ()))
    return (*chosen.get(images[0], ()), *others)


def by_field(channels: Sequence[str] | None, images: Sequence[str]) -> dict[str, list[str]]:
    """The inverse of `joined`. A field that is left out keeps all its channels."""
    chosen: dict[str, list[str]] = {}
    if not images:
        return chosen
    for text in channels or ():
        field, name = split_field(text, images[1:])
        chosen.setdefault(field or images[0], []).append(name)
    return chosen


def _named(value: Any, images: Sequence[str]) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for field, names in value.items():
            if field not in images:
                hint = suggestion(field, images)
                raise UsageError(f"--channels names {shown(field)}, which is no image. {hint}")
            yield from ((field, name) for _, name in _named(names, [field]))
        return
    is_list = hasattr(value, "__iter__") and not isinstance(value, str)
    items = [str(item) for item in value] if is_list else [str(value)]
    # A plain list holds names, which may have commas in them.
    are_names = is_list and not any(split_field(item, images)[0] for item in items)
    for item in items:
        field = images[0]
        for text in [item] if are_names else item.split(","):
            named, name = split_field(text.strip(), images)
            field = named or field
            yield field, name
