"""Find landmarks in photographs of many sizes. Convert configs/landmarks.toml first."""

import subprocess
import sys
from pathlib import Path

from common import fit, save
from torch import nn

import chunkify
from chunkify import augment as A
from chunkify.torch import PatchLoader

store = chunkify.open("data/photos.zarr")
eyes = (0, 1)  # In a mirror, the left one is the right one.
steps = [A.ResizedCrop((0.5, 1)), A.Rotate(20), A.Flip(-1, swap=[eyes]), A.Gain(0.8, 1.2)]
options = {"shuffle": True, "seed": 0, "normalize": "zscore", "augment": steps}
loader = PatchLoader(store, chunkify.CenteredWindows(None), 8, **options)
chunkify.preview(loader, "data/photos.png")

model = nn.Sequential(
    *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(8 * 8 * 8, 2 * len(store.keypoints)), nn.Unflatten(1, (-1, 2))),
)


def loss_of(batch):
    points = batch["keypoints"] / 16 - 1  # From the window's indexes to between -1 and 1.
    known = points.isfinite()
    return nn.functional.l1_loss(model(batch["image"])[known], points[known])


fit(model, loader, loss_of, epochs=12)
save(model, loader, "models/photos")
subprocess.run([sys.executable, Path(__file__).with_name("new_photos.py")], check=True)
