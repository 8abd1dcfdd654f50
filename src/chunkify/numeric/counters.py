"""Random numbers and shuffles as pure functions of a key and an index, so they need no state."""

import hashlib

import numpy as np

from chunkify.geometry.boxes import ceil_div


def key_of(*parts: object) -> int:
    """Hash the parts to a 64-bit key. Unlike `seed + epoch`, other parts give another key."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def scramble(key: int | np.ndarray, indexes: np.ndarray) -> np.ndarray:
    """The outputs of the SplitMix64 generator that starts at `key`."""
    z = indexes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def uniform(key: int | np.ndarray, indexes: np.ndarray) -> np.ndarray:
    """A uniform number in [0, 1) for each index."""
    return (scramble(key, indexes) >> np.uint64(11)) * 2.0**-53


def choose(draws: np.ndarray, cumulative: np.ndarray) -> np.ndarray:
    """Positions picked by uniform draws, from the running sum of their weights."""
    return np.searchsorted(cumulative, draws * cumulative[-1], side="right")


def permute(key: int, indexes: np.ndarray, count: int) -> np.ndarray:
    """Where a shuffle of `range(count)` sends the indexes: a cycle-walking Feistel network."""
    half_bits = np.uint64(max(2, ceil_div((count - 1).bit_length(), 2)))
    low_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = [key_of(key, number) for number in range(6)]
    values = indexes.astype(np.uint64)
    todo = np.arange(len(indexes))
    while len(todo):
        left, right = values[todo] >> half_bits, values[todo] & low_mask
        for round_key in keys:
            left, right = right, left ^ scramble(round_key, right) & low_mask
        values[todo] = left << half_bits | right
        todo = todo[values[todo] >= count]
    return values.astype(np.int64)
