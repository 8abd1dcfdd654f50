"""Converting series of dates, and updating them."""

import os
import pickle
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas
import pytest
import rasterio
import xarray
from helpers import UTM, cli, convert, files_of, noise, npy, only, shards_of, tiff, volume
from rasterio import Affine
from series import FILES, cloudy_series, write_date

import chunkify
from chunkify import SourceError, Times, UsageError


def all_dates(store, field="image"):
    """The first case's values, as `(channels, dates, *shape)` with NaN for no data."""
    times = Times(len(next(iter(store.values())).times))
    windows = chunkify.GridWindows(size="all")
    options = {"image_fill": np.nan, "normalize": chunkify.Normalize(0, 1)}
    return next(iter(chunkify.Loader(store, windows, times=times, **options)))[field][0]


@pytest.mark.parametrize(
    ("spelling", "meant"),
    [
        ("2023-06-01", "2023-06-01"),
        ("2023_6_1", "2023-06-01"),
        ("2023.06.01", "2023-06-01"),
        ("20230601", "2023-06-01"),
        ("20230601T103015", "2023-06-01T10:30:15"),
        ("2023-06-01T10-30-15Z", "2023-06-01T10:30:15"),
        ("2023-06-01T1030+0200", "2023-06-01T08:30"),
        ("20230601_1030", "2023-06-01T10:30"),
        ("2023-06-01 10", "2023-06-01T10"),
        ("2023060110", "2023-06-01T10"),
        ("2023-06", "2023-06-01"),
        ("202306", "2023-06-01"),
        ("2023", "2023-01-01"),
        ("A2023152", "2023-06-01"),
        ("2023152T103015", "2023-06-01T10:30:15"),
        ("01Jun2023", "2023-06-01"),
        ("1685577600", "2023-06-01"),
        ("007", 7),
    ],
)
def test_the_usual_spellings_of_a_time(spelling, meant):
    npy(f"field_12_{spelling}.npy", noise(8, 8))
    case = only(convert(image="{case}_{time}.npy"))
    assert (case.name, list(case.times)) == ("field_12", [np.datetime64(meant, "s")])


@pytest.mark.parametrize("spelling", ["01-06-2023", "01062023", "June", "2023-02-30", "230601"])
def test_what_is_no_sure_date_is_refused_by_name(spelling):
    npy(f"a/{spelling}.npy", noise(8, 8))
    npy("a/2023-01-01.npy", noise(8, 8))
    with pytest.raises(SourceError, match=f"{spelling}.npy, which is no date"):
        convert(image="{case}/{time}.npy")


def test_a_case_shows_its_dates_and_opens_in_xarray():
    series = cloudy_series()["plot_0"]
    case = convert(**FILES, patch=16)["plot_0"]
    np.testing.assert_array_equal(case.times, series.times)
    assert (case["image"].shape, case["label"].shape) == ((2, 5, 50, 70), (1, 50, 70))
    np.testing.assert_array_equal(case["image"][::-1, 3:0:-2, 4], series.stored[::-1, 3:0:-2, 4])
    np.testing.assert_array_equal(case.read((1, 2), 4)["image"], series.stored[..., 1:5, 2:6])
    np.testing.assert_array_equal(case.dates[1]["image"][...], series.stored[:, 1])
    assert (case["image"].scale, case.dates[1]["image"].offset) == ((0.5, 0.5), (-100, -100))
    with pytest.raises(UsageError, match="differ in offset"):
        _ = case["image"].offset
    group = xarray.open_zarr(Path(case["image"].path).parent, consolidated=False)
    np.testing.assert_array_equal(group["time"], series.times)
    np.testing.assert_array_equal(group["image"].transpose("c", ...), series.stored)
    np.testing.assert_array_equal(
        group["image.valid"].transpose("c", ...), ~np.isnan(series.physical)
    )
    assert (group["x"][0], group["y"][0]) == UTM * (0.5, 0.5)


