import os
import re
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicoms import (
    DOSE,
    MR,
    RADIOGRAPH,
    REPORT,
    contours,
    dicom,
    enhanced,
    item,
    segments,
    series,
    square,
)
from helpers import cli, convert, files_of, itk_affine, nibabel_affine, noise, only, volume
from PIL import Image

import chunkify
from chunkify import SourceError


def depths_of(case):
    return [round((case.affine @ [k, 0, 0, 1])[2], 3) for k in range(case.shape[0])]


def assert_same_in_the_world(case, field, values, affine):
    """`values` is `(channels, *spatial)`, on a grid that may be flipped or transposed."""
    matrix = np.linalg.solve(affine, case.affine)
    np.testing.assert_allclose(matrix, np.rint(matrix), atol=0.02)
    indexes = np.indices(case.shape).reshape(3, -1)
    theirs = (np.rint(matrix[:3, :3]) @ indexes + np.rint(matrix[:3, 3:])).astype(int)
    assert theirs.min() == 0 and values[0].size == indexes.shape[1]
    np.testing.assert_allclose(case[field][...].reshape(len(values), -1), values[:, *theirs], 1e-6)


@pytest.mark.parametrize("name", ["ge-fmri", "philips_enhanced-fmri", "generic-compressed_j2k"])
def test_real_series_equal_what_dicom2nifti_makes(samples, name):
    folder = samples / "delivered/dicom2nifti"
    reference = nibabel.load(folder / f"{name}.nii.gz")
    values = np.asanyarray(reference.dataobj).T
    case = only(convert(folder / name))
    assert_same_in_the_world(
        case, "image", values.reshape(-1, *values.shape[-3:]), nibabel_affine(reference)
    )
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_a_real_mosaic_lies_where_the_scanners_protocol_says(samples):
    """dicom2nifti reverses these slices but keeps the first one's position, which shifts them."""
    folder = samples / "delivered/dicom2nifti"
    reference = nibabel.load(folder / "siemens-fmri.nii.gz")
    case = only(convert(folder / "siemens-fmri"))
    shifted = nibabel_affine(reference)
    shifted[:, 3] -= 49 * shifted[:, 0]
    assert_same_in_the_world(case, "image", np.asanyarray(reference.dataobj).T, shifted)
    protocol = pydicom.dcmread(min((folder / "siemens-fmri").iterdir()))[0x0029, 0x1020].value
    for z in (0, 49):
        centre = re.findall(rb"asSlice\[%d\]\.sPosition\.d\w+ += (\S+)" % z, protocol)
        np.testing.assert_allclose(
            (case.affine @ [z, 40, 40, 1])[:3], list(map(float, centre)), atol=1e-3
        )


@pytest.mark.parametrize(
    ("image", "label", "reference"),
    [("ct", "liver.dcm", "liver_seg.nrrd"), ("odd/image", "odd/label.seg", "odd/label.nrrd")],
)
def test_real_segments_equal_the_labels_that_they_were_made_from(samples, image, label, reference):
    folder = samples / "delivered/dcmqi"
    store = convert(image=folder / image, label=folder / label)
    made_from = sitk.ReadImage(folder / reference)
    values = sitk.GetArrayFromImage(made_from)[None] > 0
    assert_same_in_the_world(only(store), "label", values, itk_affine(made_from))
    assert store.classes == {0: "background", 1: "Liver"}


def test_real_overlapping_segments_equal_highdicoms(samples):
    import highdicom

    folder = samples / "delivered/dcmqi"
    options = {"image": folder / "ct", "label": folder / "partial_overlaps.dcm"}
    with pytest.raises(SourceError, match=r"overlaps.*overlap="):
        convert(**options)
    file = highdicom.seg.segread(options["label"])
    names = [segment.SegmentLabel for segment in file.SegmentSequence]
    case = only(convert(output="t.zarr", overlap="channels", classes=names, **options))
    slices = sorted(
        map(pydicom.dcmread, (folder / "ct").iterdir()),
        key=lambda header: header.ImagePositionPatient[2],
    )
    theirs = file.get_pixels_by_source_instance(
        [header.SOPInstanceUID for header in slices],
        ignore_spatial_locations=True,
        assert_missing_frames_are_empty=True,
    )
    np.testing.assert_array_equal(case["label"][...], np.moveaxis(theirs, -1, 0))


def test_a_real_multi_frame_file_equals_its_series(samples):
    folder = samples / "delivered/dcmqi/odd"
    multiframe = only(convert(folder / "mf.dcm"))
    single_frames = only(convert(folder / "image", "t.zarr"))
    assert_same_in_the_world(multiframe, "image", single_frames["image"][...], single_frames.affine)


