"""`PatchLoader`: the fastest way to batches of tensors."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch

from chunkify.augment.pipeline import Augment
from chunkify.errors import UsageError
from chunkify.loading.arguments import with_shared_help
from chunkify.loading.batcher import Arrays, Collate
from chunkify.loading.label_maps import LabelMap
from chunkify.loading.labels import Regions
from chunkify.loading.loader import Loader
from chunkify.loading.normalize import Normalizing
from chunkify.loading.reshaping import Scales
from chunkify.loading.transforms import Transform
from chunkify.sampling.windows import Windows
from chunkify.spec.dates import Times
from chunkify.store.store import Store
from chunkify.torch.cuda import tensors_for
from chunkify.torch.tensors import checked_device, distributed_ranks, numpy_dtype, ranks_on_node

_Init = TypeVar("_Init", bound=Callable[..., None])
_LOADER_ARGUMENTS = frozenset(inspect.signature(Loader).parameters)
_DATA_LOADER_ADVICE = {
    "num_workers": "It reads on threads, by default one a core: use threads=.",
    "persistent_workers": "It reads on threads, which start at once: see threads=.",
    "prefetch_factor": "It reads ahead by itself, further with more threads=.",
    "worker_init_fn": "It reads on threads=, and seed= seeds each sample's transform.",
    "pin_memory": "With device='cuda' its batches are pinned and copied for you.",
    "sampler": "Its windows are the sampler, and it shares them among the ranks by itself.",
    "batch_sampler": "Its windows are the sampler, and it shares them among the ranks by itself.",
    "generator": "Use seed=.",
}


def _refusing_data_loader_arguments(init: _Init) -> _Init:
    """Wrap `__init__` to refuse `DataLoader`'s arguments, and say what replaces each."""

    @functools.wraps(init)
    def checked(*arguments: Any, **options: Any) -> None:
        for name, advice in _DATA_LOADER_ADVICE.items():
            if name in options:
                raise UsageError(f"PatchLoader takes no {name}=. {advice}")
        init(*arguments, **options)

    return cast(_Init, checked)


@with_shared_help
class PatchLoader(Loader):
    """A `chunkify.Loader` of tensors, which finds its rank from `torch.distributed`.

    Use it in place of a `DataLoader`, not inside one.

    Args:
        {sample arguments}
        {loader arguments}
        device: Where the batches go. For CUDA they are pinned, and copied on a side stream.

    Example:
        >>> from chunkify.torch import PatchLoader
        >>> loader = PatchLoader("ct.zarr", chunkify.RandomWindows(8), 4, normalize="zscore")
        >>> next(iter(loader))["label"].shape
        torch.Size([4, 1, 16, 16, 16])
    """

    @_refusing_data_loader_arguments
    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        windows: Windows,
        batch_size: int = 1,
        *,
        device: str | torch.device | None = None,
        dtype: Any = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        exact: bool | None = None,
        threads: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        times: Times | None = None,
        augment: Augment = None,
        transform: Transform | None = None,
        as_tuple: bool | tuple[str, ...] = False,
        normalize: Normalizing = None,
        fields: str | Sequence[str] | None = None,
        channels_last: bool = False,
        image_fill: float = 0,
        label_fill: int | None = None,
        label_map: LabelMap | None = None,
        regions: Regions | None = None,
        as_2d: bool = False,
        valid: bool = False,
        attrs: bool | str | Sequence[str] = False,
        deep_supervision: Scales | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        shared = {name: value for name, value in locals().items() if name in _LOADER_ARGUMENTS}
        self._device = checked_device(device)
        shared["dtype"] = numpy_dtype(dtype)
        super().__init__(**shared)

    @property
    def batch_sampler(self) -> None:
        """Always None. Lightning reads it from any validation loader that has a `sampler`."""
        return None

    @property
    def sampler(self) -> "PatchLoader":
        """The loader itself: Lightning and DDP loops call `loader.sampler.set_epoch`."""
        return self

    def __getitems__(self, indexes: object) -> NoReturn:
        raise UsageError("A PatchLoader is no Dataset. Loop over it, or use PatchDataset.")

    def _library(self) -> Arrays:
        return tensors_for(self._device)

    def _ranks_here(self) -> int:
        return ranks_on_node()

    def _found_ranks(self) -> tuple[int, int]:
        return distributed_ranks() or (0, 1)
