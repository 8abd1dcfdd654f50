"""The public sample files, against the libraries that define their formats."""

import nibabel
import nrrd
import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
from helpers import cli, convert, itk_affine, nibabel_affine, only
from PIL import Image
from rasterio.warp import Resampling, reproject

import chunkify

pytestmark = pytest.mark.filterwarnings("ignore::chunkify.ChunkifyWarning")


def reference(path):
    """`(channels, z, y, x)` values, and the affine if the reader gives one."""
    if ".nii" in path.name:
        image = nibabel.load(path)
        return np.asanyarray(image.dataobj).T, nibabel_affine(image)
    try:
        image = sitk.ReadImage(path)
    except RuntimeError:
        return nrrd.read(str(path), index_order="C")[0], None
    array = sitk.GetArrayFromImage(image)
    return np.moveaxis(
        array, -1, 0
    ) if image.GetNumberOfComponentsPerPixel() > 1 else array, itk_affine(image)


def listed(folder):
    rows = (folder / "SOURCES.tsv").read_text().splitlines()[1:]
    return [folder / row.split("\t")[0] for row in rows if "\tsidecar\t" not in row]


def test_every_volume(samples):
    paths = listed(samples / "volumes")
    assert len(paths) > 25
    for path in paths:
        case = only(convert(path, patch=32, overwrite=True))
        (values, affine) = reference(path)
        np.testing.assert_array_equal(
            case["image"][...], values.reshape(-1, *case.shape), err_msg=str(path)
        )
        assert values.shape[-len(case.shape) :] == case.shape
        if affine is not None:
            np.testing.assert_allclose(case.affine, affine, atol=1e-6, err_msg=str(path))


def test_every_raster(samples):
    paths = listed(samples / "rasters")
    assert len(paths) > 25
    for path in paths:
        with rasterio.open(path) as file:
            rows = (
                (33000, 34500) if file.height > 9000 else (0, file.height)
            )  # The largest in part.
            store = convert(path, patch=64, crop="{}:{},:".format(*rows), overwrite=True)
            case = only(store)
            window = (rows, (0, file.width))
            values = file.read(window=window)
            if file.colorinterp[0].name == "palette" and file.transform.is_identity:
                shown = np.asarray(Image.open(path).convert("RGB")).transpose(2, 0, 1)
                assert (case["image"][...] == shown).all(), path
                continue
            assert case["image"][...].tobytes() == values.tobytes(), path
            assert case.transform.almost_equals(file.window_transform(window)), path
            assert case.crs == (None if file.gcps[0] else file.crs), path
            valid = (file.read_masks(window=window) > 0) & np.isfinite(values)
            assert case["image"].stats.count.tolist() == valid.sum(axis=(1, 2)).tolist(), path


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("pyradiomics/brain1_image.nrrd", "pyradiomics/brain1_label.nrrd"),
        ("pyradiomics/breast1_image.nrrd", "pyradiomics/breast1_label.nrrd"),
        (
            "totalsegmentator/example_ct.nii.gz",
            "totalsegmentator/example_seg_fast_force_split.nii.gz",
        ),
        ("totalsegmentator/example_ct.nii.gz", "totalsegmentator/example_seg.nii.gz"),
        ("totalsegmentator/example_mr_sm.nii.gz", "totalsegmentator/example_seg_mr.nii.gz"),
        ("totalsegmentator/ct_cropped.nii.gz", "totalsegmentator/aorta.nii.gz"),
        ("totalsegmentator/ct_cropped.nii.gz", "totalsegmentator/renal_arteries.nii.gz"),
        ("slicerio/CTChest4.nrrd", "slicerio/Segmentation.seg.nrrd"),
    ],
)
def test_pairs(samples, image, label):
    image, label = samples / "volumes" / image, samples / "volumes" / label
    case = only(convert(image=image, label=label, patch=64))
    expected = sitk.Resample(
        sitk.ReadImage(label), sitk.ReadImage(image), sitk.Transform(), sitk.sitkNearestNeighbor
    )
    np.testing.assert_array_equal(case["image"][0], reference(image)[0])
    np.testing.assert_array_equal(case["label"][0], sitk.GetArrayFromImage(expected))
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_overlapping_slicer_layers(samples):
    options = {
        "image": samples / "volumes/slicerio/CTChest4.nrrd",
        "label": samples / "volumes/slicerio/SegmentationOverlapping.seg.nrrd",
    }
    with pytest.raises(chunkify.SourceError, match="overlap="):
        convert(**options)
    field = only(convert(**options, overlap="channels"))["label"]
    (layers, header) = nrrd.read(str(options["label"]))
    assert len(field.channels) == 8
    for n in range(8):
        layer, value = int(header[f"Segment{n}_Layer"]), int(header[f"Segment{n}_LabelValue"])
        np.testing.assert_array_equal(
            field[field.channels.index(header[f"Segment{n}_Name"])], value == layers[layer].T
        )


def test_sentinel_bands_of_three_resolutions(samples):
    folder, fine = samples / "rasters/sentinel2-l2a", ["B02", "B03", "B04", "B08"]
    case = only(convert(image=folder / "{channel}.tif", channels=fine, patch=128))
    for at, name in enumerate(fine):
        with rasterio.open(folder / f"{name}.tif") as file:
            np.testing.assert_array_equal(case["image"][at], file.read(1))
    for channels in (None, [*fine, "B01", "B05", "B8A", "B11"]):
        options = {"image": folder / "{channel}.tif", "label": folder / "SCL.tif", "align": True}
        case = only(convert(patch=128, channels=channels, overwrite=True, **options))
        assert (len(case["image"].channels), case.shape[0]) == (8, 1098 if channels else 183)
        for name, found in zip(
            (*case["image"].channels, "SCL"), (*case["image"][...], case["label"][0]), strict=True
        ):
            expected = np.zeros_like(found)
            method = Resampling.nearest if name == "SCL" else Resampling.bilinear
            with rasterio.open(folder / f"{name}.tif") as file:
                reproject(
                    rasterio.band(file, 1),
                    expected,
                    dst_transform=case.transform,
                    dst_crs=case.crs,
                    resampling=method,
                )
            for lost in set(np.unique(found)) - set(np.unique(expected)) if name == "SCL" else ():
                [voxel] = np.argwhere(found == lost)  # A class keeps one pixel.
                expected[*voxel] = lost
            np.testing.assert_allclose(found, expected, atol=name != "SCL", rtol=0, err_msg=name)


def test_a_third_of_brain1s_windows_hold_tumour(samples):
    folder = samples / "volumes/pyradiomics"
    store = convert(
        image=folder / "brain1_image.nrrd", label=folder / "brain1_label.nrrd", patch=(8, 32, 32)
    )
    [batch] = chunkify.Loader(store, chunkify.RandomWindows(600, foreground=0.33, seed=0), 600)
    assert 1 / 3 <= batch["label"].any(axis=(1, 2, 3, 4)).mean() < 0.5