def test_a_new_date_rewrites_nothing_and_is_put_on_the_cases_grid():
    series = cloudy_series(counts=(3,), offsets=(0,))["plot_0"]
    convert(**FILES, patch=16)
    before = files_of("s.zarr/cases")
    shutil.move("s2", "used")  # The old dates' files need not be there.
    values = noise(2, 40, 70, dtype="u2", seed=9)
    write_date("plot_0", "2022-01-05", values, np.ones((40, 70)), 0, UTM * Affine.translation(3, 0))
    store = convert(**FILES, patch=16)
    assert before.items() <= files_of("s.zarr/cases").items()
    expected = np.full((2, 1, 50, 70), np.nan)
    expected[:, 0, :40, 3:] = values[..., :-3] / 2
    np.testing.assert_array_equal(all_dates(store), np.hstack([expected, series.physical]))
    assert len(shards_of(array="label")) == 1
    assert cli("verify", "s.zarr").exit_code == 0
    pruned = convert(**FILES, patch=16, prune=True)
    np.testing.assert_array_equal(all_dates(pruned), expected)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_a_changed_date_is_replaced_and_a_damaged_one_repaired():
    series = cloudy_series(counts=(4,), offsets=(0,))["plot_0"]
    convert(**FILES, patch=16)
    series.physical[:, 2] = 4
    write_date(
        "plot_0", series.times[2].astype("M8[D]"), np.full((2, 50, 70), 8, "u2"), np.ones((50, 70))
    )
    assert "1 of 4 dates new" in cli("convert", "-o", "s.zarr", *flags(FILES)).output
    for shard in shards_of():
        shard.write_bytes(shard.read_bytes()[5:])
    assert "plot_0 at 2023" in cli("verify", "s.zarr").output
    np.testing.assert_array_equal(
        all_dates(convert(**FILES, patch=16, repair=True)), series.physical
    )


def flags(files):
    return [word for role, pattern in files.items() for word in (f"--{role}", pattern)]


def test_a_bad_date_is_named_and_can_be_left_out():
    days = cloudy_series(counts=(5,))["plot_0"].times.astype("M8[D]")
    os.remove(f"s2/plot_0/{days[0]}/B1.tif")
    os.remove(f"s2/plot_0/{days[1]}/clear.tif")
    Path(f"s2/plot_0/{days[2]}/B0.tif").write_bytes(b"II*\0")
    with pytest.raises(SourceError) as refusal:
        convert(**FILES)
    for words in (f"plot_0 at {days[0]} has", "no image 1", "optional='mask'", f"{days[2]}/B0.tif"):
        assert words in str(refusal.value)
    with pytest.warns(chunkify.ChunkifyWarning, match="Left out"):
        store = convert(**FILES, skip_bad=True, optional="mask")
    np.testing.assert_array_equal(only(store).times, days[[1, 3, 4]])


@pytest.mark.parametrize("parts", [0, 3])
def test_large_dates_take_several_shards(parts, read_path):
    series = cloudy_series(counts=(4,))["plot_0"]
    for part in range(parts):
        convert(**FILES, shards=32, part=(part + 1, parts))
    store = convert(**FILES, shards=32)
    assert len(shards_of()) == 4 * 2 * 3
    np.testing.assert_array_equal(all_dates(store), series.physical)
    shards_of()[7].unlink()
    convert(**FILES, shards=32, repair=True)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def weather(count, seed=0, start="2020-01-01"):
    coords = {
        "time": pandas.date_range(start, periods=count, freq="6h"),
        "lat": np.arange(12.0) + 40.25,
        "lon": np.arange(20.0) + 5.25,
    }
    variables = {
        name: (list(coords), noise(60, 12, 20, dtype="f4", seed=seed + at)[:count])
        for at, name in enumerate(["t2m", "wind"])
    }
    return xarray.Dataset(
        variables | {"height": (["lat", "lon"], noise(12, 20, dtype="f4"))}, coords
    )


@pytest.mark.parametrize("seed", range(12))
def test_an_axis_of_dates_in_any_order_equals_xarray(seed):
    random = np.random.default_rng(seed)
    data = weather(9, seed)
    saved = data.isel(time=random.permutation(9)).transpose(*random.permutation(list(data.dims)))
    saved = saved.rename(time="valid_time") if seed % 2 else saved
    chunks = [int(random.integers(1, n + 1)) for n in saved["t2m"].shape]
    names, options = ["t2m", "wind", "height"], {"array": "t2m,wind,height"}
    if seed % 3 == 0:
        saved.to_netcdf(source := "w.nc", encoding={"t2m": {"chunksizes": chunks}})
    elif seed % 3 == 1:
        saved.to_zarr(source := "w.zarr", consolidated=False, encoding={"t2m": {"chunks": chunks}})
    else:
        source = saved.to_dataarray("band")
        options = {}
    store = convert(image=source, time_axis="time", patch=(8, 8), **options)
    np.testing.assert_array_equal(only(store).times, data["time"])
    expected = data[names].to_dataarray().transpose("variable", "time", "lat", "lon")
    np.testing.assert_array_equal(all_dates(store), expected[:, :, ::-1])
    assert only(store).crs == "EPSG:4326"


