"""Predict each row of a recording from its neighbours. Convert configs/rows.toml first."""

from common import fit
from torch import nn
from torch.nn.functional import mse_loss

import chunkify
from chunkify.torch import PatchLoader, predict


def blank_own_row(sample):
    row = sample["image"][0, sample["center"][0]]
    sample["target"] = row.clone()
    row.zero_()
    return sample


store = chunkify.open("data/rows.zarr")
windows = chunkify.CenteredWindows(step=(1, None), edge="pad")
norm = chunkify.Normalize.fit(store, "case", center=False)
loader = PatchLoader(store, windows, 56, shuffle=True, normalize=norm, transform=blank_own_row)
model = nn.Conv1d(32, 1, 1)
fit(model, loader, lambda b: mse_loss(model(b["image"][:, 0])[:, 0], b["target"]))


def rebuild(window):
    return model(window[:, 0])


options = {"step": (1, None), "normalize": norm, "transform": blank_own_row, "overwrite": True}
rebuilt = predict(rebuild, store, "data/rebuilt.zarr", **options)
print(chunkify.export(rebuilt, "data/rebuilt/{case}.npy", overwrite=True))
