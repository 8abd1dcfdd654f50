"""Classify windows around plots, and map a new area. Convert configs/field_plots.toml first."""

from common import fit, run_chunkify, save
from torch import nn
from torch.nn.functional import cross_entropy

import chunkify
from chunkify.torch import PatchLoader

store = chunkify.open("data/layers.zarr")
train, val = store.split(0.8, 0.2, blocks=40)
plots = chunkify.PointWindows("data/plots.csv", x="lon", y="lat", crs=4326, target="species")
loader = PatchLoader(train, plots, 64, shuffle=True, normalize="zscore", seed=0)
model = nn.Sequential(nn.Flatten(), nn.LazyLinear(len(plots.vocabulary)))
fit(model, loader, lambda b: cross_entropy(model(b["image"]), b["target"]))

save(model, loader, "models/layers")
run_chunkify(
    "predict models/layers/model.pt2 --image data/new_layers/{channel}.tif "
    "--setup models/layers/setup.json --classes -o data/species.tif --overwrite"
)
