"""Carry the model of volumes.py over to scans without labels, and back onto their own grids."""

import torch
from common import UNet

import chunkify
from chunkify.torch import predict

scans = chunkify.convert("data/volumes/new", "data/new.zarr", like="data/volumes.zarr")
model = UNet(classes=2)
model.load_state_dict(torch.load("data/unet.pt"))
norm = chunkify.Normalize.load("data/unet.json")
options = {"normalize": norm, "classes": True, "overwrite": True}
found = predict(model, scans, "data/found.zarr", mirror=True, **options)
print(chunkify.export(found, "data/predicted/{case}.nii.gz", overwrite=True))
