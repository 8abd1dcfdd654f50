"""The argmax along a first axis, which NumPy and torch are slow at on a CPU."""

import numpy as np

from chunkify.native.jit import jit

_RUN = 2048  # Voxels per pass, so that their best scores stay in the processor's cache.


@jit
def argmax(scores: np.ndarray) -> np.ndarray:
    """Return the best channel of `(channels, voxels)`: the first maximum, or -1 beside a NaN."""
    found, best = np.zeros(scores.shape[1], np.int32), np.empty(_RUN, np.float32)
    for start in range(0, scores.shape[1], _RUN):
        chosen = found[start : start + _RUN]
        best[:] = -np.inf
        for channel in range(len(scores)):
            values = scores[channel, start : start + _RUN]
            for at in range(len(values)):
                wins = (not values[at] <= best[at]) & (best[at] == best[at])
                best[at] = values[at] if wins else best[at]
                chosen[at] = channel if wins else chosen[at]
        for at in range(len(chosen)):
            chosen[at] = chosen[at] if best[at] == best[at] else -1
    return found
