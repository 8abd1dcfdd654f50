"""Run `nnUNetv2_train` with accelerated trainers."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from chunkify.errors import ChunkifyError
from chunkify.nnunet.trainer import accelerate, version_mismatch

_MODULE = "nnunetv2.run.run_training"
_NEEDED = ("recursive_find_trainer_class_by_name", "run_ddp", "run_training_entry")


def train(arguments: Sequence[str]) -> None:
    module = _with_accelerated_trainers()
    module.run_ddp = _run_rank
    sys.argv = ["chunkify nnunet", *arguments]
    module.run_training_entry()


def _run_rank(*arguments: Any) -> None:
    """Start a rank of DDP, in a new process that looks its trainer up again."""
    _with_accelerated_trainers().run_ddp(*arguments)


def _with_accelerated_trainers() -> Any:
    try:
        module: Any = importlib.import_module(_MODULE)
    except ImportError as error:
        raise ChunkifyError(
            f"nnU-Net cannot be imported: {error}. Run: pip install nnunetv2==2.8.1"
        ) from error
    for name in _NEEDED:
        if not hasattr(module, name):
            cause = version_mismatch(f"{_MODULE} has no {name}")
            raise ChunkifyError(f"{cause}. Use nnUNetv2_train, or run: pip install nnunetv2==2.8.1")
    find = module.recursive_find_trainer_class_by_name
    module.recursive_find_trainer_class_by_name = lambda name: accelerate(find(name))
    return module
