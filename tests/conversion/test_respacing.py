"""The separable resampler against SciPy, through the two grids' affines."""

import numpy as np
import pytest
import warping
from helpers import convert, itk_affine, noise, only, volume
from scipy import ndimage
from SimpleITK import ReadImage

DIRECTIONS = np.eye(3), np.diag([-1, 1, -1]), [[0, 1, 0], [0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("seed", range(36))
def test_any_spacing_equals_scipy(seed):
    rng = np.random.default_rng(seed)
    method = ("nearest", "linear", "cubic")[seed % 3]
    dtype, has_gaps = ("f4", "i2", "u1")[seed // 3 % 3], seed // 9 % 2
    shape = tuple(rng.integers(5, 40, 3).tolist())
    is_voted = seed // 18
    image = noise(*shape, dtype=dtype, seed=seed, high=200) + np.ones((), dtype)
    label = noise(*(n // 4 + 1 for n in shape), dtype="u1", seed=seed, high=12)
    label = label[np.ix_(*(np.arange(n) // 4 for n in shape))]
    if has_gaps:
        image[rng.random(shape) < 0.2], label[:, 2:4] = 0, 99
    geometry = {"spacing": rng.uniform(0.8, 1.6, 3).tolist(), "direction": DIRECTIONS[seed % 4 % 3]}
    store = convert(
        image=volume("i.nrrd", image, **geometry),
        label=volume("l.nrrd", label, **geometry),
        spacing=rng.uniform(0.5, 1.5, 3).tolist(),
        interpolation={"image": method, "label": "linear" if is_voted else "nearest"},
        nodata={"image": 0, "label": 99} if has_gaps else None,
        orient="LPS" if seed % 2 else None,
    )
    case = only(store)
    matrix = np.linalg.inv(itk_affine(ReadImage("i.nrrd"))) @ case.affine
    where = warping.places(matrix, case.shape)
    clear = warping.is_clear(where)
    real = np.where(image == 0, np.nan, image.astype(float))
    if method == "nearest":
        expected = warping.nearest(image, where, 0)
    elif method == "linear" or has_gaps:
        expected = warping.linear(real, where, 0)
    else:
        expected = ndimage.map_coordinates(real, where, order=3, mode="mirror")
        expected = expected.clip(0, 255) if dtype == "u1" else expected
    tolerance = 2e-3 if dtype == "f4" else 0.502
    np.testing.assert_allclose(case["image"][0][clear], expected[clear], atol=tolerance)
    expected = warping.nearest(label, where, 99)
    leads = True
    if is_voted:
        expected, leads = warping.heaviest(label, label != 99, where, 99)
    found = case["label"][0]
    clear &= leads & np.isin(found, expected)  # A class that would be lost keeps a voxel.
    np.testing.assert_array_equal(found[clear], expected[clear])
    assert clear.mean() > 0.8
