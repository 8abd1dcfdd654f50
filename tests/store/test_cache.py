import contextlib
import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import services
from helpers import batch_of, check_batches, convert, noise, npy, pairs, shards_of

import chunkify
from chunkify import augment as A
from chunkify.store.storage.cache import DiskCache

pytest.importorskip("s3fs")


def kept():
    return sorted(Path("cache/chunkify-cache/files").iterdir())


def used():
    return sum(file.stat().st_size for file in kept())


def whole(store):
    return {name: case["image"][0] for name, case in store.items()}


def arrays_in(output="s.zarr", count=6, seed=0):
    arrays = {f"a{n}": noise(100 + n, 100, seed=seed + n, high=30000) for n in range(count)}
    files = [npy(f"{seed}/{name}.npy", array) for name, array in arrays.items()]
    convert(files, output, patch=32)
    return arrays


def test_a_second_epoch_makes_no_request_even_in_a_new_worker(remote, read_path):
    arrays, patterns = pairs(3)
    convert(output=remote.output, **patterns)
    store = chunkify.open(remote.url, cache="cache", cache_size="10MB")
    windows = chunkify.RandomWindows(30, foreground=0.5)
    expected = batch_of(remote.output, [A.Rotate(30)], 30, windows=windows)
    batch_of(store, None, 30, windows=windows)
    remote.proxy.requests.clear()
    for cached in (store, pickle.loads(pickle.dumps(store.select(list(store))))):
        check_batches(cached, arrays, count=40)
        found = batch_of(cached, [A.Rotate(30)], 30, windows=windows)
        np.testing.assert_array_equal(found["image"], expected["image"])
    assert remote.proxy.requests == []


def test_a_network_drive_is_read_once(read_path):
    arrays = arrays_in()
    whole(chunkify.open("s.zarr", cache="cache"))
    shutil.rmtree("s.zarr/cases")
    np.testing.assert_equal(whole(chunkify.open("s.zarr", cache="cache")), arrays)


def test_a_cache_that_is_too_small_keeps_what_it_has(http, read_path):
    arrays = arrays_in()
    runs = []
    for _ in range(2):
        store = chunkify.open(http.url, cache="cache", cache_size=100_000)
        np.testing.assert_equal(whole(store.select(list(store)[:: -1 if runs else 1])), arrays)
        check_batches(store, {name: [array] for name, array in arrays.items()}, count=20)
        assert 60_000 < used() <= 100_000
        runs.append({file: file.stat().st_ino for file in kept()})
    assert runs[0] == runs[1]


def test_a_later_store_takes_the_room_and_the_earlier_one_reads_on(read_path):
    first = arrays_in("first.zarr")
    second = arrays_in("second.zarr", seed=9)
    Path("cache").mkdir()
    Path("cache/notes.txt").write_text("mine")
    earlier = chunkify.open("first.zarr", cache="cache", cache_size=220_000)
    whole(earlier)
    whole(later := chunkify.open("second.zarr", cache="cache", cache_size=220_000))
    np.testing.assert_equal(whole(earlier), first)
    shutil.rmtree("second.zarr/cases")
    np.testing.assert_equal(whole(later), second)
    assert used() <= 220_000 and Path("cache/notes.txt").read_text() == "mine"
    chunkify.open("first.zarr", cache="cache", cache_size=50_000)
    assert used() <= 50_000


def flip(files):
    for file in files:
        data = bytearray(file.read_bytes())
        data[30] ^= 1
        file.write_bytes(data)


