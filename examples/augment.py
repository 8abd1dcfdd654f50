"""Augment photographs while the model trains. Convert configs/augment.toml first."""

from common import fit
from torch import nn
from torch.nn.functional import cross_entropy

import chunkify
from chunkify.torch import PatchLoader


def augment(sample, rng):
    y, x = rng.integers(0, 9, 2)
    image = sample["image"][:, y : y + 32, x : x + 32] * rng.uniform(0.8, 1.2)
    return sample | {"image": image.flip(2) if rng.random() < 0.5 else image}


options = {"shuffle": True, "seed": 0, "normalize": "zscore", "attrs": "fruit"}
loader = PatchLoader("data/photos.zarr", chunkify.GridWindows(), 8, transform=augment, **options)
classes = len(loader.vocabulary["fruit"])
model = nn.Sequential(nn.Conv2d(3, classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
fit(model, loader, lambda b: cross_entropy(model(b["image"]), b["fruit"]))
