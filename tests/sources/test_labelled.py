"""NetCDF, xarray's Zarr and xarray's arrays: coordinates and missing values, beside netCDF4."""

import os

import netCDF4
import numpy as np
import pyproj
import pytest
import rasterio
import rioxarray
import xarray
from helpers import UTM, centres, cli, convert, noise, npy, only, tiff, whole_batch

from chunkify import SourceError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

FRAMES = {
    "degrees": (("lat", "lon"), (40, 10), 0.25, {"units": "degrees_north"}, {"units": "degrees_E"}),
    "standard names": (
        ("j", "i"),
        (-3.3, 350.1),
        0.1,
        {"standard_name": "latitude"},
        {"standard_name": "longitude"},
    ),
    "UTM": (("north", "east"), (4e6, 5e5), 30, {"axis": "Y"}, {"axis": "X"}),
}


def saved(array, form):
    dataset = array.to_dataset(name="v")
    if form == "memory":
        return {"a": array}
    if form.startswith("zarr"):
        dataset.to_zarr("a.zarr", zarr_format=int(form[-1]), consolidated=form == "zarr2")
        return "a.zarr"
    dataset.to_netcdf("a.nc", format=form)
    return "a.nc"


def shuffled(array, random):
    """The same values at the same coordinates, with the axes in any order and direction."""
    steps = {name: slice(None, None, random.choice([1, -1])) for name in array.dims[1:]}
    return array.isel(steps).transpose(*random.permutation(array.dims))


FORMS = ["NETCDF4", "NETCDF3_CLASSIC", "zarr2", "zarr3", "memory"]


@pytest.mark.parametrize("seed", range(30))
def test_each_value_of_a_map_lands_at_its_coordinates(seed):
    random = np.random.default_rng(seed)
    frame = list(FRAMES)[seed % 3]
    (rows, columns), (south, west), step, of_rows, of_columns = FRAMES[frame]
    height, width = random.integers(5, 40, 2)
    kind = random.choice(["f4", "f8"])
    array = xarray.DataArray(
        noise(2, height, width, seed=seed),
        {
            rows: (rows, (south + step * np.arange(height)).astype(kind), of_rows),
            columns: (columns, (west + step * np.arange(width)).astype(kind), of_columns),
        },
        ("time", rows, columns),
    )
    given = shuffled(array, random)
    if frame == "UTM":
        given = given.assign_coords(crs=((), 0, pyproj.CRS(32633).to_cf()))
        given.encoding["grid_mapping"] = "crs"
    given.encoding |= {"chunks": (2, 4, 3), "chunksizes": (2, 2, 2)} if seed % 2 else {}
    by_case = {"case_axis": given.dims.index("time")} if seed % 4 == 0 else {}
    store = convert(saved(given, FORMS[seed % 5]), patch=(4, 4), shards=8, **by_case)
    case = next(iter(store.values()))
    assert case.crs.to_epsg() == (32633 if frame == "UTM" else 4326)
    assert case.transform.a > 0 > case.transform.e
    x, y = centres(case)
    expected = array.sel({rows: y[:, 0], columns: x[0]}, method="nearest", tolerance=step / 100)
    np.testing.assert_array_equal(
        np.concatenate([c["image"][...] for c in store.values()]), expected
    )


@pytest.mark.parametrize("seed", range(10))
def test_each_value_of_a_volume_lands_at_its_coordinates(seed):
    sizes = dict(zip("zyx", (6, 7, 9), strict=True))
    coords = {n: (n, 5 + 0.5 * np.arange(size), {"units": "um"}) for n, size in sizes.items()}
    array = xarray.DataArray(noise(2, 6, 7, 9), coords, ("channel", *"zyx"))
    case = only(convert(saved(shuffled(array, np.random.default_rng(seed)), FORMS[seed % 5])))
    np.testing.assert_array_equal(case["image"][...], array)
    np.testing.assert_allclose(case.affine[:3] @ [1, 2, 3, 1], [6.5e-3, 6e-3, 5.5e-3])


