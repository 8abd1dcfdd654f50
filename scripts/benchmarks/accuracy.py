"""The validation Dice of one small U-Net, trained with each library's nnU-Net augmentation."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch import nn

import chunkify
from benchmarks import data
from chunkify.torch import PatchLoader

PATCH, BATCH, STEPS, SEEDS = 32, 2, 700, 3
ARMS = "chunkify", "batchgeneratorsv2", "no augmentation"
_CLASSES = {
    "bone": [*range(25, 51), *range(69, 79), *range(91, 118)],
    "muscle": [*range(80, 90)],
}
"""The TotalSegmentator structures that make up each class."""


def halves() -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the two sides of one patient, each as a normalised image and a label."""
    folder = data.samples_folder() / "volumes/totalsegmentator"
    ct, structures = (
        np.asanyarray(nibabel.load(folder / f"{name}.nii.gz").dataobj).T[None]
        for name in ("example_ct", "example_seg_fast_force_split")
    )
    image = (np.clip(ct, -300, 700) / 200).astype("f4")
    label = np.zeros(ct.shape, "u1")
    for number, members in enumerate(_CLASSES.values(), 1):
        label[np.isin(structures, members)] = number
    parts = np.s_[:, :, :96, 4:60], np.s_[:, :, :96, 62:118]
    return [(image[part].copy(), label[part].copy()) for part in parts]


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.LeakyReLU())


class _UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (8, 16, 32)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.first = _block(1, widths[0])
        self.down = nn.ModuleList(nn.Sequential(_block(a, b, 2), _block(b, b)) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(pairs))
        self.join = nn.ModuleList(_block(a, a) for a, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 1 + len(_CLASSES), 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        levels = [self.first(image)]
        for down in self.down:
            levels.append(down(levels[-1]))
        result = levels.pop()
        for up, join in zip(self.up, self.join, strict=True):
            result = join(up(result) + levels.pop())
        return self.head(result)


def _batches(arm: str, store: chunkify.Store, case: tuple, seed: int) -> Iterator[tuple]:
    """Yield one arm's training batches. Every arm gets the same windows."""
    from benchmarks import augment_peers

    augment = "nnunet" if arm == "chunkify" else None
    windows = chunkify.RandomWindows(STEPS * BATCH)
    peer = augment_peers.nnunet_steps(PATCH)
    for batch in PatchLoader(store, windows, BATCH, seed=seed, augment=augment, threads=1):
        if arm == "batchgeneratorsv2":
            # Copies, since its steps work in place.
            samples = [peer(*map(np.copy, case), start) for start in batch["start"].numpy()]
            yield tuple(map(torch.stack, zip(*samples, strict=True)))
        else:
            yield batch["image"], batch["label"]


def _dice(shares: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    """Return the mean Dice over the classes, without the background."""
    truth = torch.stack([label == number for number in range(1, shares.shape[1])], dim=1)
    axes = 0, 2, 3, 4
    return (2 * (shares[:, 1:] * truth).sum(axes) / (shares[:, 1:] + truth).sum(axes)).mean()


def _trained(batches: Iterator[tuple]) -> nn.Module:
    model = _UNet().to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
    for image, label in batches:
        scores = model(image)
        truth = label[:, 0].long()
        loss = nn.functional.cross_entropy(scores, truth) - _dice(scores.softmax(1), truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def accuracy(work: Path) -> dict:
    train, (image, label) = halves()
    work.mkdir(parents=True, exist_ok=True)
    for name, array in zip(("image", "label"), train, strict=True):
        np.save(work / f"half-{name}.npy", array[0])
    files = {name: work / f"half-{name}.npy" for name in ("image", "label")}
    options = {"patch": PATCH, "overwrite": True, "quiet": True}
    store = chunkify.convert(output=work / "half.zarr", **files, **options)
    results: dict[str, list[float]] = {arm: [] for arm in ARMS}
    for seed, arm in itertools.product(range(SEEDS), ARMS):
        torch.manual_seed(seed)
        np.random.seed(seed)
        model = _trained(_batches(arm, store, train, seed))
        with torch.no_grad():
            found = model(torch.from_numpy(image)[None]).argmax(1)
        shares = nn.functional.one_hot(found, 1 + len(_CLASSES)).movedim(-1, 1).float()
        results[arm].append(_dice(shares, torch.from_numpy(label)).item())
        print(arm, results[arm], flush=True)
    return results
