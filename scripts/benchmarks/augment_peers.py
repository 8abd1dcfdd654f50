"""The other ways to get an augmented sample. Each builder returns a function that makes one.

`cases` is a list of `(image, label)`, each `(channels, *spatial)` and sliceable.
"""

import blosc2
import cv2
import numpy as np
import SimpleITK
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform
from scipy.spatial.transform import Rotation

MEAN, STD = 100.0, 100.0
TURN = np.pi / 6
rng = np.random.default_rng(0)


def one_thread() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    blosc2.set_nthreads(1)
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)


def write_as_nnunet(image: np.ndarray, label: np.ndarray, prefix: str, patch: int) -> None:
    """Write a case with the layout and filters that nnU-Net 2.8.1 chose for this CT and patch."""
    layouts = {
        128: [((96, 128, 128), "NOFILTER"), ((128, 192, 128), "SHUFFLE")],
        64: [((96, 96, 96), "NOFILTER")] * 2,
    }
    fields = (normalised(image), 32), (label.astype("i2"), 64)
    for number, (array, depth) in enumerate(fields):
        chunks, shuffle = layouts[patch][number]
        options = {"codec": blosc2.Codec.LZ4HC, "clevel": 5, "filters": [blosc2.Filter[shuffle]]}
        shapes = {"chunks": (1, *chunks), "blocks": (1, depth, 32, 32)}
        blosc2.asarray(array, urlpath=f"{prefix}-{number}", mode="w", cparams=options, **shapes)


def crop(array, low: np.ndarray, high: np.ndarray, fill: int = 0) -> np.ndarray:
    """Read a box, and pad it where it reaches past the array."""
    first, last = np.maximum(low, 0), np.minimum(high, array.shape[1:])
    part = np.asarray(array[:, *map(slice, first.tolist(), last.tolist())])
    pad = [(0, 0), *zip(first - low, high - last, strict=True)]
    return np.pad(part, pad, constant_values=fill) if np.any(pad) else part


def normalised(image: np.ndarray) -> np.ndarray:
    """Normalise an integer image. Floats count as normalised already, as nnU-Net's are."""
    if image.dtype.kind == "f":
        return image
    image = image.astype("f4")
    image -= np.float32(MEAN)
    image *= np.float32(1 / STD)
    return image


def pick(cases: list, patch: int) -> tuple:
    """Pick a random case, and the corner of a window that lies inside it."""
    image, label = cases[rng.integers(len(cases))]
    return image, label, rng.integers(0, np.array(image.shape[1:]) - patch + 1)


