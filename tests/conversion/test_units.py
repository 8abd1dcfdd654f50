"""Files whose values are in different units."""

import numpy as np
import pytest
from helpers import UTM, convert, only, tiff
from rasterio import Affine

import chunkify
from chunkify import SourceError, UsageError


def heights(path, unit, column=0):
    def declare(file):
        file.units = [unit]

    place = UTM * Affine.translation(8 * column, 0)
    return tiff(path, np.full((8, 8), 100 + column, "f4"), place, edit=declare if unit else None)


@pytest.mark.parametrize("pattern", ["d/{case}.tif", "d/*.tif"], ids=["cases", "tiles"])
def test_feet_among_metres_are_refused(pattern):
    for column, unit in enumerate([None, "m", "metre", "ft"]):
        heights(f"d/{column}.tif", unit, column)
    with pytest.raises(SourceError, match=r"^\S*3\.tif .* in 'ft', and .* in 'm'.*mixed-units"):
        convert(image=pattern)
    store = convert(image=pattern, accept="mixed-units")
    assert max(case["image"][...].max() for case in store.values()) == 103


def test_skip_bad_leaves_out_the_odd_unit_though_it_comes_first():
    for column, unit in enumerate(["ft", "m", "m"]):
        heights(f"d/{column}.tif", unit, column)
    with pytest.warns(chunkify.ChunkifyWarning, match="'ft'"):
        assert list(convert("d", skip_bad=True)) == ["1", "2"]


def test_an_update_knows_the_unit_of_files_that_it_omits():
    convert(heights("a.tif", "m"))
    with pytest.raises(SourceError, match="in 'ft', and the other files in 'm'"):
        convert(heights("b.tif", "ft", 1))
    assert list(convert(heights("b.tif", "m", 1))) == ["a", "b"]


def test_a_model_gets_the_unit_that_it_was_trained_on():
    setup = chunkify.Loader(convert(heights("a.tif", "m")), chunkify.GridWindows()).setup
    heights("b.tif", "ft")
    for like in ("s.zarr", setup):
        with pytest.raises(SourceError, match="in 'ft', and .* in 'm'"):
            chunkify.convert("b.tif", "new.zarr", like=like, quiet=True)
    with pytest.raises(UsageError, match="The unit of band1 is ft, and was m in training"):
        chunkify.predict(lambda x: x, convert("b.tif", output="t.zarr"), "p.zarr", setup=setup)
    new = chunkify.convert("b.tif", "new.zarr", like=setup, accept="mixed-units", quiet=True)
    found = chunkify.predict(lambda x: x, new, "p.zarr", setup=setup)
    assert only(found)["prediction"][...].max() == 100


def test_the_unit_follows_when_all_files_are_saved_in_another():
    convert(heights("d/a.tif", "m"))
    convert(heights("d/a.tif", "ft", 1))
    with pytest.raises(SourceError, match="in 'm', and the other files in 'ft'"):
        convert(heights("d/b.tif", "m"))


def test_slices_in_two_units_are_refused():
    heights("d/0.tif", "m")
    heights("d/1.tif", "ft")
    with pytest.raises(SourceError, match=r"1\.tif gives band 1 in 'ft'"):
        convert(image="d/{z}.tif")


def test_the_message_names_the_file_of_the_channel():
    for path, unit in {"a/x": "m", "a/y": "K", "b/x": "m", "b/y": "C"}.items():
        heights(f"{path}.tif", unit)
    with pytest.raises(SourceError, match=r"b.y\.tif gives y in 'C'"):
        convert(image="{case}/{channel}.tif")


@pytest.mark.parametrize("label", ["l/{case}.tif", "l/*.tif"])
def test_the_unit_of_a_label_means_nothing(label):
    for column, unit in enumerate(["class", "none"]):
        heights(f"d/{column}.tif", "m", column)
        heights(f"l/{column}.tif", unit, column)
    assert set(convert(image="d/{case}.tif", label=label).classes) == {100, 101}
