"""`accelerate`: a trainer in which only the loaders differ."""

import contextlib
import functools
import importlib.metadata
import os
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from chunkify.errors import ChunkifyError, UsageError, shown
from chunkify.nnunet.feed import Feed, crop_of
from chunkify.nnunet.prepared import Prepared
from chunkify.nnunet.transforms import Recipe, Untranslatable, translate
from chunkify.runtime.threads import MOST_THREADS

_Trainer = TypeVar("_Trainer", bound=type)
_WORKERS = "nnUNet_n_proc_DA"
_MISMATCH_ERRORS = (AttributeError, ImportError, LookupError, TypeError, ValueError)
"""What is raised where nnU-Net's code is not what this was written for."""


def accelerate(trainer: _Trainer) -> _Trainer:
    """Return a subclass of an nnU-Net trainer that loads and augments with chunkify.

    It has the same name, so its results folder and checkpoints are nnU-Net's own. If its loaders
    cannot be translated exactly it keeps them, and the training log says why.

    Args:
        trainer: `nnUNetTrainer`, one of its variants, or your own subclass.

    Example:
        >>> from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
        >>> from chunkify.nnunet import accelerate
        >>> accelerate(nnUNetTrainer).__name__
        'nnUNetTrainer'
    """
    if not isinstance(trainer, type):
        raise UsageError(f"accelerate takes a trainer's class, not {shown(trainer)}.")
    if not hasattr(trainer, "get_dataloaders"):
        raise UsageError(
            f"{trainer.__name__} has no get_dataloaders. Give a subclass of nnUNetTrainer; if it "
            f"is one, {version_mismatch('that method is gone')}."
        )
    if issubclass(trainer, _Accelerated):
        return trainer
    names = {"__module__": trainer.__module__, "__qualname__": trainer.__qualname__}
    return cast(_Trainer, type(trainer.__name__, (_Accelerated, trainer), names))


def version_mismatch(detail: str) -> str:
    version = importlib.metadata.version("nnunetv2")
    return f"nnU-Net {version} differs inside from 2.8.1, which chunkify follows ({detail})"


class _Accelerated:
    def get_dataloaders(self: Any) -> Any:
        with _without_workers():
            stock = super().get_dataloaders()  # type: ignore[misc]
        try:
            training, validation = _feeds(self, stock)
        except ChunkifyError:
            raise
        except (Untranslatable, *_MISMATCH_ERRORS) as error:
            reason = (
                str(error) if isinstance(error, Untranslatable) else version_mismatch(repr(error))
            )
            self.print_to_log_file(f"chunkify is NOT used, and nnU-Net's own loader is: {reason}.")
            return super().get_dataloaders()  # type: ignore[misc]
        self.print_to_log_file(f"chunkify loads the batches: {training!r}")
        return training, validation

    def on_train_end(self: Any) -> None:
        super().on_train_end()  # type: ignore[misc]
        for loader in (self.dataloader_train, self.dataloader_val):
            if isinstance(loader, Feed):
                loader.close()


@contextlib.contextmanager
def _without_workers() -> Iterator[None]:
    """Have nnU-Net build its loaders in this process, where they can be read."""
    given = os.environ.get(_WORKERS)
    os.environ[_WORKERS] = "0"
    try:
        yield
    finally:
        del os.environ[_WORKERS]
        if given is not None:
            os.environ[_WORKERS] = given


def _feeds(trainer: Any, stock: tuple[Any, Any]) -> list[Feed]:
    if trainer.is_cascaded:
        raise Untranslatable("a cascade needs the previous stage's labels")
    generators = list(map(_generator_in, stock))
    recipes = list(map(_recipe_of, generators))
    prepared = functools.cache(functools.partial(Prepared, patch=recipes[0].size))
    threads = min(int(os.environ.get(_WORKERS) or 0), MOST_THREADS) or None
    feeds = [
        Feed(generator, recipe, prepared(generator._data.source_folder), trainer.device, threads)
        for generator, recipe in zip(generators, recipes, strict=True)
    ]
    for feed in feeds:
        feed.check()
    return feeds


def _generator_in(augmenter: Any) -> Any:
    """Return the `nnUNetDataLoader` in a trainer's loader, if it reads cases in the usual way."""
    from batchgenerators.dataloading.single_threaded_augmenter import SingleThreadedAugmenter
    from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

    if type(augmenter) is not SingleThreadedAugmenter or augmenter.transform is not None:
        raise Untranslatable("the trainer builds loaders of its own")
    generator = augmenter.data_loader
    if not _inherits(generator, nnUNetDataLoader, "generate_train_batch", "__next__"):
        raise Untranslatable(f"{type(generator).__name__} makes batches in its own way")
    if not _inherits(generator._data, nnUNetDatasetBlosc2, "load_case"):
        raise Untranslatable(f"{type(generator._data).__name__} loads cases in its own way")
    return generator


def _inherits(instance: object, kind: type, *methods: str) -> bool:
    """Whether an object uses these methods of a class, with none overridden."""
    used = (getattr(getattr(instance, name, None), "__func__", None) for name in methods)
    return list(used) == [getattr(kind, name) for name in methods]


def _recipe_of(generator: Any) -> Recipe:
    return translate(generator.transforms, crop_of(generator), generator.patch_size_was_2d)
