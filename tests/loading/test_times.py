"""Samples with dates, against NumPy."""

import itertools
import pickle

import numpy as np
import pytest
import rasterio
import warping
from helpers import cli, convert, noise, tiff, window
from series import FILES, cloudy_series

import chunkify
from chunkify import Times
from chunkify import augment as A

PICKS = "random", "clearest", "even", "consecutive"


def samples(store, times, windows=None, **options):
    windows = windows or chunkify.RandomWindows(24, size=(12, 20), seed=1)
    for batch in chunkify.Loader(store, windows, 5, times=times, valid=True, **options):
        for row in range(len(batch["case"])):
            yield {key: values[row] for key, values in batch.items()}


def places_of(sample, series):
    times = sample["time"][sample["time_mask"]]
    places = np.searchsorted(series.times.astype(int), times)
    np.testing.assert_array_equal(series.times[places].astype(int), times)
    return places


def expected_window(sample, series, size=(12, 20)):
    """All the dates, as `(bands, dates, *size)`."""
    return np.stack([window(band, sample["start"], size, np.nan) for band in series.physical])


@pytest.mark.parametrize(("pick", "count"), list(itertools.product(PICKS, (1, 4))))
def test_each_date_has_its_own_values_mask_and_offset(pick, count, read_path):
    truth = cloudy_series()
    is_last = count == 4 and pick in ("even", "random")
    store = convert(**FILES, patch=16)
    for sample in samples(store, Times(count, pick), image_fill=-7, channels_last=is_last):
        series = truth[sample["case"]]
        places = places_of(sample, series)
        assert sample["time_mask"].tolist() == [at < len(series.times) for at in range(count)]
        assert (np.diff(places) > 0).all()
        expected = np.full((2, count, 12, 20), np.nan)
        expected[:, : len(places)] = expected_window(sample, series)[:, places]
        image, valid, label = (
            np.moveaxis(sample[key], -1, 0) if is_last else sample[key]
            for key in ("image", "valid", "label")
        )
        np.testing.assert_array_equal(image, np.nan_to_num(expected, nan=-7))
        np.testing.assert_array_equal(valid, ~np.isnan(expected[:1]))
        np.testing.assert_array_equal(label, window(series.label[None], sample["start"], (12, 20)))
        if pick == "consecutive":
            assert (np.diff(places) == 1).all()
        if pick == "even" and len(series.times) == 9:
            assert places.tolist() == ([4] if count == 1 else [0, 3, 5, 8])


def test_the_clearest_dates_come_from_the_maps_alone(monkeypatch):
    truth = cloudy_series(counts=(12,), shape=(64, 96), offsets=(0,))
    store = convert(**FILES, patch=32)
    monkeypatch.setattr("chunkify.sampling.date_validity.count_valid", None)
    for sample in samples(store, Times(6, "clearest"), chunkify.GridWindows()):
        clouds = np.isnan(expected_window(sample, truth["plot_0"], (32, 32))[0]).sum(axis=(1, 2))
        assert sorted(clouds[places_of(sample, truth["plot_0"])]) == sorted(clouds)[:6]


def test_random_dates_are_equally_likely():
    truth = cloudy_series(counts=(6,), shape=(16, 24))
    windows = chunkify.RandomWindows(3000, size=1, seed=0)
    [batch] = chunkify.Loader(convert(**FILES), windows, 3000, times=Times(2))
    _, counts = np.unique(batch["time"], axis=0, return_counts=True)
    assert len(counts) == 15
    assert 150 < counts.min() < counts.max() < 250
    assert set(batch["time"].flat) == set(truth["plot_0"].times.astype(int))


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize("share", [0.7, 1.0])
def test_min_valid_holds_on_each_date(pick, share):
    truth = cloudy_series()
    store = convert(**FILES, patch=16)
    times = Times(3, pick)
    drawn = chunkify.RandomWindows(60, size=(12, 20), min_valid=share, seed=0)
    grid = chunkify.GridWindows(size=(12, 20), min_valid=share)
    for sample in itertools.chain(samples(store, times, drawn), samples(store, times, grid)):
        assert sample["time_mask"].sum() == min(3, len(truth[sample["case"]].times))
        assert sample["valid"][0, sample["time_mask"]].mean(axis=(1, 2)).min() >= share
    if pick == "random":  # No window that could have such dates is left out.
        usable = 0
        for sample in samples(store, times, chunkify.GridWindows(size=(12, 20))):
            shares = (~np.isnan(expected_window(sample, truth[sample["case"]])[0])).mean(
                axis=(1, 2)
            )
            usable += (shares >= share).sum() >= min(3, len(shares))
        assert len(list(samples(store, times, grid))) == usable


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    "steps", [[A.Flip(), A.Rot90()], [A.Rotate(40), A.Zoom(0.7, 1.4)], [A.Zoom(0.6, 1.5)]]
)
def test_all_dates_share_one_warp(steps, is_last, read_path):
    truth = cloudy_series()
    store = convert(**FILES, patch=16)
    windows = chunkify.RandomWindows(12, size=14, seed=2)
    options = {"augment": steps, "image_fill": -7, "channels_last": is_last}
    for sample in samples(store, Times(3), windows, **options):
        series = truth[sample["case"]]
        where = warping.places(sample["matrix"], (14, 14))
        image, valid = (
            np.moveaxis(sample[k], -1, 0) if is_last else sample[k] for k in ("image", "valid")
        )
        clear = warping.is_clear(where)
        for at, place in enumerate(places_of(sample, series)):
            for band in range(2):
                expected = warping.linear(series.physical[band, place], where, -7)
                np.testing.assert_allclose(image[band, at][clear], expected[clear], atol=0.05)
            np.testing.assert_array_equal(valid[0, at][clear], expected[clear] != -7)
        assert (image[:, ~sample["time_mask"]] == -7).all()
        assert not valid[:, ~sample["time_mask"]].any()


