"""`PatchDataset`: windows for a stock `DataLoader`."""

import functools
import operator
import os
import secrets
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch.utils.data import Dataset, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from chunkify.augment.pipeline import Augment
from chunkify.errors import IndexingError
from chunkify.geometry.boxes import format_shape
from chunkify.loading.arguments import with_shared_help
from chunkify.loading.batcher import Batcher
from chunkify.loading.label_maps import LabelMap
from chunkify.loading.labels import Regions
from chunkify.loading.normalize import Normalize, Normalizing
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.prefetch import cores_for_loading, fill_now
from chunkify.loading.reshaping import Scales
from chunkify.loading.samples import SampleOptions
from chunkify.loading.setup import Setup, setup_of
from chunkify.loading.transforms import Sample, Transform, reseed_in_place
from chunkify.sampling.windows import Windows
from chunkify.spec.dates import Times
from chunkify.store.store import Store, as_store
from chunkify.torch.passes import Passes
from chunkify.torch.tensors import Tensors, numpy_dtype, ranks_on_node

_IN_GETITEM: ContextVar[object] = ContextVar("in_getitem", default=None)


@with_shared_help
class PatchDataset(Dataset[Sample]):
    """One dict of tensors for each window, for a stock `DataLoader`.

    Args:
        {sample arguments}

    Example:
        >>> from chunkify.torch import PatchDataset
        >>> PatchDataset("ct.zarr", chunkify.GridWindows())[0]["image"].shape
        torch.Size([1, 16, 16, 16])
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        windows: Windows,
        *,
        times: Times | None = None,
        augment: Augment = None,
        transform: Transform | None = None,
        normalize: Normalizing = None,
        fields: str | Sequence[str] | None = None,
        dtype: Any = None,
        channels_last: bool = False,
        image_fill: float = 0,
        label_fill: int | None = None,
        label_map: LabelMap | None = None,
        regions: Regions | None = None,
        as_2d: bool = False,
        valid: bool = False,
        attrs: bool | str | Sequence[str] = False,
        deep_supervision: Scales | None = None,
    ) -> None:
        dtype = numpy_dtype(dtype)
        options = SampleOptions.among(locals())
        self._pipeline = SamplePipeline(as_store(store), windows, options, transform)
        self._batcher: Batcher | None = None
        self._epoch_of_batcher, self._cores = 0, 0
        self._seed = getattr(windows, "seed", None)
        self._passes = Passes(1 if self._seed is None else self._pipeline.bound.count)

    @property
    def normalize(self) -> Normalize | None:
        """The fitted normalisation."""
        return self._pipeline.spec.normalize

    @property
    def setup(self) -> Setup:
        """How the store was prepared and the samples are made, to save beside the model."""
        return setup_of(self._pipeline)

    @property
    def ignore_index(self) -> int:
        """The label value of unlabelled voxels. No class has it, so pass it to the loss."""
        return self._pipeline.spec.ignore_index

    @property
    def vocabulary(self) -> dict[str, list[str]]:
        """For each key that holds numbered text, the text of each number."""
        return self._pipeline.vocabulary

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of seeded windows, also in workers that are already running.

        Without this, each pass over the dataset is the next epoch.

        Args:
            epoch: Its number, from 0.

        Example:
            >>> from chunkify.torch import PatchDataset
            >>> dataset = PatchDataset("ct.zarr", chunkify.RandomWindows(8, seed=0))
            >>> before = dataset[0]["start"].tolist()
            >>> dataset.set_epoch(1)
            >>> dataset[0]["start"].tolist() == before
            False
        """
        self._passes.choose(int(epoch))

    def __len__(self) -> int:
        return self._pipeline.bound.count

    def __getitem__(self, index: int) -> Sample:
        read = self._read if self._overrides_getitem() else self.__getitems__
        return dict(read([index])[0])

    def __getitems__(self, indexes: Sequence[int]) -> list[Sample]:
        """Read a whole batch in one native call. `DataLoader` prefers this to `__getitem__`."""
        if self._overrides_getitem() and _IN_GETITEM.get() is not self:
            return [self[index] for index in indexes]
        return self._read(indexes)

    def __init_subclass__(cls, **options: Any) -> None:
        """Wrap a subclass's `__getitem__`, so that it may call `__getitems__` without recursing."""
        super().__init_subclass__(**options)
        if cls._overrides_getitem():
            cls.__getitem__ = _marking_in_getitem(cls.__getitem__)  # type: ignore[method-assign]

    @classmethod
    def _overrides_getitem(cls) -> bool:
        """Whether a subclass has a `__getitem__` that no `__getitems__` was written to match."""
        for members in map(vars, cls.__mro__):
            if "__getitems__" in members or "__getitem__" in members:
                return "__getitems__" not in members
        return False

    def _read(self, indexes: Sequence[int]) -> list[Sample]:
        numbers = np.array([operator.index(index) for index in indexes])
        count = self._pipeline.bound.count
        if not -count <= numbers.min() <= numbers.max() < count:
            raise IndexingError(
                f"{self!r} has no window {max(indexes, key=abs)}. Use an index below its length."
            )
        numbers %= count
        epoch = self._passes.chosen
        # A new epoch copies the transform anew, in case the user has changed it.
        is_outdated = self._pipeline.transform is not None and epoch != self._epoch_of_batcher
        is_new_process = self._batcher is None or self._batcher.process != os.getpid()
        if is_new_process and (worker := get_worker_info()):
            reseed_in_place(self._pipeline.transform, worker.seed)
        if self._batcher is None or is_new_process or is_outdated:
            self._batcher = self._pipeline.batcher(Tensors(), threaded=False)
            self._epoch_of_batcher = epoch
            self._cores = cores_for_loading(ranks_on_node())
        if self._seed is None:  # Every call draws anew, in whichever worker it lands.
            seed = secrets.randbits(63)
            epochs = np.zeros_like(numbers)
        else:
            seed = int(self._seed)
            epochs = self._passes.visit(numbers)
        job = self._pipeline.job(self._batcher, numbers, seed, epochs)
        # A DataLoader's workers already use the cores, and a transform must stay on this thread.
        may_use_threads = get_worker_info() is None and self._pipeline.transform is None
        fill_now(self._batcher, job, self._cores if may_use_threads else 1)
        if self._pipeline.transform:
            return [after for _, after in job.transformed]
        batch = self._batcher.finish(job)
        samples = self._batcher.split(batch)
        return [_FirstSample(samples, batch), *samples[1:]]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batcher": None}

    def __repr__(self) -> str:
        size = format_shape(self._pipeline.bound.size)
        return f"<PatchDataset: {len(self):,} windows of {size} from {self._pipeline.view!r}>"


def _marking_in_getitem(getitem: Callable[..., Any]) -> Any:
    @functools.wraps(getitem)
    def marked(dataset: PatchDataset, index: Any) -> Any:
        token = _IN_GETITEM.set(dataset)
        try:
            return getitem(dataset, index)
        finally:
            _IN_GETITEM.reset(token)

    return marked


class _FirstSample(dict[str, Any]):
    """A batch's first sample. It remembers the batch, so that collating need not copy it again."""

    def __init__(self, samples: list[Sample], batch: Sample) -> None:
        super().__init__(samples[0])
        self.batch = batch
        self.values_given = [value for sample in samples for value in sample.values()]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _collate(samples: list[Any], *, collate_fn_map: Any = None) -> Any:
    """Return the batch that the samples were cut from, or collate them if any was changed."""
    first = samples[0]
    values = [value for sample in samples for value in sample.values()]
    if (
        len(values) == len(first.values_given)
        and all(map(operator.is_, values, first.values_given))
        and list(first) == list(first.batch)
    ):
        return first.batch
    return collate([dict(sample) for sample in samples], collate_fn_map=collate_fn_map)


# This is the extension point that `default_collate` documents.
default_collate_fn_map[_FirstSample] = _collate
