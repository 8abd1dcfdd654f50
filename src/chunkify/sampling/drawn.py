"""Windows that a function of the user's draws."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from chunkify.errors import UsageError, check_count, shown
from chunkify.geometry.boxes import Shape, format_shape
from chunkify.numeric.counters import key_of
from chunkify.numeric.digests import digest
from chunkify.sampling.regions import in_view
from chunkify.sampling.windows import BoundWindows, Size, WindowBatch, describe, window_size
from chunkify.store.view import View

Window = tuple[str, Sequence[int]]
"""A case's name, and the index of the window's first voxel."""

_ENDLESS = 2**62
_FURTHEST = 2**31


@dataclass(frozen=True, repr=False)
class DrawnWindows:
    """Windows that your own function draws.

    Args:
        draw: A function `(number, rng)` that returns a case's name and the window's start. `number`
            counts the windows of an epoch. `rng` is a NumPy `Generator`, seeded from that number,
            the seed and the epoch. A loader calls it some batches ahead, on your loop's thread.
        count: The windows in an epoch, over all ranks. By default the epoch never ends.
        size: The window. By default, the store's patch.
        context: The size of a box around the window. Augmentation treats everything outside
            the box as padding. By default it may read the whole case.

    Example:
        >>> def near_the_corner(number, rng):
        ...     return "ct_0", rng.integers(0, 4, 3)
        >>> loader = chunkify.Loader("ct.zarr", chunkify.DrawnWindows(near_the_corner), 2)
        >>> next(iter(loader))["case"]
        ['ct_0', 'ct_0']
    """

    draw: Callable[[int, np.random.Generator], Window]
    count: int | None = None
    _: KW_ONLY
    size: Size = None
    context: Size = None

    def __post_init__(self) -> None:
        if not callable(self.draw):
            raise UsageError(f"draw cannot be {shown(self.draw)}. Give a function.")
        check_count("count", 1 if self.count is None else self.count, _ENDLESS)

    def __repr__(self) -> str:
        return describe(self, **vars(self))

    def _bind(self, view: View) -> BoundWindows:
        size = window_size(view, self.size)
        context = None if self.context is None else window_size(view, self.context)
        if context and np.less(context, size).any():
            raise UsageError(
                f"A context of {format_shape(context)} cannot hold a window of "
                f"{format_shape(size)}. Give one at least as large."
            )

        def take(indexes: np.ndarray, seed: int, epoch: int) -> WindowBatch:
            key = key_of(seed, epoch, "drawn")
            drawn = [self.draw(n, np.random.default_rng([key, n])) for n in indexes.tolist()]
            return _checked(view, drawn, size)

        count = int(self.count or _ENDLESS)
        identity = digest("drawn", context)
        return BoundWindows(size, count, take, identity, changes_by_epoch=True, context=context)


def _checked(view: View, drawn: list[Window], size: Shape) -> WindowBatch:
    cases, starts = np.empty(len(drawn), np.int64), np.empty((len(drawn), len(size)), np.int64)
    for row, window in enumerate(drawn):
        is_pair = isinstance(window, tuple | list) and len(window) == 2
        start = np.asarray(window[1] if is_pair else ())
        if (
            start.shape != (len(size),)
            or start.dtype.kind not in "iu"
            or abs(start).max() >= _FURTHEST
        ):
            raise UsageError(
                f"draw returned {shown(window)}. Return a case's name and {len(size)} whole "
                f"numbers for the start, as in {(view.names[0], (0,) * len(size))}."
            )
        cases[row] = view.number_of(window[0])
        starts[row] = start
    if view.blocks and len(strays := np.flatnonzero(~in_view(view, cases, starts, size))):
        raise UsageError(
            f"draw returned {shown(drawn[strays[0]])}, which touches a block on another side of "
            "the split. Split by cases, or use RandomWindows."
        )
    return WindowBatch(cases, starts)
