"""Train a 3D U-Net with nnU-Net's augmentation. Convert configs/volumes.toml first."""

import torch
from common import UNet, fit, run_chunkify, save

import chunkify
from chunkify.torch import PatchLoader, predictions

train, val = chunkify.open("data/volumes.zarr").split(0.8, 0.2, seed=0)
windows = chunkify.RandomWindows(32, foreground=0.33)
loader = PatchLoader(train, windows, 2, normalize="zscore", augment="nnunet", seed=0)
model = UNet(max(train.classes) + 1)
loss = torch.nn.CrossEntropyLoss(ignore_index=loader.ignore_index)
fit(model, loader, lambda b: loss(model(b["image"]), b["label"][:, 0].long()))

for case in predictions(model, val, setup=loader.setup, classes=True):
    known = case["label"] != loader.ignore_index
    found = case["prediction"][known] > 0
    truth = case["label"][known] > 0
    print(f"{case['case']}: Dice {2 * (found & truth).sum() / (found.sum() + truth.sum()):.2f}")

save(model, loader, "models/volumes")
run_chunkify(
    "predict models/volumes/model.pt2 data/volumes/new --setup models/volumes/setup.json "
    "--classes --mirror -o data/predicted/{case}.nii.gz --overwrite"
)
