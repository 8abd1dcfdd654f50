import json
import multiprocessing
import os
import socket
import threading

import network
import numpy as np
import pytest
from helpers import check_batches, cli, convert, noise, npy, pairs, shards_of

import chunkify
from chunkify.store.storage import lock
from chunkify.store.storage.base import write
from chunkify.store.storage.locations import open_storage

pytest.importorskip("s3fs")


def test_convert_update_read_and_repair_on_s3(bucket, read_path):
    url = f"{bucket}/{read_path}.zarr"
    (arrays, patterns) = pairs(2)
    assert convert(output=url, part="1/2", **patterns) is None
    check_batches(convert(output=url, **patterns), arrays)
    arrays, _ = pairs(3)
    store = convert(output=url, prune=True, **patterns)
    storage = open_storage(url)
    assert (len(storage.names("cases")), storage.names("_chunkify")) == (
        4,
        ["index", "samples", "zarr.json"],
    )
    check_batches(store, arrays)
    storage.delete(store["c1"]["image"].path.removeprefix(f"{url}/") + "/c.0.0.0.0")
    with pytest.raises(chunkify.DamagedStoreError, match=r"case 'c1'.*missing"):
        store["c1"]["image"][...]
    convert(output=url, repair=True, **patterns)
    assert cli("verify", url, "--sources").exit_code == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_reads_after_its_parent(bucket):
    arrays, patterns = pairs(2)
    store = convert(output=f"{bucket}/fork.zarr", **patterns)
    check_batches(store, arrays)
    child = multiprocessing.get_context("fork").Process(target=check_batches, args=(store, arrays))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_the_lease_keeps_out_a_second_run_but_not_after_a_kill(bucket):
    url = f"{bucket}/lease.zarr"
    convert(npy("a.npy", noise(9, 9)), url)
    with lock.exclusive(open_storage(url)), pytest.raises(chunkify.StoreError, match="Another run"):
        convert("a.npy", url)
    write(
        open_storage(url),
        "_chunkify/lease",
        json.dumps([socket.gethostname(), 2**22 + 1, 9e9]).encode(),
    )
    assert list(convert("a.npy", url)) == ["a"]


def test_ranges_are_merged(remote):
    array = noise(64, 64)
    convert(npy("a.npy", array), remote.output, chunks=8)
    field = chunkify.open(remote.url)["a"]["image"]
    field[0, 0, 0]
    remote.proxy.requests.clear()
    np.testing.assert_array_equal(field[0], array)
    assert len(remote.proxy.requests) == 2  # The chunks, and the seal.


def test_64_ranges_are_read_at_once(remote):
    convert(npy("a.npy", noise(64, 64)), remote.output)
    storage = open_storage(remote.url)
    data = storage.read("zarr.json")
    everyone = threading.Barrier(64)

    def hold(request):
        everyone.wait(10)

    remote.proxy.fault = hold
    parts = storage.read_ranges([("zarr.json", at, 1) for at in range(64)])
    assert b"".join(parts) == data[:64] and not everyone.broken


@pytest.mark.parametrize(
    "use",
    [
        lambda store: chunkify.Normalize.fit(store, "ct"),
        lambda store: next(iter(chunkify.Loader(store, chunkify.RandomWindows(99, foreground=1)))),
        lambda store: next(iter(chunkify.Loader(store, chunkify.RandomWindows(99, min_valid=1)))),
    ],
    ids=["ct", "foreground", "min_valid"],
)
def test_the_samples_of_many_cases_are_fetched_together(http, use):
    convert(**pairs(8)[1])
    together = threading.Barrier(8)

    def hold_samples(request):
        if "/samples/" in request.path:
            together.wait(10)

    http.proxy.fault = hold_samples
    use(chunkify.open(http.url))
    assert not together.broken
    assert sum("/samples/" in path for path in http.proxy.requests) == 8


def test_a_shard_that_is_cut_short_while_open_is_damage(http):
    convert(npy("a.npy", noise(64, 64)))
    field = chunkify.open(http.url)["a"]["image"]
    field[0, 0, 0]
    os.truncate(shards_of()[0], 100)
    with pytest.raises(chunkify.DamagedStoreError, match="case 'a'"):
        field[0]


def test_a_server_that_ignores_ranges_is_noticed():
    array = noise(64, 64)
    convert(npy("a.npy", array), chunks=8)
    with (
        network.web_server(ranges=False) as port,
        pytest.warns(chunkify.ChunkifyWarning, match="ignores range"),
    ):
        store = chunkify.open(f"http://127.0.0.1:{port}/s.zarr")
        np.testing.assert_array_equal(store["a"]["image"][0, 40:], array[40:])
