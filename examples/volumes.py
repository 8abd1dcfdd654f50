"""Train a 3D U-Net with nnU-Net's augmentation. Convert configs/volumes.toml first."""

import torch
from common import UNet, fit

import chunkify
from chunkify.torch import PatchLoader, predict

train, val = chunkify.open("data/volumes.zarr").split(0.8, 0.2, seed=0)
norm = chunkify.Normalize.fit(train, "zscore")
windows = chunkify.RandomWindows(32, foreground=0.33)
loader = PatchLoader(train, windows, 2, normalize=norm, augment="nnunet", seed=0)
model = UNet(max(train.classes) + 1)
loss = torch.nn.CrossEntropyLoss(ignore_index=loader.ignore_index)
fit(model, loader, lambda b: loss(model(b["image"]), b["label"][:, 0].long()))

options = {"normalize": norm, "classes": True, "overwrite": True}
print(predict(model, val, "data/val.zarr", **options))
torch.save(model.state_dict(), "data/unet.pt")
norm.save("data/unet.json")
