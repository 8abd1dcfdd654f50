"""Small cases of differing shapes share their files."""

from pathlib import Path

import numpy as np
import pytest
import xarray
from helpers import check_batches, cli, convert, noise, npy

import chunkify


def cases(ndim, count=40, seed=0):
    random = np.random.default_rng(seed)
    arrays = {}
    for n in range(count):
        image = noise(*random.integers(3, 40, ndim), seed=n)
        arrays[f"c{n}"] = image, (image > 700).astype("u1")
        npy(f"images/c{n}.npy", image)
        npy(f"labels/c{n}.npy", arrays[f"c{n}"][1])
    return arrays, {"image": "images/{case}.npy", "label": "labels/{case}.npy"}


@pytest.mark.parametrize("codec", ["fast", "small"])
@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_windows_and_other_tools_see_each_case_in_its_own_shape(ndim, codec, read_path):
    arrays, files = cases(ndim)
    store = convert(**files, codec=codec)
    assert len(list(Path("s.zarr").rglob("*"))) < 100
    check_batches(store, arrays, 200)
    for name, (image, label) in arrays.items():
        field = store[name]["image"]
        assert field.shape == (1, *image.shape)
        assert store[name]["label"].stats.classes.get(1, 0) == label.sum()
        if field.stack_index is not None and name.endswith("7"):
            stack = xarray.open_zarr(Path(field.path).parent, consolidated=False)
            stored = stack.isel(case=field.stack_index)
            shape = stored["case.shape"].values if "case.shape" in stored else image.shape
            np.testing.assert_array_equal(stored["image"][0, *map(slice, shape)], image)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_samples_are_those_of_cases_in_files_of_their_own():
    _, files = cases(2)
    windows = chunkify.RandomWindows(100, foreground=0.5)
    stores = convert(**files), convert(**files, output="t.zarr", stack="never")
    options = {"augment": "nnunet", "valid": True, "seed": 0}
    np.testing.assert_equal(
        *([*chunkify.Loader(store, windows, 50, **options)] for store in stores)
    )


def test_an_update_and_a_prediction():
    arrays, files = cases(2)
    convert(**files)
    arrays |= cases(2, 3, seed=1)[0]
    store = convert(**files)
    check_batches(store, arrays, 100)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    found = chunkify.predict(lambda x: x, store, "found.zarr", normalize=None, quiet=True)
    assert len(list(Path("found.zarr").rglob("*"))) < 100
    for name, (image, _) in arrays.items():
        np.testing.assert_allclose(found[name]["prediction"][0], image, rtol=1e-3)
