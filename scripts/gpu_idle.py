"""The share of a training loop in which the GPU waits for chunkify, on generated volumes."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import chunkify
from chunkify.torch import PatchLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--patch", type=int, default=128)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8])
options = parser.parse_args()
device = torch.device(options.device)


def make_store(folder: Path) -> chunkify.Store:
    """Make a store of balls in noise, which compresses about as well as CT does."""
    rng = np.random.default_rng(0)
    edge = 2 * options.patch
    for case in range(4):
        axes = np.indices((edge,) * 3, sparse=True)
        distance = sum((axis - edge * rng.uniform(0.3, 0.7)) ** 2 for axis in axes)
        label = (distance < (edge / 4) ** 2).astype(np.uint8)
        np.save(folder / f"{case}_label.npy", label)
        np.save(folder / f"{case}_image.npy", rng.normal(100 + 90 * label, 20).astype(np.int16))
    fields = {name: f"{folder}/{{case}}_{name}.npy" for name in ("image", "label")}
    patch = (options.patch,) * 3
    return chunkify.convert(output=folder / "balls.zarr", patch=patch, quiet=True, **fields)


def make_model() -> nn.Module:
    """Make a model with about the work of a U-Net's first three levels."""
    widths = (1, 32, 64, 128)
    layers = []
    for level, (before, after) in enumerate(itertools.pairwise(widths)):
        layers += [nn.Conv3d(before, after, 3, 2 if level else 1, 1), nn.LeakyReLU()]
        layers += [nn.Conv3d(after, after, 3, 1, 1), nn.InstanceNorm3d(after), nn.LeakyReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose3d(widths[-1], 2, 4, 4)).to(device)


def seconds_per_step(model: nn.Module, batches: Iterable[dict]) -> float:
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    iterator = iter(batches)

    def run(steps: int) -> float:
        began = time.perf_counter()
        for batch in itertools.islice(iterator, steps):
            with torch.autocast(device.type, enabled=device.type == "cuda"):
                scores = model(batch["image"])
                loss = nn.functional.cross_entropy(scores, batch["label"][:, 0].long())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()  # This waits for the device.
        return (time.perf_counter() - began) / steps

    run(max(1, options.steps // 5))
    return run(options.steps)


with tempfile.TemporaryDirectory() as work:
    store = make_store(Path(work))
    model = make_model()
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device)
    print("| Augmentation | Threads | Step with a batch at hand | With the loader | Idle |")
    print("| --- | --- | --- | --- | --- |")
    for augment, threads in itertools.product((None, "nnunet"), options.threads):
        windows = chunkify.RandomWindows(1 << 30, foreground=0.33)
        loader = PatchLoader(
            store, windows, 2, normalize="zscore", augment=augment, threads=threads, device=device
        )
        alone = seconds_per_step(model, itertools.repeat(next(iter(loader))))
        fed = seconds_per_step(model, loader)
        times = f"{1000 * alone:.1f} ms | {1000 * fed:.1f} ms"
        print(f"| {augment or 'none'} | {threads} | {times} | {1 - alone / fed:.1%} |", flush=True)
