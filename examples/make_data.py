"""Write toy data for the recipes and the docs into ./data. It needs SciPy."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import rasterio
import rasterio.warp
import SimpleITK
import tifffile
import xarray
from PIL import Image, ImageDraw
from scipy.io import savemat

DATA = Path("data")
PLACE = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
rng = np.random.default_rng(0)


def path(name):
    (DATA / name).parent.mkdir(parents=True, exist_ok=True)
    return DATA / name


def geotiff(name, array, place=PLACE, crs="EPSG:32633"):
    bands = array.reshape(-1, *array.shape[-2:])
    count, height, width = bands.shape
    with rasterio.open(
        path(name), "w", "GTiff", width, height, count, crs, place, array.dtype
    ) as file:
        file.write(bands)


def volumes():
    for name in [*(f"ct_{n}" for n in range(8)), "scan"]:
        spacing = rng.uniform(1, 1.4, 3)
        offsets = np.indices((40, 48, 48)).T - rng.uniform(15, 25, 3)
        organ = (np.linalg.norm(offsets, axis=-1) < 11).T
        ct = (organ * 200 + rng.normal(0, 20, organ.shape)).astype(np.int16)
        files = {f"images/{name}": ct, f"masks/{name}_seg": organ.astype(np.uint8)}
        for file, array in ({"new/scan": ct} if name == "scan" else files).items():
            image = SimpleITK.GetImageFromArray(array)
            image.SetSpacing(spacing)
            SimpleITK.WriteImage(image, path(f"volumes/{file}.nrrd"), useCompression=True)


def layers():
    wet = np.sin(np.arange(120) / 9)[:, None] * np.cos(np.arange(120) / 7)
    for n in range(6):
        layer = (wet * n + rng.normal(size=wet.shape)).astype(np.float32)
        geotiff(f"layers/layer{n}.tif", layer)
        geotiff(
            f"new_layers/layer{n}.tif", layer.T[:80], PLACE * rasterio.Affine.translation(500, 0)
        )
    rows, columns = rng.integers(0, 120, (2, 600))
    x, y = rasterio.transform.xy(PLACE, rows, columns)
    lon, lat = rasterio.warp.transform("EPSG:32633", "EPSG:4326", x, y)
    species = np.where(wet[rows, columns] > 0, "alder", "oak")
    lines = (f"{a},{b},{c}\n" for a, b, c in zip(lon, lat, species, strict=True))
    path("plots.csv").write_text("lon,lat,species\n" + "".join(lines))


def rows():
    for n in range(4):
        signal = rng.normal(size=200) + rng.normal(0, 0.3, (60, 200))
        folder = "recordings" if n < 3 else "new_recordings"
        np.save(path(f"{folder}/day{n}.npy"), (signal * (n + 1)).astype(np.float32))


def chips():
    bands = ["B02", "B03", "B04", "B08"]
    lines = ["chip," + ",".join(f"{name}_path" for name in (*bands, "label")) + ",fold"]
    for n in range(40):
        cloud = (rng.random((4, 4)) > 0.5).repeat(8, 0).repeat(8, 1)
        for band in bands:
            geotiff(
                f"chips/{n:03}/{band}.tif",
                (cloud * 3000 + rng.integers(1, 999, (32, 32))).astype(np.uint16),
            )
        geotiff(f"chips/{n:03}/label.tif", cloud.astype(np.uint8))
        files = ",".join(f"{n:03}/{name}.tif" for name in (*bands, "label"))
        lines.append(f"{n:03},{files},{'train' if n % 5 else 'val'}")
    path("chips/train.csv").write_text("\n".join(lines))
    cloud = np.tri(70, 90, dtype=np.uint16)
    for band in bands:
        geotiff(
            f"new_chips/coast/{band}.tif",
            cloud * 3000 + rng.integers(1, 999, cloud.shape, np.uint16),
        )


def photos():
    """Faces of many sizes, each with its eyes and mouth in a .mat file, counted from 1."""
    for n in range(68):
        width, height = rng.integers(80, 140, 2)
        middle = np.array([width, height]) / 2 + rng.uniform(-10, 10, 2)
        points = middle + rng.uniform(0.8, 1.3) * np.array([(-12, -8), (12, -8), (0, 14)])
        picture = Image.fromarray(rng.integers(40, 90, (height, width, 3), np.uint8))
        draw = ImageDraw.Draw(picture)
        draw.circle(middle.tolist(), 30, "wheat")
        for point, colour in zip(points.tolist(), ("navy", "navy", "crimson"), strict=True):
            draw.circle(point, 5, colour)
        folder = "photos" if n < 64 else "new_photos"
        picture.save(path(f"{folder}/{n}.jpg"))
        savemat(path(f"{folder}/{n}.mat"), {"landmarks": points.T + 1})


def ball(shape, radius):
    middle = np.array(shape) / 2 + rng.uniform(-2, 2, 3)
    return radius > np.linalg.norm(np.indices(shape).T - middle, axis=-1).T


def decathlon():
    """Two MRI sequences in each file, and a tumour with a core."""
    training = []
    for n in range(10):
        label = ball((20, 24, 24), 7).astype(np.uint8)
        label += label * ball(label.shape, 4)
        brain = ball(label.shape, 11)
        scans = [brain * rng.normal(300 + contrast * label, 20) for contrast in (80.0, 150.0)]
        files = {"image": np.array(scans, np.float32), "label": label}
        training.append({key: f"./{key}sTr/BRATS_{n:03}.nii.gz" for key in files})
        for key, array in files.items():
            image = nibabel.Nifti1Image(array.T, np.eye(4))
            nibabel.save(image, path(f"Task01/{training[-1][key]}"))
    labels = {"0": "background", "1": "edema", "2": "core"}
    described = {"modality": {"0": "FLAIR", "1": "T1w"}, "labels": labels, "training": training}
    path("Task01/dataset.json").write_text(json.dumps(described))


def tags(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def save_dicom(name, dataset):
    dataset.ensure_file_meta()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.SOPInstanceUID = pydicom.uid.generate_uid()
    dataset.save_as(path(name), enforce_file_format=True)


def scan(folder, modality):
    series = pydicom.uid.generate_uid()
    values = (ball((16, 40, 40), 12) * 60 + rng.normal(0, 10, (16, 40, 40))).astype(np.int16)
    for z, plane in enumerate(values):
        dataset = tags(
            SOPClassUID=getattr(pydicom.uid, f"{modality}ImageStorage"),
            Modality=modality,
            SeriesInstanceUID=series,
            ImagePositionPatient=[0, 0, 2 * z],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[1, 1],
        )
        dataset.set_pixel_data(plane, "MONOCHROME2", 16)
        save_dicom(f"{folder}/{z}.dcm", dataset)
    return series


def circles(radius):
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    x, y = (20 + radius * own(angles) for own in (np.cos, np.sin))
    rings = (np.stack([x, y, 0 * x + z], axis=1).round(2).ravel() for z in range(10, 22, 2))
    return [tags(ContourGeometricType="CLOSED_PLANAR", ContourData=own.tolist()) for own in rings]


def hospital():
    """For each patient a CT, an MRI, and contours that were drawn on the CT."""
    for patient in ("P01", "P02", "P03"):
        scan(f"hospital/{patient}/study/mr", "MR")
        drawn_on = tags(SeriesInstanceUID=scan(f"hospital/{patient}/study/ct", "CT"))
        study, radii = (
            tags(RTReferencedSeriesSequence=[drawn_on]),
            {"Body": 18, "Liver": 10, "GTV": 4},
        )
        contours = tags(
            SOPClassUID=pydicom.uid.RTStructureSetStorage,
            Modality="RTSTRUCT",
            ReferencedFrameOfReferenceSequence=[tags(RTReferencedStudySequence=[study])],
            StructureSetROISequence=[tags(ROINumber=r, ROIName=name) for name, r in radii.items()],
            ROIContourSequence=[
                tags(ReferencedROINumber=r, ContourSequence=circles(r)) for r in radii.values()
            ],
        )
        save_dicom(f"hospital/{patient}/study/plan/rtss.dcm", contours)


def microscope():
    """ImageJ stacks of two channels, with a mask for each slice."""
    for n in range(3):
        cell = ball((12, 48, 48), 10)
        stack = rng.poisson(20 + 80 * cell[:, None], (12, 2, 48, 48)).astype(np.uint16)
        details = {"axes": "ZCYX", "spacing": 1.5, "unit": "um"}
        name = path(f"cells/well{n}.tif")
        tifffile.imwrite(name, stack, imagej=True, resolution=(4, 4), metadata=details)
        for z, plane in enumerate(cell):
            Image.fromarray(plane.astype(np.uint8)).save(path(f"cells/well{n}/mask_{z}.png"))


def square(place, row, column, edge, **properties):
    """Return a GeoJSON feature around some of a raster's pixels."""
    rows, columns = (
        row + edge * np.array([0, 0, 1, 1, 0]),
        column + edge * np.array([0, 1, 1, 0, 0]),
    )
    x, y = rasterio.transform.xy(place, rows, columns, offset="ul")
    ring = np.transpose(rasterio.warp.transform("EPSG:32633", "EPSG:4326", x, y)).tolist()
    shape = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": shape, "properties": properties}


