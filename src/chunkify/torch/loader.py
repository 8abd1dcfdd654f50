"""`PatchLoader`: the fastest way to batches of tensors."""

import os
from typing import Any, NoReturn

import torch

from chunkify.errors import UsageError
from chunkify.loading.batcher import Arrays
from chunkify.loading.loader import Loader
from chunkify.sampling.windows import Windows
from chunkify.store.store import Store
from chunkify.torch.tensors import CudaTensors, Tensors, checked_device, numpy_dtype

_DATA_LOADERS_OWN = {
    "num_workers": "It reads on threads, by default one a core: use threads=.",
    "persistent_workers": "It reads on threads, which start at once: see threads=.",
    "prefetch_factor": "It reads ahead by itself, further with more threads=.",
    "worker_init_fn": "It reads on threads=, and seed= seeds each sample's transform.",
    "pin_memory": "With device='cuda' its batches are pinned and copied for you.",
    "sampler": "Its windows are the sampler, and it shares them among the ranks by itself.",
    "batch_sampler": "Its windows are the sampler, and it shares them among the ranks by itself.",
    "generator": "Use seed=.",
}


class PatchLoader(Loader):
    """A `chunkify.Loader` of tensors on `device`, which finds its rank from `torch.distributed`.

    It takes all of `Loader`'s arguments. Use it in place of a `DataLoader`, not inside one.
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        windows: Windows,
        batch_size: int = 1,
        *,
        device: str | torch.device | None = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        for name in options.keys() & _DATA_LOADERS_OWN.keys():
            raise UsageError(f"PatchLoader takes no {name}=. {_DATA_LOADERS_OWN[name]}")
        self._device = checked_device(device)
        dtype, self._cast = numpy_dtype(dtype)
        super().__init__(store, windows, batch_size, dtype=dtype, **options)

    @property
    def sampler(self) -> "PatchLoader":
        """The loader itself: Lightning and DDP loops call `loader.sampler.set_epoch`."""
        return self

    def __getitems__(self, indexes: object) -> NoReturn:
        raise UsageError("A PatchLoader is no Dataset. Loop over it, or use PatchDataset.")

    def _library(self) -> Arrays:
        return (CudaTensors if self._device.type == "cuda" else Tensors)(self._cast, self._device)

    def _found_ranks(self) -> tuple[int, int]:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1
