"""Match the files that make up a new case's image with the channels of another store."""

import re
from collections.abc import Sequence

from chunkify.errors import SourceError, listing
from chunkify.spec.rules import FieldRules


def chosen_channels(name: str, rules: FieldRules, keys: Sequence[str]) -> tuple[str, ...]:
    """Return a field's choice of channels, in terms of the `keys` that tell its files apart."""
    wanted = rules.channel_names
    if not wanted or not any(keys) or rules.channels not in ((), wanted):
        return rules.channels
    if set(wanted) <= set(keys):
        return wanted
    is_counted = all(key.isdecimal() and int(key) == at for at, key in enumerate(keys))
    is_by_position = rules.names_by_position or not rules.channels
    if is_by_position and (is_counted or len(keys) == len(wanted) == 1):
        return rules.channels
    alike = [[key for key in keys if _are_alike(key, channel)] for channel in wanted]
    if all(len(matches) == 1 for matches in alike):
        matched = tuple(key for [key] in alike)
        # Channels that match the same file are its bands, and keep their stored names.
        return matched if len(set(matched)) == len(matched) else wanted
    raise SourceError(
        f"The files of {name} are the channels {listing(keys)}, and --like has {listing(wanted)}. "
        f"Name those that stand for them, in that order, with --channels {name}:A,B,..."
    )


def _are_alike(first: str, second: str) -> bool:
    """Return whether one name has all the words of the other, as `B02_path` has those of `b02`."""
    words, others = (set(re.findall(r"[^\W_]+", name.casefold())) for name in (first, second))
    return bool(words and others) and (words <= others or others <= words)
