"""DICOM's volumes, thick and traced labels, names of classes, and rarer encodings."""

import zlib

import highdicom
import numpy as np
import pydicom
import pytest
from dicoms import AXIAL, MR, contours, dicom, enhanced, item, segments, series, square
from helpers import convert, noise, only
from pydicom.encaps import encapsulate

from chunkify import SourceError

SCAN = noise(12, 16, 16)
JUMBLED = [(0, 0), (0, 1), (1, 1), (1, 0), (2, 1), (2, 0)]  # A slice, and a volume.
VOLUMES = noise(2, 3, 8, 8)
FRAMES = np.array([VOLUMES[volume, z] for z, volume in JUMBLED])
DEPTHS = [2 * z for z, _ in JUMBLED]


@pytest.mark.parametrize(
    "tags",
    [
        lambda z, n: {"FrameContentSequence": [item(DimensionIndexValues=[z + 1, n + 1])]},
        lambda z, n: {"MRImageFrameTypeSequence": [item(ComplexImageComponent="MP"[n])]},
        lambda z, n: {"MRModifierSequence": [item(InversionTimes=[100.0 + n])]},
    ],
    ids=["dimension index", "component", "inversion"],
)
def test_frames_are_grouped_by_what_tells_their_volumes_apart(tags):
    enhanced("a.dcm", FRAMES, DEPTHS, each=lambda at: tags(*JUMBLED[at]))
    np.testing.assert_array_equal(only(convert("a.dcm"))["image"][...], VOLUMES)


def test_single_files_are_grouped_by_their_type_and_not_their_numbers():
    series(
        "mr",
        FRAMES,
        DEPTHS,
        MR,
        lambda at: {"ImageType": ["ORIGINAL", "PRIMARY", "MP"[JUMBLED[at][1]]]},
    )
    np.testing.assert_array_equal(only(convert("mr"))["image"][...], VOLUMES)


def test_frames_that_nothing_tells_apart_are_refused():
    enhanced("a.dcm", FRAMES, DEPTHS)
    with pytest.raises(SourceError, match="accept='frame-order'"):
        convert("a.dcm")
    assert only(convert("a.dcm", accept="frame-order"))["image"].shape == VOLUMES.shape


def label_of(path, **options):
    return only(convert(image="ct", label=path, overwrite=True, **options))["label"][0]


def test_thick_labels_fill_thin_slices():
    series("ct", SCAN, range(12))
    mask = np.zeros((4, 16, 16), bool)
    mask[[0, 1, 3], 3:9, 3:9] = True
    segments("seg.dcm", {"organ": mask}, [2.5, 4.5, 6.5, 8.5])  # They are 2 mm thick.
    np.testing.assert_array_equal(label_of("seg.dcm")[2:10], mask.repeat(2, axis=0))
    contours("rs.dcm", {"organ": [square(2.5, 8.5, z) for z in (2, 5, 8)]})
    assert label_of("rs.dcm").sum(axis=(1, 2)).tolist() == [0, *[36] * 9, 0, 0]


def test_contours_keep_their_rim_and_their_end_slices():
    series("ct", SCAN[:4], [0, 3, 6, 9])
    diamond = [(8, 4, 3), (11, 7, 3), (8, 10, 3), (5, 7, 3)]
    outlines = [square(4, 9, -1.2), diamond, square(2, 12, 6), square(5, 9, 6), square(4, 9, 10)]
    contours("rs.dcm", {"organ": [*outlines, square(0, 15, 10.4)]})
    assert label_of("rs.dcm").sum(axis=(1, 2)).tolist() == [36, 25, 11**2 - 3**2, 36]


def test_segments_of_one_name_stay_apart_unless_they_are_chosen_as_one():
    series("ct", SCAN[:3], [0, 2, 4])
    left, right = np.zeros((2, 3, 16, 16), bool)
    left[1, :, :4] = right[1, :, 9:] = True
    file = pydicom.dcmread(segments("seg.dcm", {"a": left, "b": right}, [0, 2, 4]))
    for segment, side in zip(file.SegmentSequence, ("left", "right"), strict=True):
        segment.SegmentLabel, segment.SegmentDescription = "Lung", side
    file.save_as("seg.dcm")
    store = convert(image="ct", label="seg.dcm")
    assert store.classes == {0: "background", 1: "Lung (left)", 2: "Lung (right)"}
    np.testing.assert_array_equal(only(store)["label"][0], left + 2 * right)
    np.testing.assert_array_equal(label_of("seg.dcm", classes="Lung"), left | right)


def drawn_cases(*names):
    for case, name in enumerate(names):
        series(f"in/p{case}", SCAN[:3], [0, 2, 4], PatientName=f"P{case}")
        contours(f"in/p{case}/rs.dcm", {name: [square(1.5, 5.5, 2)], "Body": []})
    return {"image": "in/{case}", "label": "in/{case}"}