def test_a_band_gets_one_gain_at_all_dates_and_noise_of_its_own():
    cloudy_series(counts=(4,), offsets=(0,))
    store = convert(**FILES, patch=16)
    times = Times(4)
    plain, brighter, noisy = (
        next(samples(store, times, augment=steps, image_fill=np.nan))["image"]
        for steps in (None, [A.Gain(0.5, 2, per_channel=True)], [A.Noise(5)])
    )
    gains = (brighter / plain).reshape(2, -1)
    np.testing.assert_allclose(np.nanmin(gains, axis=1), np.nanmax(gains, axis=1), rtol=1e-5)
    assert abs(np.nanmean(gains[0]) - np.nanmean(gains[1])) > 1e-3
    added = (noisy - plain)[0]
    assert abs(np.corrcoef(added[0].ravel(), added[3].ravel())[0, 1]) < 0.3


def test_statistics_are_by_band_over_the_valid_voxels_of_all_dates():
    truth = cloudy_series()
    store = convert(**FILES, patch=16)
    values = np.hstack([series.physical.reshape(2, -1) for series in truth.values()])
    mean, std = np.nanmean(values, axis=1), np.nanstd(values, axis=1)
    fitted = chunkify.Normalize.fit(store)
    np.testing.assert_allclose([fitted.mean, fitted.std], [mean, std])
    np.testing.assert_allclose(chunkify.Normalize.fit(store, nonzero=True).mean, mean)
    np.testing.assert_allclose(chunkify.Normalize.fit(store, "ct").mean, mean, rtol=0.02)
    limits = chunkify.Normalize.fit(store, "percentile").clip
    np.testing.assert_allclose(limits, np.nanpercentile(values, (2, 98), axis=1), atol=3)
    for method in ("zscore", "case"):
        for sample in samples(store, Times(2), normalize=method, image_fill=np.nan):
            series = truth[sample["case"]]
            if method == "case":
                mean, std = (f(series.physical, axis=(1, 2, 3)) for f in (np.nanmean, np.nanstd))
            expected = expected_window(sample, series)[:, places_of(sample, series)]
            expected = ((expected.T - mean) / std).T
            np.testing.assert_allclose(sample["image"], expected, atol=1e-5)
    with pytest.raises(chunkify.UsageError, match="dates differ in scale or offset"):
        next(samples(store, Times(2), dtype="int32"))


def test_a_forecast_has_its_target_some_dates_after_the_last():
    values = noise(30, 16, 16)
    store = convert(image=values, target=values, time_axis=0, patch=(8, 8))
    times = Times(3, "consecutive", lead=6, between=(2, 20))
    [batch] = chunkify.Loader(store, chunkify.RandomWindows(200, size=16), 200, times=times)
    np.testing.assert_array_equal(batch["image"][:, 0], values[batch["time"]])
    np.testing.assert_array_equal(batch["target"][:, 0], values[batch["time"][:, -1] + 6])
    np.testing.assert_array_equal(batch["target_time"], batch["time"][:, -1] + 6)
    assert (batch["time"].min(), batch["target_time"].max()) == (2, 19)
    [batch] = chunkify.Loader(store, chunkify.RandomWindows(2, size=16), 2, times=Times(3))
    np.testing.assert_array_equal(batch["target"], batch["image"])
    with pytest.raises(chunkify.UsageError, match="needs 31 dates"):
        chunkify.Loader(store, chunkify.GridWindows(), times=Times(1, lead=30))


