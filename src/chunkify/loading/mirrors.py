"""What `Flip(swap=)` exchanges in a batch. The kernel does the labels, and this does the rest."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from chunkify.augment import Flip
from chunkify.augment.pipeline import Pipeline
from chunkify.augment.swaps import Names, exchanged, swaps_by_key
from chunkify.errors import UsageError
from chunkify.loading.labels import LabelEncoding
from chunkify.sampling.windows import BoundWindows
from chunkify.store.format.index import Index

_WORD = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+")
"""A word of a name such as `left_eye`, `leftEye` or `LEye`."""
_LEFT = re.compile(r"left|\bl")
_RIGHT = {"left": "right", "l": "r"}


class Mirror:
    """Finds the pairs that a mirror exchanges, and applies them to a batch's small arrays."""

    def __init__(
        self,
        pipeline: Pipeline,
        index: Index,
        encodings: Mapping[str, LabelEncoding],
        windows: BoundWindows,
        vocabulary: Mapping[str, list[str]],
    ) -> None:
        labels = {key: encoding.names for key, encoding in encodings.items()}
        keypoints = dict(enumerate(index.schema.keypoints))
        fields = labels | ({"keypoints": keypoints} if keypoints else {})
        columns: dict[str, Names] = {
            key: dict(enumerate(names)) for key, names in vocabulary.items() if key != "present"
        }
        columns |= {"target": windows.target_classes} if windows.target_classes else {}
        given = swaps_by_key(pipeline, fields, columns)
        flips = [step for step in pipeline if isinstance(step, Flip)]
        if "keypoints" not in given and not all(flip._is_told_not_to_swap for flip in flips):
            _refuse_sided(index.schema.keypoints)
        self.swaps = {key: pairs for key, pairs in given.items() if len(pairs)}
        """Pairs of stored numbers, for each label, the keypoints and each key of numbered text."""
        self._value_pairs = {key: self.swaps[key] for key in self.swaps.keys() - fields}
        if windows.target_label in self.swaps:
            self._value_pairs["target"] = self.swaps[windows.target_label]
        self._column_orders: dict[str, np.ndarray] = {}
        if "keypoints" in self.swaps:
            self._column_orders["keypoints"] = exchanged(
                np.arange(len(keypoints)), self.swaps["keypoints"]
            )
        if "present" in vocabulary:
            self._column_orders["present"] = self._present_order(vocabulary["present"], labels)

    def apply(self, columns: Mapping[str, np.ndarray], mirrored: np.ndarray) -> None:
        """Change the `mirrored` rows of a batch's small arrays."""
        for key in columns.keys() & self._value_pairs:
            columns[key][mirrored] = exchanged(columns[key][mirrored], self._value_pairs[key])
        for key in columns.keys() & self._column_orders:
            columns[key][mirrored] = columns[key][mirrored][:, self._column_orders[key]]

    def _present_order(self, names: list[str], labels: Mapping[str, Names]) -> np.ndarray:
        order = np.arange(len(names))
        for label in labels.keys() & self.swaps:
            for pair in self.swaps[label].tolist():
                both = [f"{label}:{labels[label][number]}" for number in pair]
                if set(both) <= set(names):
                    order = exchanged(order, np.array([[names.index(name) for name in both]]))
        return order


def _refuse_sided(keypoints: Sequence[str]) -> None:
    """Refuse left and right keypoints. Eyes change places in a mirror, but ventricles do not."""
    by_words = {" ".join(_WORD.findall(name)).lower(): name for name in keypoints}
    pairs = []
    for words in list(by_words):
        others = (
            f"{words[: side.start()]}{_RIGHT[side[0]]}{words[side.end() :]}"
            for side in _LEFT.finditer(words)
        )
        other = next((other for other in others if other in by_words), None)
        if other and words in by_words:
            pairs.append((by_words.pop(words), by_words.pop(other)))
    if pairs:
        raise UsageError(
            f"Flip would put the keypoint {pairs[0][0]} where {pairs[0][1]} belongs. Give it "
            f"swap={pairs} to exchange them in a mirror, or swap={{'keypoints': []}} to keep their "
            "names. For the preset, set chunkify.augment.nnunet(size).steps[-1] to such a Flip, "
            "and give that pipeline as augment=."
        )