def enlarged(image, label, start: np.ndarray, patch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Cut nnU-Net's larger first crop around a cube: 205 for 128, and 102 for 64."""
    edge = int(patch * (np.cos(TURN) + np.sin(TURN)) / 0.85)
    low = start - (edge - patch) // 2
    parts = normalised(crop(image, low, low + edge)), crop(label, low, low + edge)
    return tuple(map(torch.from_numpy, parts))


def _noise() -> GaussianNoiseTransform:
    return GaussianNoiseTransform((0, 0.1), 1, True)


def _gain() -> MultiplicativeBrightnessTransform:
    return MultiplicativeBrightnessTransform(BGContrast((0.75, 1.25)), False, 1)


def _gamma(invert: int, keep_stats: int) -> GammaTransform:
    return GammaTransform(BGContrast((0.7, 1.5)), invert, False, 1, keep_stats)


def nnunet_steps(patch: int):
    """`nnUNetTrainer.get_training_transforms` for a cube, as a function of what `pick` gives."""
    spatial = SpatialTransform(
        (patch,) * 3,
        0,
        random_crop=False,
        p_rotation=0.2,
        rotation=(-TURN, TURN),
        p_scaling=0.2,
        scaling=(0.7, 1.4),
        p_synchronize_scaling_across_axes=1,
        bg_style_seg_sampling=False,
        mode_seg="bilinear",
        border_mode_seg="constant",
        padding_value_seg=-1,
    )
    steps = [
        spatial,
        RandomTransform(_noise(), 0.1),
        RandomTransform(GaussianBlurTransform((0.5, 1.0), False, False, 0.5, benchmark=True), 0.2),
        RandomTransform(_gain(), 0.15),
        RandomTransform(ContrastTransform(BGContrast((0.75, 1.25)), True, False, 1), 0.15),
        RandomTransform(
            SimulateLowResolutionTransform((0.5, 1), False, True, None, None, 0.5), 0.25
        ),
        RandomTransform(_gamma(1, 1), 0.1),
        RandomTransform(_gamma(0, 1), 0.3),
        MirrorTransform((0, 1, 2)),
        RemoveLabelTansform(-1, 0),
    ]

    def augmented(*picked):
        image, label = enlarged(*picked, patch)
        data = {"image": image, "segmentation": label.to(torch.int16)}
        for step in steps:
            data = step(**data)
        return data["image"], data["segmentation"]

    return augmented


def nnunet(cases: list, patch: int):
    augmented = nnunet_steps(patch)
    return lambda: augmented(*pick(cases, patch))


def monai(cases: list, patch: int):
    """Build MONAI's sampler: one lazy resampling for affine, crop and flips; nearest labels."""
    from monai import transforms as t

    keys, ranges = ["image", "label"], {"rotate_range": (TURN,) * 3}
    ranges["scale_range"] = ((-0.3, 0.4),) * 3
    steps = [
        t.RandAffined(
            keys, None, 0.36, mode=("bilinear", "nearest"), padding_mode="zeros", **ranges
        ),
        t.CenterSpatialCropd(keys, (patch,) * 3),
        *(t.RandFlipd(keys, 0.5, axis) for axis in range(3)),
        t.RandGaussianNoised("image", 0.1, std=0.1),
        t.RandGaussianSmoothd("image", *[(0.5, 1)] * 3, prob=0.1),
        t.RandScaleIntensityd("image", 0.25, 0.15),
        t.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
        t.RandSimulateLowResolutiond("image", 0.125, zoom_range=(0.5, 1)),
        t.RandAdjustContrastd("image", 0.1, (0.7, 1.5), invert_image=True, retain_stats=True),
        t.RandAdjustContrastd("image", 0.3, (0.7, 1.5), retain_stats=True),
    ]
    overrides = {
        key: {"mode": mode, "padding_mode": "zeros", "dtype": torch.float32}
        for key, mode in zip(keys, ("bilinear", "nearest"), strict=True)
    }
    compose = t.Compose(steps, lazy=True, overrides=overrides)
    return lambda: compose(dict(zip(keys, enlarged(*pick(cases, patch), patch), strict=True)))


def _bounding_box(cases: list, patch: int, matrix: np.ndarray) -> tuple:
    """Crop image and label around a rotated window, and locate its first voxel in the crops."""
    image, label, start = pick(cases, patch)
    centre = start + (patch - 1) / 2
    reach = np.abs(matrix).sum(1) * (patch - 1) / 2
    low = np.maximum(centre - reach, 0).astype(int)
    high = np.minimum(centre + reach + 2, image.shape[1:]).astype(int)
    corner = centre - low - matrix.sum(1) * (patch - 1) / 2
    return crop(image, low, high), crop(label, low, high), corner


def simpleitk(cases: list, patch: int):
    """What an expert would write: read the bounding box, and resample once, flips included."""
    steps = _gain(), _gamma(0, 0), _noise()

    def warped(array: np.ndarray, transform, mode: int, kind: int) -> torch.Tensor:
        source = SimpleITK.GetImageFromArray(array[0])
        image = SimpleITK.Resample(source, [patch] * 3, transform, mode, outputPixelType=kind)
        return torch.from_numpy(SimpleITK.GetArrayFromImage(image))[None]

    def sample():
        matrix = Rotation.from_euler("xyz", rng.uniform(-TURN, TURN, 3)).as_matrix()
        matrix = matrix / rng.uniform(0.7, 1.4) * rng.choice([-1, 1], 3)
        image, label, corner = _bounding_box(cases, patch, matrix)
        affine = SimpleITK.AffineTransform(
            matrix[::-1, ::-1].ravel().tolist(), corner[::-1].tolist()
        )
        image = warped(image, affine, SimpleITK.sitkLinear, SimpleITK.sitkFloat32)
        image.sub_(MEAN).mul_(1 / STD)
        for step in steps:
            image = step(image=image)["image"]
        return image, warped(label, affine, SimpleITK.sitkNearestNeighbor, SimpleITK.sitkUInt8)

    return sample


def opencv(cases: list, patch: int, planar: bool = False):
    """Read the bounding box, and warp once in the stored type, straight to the window."""

    def sample():
        angle = rng.uniform(-np.pi, np.pi)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix = turn / rng.uniform(0.8, 1.2) * rng.choice([-1, 1], 2)
        image, label, corner = _bounding_box(cases, patch, matrix)
        inverse = np.c_[matrix[::-1, ::-1], corner[::-1]]

        def warped(array: np.ndarray, mode: int = cv2.INTER_LINEAR) -> np.ndarray:
            return cv2.warpAffine(array, inverse, (patch, patch), flags=mode | cv2.WARP_INVERSE_MAP)

        planes = list(map(warped, image)) if planar else cv2.split(warped(cv2.merge(list(image))))
        out = np.empty((len(planes), patch, patch), "f4")
        gain = rng.uniform(0.8, 1.2)
        for target, plane in zip(out, planes, strict=True):
            target[...] = plane
            target *= np.float32(gain / STD)
            target -= np.float32(MEAN / STD)
        return out, warped(label[0], cv2.INTER_NEAREST)[None]

    return sample