def write(values, kind="NETCDF4", fill=None, dims="yx", **attributes):
    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        for name, size in zip(dims, values.shape, strict=True):
            file.createDimension(name, size)
        variable = file.createVariable("v", values.dtype, tuple(dims), fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable[:] = values
        variable.setncatts(attributes)
    return "a.nc"


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {}),
        ("i2", {"fill": -5, "missing_value": np.int16([7, 100])}),
        ("i2", {"fill": -5, "valid_range": np.int16([0, 50]), "scale_factor": 0.5}),
        ("i2", {"valid_min": np.int16(0), "add_offset": 3.0}),
        ("i2", {"fill": -1, "_Unsigned": "true"}),
        ("i1", {"fill": -1, "_Unsigned": "true", "valid_range": np.int8([0, -6])}),
        ("i1", {"valid_max": np.int8(50), "fill": False}),
        ("f4", {"missing_value": np.float32(7)}),
        ("f4", {"fill": np.nan, "valid_max": np.float32(50)}),
    ],
    ids=str,
)
def test_values_and_gaps_are_those_of_netcdf4(dtype, attributes, kind):
    never_written = netCDF4.default_fillvals[dtype] if dtype != "i1" else 3
    write(
        np.resize(np.array([-5, -1, 0, 7, 50, 100, never_written], dtype), (6, 8)),
        kind,
        **attributes,
    )
    with netCDF4.Dataset("a.nc") as file:
        expected = file["v"][:]
    store = convert("a.nc")
    field = only(store)["image"]
    valid = whole_batch(store)["valid"][0, 0]
    np.testing.assert_array_equal(valid, ~np.ma.getmaskarray(expected))
    physical = field[0] * field.scale[0] + field.offset[0]
    np.testing.assert_allclose(physical[valid], expected.compressed())


def test_a_range_in_unpacked_units_applies_to_packed_values():
    write(np.int16([[100, 200, 900, 1000]] * 4), scale_factor=0.1, valid_range=np.float32([15, 95]))
    assert whole_batch(convert("a.nc"))["valid"][0, 0, 0].tolist() == [False, True, True, False]


def test_rows_without_coordinates_stay_in_their_order():
    values = noise(3, 6, 8)
    case = only(convert(write(values, dims="abc"), patch=(4, 4)))
    np.testing.assert_array_equal(case["image"][...], values)
    assert case.crs is None


def test_a_flipped_map_is_not_matched_by_index_without_a_word():
    coords = {"lat": np.arange(6.0) + 40, "lon": np.arange(8.0)}
    xarray.DataArray(noise(6, 8), coords, name="v").to_netcdf("a.nc")
    files = {"image": "a.nc", "label": npy("m.npy", noise(6, 8, dtype="u1", high=3))}
    with pytest.raises(SourceError, match="accept='row-order'"):
        convert(**files)
    np.testing.assert_array_equal(
        only(convert(**files, accept="row-order"))["image"][0], noise(6, 8)[::-1]
    )


@pytest.mark.parametrize("form", ["NETCDF4", "zarr3", "memory"])
@pytest.mark.parametrize(
    "transform", [UTM, UTM * rasterio.Affine.rotation(20)], ids=["north", "turned"]
)
def test_a_raster_from_rioxarray_keeps_its_place_and_nodata(form, transform):
    values = noise(2, 6, 8)
    case = only(
        convert(saved(rioxarray.open_rasterio(tiff("a.tif", values, transform, nodata=7)), form))
    )
    np.testing.assert_array_equal(case["image"][...], values)
    assert (case.crs.to_epsg(), case["image"].nodata) == (32633, (7, 7))
    assert case.transform.almost_equals(transform)


def test_kilometres_and_a_satellites_angles_become_metres():
    views = {"km": (32633, 1000), "rad": ("+proj=geos +h=35786023 +lon_0=-75 +sweep=x", 35786023)}
    for unit, (crs, metres) in views.items():
        coords = {n: (n, np.arange(6, 0, -1) * 1e-3, {"units": unit}) for n in "yx"}
        array = xarray.DataArray(noise(6, 6), coords).rio.write_crs(crs)
        case = only(convert(saved(array, "NETCDF4"), overwrite=True))
        assert case.spacing == pytest.approx((metres * 1e-3,) * 2)


def test_uneven_coordinates_give_no_position(capsys):
    coords = {"lat": [1.0, 2, 4, 9], "lon": np.arange(8.0)}
    xarray.DataArray(noise(4, 8), coords, name="v").to_netcdf("a.nc")
    result = cli("convert", "a.nc", "-o", "s.zarr", "--patch", "4")
    assert "no even grid" in result.output and result.exit_code == 0


def test_a_group_has_its_parents_coordinates_and_bounds_are_no_data():
    lat = xarray.Variable("lat", np.arange(6.0)[::-1], {"bounds": "lat_edges"})
    root = {"lat": lat, "lon": np.arange(8.0), "lat_edges": (("lat", "two"), np.zeros((6, 2)))}
    xarray.Dataset(root).to_netcdf("a.nc")
    with netCDF4.Dataset("a.nc", "a") as file:
        file.createGroup("product").createVariable("v", "i2", ("lat", "lon"))[:] = noise(6, 8)
    case = only(convert("a.nc"))
    assert case.crs.to_epsg() == 4326
    np.testing.assert_array_equal(case["image"][0], noise(6, 8))


def test_a_truncated_classic_file_is_refused_under_any_name():
    os.rename(write(noise(60, 80), "NETCDF3_CLASSIC"), "a.grd")
    os.truncate("a.grd", 5000)
    with pytest.raises(SourceError, match="truncated"):
        convert("a.grd")
