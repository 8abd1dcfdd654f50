"""Reuse the memory of batches, since fresh pages cost more to allocate than to fill."""

import math
import weakref
from collections.abc import Callable

import numpy as np

from chunkify.geometry.boxes import Shape

_Allocate = Callable[[int], np.ndarray]


class Pool:
    """Hands out arrays, and takes one's memory back only when its last view is gone."""

    def __init__(self, allocate: _Allocate, spare: int) -> None:
        self._allocate, self._spare = allocate, spare
        self._free: list[np.ndarray] = []

    def array(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self._free.pop()
        except IndexError:
            block = self._allocate(size)
        if len(block) < size:
            block = self._allocate(size)
        # Every view of `owner` keeps `owner` itself alive, because its base is not an array.
        owner = np.frombuffer(block.data, dtype, math.prod(shape))
        weakref.finalize(owner, _give_back, weakref.ref(self), block).atexit = False
        return owner.reshape(shape)


def _give_back(reference: "weakref.ref[Pool]", block: np.ndarray) -> None:
    pool = reference()
    if pool is not None and len(pool._free) < pool._spare:
        pool._free.append(block)
