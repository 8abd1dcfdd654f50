"""Tensors, devices and prediction."""

from chunkify.errors import MissingExtraError

try:
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise MissingExtraError(
        "chunkify.torch needs PyTorch. Run `pip install torch`, or use chunkify.Loader for NumPy."
    ) from error

from chunkify.torch.dataset import PatchDataset
from chunkify.torch.loader import PatchLoader
from chunkify.torch.prediction import predict, predictions

__all__ = ["PatchDataset", "PatchLoader", "predict", "predictions"]