def save_features(name, features):
    path(name).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def town():
    """Two dates of a scene, with buildings as polygons, tree heights, and a coarser cloud layer."""
    corners, heights = rng.integers(0, 84, (12, 2)), rng.uniform(0, 30, (96, 96)).astype(np.float32)
    built, features = np.zeros((2, 96, 96), np.uint8), []
    for n, (row, column) in enumerate(corners.tolist()):
        built[n % 2 :, row : row + 8, column : column + 8] = 1
        features.append(square(PLACE, row, column, 8, use="shed" if n % 3 else "house"))
    for year, roofs in zip((2020, 2024), built, strict=True):
        geotiff(f"town/{year}/north.tif", (500 + 20 * heights + 900.0 * roofs).astype(np.uint16))
    geotiff("town/change/north.tif", built[1] - built[0])
    geotiff("town/height/north.tif", heights)
    clouds = np.where(np.arange(48) < 12, 9, np.full((48, 48), 4)).astype(np.uint8)
    geotiff("town/scl/north.tif", clouds, PLACE * rasterio.Affine.scale(2))
    save_features("town/buildings.geojson", features)


def leaves():
    """Pictures in a folder for each species, with masks in colour."""
    for n in range(12):
        species, blade = ("ash", "oak")[n % 2], ball((1, 48, 48), 12 + n % 2 * 6)[0, ..., None]
        photo = rng.integers(0, 90, (48, 48, 3)) + blade * (30, 150, 30)
        Image.fromarray(photo.astype(np.uint8)).save(path(f"leaves/{species}/{n}.jpg"))
        Image.fromarray((blade * (0, 0, 255)).astype(np.uint8)).save(path(f"leaf_masks/{n}.png"))


