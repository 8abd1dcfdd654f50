"""`regions=` and `as_2d=`: what becomes of a batch's arrays after they are read."""

from collections.abc import Collection, Mapping

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import Shape, format_shape
from chunkify.loading.labels import LabelEncoding


class Reshaping:
    def __init__(
        self,
        images: Collection[str],
        labels: Mapping[str, LabelEncoding],
        size: Shape,
        as_2d: bool,
        channels_last: bool,
    ) -> None:
        self._images, self._as_2d, self._channel_axis = images, as_2d, -1 if channels_last else 1
        if as_2d and (len(size) != 3 or size[0] % 2 == 0):
            raise UsageError(
                f"as_2d needs a middle slice, and a window of {format_shape(size)} has none. Give "
                "the windows a size such as (5, 256, 256)."
            )
        self._regions = {
            key: (list(label.regions.values()), label.ignored_in_regions)
            for key, label in labels.items()
            if label.regions
        }

    def apply(self, key: str, array: np.ndarray) -> np.ndarray:
        if self._as_2d:
            array = self._flat(key, array)
        return self._in_regions(array, *self._regions[key]) if key in self._regions else array

    def _flat(self, key: str, array: np.ndarray) -> np.ndarray:
        """Make each slice of an image's channels a channel, and keep a label's middle slice."""
        depth = 1 if self._channel_axis < 0 else 2
        if key == "valid":
            return np.asarray(array.all(axis=depth))
        if key not in self._images:
            return array.take(array.shape[depth] // 2, axis=depth)
        if self._channel_axis > 0:
            return array.reshape(len(array), -1, *array.shape[3:])
        return np.moveaxis(array, 1, -1).reshape(len(array), *array.shape[2:4], -1)

    def _in_regions(
        self, label: np.ndarray, regions: list[list[int]], ignored: int | None
    ) -> np.ndarray:
        masks = [np.logical_or.reduce([label == n for n in classes]) for classes in regions]
        channels = np.concatenate(masks, axis=self._channel_axis).view(np.uint8)
        return channels if ignored is None else np.where(label == ignored, label, channels)
