"""Input past a limit is refused by name, text stays text, and work grows as the job does."""

import errno
import gzip
import json
import os
import shlex
import shutil
import struct
import tracemalloc
import zipfile
from pathlib import Path

import dicoms
import h5py
import nibabel
import numpy as np
import pytest
from helpers import cli, convert, noise, npy, python, tiff

import chunkify
from chunkify import SourceError, UsageError


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((10**9, 8, 8), {"case_axis": 0}, "1,000,000,000 cases, and the limit is 10,000,000"),
        ((10**9, 8, 8), {"channel_axis": 0}, "1,000,000,000 channels, and the limit is 1,000,000"),
        ((10**7, 10**7), {"crop": "nonzero"}, "crop='nonzero' searches at most"),
    ],
)
def test_an_absurd_shape_is_refused(shape, options, words):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", shape, "i2", chunks=(8,) * len(shape))
    with pytest.raises(SourceError, match=rf"a\.h5.*{words}"):
        convert("a.h5", patch=(8, 8), **options)


@pytest.mark.parametrize("axes", [0, -1, 11, 2**31, "1e10"])
def test_a_metaimage_with_an_absurd_number_of_axes_is_refused(axes):
    header = f"NDims = {axes}\nDimSize = 4 3 2\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    Path("a.mha").write_bytes(header.encode() + bytes(48))
    with pytest.raises(SourceError, match=r"a\.mha.*NDims"):
        convert("a.mha")


_NRRD = b"NRRD0004\ntype: short\n"
_WHOLE = _NRRD + b"dimension: 2\nsizes: 9 9\nendian: little\n"


