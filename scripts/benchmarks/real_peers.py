"""The peers of the realistic race: nnU-Net's own loader and files, and a tuned OpenCV loop."""

import itertools
import os
from pathlib import Path

import cv2
import numpy as np
import torch

import chunkify
from benchmarks import data, real_data
from benchmarks.augment_peers import one_thread
from benchmarks.real_data import PHOTO_SHAPE, REGIONS, Job
from benchmarks.timing import warm_cache
from benchmarks.turns import Turn


def _with_paths(work: Path) -> None:
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        os.environ.setdefault(name, str(work))


def preprocessed(work: Path, job: Job) -> Path:
    """Write the store's voxels as nnU-Net's preprocessing would leave them."""
    _with_paths(work)
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.training.dataloading import nnunet_dataset as files

    store = chunkify.open(work / f"{job.name}.zarr")
    is_mri = job.sources == "mri"
    foreground = list(REGIONS.values()) if is_mri else sorted(store.classes)[1:]

    def write(folder: Path) -> None:
        for name, case in store.items():
            image = np.array(case["image"][:], "f4")
            label = np.array(case["label"][:], "i2")
            counted = image[0] != 0 if is_mri else label[0] > 0
            image = np.stack([(own - own[counted].mean()) / own[counted].std() for own in image])
            if is_mri:
                image[:, ~counted], label[:, ~counted] = 0, -1
            places = DefaultPreprocessor._sample_foreground_locations(label, foreground)
            layouts = [
                shape
                for array in (image, label)
                for shape in files.comp_blosc2_params(
                    array.shape, job.patch[job.is_flat :], array.itemsize
                )[::-1]
            ]
            properties = {"class_locations": places}
            files.nnUNetDatasetBlosc2.save_case(
                image, label, properties, f"{folder}/{name}", *layouts
            )

    return data.made(work / f"{job.name}-nnunet", write)


def nnunet(work: Path, job: Job, labels: str, samples: int) -> Turn:
    """Each 25 samples hold exactly nnU-Net's shares of turns and zooms, which cost it most."""
    _with_paths(work)
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
    from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    one_thread()
    patch = job.patch[job.is_flat :]
    is_mri = job.sources == "mri"
    is_thick = job.name == "aniso"
    angles = (-np.pi, np.pi) if is_thick or job.is_flat else (-np.pi / 6, np.pi / 6)
    enlarged = stock.get_patch_size(patch, angles, angles, angles, (0.85, 1.25))
    enlarged[0] = patch[0] if is_thick else enlarged[0]
    steps = stock.nnUNetTrainer.get_training_transforms(
        patch,
        angles,
        job.scales,
        tuple(range(len(patch))),
        is_thick,
        [True] * 4 if is_mri else None,
        regions=list(REGIONS.values()) if is_mri else None,
    )
    inner = (getattr(step, "transform", None) for step in steps.transforms)
    blur = next(step for step in inner if "Blur" in type(step).__name__)
    for _ in range(16):  # It times itself once for each size of kernel, which must not count.
        blur(image=torch.rand(1, *patch))
    warp = steps.transforms[is_thick]
    warp.mode_seg = labels
    deck = itertools.cycle(itertools.product([0, 0, 0, 0, 1], repeat=2))

    def dealt(**sample):
        warp.p_rotation, warp.p_scaling = next(deck)
        return steps(**sample)

    classes = sorted(chunkify.open(work / f"{job.name}.zarr").classes)[1:]
    manager = LabelManager({"background": 0} | {str(n): n for n in classes}, None)
    folder = preprocessed(work, job)
    warm_cache(folder)
    files = nnUNetDatasetBlosc2(str(folder))
    loader = stock.nnUNetDataLoader(
        files, 5, enlarged, patch, manager, 0.33, None, None, True, dealt
    )
    return lambda: sum(len(next(loader)["data"]) for _ in range(samples // 5))


def opencv(work: Path, is_decoded: bool) -> Turn:
    """Crop, resize, mirror and normalise pictures that are held in RAM, as JPEGs or decoded."""
    one_thread()
    rng = np.random.default_rng(0)
    out = np.empty((100, 3, 224, 224), "f4")
    pictures = [np.fromfile(path, "u1") for path in real_data.photos(work).glob("*.jpg")]
    if is_decoded:
        pictures = [cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB) for jpeg in pictures]

    def turn() -> int:
        areas = rng.uniform(0.08, 1, (2000, 1)) * np.prod(PHOTO_SHAPE)
        shapes = np.sqrt(areas * np.exp(rng.uniform(-0.288, 0.288, (2000, 1)) * [-1, 1]))
        shapes = shapes[(shapes <= PHOTO_SHAPE).all(1)].astype(int)
        corners = rng.integers(np.add(PHOTO_SHAPE, 1) - shapes)
        crops = zip(pictures, shapes.tolist(), corners.tolist(), strict=False)
        for number, (picture, (height, width), (y, x)) in enumerate(crops):
            whole = picture if is_decoded else cv2.imdecode(picture, cv2.IMREAD_COLOR_RGB)
            small = cv2.resize(whole[y : y + height, x : x + width], (224, 224))
            planes = cv2.split(cv2.flip(small, 1) if number % 2 else small)
            for plane, target in zip(planes, out[number % 100], strict=True):
                cv2.addWeighted(plane, 1 / 58, plane, 0, -2, target, cv2.CV_32F)
        return len(pictures)

    return turn