def inside(points, outline):
    """By counting the edges that a ray crosses."""
    x, y = points.T[:, :, None]
    (x0, y0), (x1, y1) = outline[:, :2].T, np.roll(outline[:, :2], 1, axis=0).T
    with np.errstate(divide="ignore", invalid="ignore"):
        return (((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))).sum(
            axis=1
        ) % 2


def test_real_contours_hold_the_voxels_whose_centres_they_enclose(samples):
    folder = samples / "delivered/dicompyler"
    options = {"overlap": "channels", "classes": "BODY"}
    case = only(convert(image=folder / "ct.0.dcm", label=folder / "rtss.dcm", **options))
    [body, *_] = pydicom.dcmread(folder / "rtss.dcm", force=True).ROIContourSequence
    outlines = [
        np.reshape(contour.ContourData, (-1, 3)).astype(float) for contour in body.ContourSequence
    ]
    indexes = np.indices(case.shape)[:, :, ::3, ::3].reshape(3, -1)
    points = (case.affine[:3, :3] @ indexes).T + case.affine[:3, 3]
    here = [outline for outline in outlines if abs(outline[0, 2] - points[0, 2]) < 0.1]
    expected = sum(inside(points[:, :2], outline) for outline in here) % 2
    assert expected.sum() > 1000
    np.testing.assert_array_equal(case["label"][0][*indexes], expected)


def test_each_frame_has_its_own_position_and_slope():
    values = noise(4, 6, 8, dtype="u2")
    depths = [4, 0, 6, 2]
    slopes = [1.5, 2.5, 10.5, 0.5]

    def scale(n):
        return {
            "PixelValueTransformationSequence": [item(RescaleSlope=slopes[n], RescaleIntercept=-3)]
        }

    case = only(convert(enhanced("a.dcm", values, depths, each=scale)))
    expected = (values * np.array(slopes)[:, None, None] - 3)[np.argsort(depths)]
    np.testing.assert_array_equal(case["image"][0], expected)
    assert depths_of(case) == [0, 2, 4, 6]