@pytest.mark.parametrize(
    ("name", "start", "option"),
    [
        ("a.nrrd", _NRRD, "sources"),
        ("a.nrrd", _WHOLE + b"encoding: raw\nline skip: 5\n\n", "sources"),
        ("a.nrrd", _WHOLE + b"encoding: text\n\n", "sources"),
        ("a.mha", b"NDims = 2\n", "sources"),
        ("a.csv", b"image\n", "manifest"),
        ("a.csv", "image\n".encode("utf-16"), "manifest"),
        ("a.toml", b"", "config"),
    ],
)
def test_a_file_that_runs_into_zeros_is_refused_in_little_memory(name, start, option):
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(2 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(SourceError, match=name):
            convert(**{option: name}, image="image" if option == "manifest" else None)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def test_a_huge_nifti_extension_is_refused():
    image = nibabel.Nifti1Image(noise(8, 8, 8), np.eye(4))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a sound one"))
    data = bytearray(image.to_bytes())
    Path("sound.nii").write_bytes(data)
    assert list(convert("sound.nii", "sound.zarr")) == ["sound"]
    struct.pack_into("<i", data, 352, 2**31 - 16)
    Path("a.nii.gz").write_bytes(gzip.compress(data))
    with pytest.raises(SourceError, match=r"a\.nii\.gz.*extensions of more than 64"):
        convert("a.nii.gz")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Needs named pipes.")
def test_a_named_pipe_is_refused_or_passed_over():
    npy("d/a.npy", noise(8, 8))
    for name in ("d/pipe", "b.npy", "m.csv"):
        os.mkfifo(name)
    assert list(convert("d")) == ["a"]
    for options in ({"sources": "b.npy"}, {"manifest": "m.csv", "image": "x"}):
        with pytest.raises(SourceError, match="is a named pipe"):
            convert(output="t.zarr", **options)


def test_absurd_batch_sizes_and_thread_counts_are_refused():
    store = convert({"a": noise(8, 8)})
    with pytest.raises(UsageError, match="from 1 to 1,024"):
        chunkify.Loader(store, chunkify.RandomWindows(8), threads=10**6)
    with pytest.raises(UsageError, match="workers="):
        convert({"a": noise(8, 8)}, "t.zarr", workers=5000)
    with pytest.raises(UsageError, match="Use a smaller batch_size"):
        next(iter(chunkify.Loader(store, chunkify.RandomWindows(10**12, size=1), 10**11)))
    [batch] = chunkify.Loader(store, chunkify.GridWindows(), 10**11)
    assert batch["case"] == ["a"]


@pytest.mark.parametrize("name", ["$(oak) 'a' -b", "a=b", "Trees, mixed", "\x1b[32moak"])
def test_the_printed_command_gives_the_same_class_names(name):
    options = {"image": npy("a.npy", noise(8, 8)), "label": npy("b.npy", np.ones((8, 8), "u1"))}
    convert(part=(1, 2), classes={name: 1}, **options)
    with pytest.raises(chunkify.StoreError) as unfinished:
        chunkify.open("s.zarr")
    command = shlex.split(str(unfinished.value).partition("chunkify convert")[2])
    assert cli("convert", *command).exit_code == 0
    assert chunkify.open("s.zarr").classes[1] == name


def test_a_store_opens_by_the_path_that_it_was_written_to():
    convert(npy("a.npy", noise(8, 8)), "out\\s.zarr")
    assert list(chunkify.open("out\\s.zarr")) == ["a"]


def test_a_full_temporary_folder_is_named_and_skips_no_case(monkeypatch):
    def fill(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with zipfile.ZipFile("z.zip", "w") as archive:
        archive.write(npy("a.npy", noise(1000, 1000)))
    monkeypatch.setattr(shutil, "copyfileobj", fill)
    with pytest.raises(chunkify.StoreError, match="is full. Set TMPDIR"):
        convert("z.zip", patch=64, skip_bad=True)


@pytest.mark.parametrize("has_read", [False, True])
@pytest.mark.parametrize("option", ["prune", "overwrite"])
def test_a_reader_of_a_pruned_store_is_told_to_open_it_again(option, has_read):
    store = convert(npy("a.npy", noise(20, 20)))
    if has_read:
        store["a"]["image"][...]
    convert(npy("a.npy", array := noise(21, 21)), **{option: True})
    with pytest.raises(chunkify.StoreError, match=r"was pruned.*Open it again") as raised:
        list(chunkify.Loader(store, chunkify.GridWindows()))
    assert "--repair" not in str(raised.value)
    np.testing.assert_array_equal(chunkify.open("s.zarr")["a"]["image"][0], array)


def count_calls(monkeypatch, owner, name):
    """A list that gets the arguments of each call."""
    calls = []
    function = getattr(owner, name)

    def counted(*given, **more):
        calls.append(given)
        return function(*given, **more)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(("crs", "west"), [("EPSG:32633", 500_000), ("EPSG:4326", 170)])
def test_a_tile_looks_only_at_the_points_near_it(crs, west, monkeypatch):
    import rasterio

    from chunkify.geometry.grids import Grid

    for row, col in np.ndindex(6, 6):
        place = rasterio.Affine(0.25, 0, west + 4 * col, 0, -0.25, 40 - 4 * row)
        tiff(f"d/{row}_{col}.tif", noise(16, 16), crs=crs, transform=place)
    store = convert("d")
    east, south = np.random.default_rng(0).uniform(0, 24, (2, 5000))
    x = (west + east + 180) % 360 - 180 if crs == "EPSG:4326" else west + east
    calls = count_calls(monkeypatch, Grid, "to_indexes")
    [batch] = chunkify.Loader(store, chunkify.PointWindows(x=x, y=40 - south), 5000)
    assert batch["case"] == [
        f"{int(s // 4)}_{int(e // 4)}" for e, s in zip(east, south, strict=True)
    ]
    assert sum(len(points) for _, points in calls) < 2 * 5000


def test_each_date_of_a_scene_is_compared_with_few_others(monkeypatch):
    import rasterio

    from chunkify.sampling import blocks

    for n in range(60):
        place = rasterio.Affine(1, 0, 500_000 + n % 7, 0, -1, 5_000_000 - n // 7)
        tiff(f"d/{n}.tif", noise(128, 128), transform=place)
    train, _ = convert("d").split(0.5, 0.5, blocks=32)
    calls = count_calls(monkeypatch, blocks, "footprints")
    next(iter(chunkify.Loader(train, chunkify.RandomWindows(8), 8)))
    assert len(calls) < 6 * 60


def test_verify_reads_the_headers_of_a_folder_of_many_series_once(monkeypatch):
    from chunkify.sources.formats.dicom import files

    for n in range(8):
        tags = {"SeriesNumber": n + 1, "SeriesInstanceUID": f"1.2.{n + 1}"}
        dicoms.series("flat", noise(3, 8, 8, seed=n), range(3), **tags)
    assert len(convert("flat")) == 8
    calls = count_calls(monkeypatch, files, "read_file")
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    assert len(calls) <= 2 * 24


def test_a_keypoint_record_without_an_axis_is_refused():
    Path("a.json").write_text(json.dumps([{"x": 1, "y": 2}, [1, 2]]))
    with pytest.raises(SourceError, match="lacks an axis"):
        convert(npy("a.npy", noise(8, 8)), keypoints="a.json", keypoint_coords="xy")


_FORKING = """
import os, signal, threading, time, chunkify
store = chunkify.open("s.zarr")
threading.Thread(target=lambda: store["a"]["image"][...]).start()
time.sleep({delay})
if not os.fork():
    signal.alarm(100)
    os._exit(int(store["a"]["image"][...].sum() != 64))
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Needs fork.")
@pytest.mark.parametrize("delay", [0.01, 0.1, 0.3, 0.5, 0.7])
def test_a_child_that_is_forked_during_a_first_read_reads_too(delay):
    assert convert({"a": np.ones((8, 8), "i2")})["a"]["image"][...].all()
    python("-c", _FORKING.format(delay=delay))


@pytest.mark.parametrize(
    "change",
    [
        "sys.modules['numba.misc.appdirs'] = None",
        "del numba.core.compiler.CompileResult._reduce",
        "numba.core.compiler.CompileResult._rebuild = None",
    ],
)
def test_a_change_in_numbas_private_names_costs_only_the_cache(change, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.getcwd())
    monkeypatch.setenv("CHUNKIFY_PORTABLE", "1")
    npy("a.npy", noise(8, 8))
    job = "import chunkify; chunkify.convert('a.npy', 's.zarr', patch=4)"
    python("-c", f"import sys, numba; {change}; {job}")
    assert chunkify.open("s.zarr")["a"]["image"].stats.count == (64,)