def test_a_growing_file_and_a_further_one_add_only_their_new_dates():
    options = {"image": {"image": "w*.nc", "height": "w1.nc"}, "time_axis": "time", "patch": (8, 8)}
    options["array"] = {"image": "t2m", "height": "height"}
    weather(5).to_netcdf("w1.nc")
    weather(2, start="2021-01-01").to_netcdf("w2.nc")
    assert only(convert(**options))["height"].shape == (1, 12, 20)
    before = files_of("s.zarr/cases")
    grown = weather(8)
    grown["t2m"][1] += 1
    grown.to_netcdf("w1.nc")
    store = convert(**options)
    assert before.items() <= files_of("s.zarr/cases").items()
    assert len(shards_of(array="height")) == 1
    newest = xarray.open_zarr(Path(only(store).dates[1]["image"].path).parent, consolidated=False)
    np.testing.assert_array_equal(newest["time"], grown["time"][[1, 5, 6, 7]])
    np.testing.assert_array_equal(all_dates(store)[0, :8], grown["t2m"][:, ::-1])


@pytest.mark.parametrize("calendar", ["noleap", "360_day"])
def test_a_models_calendar_keeps_its_order(calendar):
    days = xarray.date_range("2020-02-26", periods=8, calendar=calendar, use_cftime=True)
    data = weather(8).assign_coords(time=days)
    data.to_netcdf("w.nc")
    store = convert("w.nc", array="t2m", time_axis="time")
    assert only(store).times[0].astype("M8[D]") == np.datetime64(
        "2020-02-25" if "360" in calendar else "2020-02-26"
    )
    np.testing.assert_array_equal(all_dates(store)[0], data["t2m"][:, ::-1])


def test_the_phases_of_a_heart_share_a_label():
    beating = noise(5, 6, 10, 12)
    nibabel.save(nibabel.Nifti1Image(beating.T, np.diag([-1, -1, 2, 1])), "cine.nii.gz")
    volume("mask.nii.gz", (beating[0] > 500).astype("u1"), spacing=(1, 1, 2), origin=(0, 0, 0))
    store = convert(image="cine.nii.gz", label="mask.nii.gz", time_axis="time", patch=4)
    np.testing.assert_array_equal(all_dates(store)[0], beating)
    np.testing.assert_array_equal(all_dates(store, "label")[0], beating[0] > 500)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    for phase, values in enumerate(beating):
        volume(f"heart/patient_7_frame{phase + 8}.nrrd", values)
    store = convert(image="heart/{case}_frame{time}.nrrd", output="t.zarr", patch=4)
    assert store["patient_7"].times.astype(int).tolist() == [8, 9, 10, 11, 12]
    np.testing.assert_array_equal(all_dates(store)[0], beating)


def test_bands_cases_and_slices_go_with_dates():
    values = noise(3, 4, 8, 8)

    def name_bands(file):
        file.descriptions = ["2021-03", "2021-01", "2021-02", "2020-12"]

    store = convert(tiff("ndvi.tif", values[0], edit=name_bands), time_axis="band")
    np.testing.assert_array_equal(all_dates(store)[0], values[0, [3, 1, 2, 0]])
    store = convert(npy("all.npy", values), "t.zarr", case_axis=0, time_axis=1, patch=(8, 8))
    np.testing.assert_array_equal(store["all/2"]["image"][0], values[2])
    for time, z in np.ndindex(3, 4):
        npy(f"cells/t{time}_z{z}.npy", values[time, z])
    store = convert(image="cells/t{time}_z{z}.npy", output="u.zarr")
    np.testing.assert_array_equal(all_dates(store)[0], values)


def test_what_cannot_have_dates_is_refused():
    cloudy_series(counts=(2,))
    weather(3).to_netcdf("w.nc")
    for words, options in {
        "all dates share a label": {"image": FILES["image"], "label": FILES["mask"]},
        "no image has": {"image": FILES["label"], "mask": FILES["mask"]},
        "crop='nonzero'": FILES | {"crop": "nonzero"},
        "no axis 'step'": {"image": "w.nc", "array": "t2m", "time_axis": "step"},
    }.items():
        with pytest.raises(UsageError, match=words):
            convert(**options)
    convert(image=FILES["label"])
    with pytest.raises(UsageError, match="image has no dates in"):
        convert(image=FILES["image"])


