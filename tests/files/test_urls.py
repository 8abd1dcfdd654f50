"""Sources on S3, on the web and in zip archives give the store that local files give."""

import base64
import contextlib
import json
import os
import shutil
import zipfile
import zlib
from pathlib import Path

import dicoms
import h5py
import mrcfile
import netCDF4
import network
import nibabel
import numpy as np
import pytest
import rasterio.shutil
import tifffile
import zarr
from helpers import cli, convert, files_of, noise, npy, only, pairs, picture, python, tiff, volume

import chunkify
from chunkify import SourceError

pytest.importorskip("s3fs")


def upload(folder, url):
    import s3fs

    files = s3fs.S3FileSystem(skip_instance_cache=True)
    files.pipe({f"{url}/{name}": data for name, data in files_of(folder).items()})
    return files


def zipped(folder, path="all.zip", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files_of(folder).items():
            archive.writestr(name, data)
    return path


@pytest.fixture
def web():
    with network.web_server(lists=True) as port, network.proxy(port) as proxy:
        yield proxy


@pytest.fixture(params=["s3", "http", "zip", "zip on the web"])
def publish(request):
    """A function that makes the folder `d` available elsewhere, and says where."""
    if request.param == "s3":
        url = request.getfixturevalue("s3").url.removesuffix(".zarr")

        def uploaded():
            upload("d", url)
            return url

        return uploaded
    if request.param == "zip":
        return lambda: zipped("d")
    url = request.getfixturevalue("web").url
    return lambda: f"{url}/{'d' if request.param == 'http' else zipped('d')}"


def assert_equal_stores(store, local):
    assert (list(store), store.fields, store.classes) == (list(local), local.fields, local.classes)
    for name, case in store.items():
        np.testing.assert_array_equal(case.affine, local[name].affine)
        assert (case.crs, case.attrs) == (local[name].crs, local[name].attrs)
        for field in store.fields:
            ours, theirs = case[field], local[name][field]
            assert (ours.dtype, ours.nodata, ours.channels) == (
                theirs.dtype,
                theirs.nodata,
                theirs.channels,
            )
            np.testing.assert_array_equal(ours[...], theirs[...])
            np.testing.assert_array_equal(ours.stats.count, theirs.stats.count)


def write_volumes():
    array = noise(6, 20, 24)
    for name in ("a.nrrd", "b.nhdr", "c.mha", "d.mhd", "e.nii", "f.nii.gz"):
        volume(f"d/{name}", array + len(name), compress=name != "e.nii")
    nibabel.save(nibabel.Nifti1Pair(array, np.eye(4)), "d/g.img")
    nibabel.save(nibabel.Nifti2Image(array, np.eye(4)), "d/h.nii")
    dicoms.series("d/i", array, range(6))
    with mrcfile.new("d/j.mrc.gz", array, compression="gzip") as file:
        file.voxel_size = 2
    volume("d/k.nii", noise(40, 128, 128))  # More than the start of a member, which is kept.
    slices = "".join(f"z{n}.raw\n" for n in range(6))
    for n, plane in enumerate(array):
        plane.tofile(f"d/z{n}.raw")
    Path("d/l.nhdr").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 24 20 6\nspacings: 1 1 1\nendian: little\n"
        f"encoding: raw\ndata file: LIST\n{slices}"
    )


