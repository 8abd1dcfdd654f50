"""Classify 7 x 7 windows around plots, and map the area. Convert configs/layers.toml first."""

from common import fit
from torch import nn
from torch.nn.functional import cross_entropy

import chunkify
from chunkify.torch import PatchLoader, predict

store = chunkify.open("data/layers.zarr")
train, val = store.split(0.8, 0.2, blocks=40)
plots = chunkify.PointWindows("data/plots.csv", x="lon", y="lat", crs=4326, target="species")
loader = PatchLoader(train, plots, 64, shuffle=True, normalize="zscore", seed=0)
model = nn.Sequential(nn.Flatten(), nn.LazyLinear(len(plots.vocabulary)))
fit(model, loader, lambda b: cross_entropy(model(b["image"]), b["target"]))

species = predict(
    model, store, "data/map.zarr", normalize=loader.normalize, classes=True, overwrite=True
)
print(chunkify.export(species, "data/species.tif", overwrite=True), plots.vocabulary)