@pytest.mark.parametrize("classes", [None, "Left lung"])
def test_a_class_is_one_in_any_letter_case(classes):
    store = convert(**drawn_cases("Left lung", "left_lung", "Left lung"), classes=classes)
    [number] = (number for number, name in store.classes.items() if "lung" in name)
    assert store.classes[number] == "Left lung"
    assert [(case["label"][...] == number).sum() for case in store.values()] == [16] * 3


def test_a_class_under_another_name_is_asked_for():
    files = drawn_cases("Liver", "Leber")
    with pytest.raises(SourceError, match="'p1' has no 'Liver'.*'Liver=1,Leber=1'"):
        convert(**files, classes="Liver")
    store = convert(**files, classes="Liver=1,Leber=1")
    assert store.classes == {0: "background", 1: "Liver"}
    assert [case["label"][...].sum() for case in store.values()] == [16, 16]


@pytest.mark.parametrize("is_implicit", [False, True])
def test_united_imagings_mosaic(is_implicit):
    tiles = np.pad(SCAN[:5], [(0, 1), (0, 0), (0, 0)])
    picture = tiles.reshape(2, 3, 16, 16).swapaxes(1, 2).reshape(32, 48)
    file = pydicom.dcmread(
        dicom("a.dcm", picture, MR, ImageOrientationPatient=AXIAL, PixelSpacing=[2, 2])
    )
    block = file.private_block(0x0065, "Image Private Header", create=True)
    block.add_new(0x51, "SQ", [item(ImagePositionPatient=[1, 2, 4 * n]) for n in range(5)])
    if is_implicit:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    file.save_as("a.dcm")
    case = only(convert("a.dcm"))
    np.testing.assert_array_equal(case["image"][0], SCAN[:5])
    assert case.spacing == (4, 2, 2)


def test_a_whole_slide_and_a_localiser_are_called_by_name():
    with pytest.raises(SourceError, match="whole-slide image"):
        convert(dicom("a.dcm", SCAN, "77.1.6"))
    series("scout", SCAN[:1], [0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    with pytest.raises(SourceError, match="only localisers") as refusal:
        convert("scout")
    assert only(convert(str(refusal.value).split()[-1], patch=(4, 4))).shape == (16, 16)


def one_bit_rle(packed):
    rows = (packed[at : at + 8] for at in range(0, len(packed), 8))
    return np.array([1, 64] + [0] * 14, "<u4").tobytes() + b"".join(b"\7" + row for row in rows)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [("5", one_bit_rle), ("8.1", lambda packed: zlib.compress(packed, wbits=-15))],
    ids=["RLE", "deflated frames"],
)
def test_a_compressed_binary_segmentation(syntax, encode):
    series("ct", SCAN[:3], [0, 2, 4])
    file = pydicom.dcmread(segments("seg.dcm", {"organ": SCAN[:3] > 500}, [0, 2, 4]))
    file.PixelData = encapsulate([encode(file.PixelData[at : at + 32]) for at in (0, 32, 64)])
    file["PixelData"].VR, file["PixelData"].is_undefined_length = "OB", True
    file.file_meta.TransferSyntaxUID = pydicom.uid.RLELossless
    file.save_as("seg.dcm")
    with open("seg.dcm", "rb+") as stream:  # pydicom writes no syntax that it does not know.
        data = stream.read()
        if syntax != "5":
            old, new = b"\x14\x001.2.840.10008.1.2.5\0", b"\x16\x001.2.840.10008.1.2.8.1\0"
            length = (int.from_bytes(data[140:144], "little") + 2).to_bytes(4, "little")
            data = data[:140] + length + data[144:].replace(old, new)
        stream.seek(0)
        stream.write(data)
    np.testing.assert_array_equal(label_of("seg.dcm"), SCAN[:3] > 500)


def test_jpeg_ls_of_seven_bits_is_as_highdicom_reads_it():
    tags = {
        "BitsStored": 7,
        "HighBit": 6,
        "ImagePositionPatient": [0, 0, 0],
        "PixelSpacing": [1, 1],
    }
    values = np.arange(32 * 32).reshape(32, 32).astype("u1") % 100
    file = pydicom.dcmread(dicom("a.dcm", values, ImageOrientationPatient=AXIAL, **tags))
    file.compress(pydicom.uid.JPEGLSLossless)
    file.save_as("a.dcm")
    expected = highdicom.imread("a.dcm").get_stored_frame(1)
    np.testing.assert_array_equal(only(convert("a.dcm", patch=(4, 4)))["image"][0], expected)
