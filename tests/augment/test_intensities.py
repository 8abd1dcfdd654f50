"""Intensity steps against their definitions in NumPy and SciPy."""

import numpy as np
import pytest
from helpers import batch_of, convert, noise, npy
from scipy import ndimage, stats

from chunkify import ListedWindows
from chunkify import augment as A

SHAPES = [(301,), (5, 70), (3, 2), (9, 14, 37), (1, 20, 131)]


def contrast(plane, factor):
    mean = np.nanmean(plane)
    return np.clip((plane - mean) * factor + mean, np.nanmin(plane), np.nanmax(plane))


def gamma(plane, power, keep_stats=False):
    low, span = np.nanmin(plane), np.nanmax(plane) - np.nanmin(plane)
    curved = ((plane - low) / span) ** power * span + low
    if not keep_stats:
        return curved
    return (curved - np.nanmean(curved)) * np.nanstd(plane) / np.nanstd(curved) + np.nanmean(plane)


def around_gaps(plane, function):
    valid = ~np.isnan(plane)
    weight = function(valid * 1.0)
    mixed = function(np.where(valid, plane, 0)) / np.maximum(weight, 1e-30)
    return np.where(valid & (weight > 1e-9), mixed, plane)


def blur(plane, sigma, radius, axes=None):
    options = {"mode": "mirror", "radius": radius, "axes": axes}
    return around_gaps(plane, lambda values: ndimage.gaussian_filter(values, sigma, **options))


def low_resolution(plane, factor):
    def down_and_up(values):
        shape = [max(1, round(n * factor)) for n in values.shape]
        picks = [
            ((np.arange(m) + 0.5) * n / m + 1e-9).astype(int)
            for m, n in zip(shape, values.shape, strict=True)
        ]
        zoom = np.divide(values.shape, shape)
        return ndimage.zoom(values[np.ix_(*picks)], zoom, order=1, mode="nearest", grid_mode=True)

    return around_gaps(plane, down_and_up)


