import json
import os
import shutil
import struct
import warnings
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
from helpers import cli, convert, files_of, noise, npy, pairs, shards_of, volume

import chunkify
from chunkify import DamagedStoreError


def flip(path, at=40):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "flipped chunk": lambda path, other: flip(path),
    "flipped index": lambda path, other: flip(path, -9),
    "truncated": lambda path, other: os.truncate(path, 100),
    "missing": lambda path, other: path.unlink(),
    "swapped": lambda path, other: shutil.copyfile(other, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("already_read", [False, True])
def test_damage_is_named_found_and_repaired(read_path, damage, already_read):
    arrays, patterns = pairs(2)
    store = convert(shards=(8, 24, 24), **patterns)
    clean = files_of("s.zarr")
    (other, _, path, _) = shards_of()
    if already_read:
        store["c1"]["image"][...]
    DAMAGE[damage](path, other)
    if (damage, already_read) == ("flipped index", True):  # It was checked and is in memory.
        np.testing.assert_array_equal(store["c1"]["image"][0], arrays["c1"][0])
    else:
        with pytest.raises(DamagedStoreError, match=f"{path} .case 'c1'"):
            store["c1"]["image"][...]
    result = cli("verify", "s.zarr")
    assert (result.exit_code, result.stdout.count("\n"), str(path) in result.stdout) == (1, 1, True)
    marks = {p: p.stat().st_ino for p in Path("s.zarr").rglob("c.*") if p != path}
    convert(shards=(8, 24, 24), repair=True, **patterns)
    assert files_of("s.zarr") == clean
    assert marks == {p: p.stat().st_ino for p in marks}


@pytest.mark.parametrize(
    "pattern", ["zarr.json", "_chunkify/index/*", "_chunkify/samples/*", "cases/*/image/zarr.json"]
)
@pytest.mark.parametrize("damage", ["flipped chunk", "missing"])
def test_other_files_are_repaired_too(pattern, damage):
    patterns = pairs(2)[1]
    convert(**patterns)
    clean = files_of("s.zarr")
    DAMAGE[damage](next(Path("s.zarr").glob(pattern)), None)
    assert cli("verify", "s.zarr").exit_code == 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", chunkify.ChunkifyWarning)
        convert(repair=True, **patterns)
    assert files_of("s.zarr") == clean
    assert any("index of" in str(warning.message) for warning in caught) == ("index" in pattern)


def test_a_lost_root_loses_no_case_and_a_lost_index_no_file():
    arrays = pairs(1)[0]
    patterns = pairs(2)[1]
    convert(**patterns)
    pairs(3)
    os.remove("images/c0.nrrd")
    os.remove("masks/c0_seg.nrrd")
    convert(**patterns)
    Path("s.zarr/zarr.json").write_text("")
    store = convert(repair=True, **patterns)
    assert list(store) == ["c0", "c1", "c2"]
    np.testing.assert_array_equal(store["c0"]["image"][0], arrays["c0"][0])
    shutil.rmtree("s.zarr/_chunkify/index")
    with pytest.warns(chunkify.ChunkifyWarning, match="sources are gone are not in it"):
        convert(repair=True, **patterns)
    assert list(convert(**patterns)) == ["c1", "c2"]
    assert os.listdir(store["c0"]["image"].path)


@pytest.mark.parametrize("skip_bad", [False, True])
def test_repairing_a_stack_keeps_a_case_whose_source_went_bad(skip_bad):
    for n in range(33):
        volume(f"d/{n}.nrrd", noise(8, 8, 8, seed=n))
    convert("d")
    os.truncate("d/5.nrrd", os.path.getsize("d/5.nrrd") - 50)
    flip(next(Path("s.zarr/stacks").rglob("c.*")))
    with pytest.raises(chunkify.SourceError, match=r"5\.nrrd|sources of 5"):
        convert("d", repair=True, skip_bad=skip_bad)
    np.testing.assert_array_equal(chunkify.open("s.zarr")["5"]["image"][0], noise(8, 8, 8, seed=5))


def test_repairing_a_stack_never_gives_an_old_reader_other_voxels():
    for n in range(33):
        npy(f"d/{n}.npy", noise(8, 8, seed=n))
    old = convert("d")
    npy("d/5.npy", noise(8, 8, seed=99))
    flip(next(Path("s.zarr/stacks").rglob("c.*")))
    convert("d", repair=True)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    with pytest.raises(DamagedStoreError, match="lacks a chunk"):
        old["5"]["image"][...]
    flip(next(Path("s.zarr/stacks").rglob("c.*")))
    os.remove("d/7.npy")
    with pytest.raises(chunkify.SourceError, match="sources of 7 are gone"):
        convert("d", repair=True)


def test_verify_finds_a_source_that_changed_in_secret():
    array = noise(9, 9, 9)
    convert(volume("a.nrrd", array, compress=False))
    array[1, 2, 3] += 1
    volume("a.nrrd", array, compress=False)
    result = cli("verify", "s.zarr", "--sources")
    assert (result.exit_code, "at (0, 1, 2, 3)" in result.stdout) == (1, True)


@pytest.mark.parametrize("codec", ["fast", "small"])
def test_fuzzed_shards_give_an_error_or_the_right_values(read_path, codec):
    array = noise(32, 48, high=9)
    rng = np.random.default_rng(0)
    array[:16, :16] = 3
    convert(npy("a.npy", array), chunks=16, codec=codec)
    [path] = shards_of()
    original = path.read_bytes()
    errors = 0
    entries = np.frombuffer(original[-100:-4], "<u8").reshape(6, 2).tolist()
    for trial in range(450):
        data = bytearray(original)
        forged = trial % 3
        start, length = [(0, len(data) + 4), entries[rng.integers(5) + 1], (len(data) - 100, 100)][
            forged
        ]
        for at in start + rng.integers(0, min(length - 4, 60 if trial % 2 else length), 2):
            data[at] = rng.choice([0, 255, rng.integers(256)])
        if forged:  # With a matching checksum values may differ, but memory must stay safe.
            struct.pack_into(
                "<I",
                data,
                start + length - 4,
                google_crc32c.value(bytes(data[start : start + length - 4])),
            )
        path.write_bytes(data)
        try:
            found = chunkify.open("s.zarr")["a"]["image"][0]
        except DamagedStoreError:
            errors += 1
        else:
            assert forged or np.array_equal(found, array)
    assert errors > 250


def test_a_newer_format_is_refused():
    convert(npy("a.npy", noise(9, 9)))
    root = json.loads(Path("s.zarr/zarr.json").read_text())
    root["attributes"]["chunkify"]["format"] = 4
    Path("s.zarr/zarr.json").write_text(json.dumps(root))
    for action in (lambda: chunkify.open("s.zarr"), lambda: convert("a.npy")):
        with pytest.raises(chunkify.StoreError, match=r"format 3.*Upgrade"):
            action()
