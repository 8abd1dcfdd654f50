"""Draw the manual's pictures: the README's augmented batch, and those of the tutorial."""

import contextlib
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import chunkify
from chunkify import augment as A
from chunkify.cli.phantoms import write_phantoms

ROOT = Path(__file__).resolve().parent.parent


def draw_batch() -> None:
    write_phantoms(Path("."), 4, (64, 128, 128))
    store = chunkify.convert(
        image="images/{case}.nrrd",
        label="masks/{case}_seg.nrrd",
        output="phantoms.zarr",
        patch=(40, 80, 80),
    )
    steps = [A.Rotate(40), A.Zoom(0.7, 1.4), A.Elastic(6, 24), A.Gain(0.7, 1.3)]
    windows = chunkify.RandomWindows(2, foreground=1, class_weights={2: 1})
    loader = chunkify.Loader(store, windows, 2, augment=steps, image_fill=-1000, seed=0)
    chunkify.preview(loader, "batch.png", window=(-160, 300))
    shutil.copy("batch.png", ROOT / "docs")


def draw_tutorial() -> None:
    sys.path.append(str(ROOT / "tests/support"))
    from snippets import TUTORIAL, run_page

    runpy.run_path(str(ROOT / "examples/make_data.py"))
    run_page(TUTORIAL)
    for name in ("store.png", "augmented.png", "found.png"):
        shutil.copy(name, ROOT / "docs/tutorial")


with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    draw_batch()
    draw_tutorial()
