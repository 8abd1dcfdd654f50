import bz2
import gzip
import locale
import os
import struct
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    convert,
    files_of,
    itk_affine,
    itk_image,
    nibabel_affine,
    noise,
    npy,
    only,
    ramp,
    volume,
)

import chunkify
from chunkify import SourceError

TILT = np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, -1]])


def raw_nrrd(
    path, array, encoding="raw", endian="little", before=b"", inner=b"", detached=False, **fields
):
    values = (
        inner
        + array.astype(array.dtype.newbyteorder({"little": "<", "big": ">"}[endian])).tobytes()
    )
    encoders = {
        "raw": bytes,
        "gzip": gzip.compress,
        "bzip2": bz2.compress,
        "text": lambda _: " ".join(map(str, array.flat)).encode(),
    }
    header = {
        "type": "short",
        "dimension": array.ndim,
        "sizes": " ".join(map(str, array.shape[::-1])),
        "endian": endian,
        "encoding": encoding,
    }
    header |= {key.replace("_", " "): value for key, value in fields.items()} | (
        {"data file": "é data.raw"} if detached else {}
    )
    text = "".join(
        ["NRRD0005\n", *(f"{key}: {value}\n" for key, value in header.items()), "\n"]
    ).encode()
    body = before + encoders[encoding](values)
    Path(path).write_bytes(text + body * (not detached))
    if detached:
        Path("é data.raw").write_bytes(body)
    return path


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".nii", ".nii.gz", ".mha", ".mhd", ".img"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_formats_equal_simpleitk(suffix, compress, channels):
    array = noise(3, 10, 12, channels)  # Three slices, like the three channels.
    image = itk_image(array if channels > 1 else array[..., 0], direction=TILT, vector=channels > 1)
    case = only(
        convert(
            volume(f"a{suffix}", image, compress and suffix != ".img"),
            chunks=(1, 4, 4),
            shards=(2, 12, 12),
        )
    )
    np.testing.assert_array_equal(case["image"][...], np.moveaxis(array, -1, 0))
    np.testing.assert_allclose(case.affine, itk_affine(image), atol=1e-5)


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "text"])
@pytest.mark.parametrize("endian", ["little", "big"])
@pytest.mark.parametrize("detached", [False, True])
def test_nrrd_encodings_and_skips(encoding, endian, detached):
    array = ramp(5, 6, 7) - 99
    skip = {} if encoding == "text" else {"inner": b"abc", "byte_skip": -1 if detached else 3}
    path = raw_nrrd(
        "a.nrrd", array, encoding, endian, b"one\ntwo\n", detached=detached, line_skip=2, **skip
    )
    field = only(convert(path, patch=2, shards=(2, 6, 8)))["image"]
    assert field.dtype == np.dtype("=i2")
    np.testing.assert_array_equal(field[0], array)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("space", ["left-posterior-superior", "right-anterior-superior", "LAS"])
def test_nrrd_channel_axis_and_space(axis, space):
    array = ramp(4, 5, 6, 7)
    kinds = ["domain"] * 3
    directions = ["(0, 2,0)", "(1,0,0)", "(0,0,3)"]
    kinds.insert(axis, "list")
    directions.insert(axis, "none")
    geometry = {"space": space, "space_directions": " ".join(directions), "space_origin": "(4,5,6)"}
    path = raw_nrrd("a.nrrd", array, "gzip", kinds=" ".join(kinds), **geometry)
    case = only(convert(path, patch=2, shards=2))
    np.testing.assert_array_equal(case["image"][...], np.moveaxis(array, 3 - axis, 0))
    np.testing.assert_allclose(case.affine, itk_affine(sitk.ReadImage(path)))