def test_seeds_ranks_and_resuming_give_the_same_dates():
    cloudy_series()
    store = convert(**FILES, patch=16)
    windows = chunkify.RandomWindows(24)

    def loader(times=None, **options):
        return chunkify.Loader(store, windows, 2, seed=3, times=times or Times(3), **options)

    def drawn(batches):
        return [row for b in batches for row in np.hstack([b["start"], b["time"]]).tolist()]

    whole = drawn(loader(threads=1))
    assert drawn(pickle.loads(pickle.dumps(loader(threads=2)))) == whole
    assert drawn(loader(rank=1, world_size=2)) == whole[1::2]
    first = loader()
    rest = loader()
    list(itertools.islice(first, 5))
    rest.load_state_dict(first.state_dict())
    assert drawn(rest) == whole[10:]
    assert drawn(rest) != whole
    with pytest.raises(chunkify.UsageError, match="another loader"):
        loader(Times(2)).load_state_dict(first.state_dict())
    fixed = chunkify.Loader(store, chunkify.RandomWindows(8, fixed=True), times=Times(2))
    assert drawn(fixed) == drawn(fixed)


def test_torch_gets_dates_too():
    torch = pytest.importorskip("torch")
    from chunkify.torch import PatchDataset, PatchLoader

    cloudy_series()
    store = convert(**FILES, patch=16)
    windows = chunkify.RandomWindows(4, seed=0)
    [batch] = PatchLoader(store, windows, 4, times=Times(3))
    sample = PatchDataset(store, windows, times=Times(3))[2]
    assert (batch["image"].shape, batch["time"].dtype) == ((4, 2, 3, 16, 16), torch.int64)
    assert torch.equal(sample["image"], batch["image"][2])


def test_a_loader_says_what_to_give():
    cloudy_series()
    store = convert(**FILES, patch=16)
    with pytest.raises(chunkify.UsageError, match=r"up to 9 a case.*times=chunkify.Times\(2\)"):
        chunkify.Loader(store, chunkify.GridWindows())
    assert "label" in next(iter(chunkify.Loader(store, chunkify.GridWindows(), fields="label")))
    with pytest.raises(chunkify.UsageError, match="has no dates"):
        chunkify.Loader(convert(noise(8, 8), "t.zarr"), chunkify.GridWindows(), times=Times(1))
    ranges = [{"between": ends} for ends in ("June", "12", (None, ""), (10**30, None))]
    for wrong in ({"count": 0}, {"pick": "best"}, {"lead": -1}, *ranges):
        with pytest.raises(chunkify.UsageError, match=next(iter(wrong))):
            Times(**{"count": 1} | wrong)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_setup_takes_its_dates_to_the_prediction(is_last):
    truth = cloudy_series(counts=(5, 3))
    heights = {case: noise(50, 70, dtype="f4") for case in truth}
    for case, height in heights.items():
        with rasterio.open(f"labels/{case}.tif") as file:
            tiff(f"dem/{case}.tif", height, file.transform)
    images = {"image": FILES["image"], "height": "dem/{case}.tif"}
    store = convert(**FILES | {"image": images}, patch=16)
    loader = chunkify.Loader(
        store, chunkify.RandomWindows(4), times=Times(3), channels_last=is_last
    )
    loader.setup.save("setup.json")
    assert chunkify.Setup.load("setup.json").loader_options(store)["times"] == Times(3)
    new = convert(image=images, mask=FILES["mask"], output="new.zarr", like="setup.json")
    found = chunkify.predict(lambda x: x.sum(axis=2 - is_last), new, "p.zarr", setup="setup.json")
    for case, places in {"plot_0": [0, 2, 4], "plot_1": [0, 1, 2]}.items():
        expected = [*np.nansum(truth[case].physical[:, places], axis=1), 3 * heights[case]]
        np.testing.assert_allclose(found[case]["prediction"][...], expected, rtol=1e-3, atol=0.5)
    flat = convert(
        image={"image": "dem/{case}.tif", "height": "dem/{case}.tif"}, output="flat.zarr"
    )
    with pytest.raises(chunkify.UsageError, match="not prepared as the setup says"):
        chunkify.predict(lambda x: x, flat, "q.zarr", setup="setup.json")