def test_one_case_takes_plain_keypoints_and_its_dates_count_as_one():
    for day in ("2020-01-01", "2020-02-01"):
        npy(f"days/a/{day}.npy", noise(8, 8))
    Path("points.csv").write_text("x,y\n1,2\n")
    pattern = "days/{case}/{time}.npy"
    store = convert(image=pattern, keypoints="points.csv", keypoint_coords="xy")
    assert only(store).keypoints.tolist() == [[2, 1]]
    Path("days/b").mkdir()
    Path("days/b/2020-01-01.npy").write_text("damaged")
    with pytest.raises(SourceError, match="converted: 1 case"):
        convert(image=pattern, output="t.zarr")


def test_a_field_with_dates_can_be_pickled():
    cloudy_series(counts=(3, 2))
    case = convert(**FILES)["plot_1"]
    for field in (case["image"], case.dates[1]["image"]):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(field))[...], field[...])


def test_an_export_without_dates_refuses_a_time_in_its_folder():
    cloudy_series(counts=(2,))
    with pytest.raises(UsageError, match="{time}"):
        chunkify.export(convert(**FILES), "out/{time}/{case}.npy", field="label")


def scene(day, values, column=0, pixel=1, folder="days", **options):
    place = UTM * Affine.translation(column, 0) * Affine.scale(pixel)
    return tiff(f"{folder}/{day}.tif", values, place, **options)


def test_a_new_cases_grid_holds_all_its_dates_and_so_does_its_prediction():
    full = noise(16, 40, dtype="f4")
    for day, (start, stop) in {1: (0, 6), 2: (0, 30), 3: (25, 40)}.items():
        scene(f"2023010{day}", full[:, start:stop], start)
    tiff("label.tif", np.ones((16, 30), "u1"))
    tiff("dem.tif", full[:, :30])
    store = convert(image=["days/{time}.tif", "dem=dem.tif"], label="label.tif")
    expected = np.full((1, 3, 16, 40), np.nan)
    expected[0, 0, :, :6] = full[:, :6]
    expected[0, 1, :, :30] = full[:, :30]
    expected[0, 2, :, 25:] = full[:, 25:]
    np.testing.assert_array_equal(all_dates(store), expected)
    options = {"times": Times(3), "fields": "image", "quiet": True}
    found = chunkify.predict(lambda x: x.max(axis=2), store, "p.zarr", **options)
    chunkify.export(found, "p.tif")
    with rasterio.open("p.tif") as file:
        np.testing.assert_allclose(file.read(1), full, 1e-5)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


@pytest.mark.parametrize(
    ("later", "words", "cure", "shape"),
    [
        ((8, 16, 4), "50% of", {}, (8, 16)),
        ((32, 32, 1), "is finer", {"spacing": 10, "interpolation": "linear"}, (32, 32)),
    ],
)
def test_a_later_date_that_would_lose_area_or_detail_is_refused(later, words, cure, shape):
    scene("20230101", noise(8, 8), pixel=4)
    convert(image="days/{time}.tif")
    scene("20230102", noise(*later[:2]), pixel=later[2])
    with pytest.raises(SourceError, match=words):
        convert(image="days/{time}.tif")
    assert only(convert(image="days/{time}.tif", accept="date-grids")).shape == (8, 8)
    assert only(convert(image="days/{time}.tif", overwrite=True, **cure)).shape == shape


def test_files_whose_axes_share_a_time_are_never_stacked_as_slices():
    for year in (2021, 2022):
        scene(year, noise(12, 8, 8))
    with pytest.raises(SourceError, match="both have the time 0"):
        convert(image="days/{time}.tif", time_axis="band")
    assert len(convert(image="days/{case}.tif", time_axis="band")) == 2


def test_a_mask_named_by_its_day_serves_a_scene_named_with_a_clock():
    scene("20230101T101031", noise(8, 8))
    scene("20230101", np.eye(8, dtype="u1") * 9, folder="masks")
    files = {"image": "days/{time}.tif", "mask": "masks/{time}.tif", "optional": "mask"}
    np.testing.assert_array_equal(np.isnan(all_dates(convert(**files, invalid=9)))[0, 0], np.eye(8))
    os.rename("masks/20230101.tif", "masks/20230102.tif")
    with pytest.raises(SourceError, match="No file of mask has the time of an image"):
        convert(**files, output="t.zarr", invalid=9)


def test_a_mask_may_become_optional_in_an_update():
    days = cloudy_series(counts=(3,))["plot_0"].times.astype("M8[D]")
    shutil.move(f"s2/plot_0/{days[2]}", "later")
    convert(**FILES)
    os.remove("later/clear.tif")
    shutil.move("later", f"s2/plot_0/{days[2]}")
    convert(**FILES, optional="mask")
    assert len(only(convert(**FILES)).times) == 3


