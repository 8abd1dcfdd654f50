"""nnU-Net's trainers with chunkify's loaders. nnU-Net is the user's own install."""

import importlib.util

from chunkify.errors import MissingExtraError

if importlib.util.find_spec("nnunetv2") is None:
    raise MissingExtraError("nnU-Net is not installed beside chunkify. Run: pip install nnunetv2")

from chunkify.nnunet.trainer import accelerate

__all__ = ["accelerate"]