def test_a_forecast_starts_from_the_latest_dates_and_is_scored_before_them():
    values = noise(12, 16, 16, high=200)
    store = convert(image=values, target=values, time_axis=0, patch=(8, 8))
    times = Times(2, "consecutive", lead=3)
    setup = chunkify.Loader(store, chunkify.RandomWindows(1), times=times).setup
    found = chunkify.predict(lambda x: x[:, :, -1], store, "p.zarr", setup=setup)
    np.testing.assert_allclose(found["case"]["prediction"][0], values[-1], atol=1e-3)
    [case] = chunkify.predictions(lambda x: x[:, :, -1], store, setup=setup)
    np.testing.assert_allclose(case["prediction"][0], values[-4], atol=1e-3)
    np.testing.assert_array_equal(case["target"][0], values[-1])


def test_a_pixel_without_data_on_any_date_gets_no_prediction():
    values = noise(3, 16, 16, dtype="f4")
    values[:, :4] = values[0, 4:8] = np.nan
    store = convert(image=values, time_axis=0, patch=(8, 8))
    found = chunkify.predict(lambda x: x.mean(axis=2), store, "p.zarr", times=Times(3))
    [batch] = chunkify.Loader(found, chunkify.GridWindows(size="all"), image_fill=np.nan)
    np.testing.assert_array_equal(np.isnan(batch["prediction"][0, 0]), np.isnan(values[1]))


def test_the_commands_know_about_dates():
    truth = cloudy_series()
    convert(**FILES, patch=16)
    first = min(series.times[0] for series in truth.values()).astype("M8[D]")
    assert f"{first} to " in cli("info", "s.zarr").output
    assert "a case 2 to 9, median 5" in cli("info", "s.zarr").output
    for command in (
        ["preview", "--scene"],
        ["bench", "--seconds", "0.05"],
        ["verify", "--sources"],
    ):
        assert cli(command[0], "s.zarr", *command[1:]).exit_code == 0
    assert "Put {time} in" in cli("export", "s.zarr", "-o", "out/{case}.tif").output
    paths = chunkify.export("s.zarr", "out/{case}_{time}.tif", case="plot_1")
    assert [path.name for path in paths] == [
        f"plot_1_{t.astype('M8[D]')}.tif" for t in truth["plot_1"].times
    ]


def daily(values, **options):
    for day, value in enumerate(values, 1):
        tiff(f"days/2023010{day}.tif", noise(16, 16, dtype="f4", high=9) + value)
    return convert(image="days/{time}.tif", **options)


@pytest.mark.parametrize("end", ["2023-01-03", "20230103", 20230103, "2023003", 1672704000])
def test_between_takes_a_date_as_the_files_names_spell_it(end):
    times = Times(4, between=(None, end))
    [batch] = chunkify.Loader(daily([0] * 4), chunkify.RandomWindows(1), times=times)
    assert batch["time_mask"].tolist() == [[True, True, False, False]]


def test_between_refuses_a_counter_for_dates():
    with pytest.raises(chunkify.UsageError, match="Give dates as text"):
        chunkify.Loader(daily([0]), chunkify.GridWindows(), times=Times(1, between=(2023, None)))


@pytest.mark.parametrize("method", ["zscore", "percentile"])
def test_held_out_dates_never_enter_the_statistics(method):
    alone = chunkify.Normalize.fit(daily([0, 5], output="early.zarr"), method)
    store = daily([0, 5, 1000, 2000])

    def loader(between, normalize):
        times = Times(1, between=between)
        return chunkify.Loader(store, chunkify.GridWindows(), times=times, normalize=normalize)

    fitted = loader((None, "2023-01-03"), method).normalize
    np.testing.assert_allclose([fitted.mean, fitted.std], [alone.mean, alone.std])
    with pytest.raises(chunkify.UsageError, match="train_loader.normalize"):
        loader(("2023-01-03", None), method)
    assert loader(("2023-01-03", None), fitted).normalize == fitted
    assert chunkify.Normalize.fit(store, method, between=("2023-01-04", None)).mean > 2000


def test_dates_are_not_judged_by_a_sensor_that_is_left_out():
    tiff("radar/20230109.tif", noise(16, 16))
    daily([0, 0], output="first.zarr")
    images = ["days/{time}.tif", "radar=radar/{time}.tif"]
    store = convert(image=images, optional=["image", "radar"])
    with pytest.raises(chunkify.UsageError, match="store of its own"):
        chunkify.Loader(store, chunkify.GridWindows(), times=Times(2, "clearest"), fields="image")
