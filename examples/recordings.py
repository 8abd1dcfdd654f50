"""Predict each row of a recording from its neighbours. Convert configs/recordings.toml first."""

import torch
from common import fit, run_chunkify, save
from torch import nn
from torch.nn.functional import mse_loss

import chunkify
from chunkify.torch import PatchLoader

MIDDLE = 16


class FromNeighbours(nn.Module):
    """It blanks the middle row itself, so that a prediction needs no transform."""

    def __init__(self):
        super().__init__()
        self.register_buffer("others", (torch.arange(32) != MIDDLE)[:, None])
        self.mix = nn.Conv1d(32, 1, 1)

    def forward(self, window):
        return self.mix(window[:, 0] * self.others)


store = chunkify.open("data/rows.zarr")
windows = chunkify.CenteredWindows(step=(1, None), edge="pad")
norm = chunkify.Normalize.fit(store, "case", center=False)
loader = PatchLoader(store, windows, 56, shuffle=True, normalize=norm, seed=0)
model = FromNeighbours()
fit(model, loader, lambda b: mse_loss(model(b["image"]), b["image"][:, :, MIDDLE]))

save(model, loader, "models/rows")
run_chunkify(
    "predict models/rows/model.pt2 data/new_recordings --setup models/rows/setup.json "
    "-o data/rebuilt/{case}.npy --overwrite"
)
