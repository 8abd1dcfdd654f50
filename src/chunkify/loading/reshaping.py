"""`regions=` and `as_2d=`: what becomes of a batch's arrays after they are read."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np

from chunkify.errors import UsageError, shown, suggestion
from chunkify.geometry.boxes import Shape, format_shape
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Output

Regions = Mapping[str, int | str | Sequence[int | str]]
"""Each region's name, with its classes."""


class Reshaping:
    """`has_fill` says that the user chose a fill for labels."""

    def __init__(
        self,
        index: Index,
        outputs: Mapping[str, Output],
        size: Shape,
        regions: Regions | None,
        as_2d: bool,
        channels_last: bool,
        has_fill: bool,
    ) -> None:
        self._as_2d, self._channel_axis = as_2d, -1 if channels_last else 1
        self._images = {spec.name for spec in index.schema.images}
        if as_2d and (len(size) != 3 or size[0] % 2 == 0):
            raise UsageError(
                f"as_2d needs a middle slice, and a window of {format_shape(size)} has none. Give "
                "the windows a size such as (5, 256, 256)."
            )
        self.label, self.regions, self._ignored = "", {}, None
        if regions is not None:
            labels = [spec for spec in index.schema.labels if spec.name in outputs]
            if not labels or len(labels[0].channels) > 1:
                raise UsageError("regions= needs a label of class numbers. Load one, or drop it.")
            output, self.label = outputs[labels[0].name], labels[0].name
            renumbered = {} if output.classes is None else dict(output.classes.tolist())
            names = {name: renumbered.get(n, n) for n, name in index.classes(labels[0]).items()}
            self.regions = numbered_regions(regions, names)
            has_nodata = not np.isnan(index.bands(labels[0])["nodata"]).all()
            if (has_fill or has_nodata) and output.fill not in (0, 1, *names.values()):
                self._ignored = int(output.fill)

    def apply(self, key: str, array: np.ndarray) -> np.ndarray:
        if self._as_2d:
            array = self._flat(key, array)
        return self._in_regions(array) if key == self.label else array

    def _flat(self, key: str, array: np.ndarray) -> np.ndarray:
        """An image's channels become those of each channel's slices, in that order."""
        depth = 1 if self._channel_axis < 0 else 2
        if key == "valid":
            return np.asarray(array.all(axis=depth))
        if key not in self._images:
            return array.take(array.shape[depth] // 2, axis=depth)
        if self._channel_axis > 0:
            return array.reshape(len(array), -1, *array.shape[3:])
        return np.moveaxis(array, 1, -1).reshape(len(array), *array.shape[2:4], -1)

    def _in_regions(self, label: np.ndarray) -> np.ndarray:
        masks = [np.logical_or.reduce([label == n for n in own]) for own in self.regions.values()]
        regions = np.concatenate(masks, axis=self._channel_axis).view(np.uint8)
        if self._ignored is None:
            return regions
        return np.where(label == self._ignored, label, regions)


def numbered_regions(regions: Regions, names: Mapping[str, int]) -> dict[str, list[int]]:
    def number(own: object) -> int:
        if isinstance(own, Integral):
            return int(own)
        if own not in names:
            raise UsageError(f"regions names the class {shown(own)}. {suggestion(own, names)}")
        return names[str(own)]

    if not isinstance(regions, Mapping) or not regions or not all(map(np.size, regions.values())):
        raise UsageError(
            f"regions cannot be {shown(regions)}. Give each a name and its classes, as in "
            "{'whole': (1, 2, 4), 'core': (1, 4)}."
        )
    return {
        name: list(map(number, [own] if isinstance(own, int | np.integer | str) else own))
        for name, own in regions.items()
    }
