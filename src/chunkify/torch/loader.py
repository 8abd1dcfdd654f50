"""`PatchLoader`: the fastest way to batches of tensors."""

import os
from typing import Any, NoReturn

import torch

from chunkify.errors import UsageError
from chunkify.loading.batcher import Arrays
from chunkify.loading.loader import Loader
from chunkify.sampling.windows import Windows
from chunkify.store.view import Store
from chunkify.torch.tensors import CudaTensors, Tensors, checked_device, numpy_dtype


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
