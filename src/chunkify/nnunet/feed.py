"""An endless loader of nnU-Net's batches, whose windows nnU-Net's own code draws."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from chunkify import augment as A
from chunkify.geometry.boxes import Shape
from chunkify.loading.pool import Pool
from chunkify.loading.reshaping import LEVELS
from chunkify.native.processor import aligned_bytes
from chunkify.nnunet.prepared import Prepared, case_name, identifier_of
from chunkify.nnunet.transforms import OUTSIDE, Recipe, Untranslatable
from chunkify.sampling.drawn import DrawnWindows, Window
from chunkify.torch.loader import PatchLoader
from chunkify.torch.tensors import Tensors, map_tensors

_Batch = dict[str, Any]
"""nnU-Net's `data`, `target` and `keys`."""


class Feed:
    """Stands in for the workers around `generator`, one of nnU-Net's `nnUNetDataLoader`s."""

    def __init__(
        self,
        generator: Any,
        recipe: Recipe,
        prepared: Prepared,
        device: torch.device,
        threads: int | None,
    ) -> None:
        self.generator = generator  # nnU-Net writes its transforms into `debug.json`.
        self._recipe = recipe
        self._prepared = prepared
        self._device = device
        self._threads = threads
        windows = self._windows()

        def draw(number: int, rng: np.random.Generator) -> Window:
            with _drawing_from(rng):
                return next(windows)

        self._loader = self._loader_for(draw, None)
        self._batches = iter(self._loader)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> _Batch:
        return _renamed(next(self._batches))

    def __repr__(self) -> str:
        return f"<chunkify's loader of {self._prepared.home}: {self._recipe.steps}>"

    def close(self) -> None:
        self._batches.close()  # type: ignore[attr-defined]

    def check(self) -> None:
        """Compare a batch with nnU-Net's from the same random numbers, if nothing is augmented."""
        if self._recipe.steps:
            return
        with _drawing_from(np.random.default_rng(0)):
            theirs = next(self.generator)
        with _drawing_from(np.random.default_rng(0)):
            windows = self._windows()
            [ours] = self._loader_for(lambda *_: next(windows), self.generator.batch_size)
        if not _are_equal(_renamed(ours), theirs):
            raise Untranslatable("a trial batch differed from nnU-Net's own")

    def _windows(self) -> Iterator[Window]:
        """Draw as `generate_train_batch` does. Each window is the middle of its larger crop."""
        stock, prepared = self.generator, self._prepared
        margin = np.array(stock.patch_size) // 2 - np.array(self._recipe.size) // 2
        while True:
            for row, key in enumerate(stock.get_indices()):
                is_foreground = stock.get_do_oversample(row)
                low, _ = stock.get_bbox(prepared.shape(key), is_foreground, prepared.locations(key))
                yield case_name(key), margin + low

    def _loader_for(self, draw: Callable[..., Window], count: int | None) -> PatchLoader:
        recipe, store = self._recipe, self._prepared.store
        steps, outside = list(recipe.steps), 0
        if recipe.masked_channels:
            outside = max(0, *store.classes) + 1
            steps.append(A.Mask(outside, channels=recipe.masked_channels, becomes=0))
        regions = recipe.regions and {str(at): classes for at, classes in enumerate(recipe.regions)}
        loader = _TargetLoader(
            store,
            DrawnWindows(draw, count, size=recipe.size, context=crop_of(self.generator)),
            self.generator.batch_size,
            threads=self._threads,
            rank=0,  # Each rank draws batches of its own, as in nnU-Net.
            world_size=1,
            augment=A.Pipeline(steps, recipe.labels, fill_first=True) if steps else None,
            label_map={OUTSIDE: outside},
            label_fill=outside,
            regions=regions or None,
            as_2d=recipe.is_2d,
            deep_supervision=recipe.smaller_scales,
        )
        loader.targets = _Targets(np.dtype(bool if regions else "i2"), self._device)
        return loader


def crop_of(generator: Any) -> Shape:
    return tuple(map(int, generator.patch_size))


class _Targets(Tensors):
    """Gives labels nnU-Net's type and, for a GPU, pins the batch, both on the loader's threads."""

    def __init__(self, dtype: np.dtype, trained_on: torch.device) -> None:
        super().__init__()
        self._dtype, self._trained_on = dtype, trained_on
        self._pool_for = functools.cache(lambda shape: Pool(aligned_bytes, spare=4))

    def send(self, batch: dict[str, Any]) -> Any:
        key = LEVELS if LEVELS in batch else "label"
        sent = {
            "image": batch["image"],
            "case": batch["case"],
            key: map_tensors(batch[key], self._cast),
        }
        if self._trained_on.type != "cuda":
            return sent
        with torch.cuda.device(self._trained_on):
            return map_tensors(sent, torch.Tensor.pin_memory)

    def _cast(self, label: torch.Tensor) -> torch.Tensor:
        values = label.numpy()
        if values.itemsize == self._dtype.itemsize:
            return torch.from_numpy(values.view(self._dtype))
        cast = self._pool_for(values.shape).array(values.shape, self._dtype)
        np.copyto(cast, values, casting="unsafe")
        return torch.from_numpy(cast)


class _TargetLoader(PatchLoader):
    targets: _Targets

    def _library(self) -> _Targets:
        return self.targets


def _renamed(batch: dict[str, Any]) -> _Batch:
    target = batch[LEVELS] if LEVELS in batch else batch["label"]
    keys = np.array([*map(identifier_of, batch["case"])])
    return {"data": batch["image"], "target": target, "keys": keys}


@contextlib.contextmanager
def _drawing_from(rng: np.random.Generator) -> Iterator[None]:
    """Make `np.random`, which nnU-Net uses, draw from `rng`. The trainer's own stream is kept."""
    previous = get_bit_generator()
    set_bit_generator(rng.bit_generator)
    try:
        yield
    finally:
        set_bit_generator(previous)


def _are_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(_are_equal(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))
    if isinstance(ours, torch.Tensor):
        return ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    return np.array_equal(ours, theirs)