def levels_by_year(year, levels, name="q"):
    times = pandas.date_range(f"{year}-01-01", periods=2)
    coords = {"time": times, "level": levels, "lat": [3.0, 2, 1], "lon": [5.0, 6, 7]}
    values = np.ones((2, len(levels), 3, 3), "f4") * np.reshape(levels, (-1, 1, 1))
    xarray.Dataset({name: (list(coords), values)}, coords).to_netcdf(f"{year}.nc")


def test_levels_and_variables_are_matched_by_name_from_file_to_file():
    levels_by_year(2020, [500, 700, 850])
    levels_by_year(2021, [850, 700, 500])
    store = convert(image="*.nc", time_axis="time", patch=(3, 3))
    assert all_dates(store)[..., 0, 0].tolist() == [[500] * 4, [700] * 4, [850] * 4]
    levels_by_year(2021, [500, 700, 925])
    with pytest.raises(SourceError, match="level925"):
        convert(image="*.nc", output="t.zarr", time_axis="time", patch=(3, 3))
    levels_by_year(2021, [500, 700, 850], "wind")
    with pytest.raises(SourceError, match="not one series"):
        convert(image="*.nc", output="t.zarr", time_axis="time", patch=(3, 3))


@pytest.mark.parametrize(
    ("numbers", "units", "times"),
    [
        ([2002, 2001], {}, np.array(["2001", "2002"], "M8[s]")),
        ([20200102, 20200101], {}, np.array(["2020-01-01", "2020-01-02"], "M8[s]")),
        ([2000, 1900], {"units": "ms"}, np.array([1900, 2000], "M8[s]")),
        ([1.5, 0.5], {}, np.array([0, 1], "M8[s]")),
    ],
)
def test_a_time_coordinate_of_plain_numbers(numbers, units, times):
    values = noise(2, 4, 4, dtype="f4")
    array = xarray.DataArray(values, {"time": ("time", numbers, units)}, ("time", "y", "x"))
    store = convert(array, time_axis="time", patch=(4, 4))
    np.testing.assert_array_equal(only(store).times, times)
    np.testing.assert_array_equal(all_dates(store)[0], values[::-1])


def temperatures(year, unit, value):
    values = np.full((1, 8, 8), value, "f4")
    variables = {"t2m": (("time", "y", "x"), values, {"units": unit})}
    xarray.Dataset(variables, {"time": pandas.to_datetime([f"{year}-01-01"])}).to_netcdf(
        f"{year}.nc"
    )


@pytest.mark.parametrize("is_update", [False, True])
@pytest.mark.parametrize("pattern", ["*.nc", "{time}.nc", "{case}.nc"])
def test_files_in_different_units_are_refused(pattern, is_update):
    options = {"image": pattern, "time_axis": "time", "patch": (4, 4)}
    temperatures(2019, "K", 289)
    temperatures(2020, "K", 290)
    if is_update:
        convert(**options)
    temperatures(2021, "degC", 17)
    with pytest.raises(
        SourceError, match=r"2021\.nc gives .* in 'degC', and the other files in 'K'"
    ):
        convert(**options)
    temperatures(2021, "K", 291)
    store = convert(**options)
    dates = [date for case in store.values() for date in case.dates]
    assert [date["image"][...].max() for date in dates] == [289, 290, 291]


def test_a_series_of_one_file_keeps_its_name_as_it_grows():
    options = {"image": "*.nc", "time_axis": "time", "patch": (4, 4)}
    for year in (2020, 2021, 2019):
        temperatures(year, "K", year)
        store = convert(**options)
    assert list(store) == ["2020"]
    assert all_dates(store)[0, :, 0, 0].tolist() == [2019, 2020, 2021]


def test_two_spellings_of_a_unit_are_accepted_once():
    options = {"image": "*.nc", "time_axis": "time", "patch": (4, 4)}
    temperatures(2020, "K", 290)
    temperatures(2021, "kelvin", 291)
    convert(**options, accept="mixed-units")
    temperatures(2022, "K", 292)
    assert all_dates(convert(**options))[0, :, 0, 0].tolist() == [290, 291, 292]


def test_a_label_beside_the_frames_is_no_frame():
    for name in ("p_frame01", "p_frame12", "p_frame01_gt"):
        volume(f"{name}.nii.gz", np.ones((4, 8, 8), "u1"))
    store = convert(image="{case}_frame{time}.nii.gz", label="{case}_frame01_gt.nii.gz")
    assert only(store).times.astype(int).tolist() == [1, 12]
