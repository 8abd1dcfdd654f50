"""The separable zoom, against SciPy and against the general warp."""

import numpy as np
import pytest
import warping
from helpers import batch_of, convert, noise, npy

from chunkify import augment as A
from chunkify.augment import program

SHAPES = {1: (700,), 2: (45, 300), 3: (21, 30, 38)}


def blotches(shape, classes, seed):
    """Small areas of many classes, as in an atlas."""
    coarse = noise(*(n // 3 + 1 for n in shape), seed=seed, high=classes)
    return coarse[np.ix_(*(np.arange(n) // 3 for n in shape))]


def generally(monkeypatch):
    make = program.Program
    monkeypatch.setattr(
        program, "Program", lambda *args, **own: make(*args, **own | {"may_separate": False})
    )


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("is_turned", [False, True])
def test_zooms_and_turns_with_gaps_borders_and_many_classes(seed, is_turned):
    rng = np.random.default_rng(seed)
    shape = SHAPES[1 + seed % 3]
    image = noise(2, *shape, dtype="f4", seed=seed, high=120)
    label = blotches(shape, (3, 120, 255)[seed // 3 % 3], seed).astype("u1")
    if seed % 2:
        image[0, blotches(shape, 4, seed + 1) == 0] = np.nan
        label[blotches(shape, 5, seed + 2) == 0] = 255
    files = {"image": npy("i.npy", image), "label": npy("l.npy", label)}
    store = convert(**files, patch=(8,) * len(shape), channel_axis=0, nodata={"label": 255})
    size = tuple(int(rng.integers(1, n + 8)) for n in shape)
    labels = ("nearest", "linear")[seed > 7]
    steps = [A.Zoom(0.4, 2.5), A.Shift(12.5, p=0.5), A.Flip()]
    steps += [A.Rotate(50)] * (is_turned and len(shape) > 1)
    batch = batch_of(store, A.Pipeline(steps, labels), 4, size, image_fill=-5, label_fill=255)
    for found, [classes], matrix in zip(*map(batch.get, ("image", "label", "matrix")), strict=True):
        where = warping.places(matrix, size)
        clear = warping.is_clear(where)
        expected = np.stack([warping.linear(channel, where, -5) for channel in image])
        np.testing.assert_allclose(found[:, clear], expected[:, clear], atol=0.05)
        expected = warping.nearest(label, where, 255)
        leads = True
        if labels == "linear":
            expected, leads = warping.heaviest(label, label < 255, where, 255)
        np.testing.assert_array_equal(classes[clear & leads], expected[clear & leads])


@pytest.mark.parametrize("seed", range(12))
def test_a_zoom_or_a_resized_crop_equals_the_general_warp(seed, monkeypatch):
    shape = SHAPES[2 + seed % 2]
    image = noise(2, *shape, dtype="f4", seed=seed)
    label = blotches(shape, 100, seed)
    if seed % 3 == 0:
        image[:, blotches(shape, 4, seed) == 0] = np.nan
    files = {"image": npy("i.npy", image), "label": npy("l.npy", label)}
    store = convert(**files, patch=(11,) * len(shape), channel_axis=0)
    first = A.ResizedCrop() if seed // 2 % 2 else A.Zoom(0.3, 3)
    steps = A.Pipeline([first, A.Flip()], ("nearest", "linear")[seed // 4 % 2])
    separable = batch_of(store, steps)
    generally(monkeypatch)
    general = batch_of(store, steps)
    clear = [warping.is_clear(warping.places(matrix, store.patch)) for matrix in general["matrix"]]
    assert (np.abs(separable["image"] - general["image"]).max(axis=1)[np.array(clear)] < 0.5).all()
    assert (separable["label"] != general["label"]).mean() < 0.002  # Only where two classes tie.
    assert not np.array_equal(separable["image"], general["image"])  # They round differently.
