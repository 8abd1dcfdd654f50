"""Choose what a preview shows of its samples: fields, channels, captions and the legend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from chunkify.errors import UsageError, counted, shown, suggestion
from chunkify.geometry.boxes import format_shape
from chunkify.geometry.grids import Grid
from chunkify.loading.pipeline import SamplePipeline
from chunkify.reports.scenes import scenes_of
from chunkify.reports.sheet import (
    INVALID,
    PAPER,
    Colour,
    Picture,
    Stretch,
    card,
    class_map,
    colour,
    sheet,
    with_scenes,
)
from chunkify.spec.dates import format_time
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec

_TRUE_COLOUR = ("B04", "B03", "B02")  # Of Sentinel-2.
_STRETCH_VALUES = 1 << 21
_LEGEND_ENTRIES = 24  # More would bury the legend.


def background_class(index: Index, label: FieldSpec) -> int | None:
    """Return the background class: 0, or None for a raster whose nodata marks unlabelled pixels."""
    has_nodata = not np.isnan(index.bands(label)["nodata"]).all()
    return None if has_nodata and index.schema.kind == "raster" else 0


@dataclass
class Drawer:
    """Draws samples. Without a pipeline, the keys are `image` and `label`, channels first."""

    pipeline: SamplePipeline | None
    samples: list[dict[str, Any]]
    field: str | None
    label: str | None
    channels: Sequence[str] | None
    limits: tuple[float, float] | None

    def draw(self, scene: bool) -> Image.Image:
        first = self.samples[0]
        index = self.pipeline and self.pipeline.view.index
        specs = {spec.name: spec for spec in index.schema.fields} if index else {}
        labels = [key for key in first if key in specs and specs[key].role.holds_classes]
        images = [key for key in first if key in specs and key not in labels]
        field = self._key(self.field, [*images, "image", *labels]) or self._key("image", [])
        label = self._key(self.label, [*labels, "label"])
        assert field is not None
        pixels = self._channels_first(first[field])
        names = specs[field].channels if field in specs else ()
        names = names if len(names) == len(pixels) else tuple(map(str, range(len(pixels))))
        picked = _channels_to_show(names, self.channels, pixels.ndim - 1)
        values = [self._values(sample, field, picked) for sample in self.samples]
        step = max(1, sum(valid.size for _, valid in values) // _STRETCH_VALUES) | 1
        pooled = np.hstack([data[:, valid][:, ::step] for data, valid in values]) * (field != label)
        is_photo = len(names) == len(picked) == 3 and not (index and index.grid(0).located)
        stretch = Stretch(pooled, self.limits, is_photo)
        windows = [
            self._window(sample, *image_and_valid, stretch, label, shows_values=field != label)
            for sample, image_and_valid in zip(self.samples, values, strict=True)
        ]
        class_names = self._class_names(specs.get(label or ""), windows)
        palette = {number: colour(at) for at, number in enumerate(class_names)}
        palette |= {n: own for n, own in self._own_colours(label).items() if n in palette}
        cards = []
        seen = set()
        for at, (window, detail) in enumerate(windows):
            sample = self.samples[at]
            name = str(sample.get("case", ""))
            title = f"{at + 1}: {name}" if scene else name
            if "date" in sample:
                title += f" {format_time(sample['date'])}"
            image, classes = card(window, self._grid(name, window), palette, title, detail)
            cards.append(image)
            seen |= classes
        legend = [(palette[n], text) for n, text in class_names.items() if n in seen]
        if len(legend) > _LEGEND_ENTRIES:
            rest = len(legend) - _LEGEND_ENTRIES
            legend = [*legend[:_LEGEND_ENTRIES], (PAPER, f"and {rest:,} more")]
        title = (
            f"{counted(len(cards), 'window')} of {format_shape(pixels.shape[1:])}, {field} "
            f"({', '.join(names[n] for n in picked)})"
        )
        title = f"{index.storage.url.rpartition('/')[2]}: {title}" if index else title
        title += f" with {label}" if label and label != field else ""
        page = sheet(cards, title, legend + self._other_legend())
        if not scene:
            return page
        scenes = scenes_of(self.pipeline, self.samples, field, label, picked, self.limits)
        return with_scenes(page, list(scenes), palette)

    def _own_colours(self, label: str | None) -> dict[int, Colour]:
        """Return the colours that a label's files gave its classes, by their numbers in a batch."""
        encoding = self.pipeline and self.pipeline.spec.labels.get(label or "")
        if not encoding or encoding.regions:
            return {}
        stored = dict(enumerate(encoding.label.palette))
        coloured = (number for number in encoding.numbers if stored.get(number))
        return {encoding.numbers[n]: tuple(stored[n].to_bytes(3)) for n in coloured}

    def _key(self, given: str | None, usual: list[str]) -> str | None:
        keys = self.samples[0]
        if given is not None and given not in keys:
            raise UsageError(f"The samples have no {shown(given)}. {suggestion(given, keys)}")
        return given or next((key for key in usual if key in keys), None)

    def _channels_first(self, array: np.ndarray) -> np.ndarray:
        """Return an image with channels first. A transform may have dropped or moved that axis."""
        size = self.pipeline.bound.size if self.pipeline else None
        if np.shape(array) == size:
            return array[None]
        if not 2 <= np.ndim(array) <= 4:
            raise UsageError(
                f"An image of shape {np.shape(array)} cannot be drawn. Give samples a channel "
                "axis and 1 to 3 others."
            )
        is_last = self.pipeline and self.pipeline.spec.channels_last
        if (array.shape[:-1] == size) != (array.shape[1:] == size):
            is_last = array.shape[:-1] == size
        return np.moveaxis(array, -1, 0) if is_last else array

    def _with_size(self, array: Any, size: tuple[int, ...]) -> np.ndarray | None:
        """Return a label or mask as `(channels, *size)`, or None if it has another size."""
        if np.shape(array) == size:
            return np.asarray(array)[None]
        moved = self._channels_first(array) if np.ndim(array) == len(size) + 1 else None
        return moved if moved is not None and moved.shape[1:] == size else None

    def _values(
        self, sample: dict[str, Any], field: str, picked: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the channels to show, and a mask of where they are valid."""
        pixels = self._channels_first(sample[field])[picked]
        valid = np.isfinite(pixels).all(axis=0)
        if (mask := self._with_size(sample.get("valid"), valid.shape)) is not None:
            valid &= mask[0].astype(bool)
        return pixels, valid

    def _window(
        self,
        sample: dict[str, Any],
        pixels: np.ndarray,
        valid: np.ndarray,
        stretch: Stretch,
        label: str | None,
        shows_values: bool,
    ) -> tuple[Picture, str]:
        """Return a sample's picture and its caption."""
        size = valid.shape
        classes = self._with_size(sample.get(label or ""), size)
        points = np.asarray(sample.get("keypoints", ()), float)
        points = points if points.shape[1:] == (len(size),) else np.empty((0, len(size)))
        detail = f"start {', '.join(map(str, sample['start']))}   " if "start" in sample else ""
        if not shows_values:
            pixels = np.zeros_like(pixels)
        elif valid.any():
            detail += f"values {pixels[:, valid].min():.5g} to {pixels[:, valid].max():.5g}"
        colours = stretch(pixels, valid)
        return Picture(colours, None if classes is None else class_map(classes), points), detail

    def _class_names(
        self, label: FieldSpec | None, windows: list[tuple[Picture, str]]
    ) -> dict[int, str]:
        """Return the legend's text for each class that is drawn, by its number in the batch."""
        found = [np.unique(view.classes) for view, _ in windows if view.classes is not None]
        numbers = {int(number) for classes in found for number in classes}
        names: dict[int, list[str]] = {}
        hidden: set[float | None] = {0}
        if label and self.pipeline:
            encoding = self.pipeline.spec.labels[label.name]
            for number, name in encoding.names.items():
                merged_names = names.setdefault(encoding.numbers[number], [])
                merged_names += [name] if name != str(number) else []
            background = background_class(self.pipeline.view.index, label)
            hidden = {background, None if encoding.fill in names else encoding.fill}
        drawn = sorted((numbers | names.keys()) - hidden)
        return {n: f"{n} {', '.join(names.get(n, ()))}".strip() for n in drawn}

    def _grid(self, case: str, window: Picture) -> Grid:
        index = self.pipeline and self.pipeline.view.index
        size = window.colours.shape[:-1]
        is_known = index and index.ndim == len(size) and case in index.numbers
        return index.grid(index.numbers[case]) if index and is_known else Grid.plain(size)

    def _other_legend(self) -> list[tuple[Colour, str]]:
        names = self.pipeline.view.index.schema.keypoints if self.pipeline else ()
        legend = [(colour(at), f"point {name}") for at, name in enumerate(names)]
        legend = legend if len(legend) <= _LEGEND_ENTRIES else []
        if not all(np.all(sample.get("valid", True)) for sample in self.samples):
            legend.append((INVALID, "padding or nodata"))
        return legend


def _channels_to_show(names: Sequence[str], wanted: Sequence[str] | None, ndim: int) -> list[int]:
    if not wanted:
        first = names[: 3 if ndim == 2 and len(names) >= 3 else 1]
        wanted = _TRUE_COLOUR if set(_TRUE_COLOUR) <= set(names) else first
    for name in wanted:
        if name not in names:
            raise UsageError(f"There is no channel {name!r}. {suggestion(name, names)}")
    if len(wanted) not in (1, 3):
        raise UsageError("--channels takes one channel, or three for red, green and blue.")
    return [names.index(name) for name in wanted]