def test_nrrd_with_a_repeated_field_or_a_file_for_each_slice():
    array = ramp(3, 4, 5)
    data = Path(raw_nrrd("a.nrrd", array)).read_bytes()
    Path("a.nrrd").write_bytes(data.replace(b"encoding", b"endian: little\nencoding"))
    np.testing.assert_array_equal(only(convert("a.nrrd"))["image"][0], array)
    Path("a.nrrd").write_bytes(data.replace(b"encoding", b"endian: big\nencoding"))
    with pytest.raises(SourceError, match="two different values"):
        convert("a.nrrd")
    for z, plane in enumerate(array):
        plane.tofile(f"z{z}.raw")
    Path("b.nhdr").write_bytes(data.split(b"\n\n")[0] + b"\ndata file: z%d.raw 0 2 1\n")
    store = convert("b.nhdr", "b.zarr")
    np.testing.assert_array_equal(only(store)["image"][0], array)
    (array[1] + 1).tofile("z1.raw")
    np.testing.assert_array_equal(only(convert("b.nhdr", "b.zarr"))["image"][0, 1], array[1] + 1)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(
    ("dtype", "scaling"), [(">i2", (0.37, -11.5)), ("u2", (1, -1024)), (">f4", (None, None))]
)
def test_nifti_equals_nibabel(kind, dtype, scaling):
    array = noise(7, 6, 5, 2, dtype=dtype)
    if array.dtype.kind == "f":
        array[1, 2, 3] = np.nan
    header = kind.header_class(endianness=dtype[0].replace("u", "<"))
    header.set_data_dtype(array.dtype)
    image = kind(
        array, np.array([[1, 0.2, 0, 5], [0, -2, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1]]), header
    )
    image.set_qform(np.eye(4))
    image.header.set_slope_inter(*scaling)
    image.to_filename("a.nii.gz")
    case = only(convert("a.nii.gz", patch=2, shards=2))
    reference = nibabel.load("a.nii.gz")
    np.testing.assert_array_equal(case["image"][...], np.asanyarray(reference.dataobj).T)
    np.testing.assert_allclose(case.affine, nibabel_affine(reference))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.npy"])
@pytest.mark.parametrize("missing", [0.5, 3])
def test_a_truncated_file_is_named(name, missing):
    (npy if name.endswith("npy") else volume)(name, noise(20, 20, 20))
    size = os.path.getsize(name)
    os.truncate(name, size - (missing if missing >= 1 else size // 2))
    with pytest.raises(SourceError, match=f"{name} cannot be read"):
        convert(name)
    with pytest.raises(chunkify.StoreError):
        chunkify.open("s.zarr")


def test_a_stream_with_a_wrong_checksum_is_never_committed_even_when_cropped():
    data = bytearray(Path(volume("a.nrrd", noise(40, 200, 200))).read_bytes())
    data[-6] ^= 1
    Path("a.nrrd").write_bytes(data)
    for _ in range(2):
        with pytest.raises(SourceError, match=r"a\.nrrd"):
            convert("a.nrrd", crop="0:16,:,:", shards=(8, 200, 200))


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "text"])
def test_a_header_that_claims_too_much_is_refused(encoding):
    with pytest.raises(SourceError, match="header promises"):
        convert(raw_nrrd("a.nrrd", ramp(2, 2, 2), encoding, sizes="90000 90000 90000"))


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "text"])
def test_fuzzed_nrrd_is_refused_or_equals_pynrrd(encoding):
    from chunkify.geometry.boxes import whole
    from chunkify.sources.readers import inspect
    from chunkify.sources.source import Workspace
    from chunkify.spec.roles import IMAGE
    from chunkify.spec.rules import FieldRules

    rng = np.random.default_rng(1)
    array = noise(4, 5, 6)
    outcomes = set()
    geometry = {
        "space": "LPS",
        "space_directions": "(1,0,0) (0,1,0) (0,0,1)",
        "kinds": "domain domain domain",
    }
    original = Path(raw_nrrd("a.nrrd", array, encoding, **geometry)).read_bytes()
    for _ in range(400):
        data = bytearray(original)
        at = rng.integers(len(original))
        data[at : at + rng.integers(3)] = (
            rng.choice(list(b"0129 -:(\n\xff"), rng.integers(3)).astype("u1").tobytes()
        )
        Path("f.nrrd").write_bytes(data)
        try:
            source = inspect("f.nrrd", FieldRules(IMAGE))
            with Workspace() as workspace:
                found = source.open(workspace)(whole(source.grid.shape)).data
                workspace.finish()
        except SourceError:
            outcomes.add("refused")
            continue
        try:
            expected = nrrd.read("f.nrrd", index_order="C")[0]
        except Exception:  # pynrrd is stricter about fields that do not bear on the values.
            expected = (
                array if at < original.index(b"\n\n") or encoding in ("gzip", "bzip2") else None
            )
        if expected is not None:
            outcomes.add("read")
            np.testing.assert_array_equal(np.sort(found.ravel()), np.sort(expected.ravel()))
    assert outcomes == {"refused", "read"}