CASES = [
    ([A.Gain(1.2, 1.2)], lambda x: x * 1.2),
    ([A.Contrast(0.6, 0.6)], lambda x: contrast(x, 0.6)),
    ([A.Contrast(1.7, 1.7)], lambda x: contrast(x, 1.7)),
    ([A.Gamma(0.7, 0.7)], lambda x: gamma(x, 0.7)),
    ([A.Gamma(3, 3, keep_stats=True)], lambda x: gamma(x, 3, True)),
    ([A.Gamma(1.5, 1.5, invert=True, keep_stats=True)], lambda x: -gamma(-x, 1.5, True)),
    ([A.Blur(0.5, 0.5)], lambda x: blur(x, 0.5, 1)),
    ([A.Blur(2.4, 2.4)], lambda x: blur(x, 2.4, 7)),
    ([A.Blur(1, 1, axes=-1)], lambda x: blur(x, 1, 3, [-1])),
    ([A.LowResolution(0.57, 0.57)], lambda x: low_resolution(x, 0.57)),
    ([A.LowResolution(0.13, 0.13)], lambda x: low_resolution(x, 0.13)),
    ([A.Gamma(2, 2), A.Blur(1, 1), A.Gain(2, 2)], lambda x: 2 * blur(gamma(x, 2), 1, 3)),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("gaps", [False, True], ids=["whole", "padding and nodata"])
def test_each_step_is_its_definition(shape, gaps, read_path):
    rng = np.random.default_rng(0)
    image = (rng.normal(size=(2, *shape)) * 3 + 50).astype("f4")
    if gaps:
        image.reshape(2, -1)[:, 1::5] = np.nan
    store = convert(npy("a.npy", image), patch=shape, channel_axis=0)
    windows = ListedWindows("a", [[0] * len(shape)], np.add(shape, 2 * gaps).tolist())
    padded = np.pad(image, [(0, 0)] + [(0, 2 * gaps)] * len(shape), constant_values=np.nan)
    for steps, function in CASES:
        [found] = batch_of(store, steps, windows=windows, image_fill=-7)["image"]
        expected = np.nan_to_num([function(plane.astype(float)) for plane in padded], nan=-7)
        np.testing.assert_allclose(found, expected, atol=2e-4, err_msg=str(steps))


def test_statistics_hold_for_many_large_values_that_differ_little():
    image = (30_000 + np.random.default_rng(0).normal(size=(700, 700))).astype("f4")
    store = convert(npy("a.npy", image), patch=700)
    [[found]] = batch_of(store, [A.Gamma(2, 2, keep_stats=True)], 1)["image"]
    np.testing.assert_allclose(found, gamma(image.astype(float), 2, True), atol=0.02)


def test_constant_and_empty_windows_stay_as_they_are():
    image = np.stack([np.full((8, 8), 3.0), np.full((8, 8), np.nan)])
    steps = [
        A.Contrast(2, 2),
        A.Gamma(2, 2, keep_stats=True),
        A.Blur(1, 1),
        A.LowResolution(0.5, 0.5),
    ]
    found = batch_of(convert(npy("a.npy", image), channel_axis=0), steps, 1)["image"]
    np.testing.assert_allclose(found[0], np.nan_to_num(image), atol=1e-5)


def drawn(step, count=4000, **options):
    """What a step makes of two ones, as two images of two channels."""
    ones = npy("a.npy", np.ones((2, 1), "f4"))
    store = convert(image={"a": ones, "b": ones}, patch=(1,), channel_axis=0)
    batch = batch_of(store, [step], count, **options)
    return np.concatenate([batch["a"], batch["b"]], axis=1)[..., 0]


def test_draws_follow_their_laws():
    gains = drawn(A.Gain(0.5, 3, p=0.4))
    assert (gains == gains[:, :1]).all()
    assert np.mean(gains != 1) == pytest.approx(0.4, abs=0.03)
    quartiles = np.percentile(gains[gains != 1], [0, 25, 75, 100])
    np.testing.assert_allclose(quartiles, [0.5, 0.75, 2, 3], atol=0.12)
    offsets = drawn(A.Offset(2, per_channel=True)) - 1
    assert stats.kstest(offsets.ravel(), stats.norm(0, 2).cdf).pvalue > 0.01
    assert np.abs(np.corrcoef(offsets.T) - np.eye(4)).max() < 0.06
    changed = drawn(A.Gain(2, 2, channel_p=0.5, fields="b")) != 1
    assert changed.mean(axis=0) == pytest.approx([0, 0, 0.5, 0.5], abs=0.03)
    assert changed[:, 2:].all(axis=1).mean() == pytest.approx(0.25, abs=0.03)


def test_noise_is_normal_and_independent():
    store = convert(npy("a.npy", np.zeros((2, 45, 45, 45), "f4")), patch=45, channel_axis=0)
    found = batch_of(store, [A.Noise(2)], 40)["image"].reshape(40, 2, -1).astype(float)
    sigmas = found.std(axis=2)
    np.testing.assert_allclose(sigmas[:, 0], sigmas[:, 1], rtol=0.02)
    assert stats.kstest(sigmas[:, 0], stats.uniform(0, 2).cdf).pvalue > 0.01
    unit = (found / sigmas[..., None]).reshape(80, -1)
    assert stats.kstest(unit.ravel(), "norm").pvalue > 0.001
    assert stats.normaltest(unit.ravel()).pvalue > 0.001
    assert np.mean(np.abs(unit) > 4) == pytest.approx(2 * stats.norm.sf(4), rel=0.2)
    # Between samples and channels, and along one at every lag; also of the squares.
    for values in (unit, (unit**2 - 1) / 2**0.5):
        assert np.abs(np.corrcoef(values) - np.eye(80)).max() < 5 / unit.shape[1] ** 0.5
        spectra = np.fft.rfft(values[:3])
        lagged = np.fft.irfft(spectra * spectra[0].conj(), unit.shape[1])[:, 1:] / unit.shape[1]
        assert np.abs(lagged).max() < 6 / unit.shape[1] ** 0.5


def test_labels_and_unnamed_images_are_not_brightened():
    image = npy("i.npy", noise(8, 8))
    label = npy("l.npy", noise(8, 8, high=3))
    store = convert(image={"a": image, "b": image}, label=label)
    batch = batch_of(store, [A.Blur(1, 2, fields="a"), A.Noise(9, fields=["a"])], 1)
    np.testing.assert_array_equal(batch["label"][0, 0], np.load(label))
    np.testing.assert_array_equal(batch["b"][0, 0], np.load(image))
    assert (batch["a"] != batch["b"]).all()