@pytest.mark.parametrize("tag", ["TemporalPositionIdentifier", "EchoTime", "DiffusionBValue"])
def test_volumes_become_channels_in_their_order(tag):
    values = noise(6, 6, 8)
    series("mr", values, [0, 2, 4] * 2, MR, lambda n: {tag: [20, 3][n // 3]})
    np.testing.assert_array_equal(
        only(convert("mr"))["image"][...], values.reshape(2, 3, 6, 8)[::-1]
    )
    os.remove("mr/_0.dcm")
    with pytest.raises(SourceError, match="volumes are uneven"):
        convert("mr", "t.zarr")


def test_a_copied_series_is_no_second_volume():
    series("ct", noise(2, 6, 8), [0, 2])
    for name in os.listdir("ct"):
        shutil.copy(f"ct/{name}", f"ct/copy{name}")
    with pytest.raises(SourceError, match="is a copy of"):
        convert("ct")


@pytest.mark.parametrize("offsets", [[0, -3, -6], [50, 47, 44]], ids=["relative", "absolute"])
def test_a_dose_is_in_gray_at_its_offsets(offsets):
    values = noise(3, 6, 8, dtype="u4")
    place = {"ImagePositionPatient": [0, 0, 50], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    tags = {"PixelSpacing": [2, 3], "GridFrameOffsetVector": offsets, "DoseGridScaling": 0.001}
    case = only(convert(dicom("a.dcm", values, DOSE, **place, **tags)))
    np.testing.assert_allclose(case["image"][0], values[::-1] / 1000)
    assert (depths_of(case), case.spacing) == ([44, 47, 50], (3, 2, 3))


def test_a_modality_lut_is_applied():
    table = item(LUTDescriptor=[4, 10, 16], ModalityLUTType="US")
    table.add_new("LUTData", "US", [7, 500, 90, 60000])
    dicom("a.dcm", np.array([[0, 10, 11, 12, 13, 99]], "u2"), ModalityLUTSequence=[table])
    assert only(convert("a.dcm"))["image"][0, 0, 0].tolist() == [7, 7, 500, 90, 60000, 60000]


def test_float_pixels():
    values = noise(2, 6, 8, dtype="f4") / 7
    file = pydicom.dcmread(enhanced("a.dcm", values, [0, 2], "30", FloatPixelData=values.tobytes()))
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    file.save_as("a.dcm")
    np.testing.assert_array_equal(only(convert("a.dcm"))["image"][0], values, strict=True)


@pytest.mark.parametrize(
    "syntax", ["RLELossless", "JPEGLSLossless", "DeflatedExplicitVRLittleEndian"]
)
@pytest.mark.parametrize("has_decoder", [True, False])
def test_compressed_frames(syntax, has_decoder, monkeypatch):
    values = noise(3, 32, 32) - 500
    uid = getattr(pydicom.uid, syntax)
    file = pydicom.dcmread(enhanced("a.dcm", values, [0, 2, 4]))
    if uid.is_compressed:
        file.compress(uid)
    file.file_meta.TransferSyntaxUID = uid
    file.save_as("a.dcm")
    if not has_decoder:
        monkeypatch.setattr(pydicom.pixels.get_decoder(uid), "_available", {})
    np.testing.assert_array_equal(only(convert("a.dcm"))["image"][0], values)


def test_16_bit_colour_with_rle():
    values = noise(9, 10, 3, dtype="u2", high=65535)
    colour = {"SamplesPerPixel": 3, "PlanarConfiguration": 0, "PhotometricInterpretation": "RGB"}
    file = pydicom.dcmread(
        dicom("a.dcm", values[..., 0], "7", PixelData=values.tobytes(), **colour)
    )
    file.compress(pydicom.uid.RLELossless)
    file.save_as("a.dcm")
    np.testing.assert_array_equal(only(convert("a.dcm"))["image"][:, 0], np.moveaxis(values, -1, 0))


@pytest.mark.parametrize("patch", [8, (8, 8)])
def test_a_radiograph_with_a_png_mask(patch):
    values = noise(20, 30, dtype="u2")
    mask = noise(20, 30, dtype="u1", high=3)
    dicom("a.dcm", values, RADIOGRAPH, Modality="DX", ImagerPixelSpacing=[0.2, 0.3])
    Image.fromarray(mask).save("a.png")
    case = only(convert(image="{case}.dcm", label="{case}.png", patch=patch))
    np.testing.assert_equal((case["image"][0], case["label"][0]), (values, mask))
    assert case.spacing == pytest.approx((0.2, 0.3))


def test_rounded_positions_are_even_and_uneven_ones_need_a_spacing():
    values = noise(12, 6, 8)
    case = only(convert(series("round", values, [round(1.25 * k, 1) for k in range(12)])))
    np.testing.assert_array_equal(case["image"][0], values)
    depths = np.array([0, 1, 2, 6, 10])
    series(
        "ct", np.broadcast_to(10 * depths[:, None, None], (5, 6, 8)).astype("i2"), depths.tolist()
    )
    with pytest.raises(SourceError, match=r"uneven slices.*spacing="):
        convert("ct", "t.zarr")
    segments(
        "a.dcm", {"a": np.eye(5)[3][:, None, None] * np.ones((6, 8), "u1") > 0}, depths.tolist()
    )
    case = only(convert(output="t.zarr", image="ct", label="a.dcm", spacing=1))
    assert (
        case["image"][0, :, 0, 0].tolist()
        == [10 * z for z in depths_of(case)]
        == [*range(0, 101, 10)]
    )
    assert case["label"][0, 5:8].all() and not case["label"][0, :4].any()


@pytest.fixture
def tree():
    """Two patients, each with a CT and a PET in one folder, a localiser, a report and contours."""
    scans = {}
    for number, patient in enumerate(("p1", "p2"), 1):
        folder, uid = f"tree/{patient}/study", f"1.2.{number}"
        scans[patient] = noise(4, 12, 12, seed=number)
        ct = {"SeriesNumber": 2, "Modality": "CT", "SeriesDescription": "Lung 1.0"}
        series(f"{folder}/scans", scans[patient], [0, 2, 4, 6], SeriesInstanceUID=uid, **ct)
        pet = {"SeriesNumber": 3, "Modality": "PT", "SeriesInstanceUID": f"{uid}.1"}
        series(f"{folder}/scans", noise(2, 6, 6), [0, 4], **pet)
        scout = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "Modality": "CT"}
        dicom(f"{folder}/scans/scout.dcm", noise(5, 5), SeriesInstanceUID=uid, **scout)
        dicom(f"{folder}/report/a.dcm", kind=REPORT, Modality="SR")
        dicom(f"{folder}/scans/XX_0001", kind="66")
        regions = {"body": [square(0.5, 9.5, 2), square(3.5, 5.5, 2)], "mark": [[(1, 1, 2)]]}
        contours(f"{folder}/plan/a.dcm", regions | {"GTV": [square(3.5, 4.5, 2)]}, uid)
    return scans


@pytest.mark.filterwarnings("ignore:The cases differ in spacing")
def test_a_tree_converts_in_one_command(tree):
    assert list(convert("tree")) == [f"p{n}/study/scans/{s}" for n in (1, 2) for s in (2, 3)]
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    result = cli("convert", "tree", "-o", "t.zarr", "--patch", 4, "--series", "modality=ct")
    store = chunkify.open("t.zarr")
    assert list(store) == ["p1/study/scans", "p2/study/scans"] and "Passed over" in result.stderr
    np.testing.assert_array_equal(store["p2/study/scans"]["image"][0], tree["p2"])
    assert store["p1/study/scans"].attrs == {"modality": "CT", "series_description": "Lung 1.0"}
    assert not any(b"SECRET" in data for data in files_of("t.zarr").values())
    with pytest.raises(SourceError, match=r"No series of .* has Modality=MR.*2 CT Lung"):
        convert("tree", "u.zarr", series="Modality=MR")
    with pytest.raises(chunkify.UsageError, match="Did you mean 'Modality'"):
        convert("tree", "u.zarr", series="Modalty=CT")


def test_contours_of_a_tree_have_names_and_holes(tree):
    options = {"image": "tree/{case}", "label": "tree/{case}"}
    with pytest.raises(SourceError, match=r"another series.*series="):
        convert(**options)
    store = convert(series={"SeriesDescription": "lung*"}, classes="body=5,GTV=2", **options)
    expected = np.zeros((4, 12, 12), "u1")
    expected[1, 1:10, 1:10], expected[1, 4:6, 4:6], expected[1, 4, 4] = 5, 0, 2
    np.testing.assert_array_equal(store["p2"]["label"][0], expected)
    assert store.classes == {0: "background", 2: "GTV", 5: "body"}
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_two_series_of_a_patient_are_two_fields(tree):
    images = {"ct": "tree/{case}", "pet": "tree/{case}"}
    with pytest.raises(SourceError, match=r"2 DICOM series.*series="):
        convert(image=images, series="ct:Modality=CT", align=True)
    store = convert(image=images, series=["ct:Modality=CT", "pet:Modality=PT"], align=True)
    assert (list(store), store["p1"]["pet"].shape) == (["p1", "p2"], (1, 4, 12, 12))


@pytest.fixture
def masks():
    first, second = np.zeros((2, 8, 9, 7), bool)
    first[[1, 2, 5], 2:4, 1:], second[[2, 7], 5:, 2:5] = True, True
    return {"liver": first, "tumour": second}


@pytest.mark.parametrize("image", ["series", "turned"])
@pytest.mark.parametrize("is_cropped", [False, True])
def test_segments_are_placed_by_position(masks, image, is_cropped):
    values = noise(8, 9, 7)
    depths = range(0, 24, 3)
    path = series("ct", values, depths)
    if image == "turned":
        read = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("ct"))
        path = volume("ct.nrrd", sitk.DICOMOrient(read, "IAL"))
    stored = {name: mask[:, 2:, 1:] for name, mask in masks.items()} if is_cropped else masks
    segments("a.dcm", stored, depths, corner=(1, 2) if is_cropped else (0, 0))
    store = convert(image=path, label="a.dcm", orient="LPS")
    np.testing.assert_array_equal(only(store)["label"][0], masks["liver"] + 2 * masks["tumour"])
    np.testing.assert_array_equal(only(store)["image"][0], values)


def test_labels_that_do_not_belong_are_refused(masks):
    series("ct", noise(8, 9, 7), range(0, 24, 3))
    for label, cause in (
        (segments("other.dcm", masks, range(0, 24, 3), drawn_on="1.9"), "another series"),
        (segments("far.dcm", masks, range(300, 324, 3)), "lie beyond"),
        (contours("between.dcm", {"a": [square(1, 4, 4.5)]}), "between or across"),
    ):
        with pytest.raises(SourceError, match=cause):
            convert(image="ct", label=label)
    with pytest.raises(SourceError, match="Give it with label="):
        convert("far.dcm")


def test_a_patient_without_contours_has_no_label(tree):
    os.remove("tree/p1/study/plan/a.dcm")
    options = {"image": "tree/{case}", "label": "tree/{case}", "series": "Modality=CT"}
    with pytest.raises(
        SourceError, match=r"p1 gives label nothing but the image.*optional='label'"
    ):
        convert(**options)
    loader = chunkify.Loader(
        convert(optional="label", patch="all", **options), chunkify.GridWindows(), 2, label_fill=9
    )
    assert next(iter(loader))["present"][:, 1].tolist() == [False, True]
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_slices_beside_a_series_that_is_numbered_downwards_are_doubted():
    series("ct", noise(3, 6, 8), [4, 2, 0])
    for z in range(3):
        Image.fromarray(noise(6, 8, dtype="u1", high=3)).save(f"{z}.png")
    with pytest.raises(SourceError, match="may run either way.*accept='slice-order'"):
        convert(image="ct", label="{z}.png")
    label = only(convert(image="ct", label="{z}.png", accept="slice-order"))["label"]
    np.testing.assert_array_equal(label[0, 0], Image.open("0.png"))
    with pytest.raises(SourceError, match="Give their folder"):
        convert(output="t.zarr", image="ct/_{z}.dcm")
