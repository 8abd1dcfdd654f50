"""Load a model from a file of `torch.export` or of TorchScript, and never from a pickle."""

import contextlib
import functools
import sys
import threading
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

from chunkify.errors import ChunkifyError, SourceError

_EXPORT_ADVICE = (
    "Save the model with torch.export.save(torch.export.export(model.eval(), (batch,)), "
    "'model.pt2')."
)
_PLAIN_TENSORS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
}
"""What torch before 2.6 unpickles for any weights. These only put tensors together."""
_loading = threading.local()


def load_model(path: str, device: torch.device) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        names = []
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    is_script = any(name.endswith("/constants.pkl") for name in names)
    is_exported = any(
        name.endswith(("models/model.json", "exported_program.json")) for name in names
    )
    if not (is_script or is_exported) or any("/aotinductor/" in name for name in names):
        raise SourceError(
            f"{path} is no model of torch.export or TorchScript. A checkpoint has only weights, "
            f"and a pickle could run any code. {_EXPORT_ADVICE}"
        )
    try:
        with _without_unpickling(path), open(path, "rb") as file:
            if is_script:
                return torch.jit.load(file, map_location=device)
            return _moved(torch.export.load(file), device)
    except ChunkifyError:
        raise
    except Exception as error:
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise SourceError(
            f"torch {torch.__version__} cannot load {path}: {cause}. Copy it again, or export it "
            "with this version."
        ) from error


def _moved(program: Any, device: torch.device) -> Any:
    try:
        from torch.export.passes import move_to_device_pass
    except ImportError:  # Before torch 2.5.
        return program.module().to(device)
    return move_to_device_pass(program, device)


@contextlib.contextmanager
def _without_unpickling(path: str) -> Iterator[None]:
    """Refuse pickled classes in this thread. torch would load any that an exported file holds."""
    _watch_unpickling()
    _loading.path = path
    try:
        yield
    finally:
        _loading.path = None


@functools.cache
def _watch_unpickling() -> None:
    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        is_watched = event == "pickle.find_class" and getattr(_loading, "path", None)
        if is_watched and arguments not in _PLAIN_TENSORS:
            raise SourceError(
                f"{_loading.path} holds a pickled {'.'.join(arguments)}, which could run any code. "
                "Export a model of plain tensors, or load it yourself and call "
                "chunkify.torch.predict."
            )

    sys.addaudithook(refuse)
