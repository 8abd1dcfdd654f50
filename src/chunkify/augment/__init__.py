"""Augmentation steps, which run compiled in the call that reads a batch.

Give a loader or a dataset a list of them as `augment=`, or `augment="nnunet"`.
"""

from chunkify.augment.intensity import Blur, Contrast, Gain, Gamma, LowResolution, Noise, Offset
from chunkify.augment.mask import Mask
from chunkify.augment.pipeline import Pipeline, nnunet
from chunkify.augment.spatial import Elastic, Flip, ResizedCrop, Rot90, Rotate, Shift, Zoom

__all__ = [
    "Blur",
    "Contrast",
    "Elastic",
    "Flip",
    "Gain",
    "Gamma",
    "LowResolution",
    "Mask",
    "Noise",
    "Offset",
    "Pipeline",
    "ResizedCrop",
    "Rot90",
    "Rotate",
    "Shift",
    "Zoom",
    "nnunet",
]
