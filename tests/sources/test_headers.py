"""The spellings that ITK takes, NIfTI's two forms, and exports that overlay their sources."""

import gzip
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import convert, itk_affine, noise, only

import chunkify

VALUES = noise(2, 3, 4)
NRRD = {
    "NRRD0005": None,
    **{"type": "short", "dimension": 3, "sizes": "4 3 2", "endian": "little", "encoding": "raw"},
    **{"space": "RAS", "space directions": "(2,0,0) (0,3,0) (0,0,4)", "space origin": "(1,2,3)"},
}


def write_nrrd(changes, body=None, magic="NRRD0005"):
    lines = [magic, *(f"{k}: {v}" for k, v in (NRRD | changes).items() if v is not None)]
    Path("a.nrrd").write_bytes("\n".join([*lines, "", ""]).encode() + (body or VALUES.tobytes()))
    return "a.nrrd"


def assert_as_itk_reads(path):
    case = only(convert(path))
    image = sitk.ReadImage(path)
    np.testing.assert_array_equal(case["image"][0], sitk.GetArrayFromImage(image))
    np.testing.assert_allclose(case.affine, itk_affine(image))


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            [{"space": space}]
            for space in (
                "right anterior superior",
                "RightAnteriorSuperior",
                "left anterior superior",
                "left posterior superior",
                "las",
            )
        ),
        [{}, None, "NRRD00.01"],
        [{"encoding": "gzip"}, gzip.compress(VALUES.tobytes()) + b"\n"],
        [{"encoding": "text"}, " ".join(f"{n}.0" for n in VALUES.ravel()).encode()],
    ],
    ids=range(8),
)
def test_nrrd_spellings(arguments):
    write_nrrd(*arguments)
    case = only(convert("a.nrrd"))
    np.testing.assert_array_equal(case["image"][0], VALUES)
    np.testing.assert_allclose(case.affine, itk_affine(sitk.ReadImage("a.nrrd")))


@pytest.mark.parametrize("unit", ["um", "μm", "µm", "micrometer", "Microns"])
def test_a_nrrd_in_microns_is_stored_in_millimetres_and_exported_as_it_was(unit):
    store = convert(write_nrrd({"space units": f'"{unit}" ' * 3}))
    assert only(store).spacing == pytest.approx((4e-3, 3e-3, 2e-3))
    [path] = chunkify.export(store, "b.nrrd")
    np.testing.assert_allclose(
        itk_affine(sitk.ReadImage(path)), itk_affine(sitk.ReadImage("a.nrrd"))
    )
    np.testing.assert_allclose(only(convert(path, "t.zarr")).affine, only(store).affine)


@pytest.mark.parametrize(
    "lines",
    [
        "ElementByteOrderMSB = T",
        "BinaryDataByteOrderMSB: true",
        "ElementByteOrderMSB = True\nBinaryDataByteOrderMSB = False",
    ],
)
def test_metaimage_spellings(lines):
    head = f"ObjectType = Image\nNDims = 3\nDimSize = 4 3 2\n{lines}\nElementType = MET_SHORT\n"
    Path("a.mha").write_bytes(f"{head}ElementDataFile: LOCAL\n".encode() + VALUES.tobytes())
    assert_as_itk_reads("a.mha")


@pytest.mark.parametrize("suffix", [".img.gz", ".IMG"])
def test_nifti_pairs(suffix):
    os.mkdir("in")
    nibabel.save(nibabel.Nifti1Pair(VALUES.T, np.eye(4)), f"in/a{suffix}")
    np.testing.assert_array_equal(convert("in")["a"]["image"][0], VALUES)


def test_a_label_that_nibabel_spread_over_bytes():
    label = noise(5, 6, 7) % 5
    image = nibabel.Nifti1Image(label.astype("f8"), np.eye(4))
    image.set_data_dtype("u1")
    nibabel.save(image, "a.nii")
    np.testing.assert_array_equal(only(convert(label="a.nii"))["label"][0], label.T)


def write_two_forms(codes=(1, 2), unit="mm"):
    image = nibabel.Nifti1Image(noise(20, 20, 20), np.eye(4))
    moved = np.diag([1.0, -1, 1, 1])
    moved[:3, 3] = 4, 15, 3
    image.set_qform(np.eye(4), codes[0])
    image.set_sform(moved, codes[1])
    image.header.set_xyzt_units(unit)
    nibabel.save(image, "a.nii")
    return "a.nii"


def test_a_mask_that_itk_drew_stays_on_its_voxels(capsys):
    sitk.WriteImage(sitk.ReadImage(write_two_forms()) > 500, "b.nii")
    case = only(chunkify.convert(output="s.zarr", patch=8, image="a.nii", label="b.nii"))
    np.testing.assert_array_equal(case["label"][0], case["image"][0] > 500)
    assert "qform" in capsys.readouterr().err


def test_a_label_that_the_forms_moved_is_told_of():
    sitk.WriteImage((sitk.ReadImage(write_two_forms()) > 500)[5:9, 5:9, 5:9], "b.nii")
    with pytest.raises(chunkify.SourceError, match=r"qform and the sform.*b\.nii.*accept='sform'"):
        convert(image="a.nii", label="b.nii")
    assert len(convert(image="a.nii", label="b.nii", accept="sform")) == 1


@pytest.mark.parametrize(
    ("codes", "unit"), [((1, 2), "mm"), ((1, 0), "micron"), ((0, 4), "meter"), ((2, 1), "unknown")]
)
@pytest.mark.parametrize("options", [{}, {"orient": "LPS"}])
def test_an_export_overlays_its_source_in_itk_and_nibabel(codes, unit, options):
    chunkify.export(convert(write_two_forms(codes, unit), **options), "b.nii.gz")
    before = nibabel.load("a.nii")
    after = nibabel.load("b.nii.gz")
    np.testing.assert_allclose(after.affine, before.affine, atol=1e-5)
    np.testing.assert_allclose(
        *(itk_affine(sitk.ReadImage(n)) for n in ("a.nii", "b.nii.gz")), atol=1e-5
    )
    np.testing.assert_array_equal(after.dataobj, before.dataobj)
    for name in ("qform_code", "sform_code", "xyzt_units"):
        assert after.header[name] == before.header[name]
