"""`--codec jpeg`: its speed, its room on the disk, and its growth with the number of pictures."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import chunkify
from benchmarks import data, real_data, turns
from benchmarks.converting import fresh
from benchmarks.large import timed_conversion
from benchmarks.realistic import photo_samples
from benchmarks.timing import whole_process

_LOAD = """
import itertools, sys, chunkify
from chunkify import augment as A
steps = [A.ResizedCrop(), A.Flip(-1)]
windows = chunkify.CenteredWindows(None)
loader = chunkify.Loader(sys.argv[1], windows, 100, shuffle=True, normalize="zscore", augment=steps)
print(sum(len(batch["image"]) for batch in itertools.islice(loader, 100)))
"""


def _of_many_sizes(work: Path) -> Path:
    """Return a folder of 400 JPEGs with edges from 150 to 700 pixels."""

    def write(folder: Path) -> None:
        sizes = np.random.default_rng(0).integers(150, 700, (400, 2)).tolist()
        for path, size in zip(sorted(real_data.photos(work).glob("*.jpg")), sizes, strict=True):
            Image.open(path).resize(size).save(folder / path.name, quality=90)

    return data.made(work / "many sizes", write)


def jpeg_speed(work: Path) -> dict[str, turns.Times]:
    from benchmarks import real_peers

    path = work / "jpegs.zarr"
    pictures = f"{real_data.photos(work)}/{{case}}.jpg"
    chunkify.convert(
        None, path, image=pictures, patch=224, codec="jpeg", quiet=True, overwrite=True
    )
    peer = {"OpenCV, from JPEGs": turns.peer(real_peers.opencv, work, False)}
    return {"photos": turns.race(peer | turns.ours(photo_samples, path), 30)}


def jpeg_room(work: Path) -> dict:
    results = {}
    originals = sorted(_of_many_sizes(work).glob("*.jpg"))
    for count, codec in ((400, "fast"), (400, "jpeg"), (10_000, "jpeg"), (100_000, "jpeg")):
        folder = fresh(work / "linked")
        store = work / "large.zarr"
        folder.mkdir()
        for number in range(count):
            (folder / f"{number}.jpg").hardlink_to(originals[number % len(originals)])
        result = timed_conversion(work, folder, "--patch", 224, "--codec", codec)
        whole_process(sys.executable, "-c", _LOAD, store)  # It may compile.
        results[count, codec] = result | {
            "sources": data.size_of(folder),
            "entries": len(list(store.rglob("*"))),
            "loading": whole_process(sys.executable, "-c", _LOAD, store)[1],
        }
    fresh(folder)
    fresh(store)
    return results
