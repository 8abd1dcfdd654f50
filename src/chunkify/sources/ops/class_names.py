"""The names of classes: one class may be spelt in several ways, and several may share a name."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from chunkify.errors import listing
from chunkify.spec.rules import FieldRules


def folded(name: str) -> str:
    """Return a name without what people vary: its letter case, and what separates its words."""
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def spellings(names: Collection[str], rules: FieldRules) -> dict[str, str]:
    """Return the class that each of a case's names stands for, where it is called otherwise.

    If a case has two spellings of one name, it means two things by them.
    """
    classes = rules.class_numbers or {}
    by_number = {number: name for name, number in classes.items()}
    aliases = {name: by_number[n] for name, n in rules.chosen_classes.items() if n in by_number}
    known = aliases | {name: name for name in classes}
    near = {folded(name): known[name] for name in reversed(known)}
    uses = Counter(map(folded, set(names)))
    is_lenient = not rules.has_early_defaults
    found = {
        name: near.get(folded(name)) for name in names if uses[folded(name)] == 1 and is_lenient
    }
    found |= {name: known[name] for name in names if name in known}
    return {name: meant for name, meant in found.items() if meant not in (None, name) and meant}


def told_apart(
    path: str, names: Sequence[str], descriptions: Sequence[str], rules: FieldRules
) -> tuple[list[str], tuple[str, ...]]:
    """Give a file's segments distinct names, and a note. `--classes` keeps a name as one class."""
    chosen = set(map(folded, rules.chosen_classes))
    repeated = [name for name, count in Counter(names).items() if count > 1]
    repeated = [name for name in repeated if folded(name) not in chosen]
    if not repeated or rules.has_early_defaults:
        return list(names), ()
    distinct = list(names)
    for name in repeated:
        places = [at for at, other in enumerate(names) if other == name]
        words = [descriptions[at].strip() for at in places]
        if not all(words) or len(set(words)) < len(words):
            words = ["", *map(str, range(2, len(places) + 1))]
        for at, word in zip(places, words, strict=True):
            distinct[at] = f"{name} ({word})" if word else name
    note = (
        f"Several segments of {path} are called {listing(repeated)}, and each is a class of its "
        "own. To make them one, choose that name with --classes."
    )
    return distinct, (note,)
