"""Small DICOM files, written by pydicom."""

from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

CT, MR, ENHANCED_MR, RADIOGRAPH, REPORT = "2", "4", "4.1", "1.1", "88.11"
SEGMENTS, DOSE, CONTOURS = "66.4", "481.2", "481.3"
SERIES, AXIAL = "1.2.3.4", [1, 0, 0, 0, 1, 0]


def item(**tags):
    made = Dataset()
    for key, value in tags.items():
        setattr(made, key, value)
    return made


def dicom(path, array=None, kind=CT, **tags):
    """`kind` ends the UID of the SOP class."""
    file = item(
        SOPClassUID=f"1.2.840.10008.5.1.4.1.1.{kind}",
        SOPInstanceUID=generate_uid(),
        StudyInstanceUID="1.2.3",
        SeriesInstanceUID=SERIES,
        PatientName="SECRET^NAME",
    )
    if array is not None:
        bits = 8 * array.itemsize
        file.Rows, file.Columns = array.shape[-2:]
        file.SamplesPerPixel, file.PhotometricInterpretation = 1, "MONOCHROME2"
        file.BitsAllocated, file.BitsStored, file.HighBit = bits, bits, bits - 1
        file.PixelRepresentation = int(array.dtype.kind == "i")
        file.PixelData = array.tobytes()
        if array.ndim == 3:
            file.NumberOfFrames = len(array)
    file.update(item(**tags))
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def series(folder, array, depths, kind=CT, each=lambda n: {}, **tags):
    """The files' names are not in the slices' order."""
    for n, (plane, z) in enumerate(zip(array, depths, strict=True)):
        slice_tags = {"ImagePositionPatient": [0, 0, z], "ImageOrientationPatient": AXIAL}
        slice_tags |= {"PixelSpacing": [1, 1], "InstanceNumber": n + 1, **tags, **each(n)}
        dicom(
            f"{folder}/{slice_tags.get('SeriesNumber', '')}_{n * 7 % 101}.dcm",
            plane,
            kind,
            **slice_tags,
        )
    return folder


def enhanced(path, array, depths, kind=ENHANCED_MR, each=lambda n: {}, corner=(0, 0), **tags):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[item(PixelSpacing=[1, 1], SliceThickness=2)],
    )
    frames = [
        item(PlanePositionSequence=[item(ImagePositionPatient=[*corner, z])], **each(n))
        for n, z in enumerate(depths)
    ]
    groups = {
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": frames,
    }
    return dicom(path, array, kind, **groups, **tags)


def segments(path, masks, depths, drawn_on=SERIES, **options):
    """`masks` has a volume for each name. Empty slices are left out, as real files do."""
    kept = [
        (number, z, plane)
        for number, volume in enumerate(masks.values(), 1)
        for z, plane in zip(depths, volume, strict=True)
        if plane.any()
    ][::-1]
    numbers, zs, planes = zip(*kept, strict=True)
    return enhanced(
        path,
        np.array(planes, "u1"),
        zs,
        SEGMENTS,
        lambda n: {"SegmentIdentificationSequence": [item(ReferencedSegmentNumber=numbers[n])]},
        Modality="SEG",
        SeriesInstanceUID=generate_uid(),
        SegmentationType="BINARY",
        **{"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0},
        SegmentSequence=[item(SegmentNumber=n, SegmentLabel=k) for n, k in enumerate(masks, 1)],
        ReferencedSeriesSequence=[item(SeriesInstanceUID=drawn_on)],
        PixelData=np.packbits(planes, bitorder="little").tobytes(),
        **options,
    )


def contours(path, regions, drawn_on=SERIES):
    """`regions` has a list of `(points, 3)` outlines for each name."""

    def contour(points):
        kind = "POINT" if len(points) == 1 else "CLOSED_PLANAR"
        return item(ContourGeometricType=kind, ContourData=np.ravel(points).round(4).tolist())

    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=drawn_on)])
    return dicom(
        path,
        kind=CONTOURS,
        Modality="RTSTRUCT",
        SeriesInstanceUID=generate_uid(),
        ReferencedFrameOfReferenceSequence=[item(RTReferencedStudySequence=[study])],
        StructureSetROISequence=[item(ROINumber=n, ROIName=k) for n, k in enumerate(regions, 1)],
        ROIContourSequence=[
            item(ReferencedROINumber=n, ContourSequence=list(map(contour, outlines)))
            for n, outlines in enumerate(regions.values(), 1)
        ],
    )


def square(low, high, z):
    return [(low, low, z), (high, low, z), (high, high, z), (low, high, z)]
