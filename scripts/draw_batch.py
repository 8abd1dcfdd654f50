"""Draw docs/batch.png, the README's picture: an augmented batch of the demo's phantoms."""

import tempfile
from pathlib import Path

import chunkify
from chunkify import augment as A
from chunkify.cli.phantoms import write_phantoms

with tempfile.TemporaryDirectory() as folder:
    write_phantoms(Path(folder), 4, (64, 128, 128))
    store = chunkify.convert(
        image=f"{folder}/images/{{case}}.nrrd",
        label=f"{folder}/masks/{{case}}_seg.nrrd",
        output=f"{folder}/ct.zarr",
        patch=(40, 80, 80),
    )
    steps = [A.Rotate(40), A.Zoom(0.7, 1.4), A.Elastic(6, 24), A.Gain(0.7, 1.3)]
    windows = chunkify.RandomWindows(2, foreground=1, class_weights={2: 1})
    loader = chunkify.Loader(store, windows, 2, augment=steps, image_fill=-1000, seed=0)
    chunkify.preview(loader, Path(__file__).parent.parent / "docs/batch.png", window=(-160, 300))