def write_arrays():
    array = noise(6, 20, 24)
    npy("d/a b%20#é.npy", array)
    np.savez_compressed("d/b.npz", x=array + 1)
    tifffile.imwrite("d/c.tif", array + 2, compression="zlib", photometric="minisblack")
    tifffile.imwrite("d/d.tif", array + 3, photometric="minisblack")
    with h5py.File("d/e.h5", "w") as file:
        file.create_dataset("x", data=array + 4, chunks=(2, 8, 8), compression="gzip")
    layout = {"chunks": (2, 8, 8), "shards": (6, 16, 16)}  # With data=, zarr 3.1.2 races on shards.
    zarr.create_array("d/f.zarr", shape=array.shape, dtype=array.dtype, **layout)[...] = array + 5
    zarr.open_group("d/g.zarr", mode="w", zarr_format=2).create_array("x", data=array + 6)
    with netCDF4.Dataset("d/h.nc", "w", format="NETCDF3_CLASSIC") as file:
        for name, length in zip("zyx", array.shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("v", "i2", tuple("zyx"))[...] = array + 7


def write_rasters():
    array = noise(40, 50, dtype="u1", high=200)
    tiff("d/a.tif", array, driver="COG", nodata=7)
    tiff("d/b.png", array, driver="PNG", nodata=9)  # Its place and nodata are in a sidecar.
    tiff("d/c.bil", array, driver="EHdr")
    Path("d/sub").mkdir()
    Path("d/sub/d.vrt").write_text(
        '<VRTDataset rasterXSize="50" rasterYSize="40"><SRS>EPSG:32633</SRS><GeoTransform>0,10,0,0,'
        '0,-10</GeoTransform><VRTRasterBand dataType="Byte" band="1"><SimpleSource><SourceFilename '
        'relativeToVRT="1">../a.tif</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>'
    )
    picture("d/e.jpg", array)
    picture("d/f.pgm", array)
    tiff("d/g.tif", array)
    tiff("d/h.asc", array, driver="AAIGrid")
    tiff("d/i.img", array, driver="ENVI")
    picture("d/j.tif", array)
    picture("d/k.jpg", array)
    for name in ("j.tfw", "k.jgw"):
        Path("d", name).write_text("10\n0\n0\n-10\n500\n900\n")
    Path("d/g.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>3</NoDataValue></PAMRasterBand>'
        "</PAMDataset>"
    )


@pytest.mark.filterwarnings("ignore:The cases differ")
@pytest.mark.parametrize("write", [write_volumes, write_arrays, write_rasters])
def test_every_format_from_every_place(write, publish):
    write()
    patch = 8 if write is write_rasters else (8, 8, 8)
    local = convert("d", "local.zarr", patch)
    assert len(local) == {write_volumes: 12, write_arrays: 8, write_rasters: 11}[write]
    assert_equal_stores(convert(publish(), patch=patch), local)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_many_mosaics_in_an_archive_on_many_threads():
    """GDAL holds a lock of its own while it calls Python for a mosaic's files."""
    with zipfile.ZipFile("d.zip", "w") as archive:
        for n in range(48):
            archive.write(tiff(f"{n}.tif", noise(9, 9, seed=n)))
            rasterio.shutil.copy(f"{n}.tif", f"{n}.vrt", driver="VRT")
            archive.write(f"{n}.vrt")
    options = "--image d.zip/{case}.vrt -o s.zarr --patch 8 --stack never --workers 8"
    python("-m", "chunkify", "convert", *options.split())
    for name, case in chunkify.open("s.zarr").items():
        np.testing.assert_array_equal(case["image"][0], noise(9, 9, seed=int(name)))


def write_chips(count=34):
    lines = ["chip,B02,B03,label,fold"]
    for n in range(count):
        for at, name in enumerate(("B02", "B03", "label")):
            tiff(f"d/{n}/{name}.tif", noise(16, 16, seed=3 * n + at, high=5), compress="deflate")
        lines.append(f"c{n},{n}/B02.tif,{n}/B03.tif,{n}/label.tif,{n % 2}")
    Path("d/train.csv").write_text("\n".join(lines))
    return {"case_column": "chip", "image": "B02,B03", "label": "label", "patch": "all"}


def test_the_chips_job_by_manifest_and_by_pattern_and_its_updates(publish):
    options = write_chips()
    local = convert(output="local.zarr", manifest="d/train.csv", **options)
    url = publish()
    assert_equal_stores(convert(manifest=f"{url}/train.csv", **options), local)
    before = files_of("s.zarr")
    convert(manifest=f"{url}/train.csv", **options)
    assert files_of("s.zarr") == before

    def by_pattern(root, output):
        patterns = {"image": "{case}/{channel}.tif", "label": "{case}/label.tif"}
        return convert(
            output=output, **{key: f"{root}/{pattern}" for key, pattern in patterns.items()}
        )

    assert_equal_stores(by_pattern(url, "p.zarr"), by_pattern("d", "q.zarr"))
    size = os.path.getsize("d/5/B03.tif")
    values = only(convert("d/5/B03.tif", "t.zarr"))["image"][0]
    for seed in range(100):  # Another file of the same size.
        tiff("d/5/B03.tif", changed := noise(16, 16, seed=1000 + seed, high=5), compress="deflate")
        if os.path.getsize("d/5/B03.tif") == size:
            break
    assert os.path.getsize("d/5/B03.tif") == size and (changed != values).any()
    store = convert(manifest=f"{publish()}/train.csv", **options)
    np.testing.assert_array_equal(store["c5"]["image"][1], changed)


def test_the_members_of_an_archive_in_fsspecs_form():
    _, patterns = pairs()
    shutil.copytree("images", "d/images")
    shutil.copytree("masks", "d/masks")
    chained = {key: f"zip://{pattern}::{zipped('d')}" for key, pattern in patterns.items()}
    assert_equal_stores(convert(**chained), convert(output="local.zarr", **patterns))


def test_a_flipped_bit_in_an_archive_is_noticed():
    npy("d/a.npy", noise(900, 900))
    data = bytearray(Path(zipped("d", method=zipfile.ZIP_STORED)).read_bytes())
    data[len(data) * 3 // 4] ^= 1
    Path("all.zip").write_bytes(data)
    with pytest.raises(SourceError, match=r"all.zip/a.npy cannot be read: Bad CRC"):
        convert("all.zip")


def test_only_the_needed_ranges_of_a_cog_are_asked_for(web):
    array = noise(2048, 2048)
    lengths = []
    tiff("a.tif", array, driver="COG", blocksize=256)

    def count(request):
        if request.command == "GET" and request.path == "/a.tif":
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            lengths.append(last - first)

    web.fault = count
    case = only(convert(f"{web.url}/a.tif", crop="1000:1200,300:500"))
    np.testing.assert_array_equal(case["image"][0], array[1000:1200, 300:500])
    assert sum(lengths) < os.path.getsize("a.tif") / 8


@pytest.mark.filterwarnings("ignore:.*is not answering")
@pytest.mark.parametrize("fault", [503, "hang-up", "half a reply"])
def test_failing_requests_are_tried_again(web, fault):
    write_rasters()
    calls = iter(range(10**6))
    web.fault = lambda request: fault if next(calls) % 7 == 3 else None
    assert_equal_stores(convert(f"{web.url}/d/g.tif"), convert("d/g.tif", "l.zarr"))


def test_a_refusal_while_gdal_reads_is_no_blank_tile(web):
    tiff("a.tif", noise(600, 600), tiled=True)
    is_late = lambda request: not (request.headers["Range"] or "bytes=0").startswith("bytes=0")  # noqa: E731
    web.fault = lambda request: 403 if is_late(request) else None
    with pytest.raises(SourceError, match=r"Cannot reach .*a.tif: status 403"):
        convert(f"{web.url}/a.tif", crop="300:,300:")


def test_a_file_that_changes_during_the_run_is_not_stored(web):
    npy("a.npy", noise(300, 300))

    def change(request):
        if (request.headers["Range"] or "").endswith(f"-{os.path.getsize('a.npy') - 1}"):
            npy("a.npy", noise(300, 300, seed=1))

    web.fault = change
    with pytest.raises(SourceError, match="was changed or removed during this run"):
        convert(f"{web.url}/a.npy")


def test_what_cannot_be_found_says_why(web):
    with network.web_server() as port, pytest.raises(SourceError, match=r"not list .* manifest="):
        convert(image=f"http://127.0.0.1:{port}/d/{{case}}.tif")
    with pytest.raises(SourceError, match=r"a\.tif does not exist"):
        convert(f"{web.url}/a.tif")
    Path("a.zip").write_bytes(b"PK")
    with pytest.raises(SourceError, match="no whole zip archive"):
        convert("a.zip")


def everything_in(folder):
    """Its bytes, and all that is deflated within them."""
    for data in files_of(folder).values():
        yield data
        for at in (n for n in range(len(data) - 1) if data[n] == 0x78):
            with contextlib.suppress(zlib.error):
                yield zlib.decompressobj().decompress(data[at:])


@pytest.mark.parametrize("way", ["query", "password"])
def test_secrets_are_used_but_never_stored_or_shown(way):
    secret = ["SECRET1"]

    def allows(request):
        basic = base64.b64encode(f"me:{secret[0]}".encode()).decode()
        return request.path.endswith(f"sig={secret[0]}") or basic in str(request.headers)

    def run(*extra):
        user, query = (
            (f"me:{secret[0]}@", "") if way == "password" else ("", f"?se=1&sig={secret[0]}")
        )
        urls = [f"http://{user}127.0.0.1:{port}/d/{name}{query}" for name in ("g.tif", "a.tif")]
        Path("m.csv").write_text(f"image,other\n{urls[0]},{urls[1]}\n")
        flags = "--manifest", "m.csv", "--image", "image", "--like", urls[1], "--patch", 8
        result = cli("convert", "-v", "-o", "s.zarr", *flags, *extra)
        assert result.exit_code == 0, result.output
        assert "SECRET" not in result.output
        assert not any(b"SECRET" in data for data in everything_in("s.zarr"))

    write_rasters()
    with network.web_server(allows=allows) as port:
        run("--dry-run")
        run("--part", "1/2")
        run()
        assert chunkify.open("s.zarr")["g"]["image"].nodata == (3,)  # From its sidecar.
        before = files_of("s.zarr")
        secret[0] = "SECRET2"
        run()
    assert files_of("s.zarr") == before


def test_files_that_differ_only_in_their_query_stay_apart():
    npy("0.npy", noise(9, 9))
    npy("1.npy", noise(9, 9, seed=1))

    def choose(request):
        shutil.copy(f"{request.path.partition('id=')[2][0]}.npy", "get.npy")
        return True

    with network.web_server(allows=choose) as port:
        rows = [f"c{n},http://127.0.0.1:{port}/get.npy?id={n}&token=x" for n in (0, 1)]
        for row in rows:
            Path("m.csv").write_text(f"case,image\n{row}")
            store = convert(manifest="m.csv", image="image", workers=1)
    for n in (0, 1):
        np.testing.assert_array_equal(store[f"c{n}"]["image"][0], noise(9, 9, seed=n))


def test_presigned_urls_with_parts_and_on_dask(s3):
    import distributed

    options = write_chips(4)
    url = s3.url.removesuffix(".zarr")
    files = upload("d", url)
    names = ("B02", "B03", "label")
    rows = [
        [f"c{n}", *(files.url(f"{url}/{n}/{name}.tif") for name in names), str(n % 2)]
        for n in range(4)
    ]
    Path("m.csv").write_text("\n".join(map(",".join, [["chip", *names, "fold"], *rows])))
    local = convert(output="local.zarr", manifest="d/train.csv", **options)
    convert(manifest="m.csv", part="2/2", **options)
    settings = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        assert_equal_stores(convert(manifest="m.csv", scheduler=client, **options), local)
    assert not any(b"Signature" in data for data in everything_in("s.zarr"))


def test_a_data_set_and_keypoints_by_url(publish):
    pairs(2)
    shutil.copytree("images", "d/images")
    shutil.copytree("masks", "d/masks")
    training = [{"image": f"./images/c{n}.nrrd", "label": f"./masks/c{n}_seg.nrrd"} for n in (0, 1)]
    described = {"modality": {"0": "CT"}, "labels": {"0": "air", "1": "a"}, "training": training}
    Path("d/dataset.json").write_text(json.dumps(described))
    npy("d/c0.npy", np.ones((1, 3)))
    npy("d/c1.npy", np.full((1, 3), 2))
    url = publish()
    options = {"keypoint_coords": "index"}
    store = convert(f"{url}/dataset.json", keypoints=f"{url}/{{case}}.npy", **options)
    assert_equal_stores(store, convert("d/dataset.json", "local.zarr"))
    assert store["c1"].keypoints.tolist() == [[2, 2, 2]]


def test_an_ome_tiff_in_several_files(publish):
    array = noise(2, 20, 24, dtype="u2")
    uuids = ["urn:uuid:1", "urn:uuid:2"]
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">{urn}</UUID>'
        "</TiffData>"
        for z, urn in enumerate(uuids)
    )
    Path("d").mkdir()
    for z, urn in enumerate(uuids):
        text = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="{urn}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" '
            f'Type="uint16" SizeX="24" SizeY="20" SizeZ="2" SizeC="1" SizeT="1"><Channel '
            f'ID="Channel:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"d/{z}.ome.tif", array[z], description=text, metadata=None)
    np.testing.assert_array_equal(only(convert(publish()))["image"][0], array)
