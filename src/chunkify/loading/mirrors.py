"""What `Flip(swap=)` exchanges in a batch. The kernel does the labels, and this does the rest."""

from collections.abc import Mapping, Sequence

import numpy as np

from chunkify.augment import Flip
from chunkify.augment.pipeline import Pipeline
from chunkify.augment.swaps import Names, exchanged, swaps_by_key
from chunkify.errors import warn
from chunkify.loading.labels import LabelEncoding
from chunkify.sampling.windows import BoundWindows
from chunkify.store.format.index import Index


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
        self.swaps = swaps_by_key(pipeline, fields, columns)
        """Pairs of stored numbers, for each label, the keypoints and each key of numbered text."""
        self._value_pairs = {key: self.swaps[key] for key in self.swaps.keys() - fields}
        if windows.target_label in self.swaps:
            self._value_pairs["target"] = self.swaps[windows.target_label]
        self._column_orders: dict[str, np.ndarray] = {}
        if "keypoints" in self.swaps:
            self._column_orders["keypoints"] = exchanged(
                np.arange(len(keypoints)), self.swaps["keypoints"]
            )
        elif any(isinstance(step, Flip) for step in pipeline):
            _warn_of_pairs(index.schema.keypoints)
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


def _warn_of_pairs(keypoints: Sequence[str]) -> None:
    by_lower = {name.lower(): name for name in keypoints}
    for lower, name in by_lower.items():
        if "left" in lower and (partner := by_lower.get(lower.replace("left", "right"))):
            warn(f"Flip leaves {name} and {partner} their names. Give it swap=[{name, partner}].")
            return
