"""Find the landmarks of new photographs with the model and the setup that landmarks.py saved."""

import numpy as np
import torch

import chunkify
from chunkify import augment as A
from chunkify.torch import PatchLoader

model = torch.export.load("models/photos/model.pt2").module()
setup = chunkify.Setup.load("models/photos/setup.json")
photos = chunkify.convert("data/new_photos", "data/new_photos.zarr", like=setup, codec="jpeg")
one_each = chunkify.CenteredWindows(None, size=setup.size)
middle_square = A.ResizedCrop((1, 1), (1, 1))
loader = PatchLoader(photos, one_each, augment=[middle_square], **setup.loader_options(photos))

for batch in loader:
    [name], [matrix] = batch["case"], batch["matrix"].numpy()
    with torch.no_grad():
        points = (model(batch["image"])[0].numpy() + 1) * 16  # As indexes of the window.
    # `matrix` leads to the stored picture, and its `affine` on to x and y in the file.
    in_file = np.c_[points, np.ones(len(points))] @ (photos[name].affine @ matrix).T
    xy = in_file[:, :2] - 0.5  # The affine counts from the first pixel's corner, not its centre.
    np.savetxt(f"data/new_photos/{name}.csv", xy, delimiter=",", header="x,y", comments="")
