"""An export keeps what nodata and scales mean."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import convert, ramp, tiff

import chunkify

READERS = {
    "npy": np.load,
    "nii.gz": lambda path: nibabel.load(path).get_fdata().T,
    "nrrd": lambda path: sitk.GetArrayFromImage(sitk.ReadImage(path)),
}


@pytest.mark.parametrize("suffix", READERS)
def test_scales_are_applied_and_nodata_is_nan(suffix):
    def scale(file):
        file.scales, file.offsets = [0.5], [-1]

    [path] = chunkify.export(
        convert(tiff("a.tif", ramp(8, 8), nodata=0, edit=scale)), f"b.{suffix}"
    )
    expected = np.where(ramp(8, 8), ramp(8, 8) * 0.5 - 1, np.nan)
    np.testing.assert_array_equal(READERS[suffix](path), expected)


@pytest.mark.parametrize("suffix", READERS)
def test_what_nobody_labelled_is_no_class(suffix):
    store = convert(image=tiff("a.tif", ramp(8, 8)), label=tiff("b.tif", np.eye(4, 8, dtype="u1")))
    [path] = chunkify.export(store, f"c.{suffix}", field="label", grid="store")
    np.testing.assert_array_equal(READERS[suffix](path), [*np.eye(4, 8), *np.full((4, 8), 255)])