def rotate(files):
    for file, data in zip(files[1:] + files[:1], [f.read_bytes() for f in files], strict=True):
        file.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "swapped": rotate,
    "cut": lambda files: [os.truncate(file, file.stat().st_size // 2) for file in files],
    "zeroed": lambda files: [file.write_bytes(bytes(file.stat().st_size)) for file in files],
    "removed": lambda files: shutil.rmtree("cache"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("reopen", [False, True])
def test_a_damaged_copy_is_fetched_again(http, read_path, damage, reopen):
    arrays = arrays_in()
    whole(store := chunkify.open(http.url, cache="cache"))
    DAMAGE[damage](kept())
    store = chunkify.open(http.url, cache="cache") if reopen else store
    check_batches(store, {name: [array] for name, array in arrays.items()}, count=200, threads=4)
    np.testing.assert_equal(whole(store), arrays)
    http.proxy.requests.clear()
    np.testing.assert_equal(whole(store), arrays)
    assert http.proxy.requests == []


@pytest.mark.parametrize("damage", ["flipped", "cut", "removed"])
def test_damage_in_the_store_is_named_there_and_repair_cures_it(http, read_path, damage):
    arrays = arrays_in(count=1)
    [shard] = shards_of()
    if damage == "removed":
        shard.unlink()
    else:
        DAMAGE[damage]([shard])
    with pytest.raises(chunkify.DamagedStoreError, match=f"{http.url}/cases/a0.*repair=True"):
        whole(chunkify.open(http.url, cache="cache"))
    convert("0/a0.npy", patch=32, repair=True)
    np.testing.assert_equal(whole(chunkify.open(http.url, cache="cache")), arrays)


def test_an_update_fetches_only_what_changed(http):
    arrays = arrays_in()
    whole(chunkify.open(http.url, cache="cache"))
    arrays["a1"] = noise(101, 100, seed=99)
    convert(npy("0/a1.npy", arrays["a1"]), patch=32)
    http.proxy.requests.clear()
    np.testing.assert_equal(whole(chunkify.open(http.url, cache="cache")), arrays)
    assert {path.split("/")[3][:2] for path in http.proxy.requests if "/cases/" in path} == {"a1"}


def test_a_store_made_anew_from_a_file_that_looks_the_same_is_not_served_stale():
    """Its index is the same too: a mirrored array has the same statistics."""
    values = noise(8, 8, dtype="u1", high=256)
    indexes = set()
    for array in (values, values[::-1]):
        os.utime(npy("a.npy", array), (0, 0))
        shutil.rmtree("s.zarr", ignore_errors=True)
        convert("a.npy")
        indexes.update(os.listdir("s.zarr/_chunkify/index"))
        np.testing.assert_array_equal(whole(chunkify.open("s.zarr", cache="cache"))["a"], array)
    assert len(indexes) == 1


def test_the_folder_may_be_deleted_again_and_again():
    arrays = arrays_in()
    store = chunkify.open("s.zarr", cache="cache")
    for _ in range(4):
        shutil.rmtree("cache")
        whole(store)
    shutil.rmtree("s.zarr/cases")
    np.testing.assert_equal(whole(store), arrays)


def test_a_shard_that_is_replaced_while_it_is_fetched_is_not_kept(http):
    arrays_in(count=2)
    first, second = shards_of()

    def swap(request):
        if is_download(request):
            first.write_bytes(second.read_bytes())

    store = chunkify.open(http.url, cache="cache")
    before = kept()
    http.proxy.fault = swap
    with pytest.raises(chunkify.DamagedStoreError, match="replaced while it was read"):
        whole(store)
    assert kept() == before


READ = """
import sys, chunkify
store = chunkify.open(sys.argv[1], cache="cache", cache_size=sys.argv[2])
print([int(case["image"][0].sum()) for case in store.values()])
"""


def reader(url, size):
    return subprocess.Popen([sys.executable, "-c", READ, url, size], stdout=subprocess.PIPE)


def is_downloading():
    """A shard's file is larger than the index's."""
    with contextlib.suppress(FileNotFoundError):
        return any(file.suffix and file.stat().st_size > 20_000 for file in kept())


def is_download(request):
    return (request.headers["Range"] or "").startswith("bytes=0-")


@pytest.mark.parametrize("size", ["1MB", "100kB"])
def test_processes_share_each_download_and_the_limit(http, size):
    arrays = arrays_in()
    downloads = []
    http.proxy.delay = 0.05
    http.proxy.fault = lambda request: downloads.append(request) if is_download(request) else None
    for process in [reader(http.url, size) for _ in range(3)]:
        assert process.communicate()[0].decode() == f"{[int(a.sum()) for a in arrays.values()]}\n"
    assert len(downloads) == len(arrays) if size == "1MB" else 60_000 < used() <= 100_000


def test_a_kill_during_a_download_costs_no_room(http):
    arrays_in(count=1)
    http.proxy.fault = lambda request: "stall" if is_download(request) else None
    with reader(http.url, "40kB") as process:
        services.wait_for(is_downloading, "a download")
        process.send_signal(signal.SIGKILL)
    other = arrays_in("other.zarr", count=1, seed=5)
    whole(store := chunkify.open("other.zarr", cache="cache", cache_size="40kB"))
    shutil.rmtree("other.zarr/cases")
    np.testing.assert_equal(whole(store), other)
    assert used() <= 40_000 and not any(file.suffix for file in kept())


def test_a_download_that_is_stuck_holds_up_no_other_reader(http, monkeypatch):
    monkeypatch.setattr("chunkify.store.storage.cache._STUCK_SECONDS", 0.2)
    arrays = arrays_in(count=1)
    http.proxy.fault = lambda request: "stall" if is_download(request) else None
    with reader(http.url, "1MB") as process:
        try:
            services.wait_for(is_downloading, "a download")
            process.send_signal(signal.SIGSTOP)
            http.proxy.fault = lambda request: None
            np.testing.assert_equal(whole(chunkify.open(http.url, cache="cache")), arrays)
        finally:
            process.kill()


def test_a_full_disk_costs_one_warning(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    arrays = arrays_in()
    store = chunkify.open("s.zarr", cache="cache")
    monkeypatch.setattr(DiskCache, "_write_ledger", full)
    with pytest.warns(chunkify.ChunkifyWarning, match="No space left") as caught:
        np.testing.assert_equal(whole(store), arrays)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_size": "1GB"}, "needs cache="),
        ({"cache": "cache", "cache_size": "much"}, "Write it like 8GB"),
        ({"cache": True}, "Give a folder"),
        ({"cache": ""}, "Give a folder"),
        ({"cache": "s3://bucket/cache"}, "local disk"),
        ({"cache": "0/a0.npy"}, "Not a directory"),
    ],
)
def test_wrong_options(options, cause):
    arrays_in(count=1)
    with pytest.raises(chunkify.UsageError, match=cause):
        chunkify.open("s.zarr", **options)
