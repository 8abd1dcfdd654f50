"""Options whose value may differ by field. `FIELD:` in front of a value names its field."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from chunkify.errors import UsageError, shown, suggestion

T = TypeVar("T")


class Repeated(tuple[str, ...]):
    """The texts of a flag, one for each time that it was given."""


@dataclass(frozen=True)
class PerField(Generic[T]):
    usual: T | None = None
    """The value without `FIELD:`, which goes to the fields of the option's roles."""
    named: dict[str, T] = field(default_factory=dict)

    def of(self, name: str, is_usual: bool) -> T | None:
        return self.named.get(name, self.usual if is_usual else None)


def entries(
    flag: str, value: Any, fields: Sequence[str], split: bool = True
) -> Iterator[tuple[str, str]]:
    """Yield each text of an option with the field that it names, or else ''.

    `value` is `"A,B"`, `"FIELD:A,B"`, a list of such texts, or a mapping by field. Without `split`,
    the items of a list are whole texts, which may have commas in them.
    """
    if isinstance(value, Mapping):
        for name, values in value.items():
            if name not in fields:
                hint = suggestion(name, fields)
                raise UsageError(f"{flag} names {shown(name)}, which is no field. {hint}")
            yield from ((name, text) for _, text in entries(flag, values, (), split))
        return
    is_list = hasattr(value, "__iter__") and not isinstance(value, str | type)
    keeps_commas = is_list and not split and not isinstance(value, Repeated)
    for item in value if is_list else [value]:
        name = ""
        text = getattr(item, "__name__", str(item))  # As for numpy.float32.
        for part in [text] if keeps_commas else text.split(","):
            prefix, colon, rest = part.strip().partition(":")
            name, part = (prefix, rest) if colon and prefix in fields else (name, part)
            yield name, part.strip()
