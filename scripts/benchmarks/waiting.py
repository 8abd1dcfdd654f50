"""What a new user waits for: resampling, and the first augmented batch."""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import SimpleITK

import chunkify
from benchmarks import real_data
from benchmarks.timing import ROUNDS, medians, whole_process

_FIRST_BATCH = """
import sys, chunkify, chunkify.torch
windows = chunkify.RandomWindows(2, foreground=0.33)
next(iter(chunkify.torch.PatchLoader(sys.argv[1], windows, 2, normalize="ct", augment="nnunet")))
"""
_METHODS = {"linear": SimpleITK.sitkLinear, "cubic": SimpleITK.sitkBSpline}
_SPACING = 1.0


def starting(work: Path) -> dict[str, float]:
    """Time whole processes, first with an empty cache of kernels and then with that cache."""
    command = (
        sys.executable,
        "-c",
        _FIRST_BATCH,
        real_data.converted(work, real_data.JOBS["aniso"]).path,
    )
    rounds = []
    for _ in range(ROUNDS):
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache),
        ):
            rounds.append([whole_process(*command)[0] for _ in range(2)])
    return dict(zip(("first", "later"), np.median(rounds, axis=0).tolist(), strict=True))


def resampling(work: Path) -> dict[str, dict[str, float]]:
    """Compare a whole conversion with `SimpleITK.Resample` alone, in processor time."""
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    source = real_data.sources(work, "ct")["image"].format(case=0, channel=0)
    image = SimpleITK.ReadImage(source)
    size = np.rint(np.multiply(image.GetSize(), image.GetSpacing()) / _SPACING).astype(int).tolist()

    def ours(method: str) -> float:
        options = {"patch": 128, "interpolation": method, "workers": 1, "overwrite": True}
        chunkify.convert(source, work / "timed.zarr", spacing=5, quiet=True, **options)  # Imports.
        began = time.process_time()
        chunkify.convert(source, work / "timed.zarr", spacing=_SPACING, quiet=True, **options)
        return time.process_time() - began

    def theirs(method: str) -> float:
        began = time.process_time()
        place = (image.GetOrigin(), [_SPACING] * 3)
        SimpleITK.Resample(image, size, SimpleITK.Transform(), _METHODS[method], *place)
        return time.process_time() - began

    return {
        method: medians(
            {"SimpleITK": lambda own=method: theirs(own), "chunkify": lambda own=method: ours(own)}
        )
        for method in _METHODS
    }