def dicom_series(folder, array, positions, series="1.2.3"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for n, (plane, z) in enumerate(zip(array, positions, strict=True)):
        image = itk_image(plane, spacing=(0.5, 0.75))
        tags = {
            "0010|0010": "SECRET^NAME",
            "0008|0060": "CT",
            "0020|000e": series,
            "0020|0032": f"1\\2\\{z}",
            "0020|0037": "1\\0\\0\\0\\1\\0",
        }
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer.SetImageIO("GDCMImageIO")
        writer.SetFileName(f"{folder}/IM{series[-1]}{n * 7 % 5}")
        before = locale.setlocale(locale.LC_ALL)
        writer.Execute(image)  # It leaves the process in the C locale, where text files are ASCII.
        locale.setlocale(locale.LC_ALL, before)


def test_dicom_series_equals_simpleitk_and_keeps_no_tags():
    dicom_series("scans/p1", noise(5, 8, 9), [0, 2.5, 5, 7.5, 10])
    reference = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("scans/p1"))
    for output, given in (("a.zarr", {"sources": "scans"}), ("b.zarr", {"image": "scans/{case}"})):
        case = convert(output=output, **given)["p1"]
        np.testing.assert_array_equal(case["image"][0], sitk.GetArrayFromImage(reference))
        np.testing.assert_allclose(case.affine, itk_affine(reference))
        assert case.attrs == {"modality": "CT"}
        assert not any(b"SECRET" in data for data in files_of(output).values())


def test_dicom_refusals():
    dicom_series("uneven", noise(4, 8, 9), [0, 2, 4, 8])
    dicom_series("cut", noise(2, 80, 90), [0, 2])
    os.truncate("cut/IM30", os.path.getsize("cut/IM30") - 500)
    for folder, message in (
        ("uneven", "uneven slices: IM34 and IM31"),
        ("cut", "IM30"),
    ):
        with pytest.raises(SourceError, match=message):
            convert(folder, f"{folder}.zarr")


@pytest.mark.parametrize("dtype", [">i4", "<f2", ">f8", "?"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_npy_in_any_order(dtype, order, axis):
    array = np.asarray(noise(5, 6, 7, 9, high=3) - 1, dtype, order)
    field = only(convert(npy("a.npy", array), patch=2, channel_axis=axis, shards=4))["image"]
    np.testing.assert_array_equal(field[...], np.moveaxis(array, axis, 0))


def test_npz_and_refused_arrays():
    array = ramp(6, 7)
    np.savez_compressed("one.npz", array)
    np.savez("two.npz", a=array + 1, b=array)
    np.testing.assert_array_equal(only(convert("one.npz", "1.zarr"))["image"][0], array)
    np.testing.assert_array_equal(only(convert("two.npz", "2.zarr", array="b"))["image"][0], array)
    refusals = {
        "two.npz": "array=",
        npy("o.npy", np.array([[{}]])): "Python objects",
        npy("s.npy", np.zeros((2, 2), "i2,f4")): "structured",
        npy("c.npy", np.zeros((2, 2), "c8")): "complex",
        npy("3.npy", ramp(3, 8, 8)): "channel_axis=",
        npy("e.npy", ramp(0, 8)): "empty",
    }
    for path, message in refusals.items():
        with pytest.raises(SourceError, match=f"{path}.*{message}"):
            convert(path, patch=(4, 4))


def test_nifti_in_metres_and_rgb():
    image = nibabel.Nifti1Image(
        noise(4, 5, 6, 3, dtype="u1").view([(c, "u1") for c in "RGB"])[..., 0],
        np.diag([0.002] * 3 + [1]),
    )
    image.header.set_xyzt_units("meter")
    image.to_filename("a.nii")
    case = only(convert("a.nii"))
    np.testing.assert_allclose(case.spacing, sitk.ReadImage("a.nii").GetSpacing(), rtol=1e-6)
    np.testing.assert_array_equal(case["image"][...], noise(4, 5, 6, 3, dtype="u1").T)
    assert struct.unpack_from("<h", Path("a.nii").read_bytes(), 70) == (128,)


@pytest.mark.parametrize(("centre", "spacing", "origin"), [("cell", 3, 2.5), ("node", 4, 1)])
def test_nrrd_spacing_from_the_ends_of_its_axes(centre, spacing, origin):
    ends = {"axis_mins": "1 1 1", "axis_maxs": "13 13 13", "centers": " ".join([centre] * 3)}
    case = only(convert(raw_nrrd("a.nrrd", ramp(4, 4, 4), **ends)))
    assert (case.spacing, case.affine[:3, 3].tolist()) == ((spacing,) * 3, [origin] * 3)


def test_a_nifti_without_a_position_is_exported_without_one():
    nibabel.Nifti1Image(ramp(4, 5, 6), None).to_filename("a.nii")
    chunkify.export(convert("a.nii"), "out.nii")
    for affine_of in (lambda p: nibabel.load(p).affine, lambda p: itk_affine(sitk.ReadImage(p))):
        np.testing.assert_allclose(affine_of("out.nii"), affine_of("a.nii"))
