"""The realistic jobs: data with the channels, masks and classes that people train on."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import SimpleITK
from scipy import ndimage

import chunkify
from benchmarks import data

CASES = 4
REGIONS = {"whole": (1, 2, 3), "core": (2, 3), "enhancing": (3,)}
PHOTO_SHAPE = 375, 500


@dataclass(frozen=True)
class Job:
    name: str
    sources: str
    patch: tuple[int, int, int]
    options: dict = field(default_factory=dict)

    @property
    def is_flat(self) -> bool:
        return self.patch[0] == 1

    @property
    def scales(self) -> list[list[float]]:
        """nnU-Net's five levels of deep supervision. No edge goes below four voxels."""
        edges = self.patch[self.is_flat :]
        return [[max(0.5**level, 4 / edge) for edge in edges] for level in range(5)]


JOBS = {
    job.name: job
    for job in (
        Job("brats", "mri", (128, 128, 128), {"crop": "nonzero"}),
        Job("totalseg", "ct", (128, 128, 128), {"spacing": 1.5, "dtype": "float32"}),
        Job("aniso", "organs", (28, 256, 256), {"spacing": (5, 0.8, 0.8)}),
        Job("slices", "organs", (1, 512, 512), {"spacing": (5, 0.58, 0.58)}),
    )
}


def _sample(name: str) -> np.ndarray:
    image = SimpleITK.ReadImage(data.samples_folder() / "volumes" / name)
    return SimpleITK.GetArrayFromImage(image)


def _mri(case: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Four contrasts of a real head inside a mask, and a tumour of three nested classes."""
    head = _sample("pyradiomics/brain1_image.nrrd")[2:-2, 40:220, 50:205]
    head = ndimage.zoom(head, np.divide((140, 170, 137), head.shape), "f4", 1).clip(1)
    z, y, x = np.ogrid[-1:1:140j, -1:1:170j, -1:1:137j]
    brain = z**2 + y**2 + x**2 < 0.9
    images = [
        np.rint(900 * (np.flip(head, (channel + case) % 3) / 900) ** (0.7 + channel / 5) + 1)
        * brain
        for channel in range(4)
    ]
    distance = np.sqrt((z - case / 9) ** 2 + (y - 0.3) ** 2 + (x + 0.2) ** 2)
    return images, np.digitize(distance * (0.8 + 0.2 * head / head.mean()), (0.38, 0.25, 0.17))


def _ct(most_classes: int) -> tuple[list[np.ndarray], np.ndarray]:
    label = _sample("totalsegmentator/example_seg_fast_force_split.nii.gz")
    image = _sample("totalsegmentator/example_ct.nii.gz").astype("i2")
    return [image], label * (label <= most_classes)


def sources(work: Path, kind: str) -> dict[str, str]:
    def write(folder: Path) -> None:
        for case in range(CASES):
            images, label = _mri(case) if kind == "mri" else _ct(13 if kind == "organs" else 255)
            named = {f"image{channel}": image for channel, image in enumerate(images)}
            for name, array in (named | {"label": label.astype("u1")}).items():
                volume = SimpleITK.GetImageFromArray(array)
                volume.SetSpacing([1 if kind == "mri" else 3.03 + 0.07 * case] * 3)
                SimpleITK.WriteImage(volume, folder / f"{case}-{name}.nrrd")

    folder = data.made(work / kind, write)
    return {
        "image": f"{folder}/{{case}}-image{{channel}}.nrrd",
        "label": f"{folder}/{{case}}-label.nrrd",
    }


def converted(work: Path, job: Job) -> chunkify.Store:
    options = sources(work, job.sources) | job.options
    path = work / f"{job.name}.zarr"
    return chunkify.convert(output=path, patch=job.patch, quiet=True, overwrite=True, **options)


def photos(work: Path) -> Path:
    """Return a folder of 400 JPEGs, cut from scikit-image's photographs."""
    import cv2
    import skimage

    names = "astronaut.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "ihc.png"

    def write(folder: Path) -> None:
        rng = np.random.default_rng(0)
        (height, width) = PHOTO_SHAPE
        for number in range(400):
            whole = cv2.imread(str(Path(skimage.__file__).parent / "data" / names[number % 5]))
            y, x = rng.integers(np.subtract(whole.shape[:2], PHOTO_SHAPE) + 1)
            part = whole[y : y + height, x : x + width]
            cv2.imwrite(str(folder / f"{number}.jpg"), part, [cv2.IMWRITE_JPEG_QUALITY, 96])

    return data.made(work / "photos", write)
