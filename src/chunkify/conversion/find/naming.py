"""The names and attrs of cases that patterns with `{attr:NAME}` find."""

import os
import re
from collections import defaultdict

from chunkify.conversion.find.findings import Search
from chunkify.conversion.find.patterns import ATTR, Pattern, composed
from chunkify.sources.readers import stem

Hits = dict[str, dict[str, str]]
"""The paths that a pattern matches, each with what its placeholders stand for."""


def cases_of_hits(
    search: Search, patterns: dict[str, Pattern], hits: dict[str, Hits]
) -> dict[tuple[str, str], list[str]]:
    """Return the cases that each field's path belongs to, and give them their attrs.

    The pattern with the most attrs makes the cases. A file of another pattern belongs to every
    case that agrees with its placeholders.
    """
    leader = max(patterns, key=lambda name: len(patterns[name].attrs), default=None)
    if leader is None or not patterns[leader].attrs:
        return {
            (name, path): [values["case"]]
            for name, found in hits.items()
            for path, values in found.items()
            if "case" in values
        }
    keys = ["case", *(ATTR + name for name in patterns[leader].attrs)]
    identities = {
        (name, path): _identity(patterns[name], path, values, keys)
        for name, found in hits.items()
        for path, values in found.items()
    }
    variants: dict[str | None, set[tuple[str | None, ...]]] = defaultdict(set)
    for (name, _), identity in identities.items():
        if len(patterns[name].attrs) == len(keys) - 1 and None not in identity:
            variants[identity[0]].add(identity)
    names = {
        identity: "/".join(map(str, (*identity[1:], case) if len(group) > 1 else [case]))
        for case, group in variants.items()
        for identity in group
    }
    for identity, case_name in names.items():
        search.attrs[case_name] = dict(zip(patterns[leader].attrs, identity[1:], strict=True))
    _make_numbers(list(search.attrs.values()))
    cases = {}
    for key, identity in identities.items():
        candidates = names if identity[0] is None else variants.get(identity[0], ())
        fitting = (other for other in candidates if all(map(_agrees, identity, other)))
        cases[key] = sorted(names[other] for other in fitting) or list(filter(None, identity[:1]))
    return cases


def _identity(
    pattern: Pattern, path: str, values: dict[str, str], keys: list[str]
) -> tuple[str | None, ...]:
    """Return a path's case and attr values. In `{attr:kind}/*.jpg`, each file is a case."""
    if "case" not in values and "*" in os.path.basename(pattern.rest):
        values = values | {"case": composed(stem(os.path.basename(path)))}
    elif "case" not in values and len(pattern.attrs) == len(keys) - 1:
        values = values | {"case": "/".join(values.get(key, "") for key in keys[1:])}
    return tuple(map(values.get, keys))


def _agrees(given: str | None, actual: str | None) -> bool:
    return given is None or given == actual


def _make_numbers(attrs: list[dict[str, object]]) -> None:
    """Make numeric attrs integers, as in a table: folders 0 to 9 give numbers, 007 stays text."""
    for name in attrs[0] if attrs else ():
        if all(re.fullmatch(r"0|[1-9][0-9]{0,14}", str(case_attrs[name])) for case_attrs in attrs):
            for case_attrs in attrs:
                case_attrs[name] = int(str(case_attrs[name]))