def farms():
    """Sentinel-2 series of fields, in which wheat is green in spring and maize in summer."""
    features = []
    for n, folder in enumerate(["farms/north", "farms/south", "farms/west", "new_farms/east"]):
        place, crops = PLACE * rasterio.Affine.translation(100 * n, 0), rng.integers(0, 3, (4, 4))
        for day in np.sort(rng.choice(np.arange(90, 270), 8 + n, replace=False)):
            date = f"{folder}/{np.datetime64('2024-01-01') + day}"
            green = np.array([0, day < 180, day >= 180])[crops].repeat(16, 0).repeat(16, 1)
            scene_classes = np.full((32, 32), 4, np.uint8)
            scene_classes[:, rng.integers(16, 48) :] = 9
            cloud = (scene_classes == 9).repeat(2, 0).repeat(2, 1)
            for band, change in (("B04", -400), ("B08", 2000)):
                values = np.where(cloud, 6000, 1000 + change * green) + rng.integers(
                    0, 300, (64, 64)
                )
                geotiff(f"{date}/{band}.tif", values.astype(np.uint16), place)
            geotiff(f"{date}/SCL.tif", scene_classes, place * rasterio.Affine.scale(2))
        geotiff(
            f"farm_truth/{Path(folder).name}.tif",
            crops.repeat(16, 0).repeat(16, 1).astype("u1"),
            place,
        )
        for row, column in np.argwhere(crops * (n < 3)):
            crop = ("wheat", "maize")[crops[row, column] - 1]
            features.append(square(place, 16 * row, 16 * column, 16, crop=crop))
    save_features("fields.geojson", features)


def land_cover():
    """Classes in four tiles of degrees, and scenes of them in two UTM zones."""
    classes = rng.choice([10, 40, 80], (12, 20)).repeat(10, 0).repeat(10, 1).astype(np.uint8)
    world = rasterio.Affine(0.0002, 0, 11.98, 0, -0.0002, 48.012)
    for row, column in np.ndindex(2, 2):
        place = world * rasterio.Affine.translation(100 * column, 60 * row)
        geotiff(
            f"cover/tiles/{row}{column}.tif",
            classes[60 * row :, 100 * column :][:60, :100],
            place,
            4326,
        )
    colours = np.zeros((81, 3))
    colours[[10, 40, 80]] = (300, 900, 300), (1200, 1100, 500), (200, 400, 1100)
    corners = {"scenes/west": (11.982, 48.009), "scenes/east": (12.003, 48.009)}
    corners |= {"new/a": (11.988, 47.999), "new/b": (12.001, 47.999)}
    for name, (lon, lat) in corners.items():
        zone = f"EPSG:{32632 if lon < 12 else 32633}"
        [x], [y] = rasterio.warp.transform("EPSG:4326", zone, [lon], [lat])
        place, seen = (
            rasterio.Affine(10, 0, round(x, -1), 0, -10, round(y, -1)),
            np.zeros((96, 96), "u1"),
        )
        grids = {"src_transform": world, "src_crs": "EPSG:4326", "dst_transform": place}
        rasterio.warp.reproject(classes, seen, dst_crs=zone, **grids)
        bands = colours[seen].transpose(2, 0, 1) + rng.integers(1, 200, (3, 96, 96))
        geotiff(f"cover/{name}.tif", bands.astype(np.uint16), place, zone)


def weather():
    """A wave of warmth that drifts east, every six hours."""
    times = np.datetime64("2024-01-01", "ns") + np.arange(120) * np.timedelta64(6, "h")
    coords = {"time": times, "lat": np.arange(32) / 4 + 45, "lon": np.arange(48) / 4}
    step, _, column = np.indices((120, 32, 48))
    kelvin = 280 + 8 * np.sin((column - step) / 5) + rng.normal(0, 0.3, step.shape)
    xarray.Dataset({"t2m": (list(coords), kelvin.astype("f4"))}, coords).to_netcdf(
        path("weather.nc")
    )


for write in (volumes, layers, rows, chips, photos, decathlon, hospital, microscope, town, leaves):
    write()
for write in (farms, land_cover, weather):
    write()
