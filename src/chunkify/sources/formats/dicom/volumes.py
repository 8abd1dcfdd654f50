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
    marks = [[(*frame.identity, *frame.dimensions) for frame in frames] for frames in ordered]
    columns = range(min(len(mark) for listed in marks for mark in listed))
    telling = [at for at in columns if _are_alike([[mark[at] for mark in m] for m in marks])]
    keys = [[tuple(mark[at] for at in telling) for mark in listed] for listed in marks]
    if not _are_alike(keys):
        keys = [[()] * len(listed) for listed in keys]
    is_settled = all(
        len({(key, f.order, f.dimensions) for key, f in zip(listed, frames, strict=True)})
        == len(frames)
        for listed, frames in zip(keys, ordered, strict=True)
    )
    volumes = _counted(keys[0])
    by_key = (
        dict(zip(_counted(k), frames, strict=True)) for k, frames in zip(keys, ordered, strict=True)
    )
    return tuple(tuple(frames[volume] for volume in volumes) for frames in by_key), is_settled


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
