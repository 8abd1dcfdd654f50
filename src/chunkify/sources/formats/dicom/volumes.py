"""Tell which frames belong to one volume, in a series with several at each position."""

from collections import Counter
from collections.abc import Sequence

from chunkify.sources.formats.dicom.frames import Frame

Slices = tuple[tuple[Frame, ...], ...]
"""For each position, one frame of each volume."""


def by_volume(positions: Sequence[Sequence[Frame]]) -> tuple[Slices, bool]:
    """Order the frames at each position alike. Also return whether their tags sufficed for that.

    A tag tells volumes apart if it has the same values at every position. Frames that are equal in
    all of those follow their `order`, and the volumes follow that of the first position.
    """
    ordered = [sorted(frames, key=lambda f: (f.order, f.dimensions)) for frames in positions]
    if len(ordered[0]) == 1 or len(ordered) == 1:
        return tuple(map(tuple, ordered)), True
    keys_by_position = _volume_keys(ordered)
    volumes = _counted(keys_by_position[0])
    slices = []
    is_settled = True
    for keys, frames in zip(keys_by_position, ordered, strict=True):
        distinct = {(key, f.order, f.dimensions) for key, f in zip(keys, frames, strict=True)}
        is_settled &= len(distinct) == len(frames)
        by_key = dict(zip(_counted(keys), frames, strict=True))
        slices.append(tuple(by_key[volume] for volume in volumes))
    return tuple(slices), is_settled


def _volume_keys(positions: Sequence[Sequence[Frame]]) -> list[list[tuple[object, ...]]]:
    """Return, for each frame at each position, the values of the tags that tell volumes apart."""
    tags = [[(*frame.identity, *frame.dimensions) for frame in frames] for frames in positions]
    columns = range(min(len(row) for rows in tags for row in rows))
    telling = [at for at in columns if _are_alike([[row[at] for row in rows] for rows in tags])]
    keys = [[tuple(row[at] for at in telling) for row in rows] for rows in tags]
    return keys if _are_alike(keys) else [[()] * len(frames) for frames in positions]


def _are_alike(lists: Sequence[Sequence[object]]) -> bool:
    first = Counter(lists[0])
    return all(Counter(listed) == first for listed in lists)


def _counted(keys: Sequence[object]) -> list[tuple[object, int]]:
    """Pair each key with the number of equal ones before it."""
    seen: Counter[object] = Counter()
    counted = []
    for key in keys:
        counted.append((key, seen[key]))
        seen[key] += 1
    return counted
