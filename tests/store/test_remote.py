import contextlib
import http.server
import json
import multiprocessing
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
import services
from helpers import cli, convert, noise, npy, pairs, window

import chunkify
from chunkify.store.storage import lock, remote
from chunkify.store.storage.base import write
from chunkify.store.storage.locations import open_storage

pytest.importorskip("s3fs")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with (
        services.minio(tmp_path_factory.mktemp("minio")) as environment,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        yield "s3://bucket"


def check_batches(store, arrays):
    for batch in chunkify.Loader(store, chunkify.RandomWindows(8), 4):
        for row, (name, start) in enumerate(zip(batch["case"], batch["start"], strict=True)):
            for key, array in zip(store.fields, arrays[name], strict=True):
                np.testing.assert_array_equal(
                    batch[key][row], window(array[None], start, store.patch)
                )


def test_convert_update_read_and_repair_on_s3(bucket, read_path):
    url, (arrays, patterns) = f"{bucket}/{read_path}.zarr", pairs(2)
    assert convert(output=url, part="1/2", **patterns) is None
    check_batches(convert(output=url, **patterns), arrays)
    arrays, _ = pairs(3)
    store, storage = convert(output=url, prune=True, **patterns), open_storage(url)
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
    child.start(), child.join(60), child.kill()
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


@contextlib.contextmanager
def web_server(ranges=True):
    """Serves the current folder. `state` has the requests so far, and how many more should fail."""
    state = {"requests": [], "failures": 0}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state["requests"].append(self.path)
            state["failures"] -= 1
            if state["failures"] >= 0 or not Path(self.path[1:]).is_file():
                return self.send_error(503 if state["failures"] >= 0 else 404)
            data, partial = Path(self.path[1:]).read_bytes(), ranges and self.headers["Range"]
            if partial:
                first, last = map(int, partial.removeprefix("bytes=").split("-"))
                data = data[first : last + 1]
            (
                self.send_response(206 if partial else 200),
                self.send_header("Content-Length", len(data)),
                self.end_headers(),
            )
            return self.wfile.write(data * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/s.zarr", state
        finally:
            server.shutdown()


def test_http_reads_are_merged_and_retried_a_bounded_number_of_times(monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", (0, 0, 0))
    array = noise(64, 64)
    convert(npy("a.npy", array), chunks=8)
    with web_server() as (url, state):
        state["failures"] = 2
        field = chunkify.open(url)["a"]["image"]
        field[0, 0, 0], state["requests"].clear()
        np.testing.assert_array_equal(field[0], array)
        assert len(state["requests"]) <= 2
        state["failures"] = 3
        np.testing.assert_array_equal(field[0], array)
        state["failures"] = 99
        with pytest.raises(chunkify.StoreError, match="Cannot reach"):
            field[0]
        assert state["failures"] > 90


def test_a_server_that_ignores_ranges_is_noticed():
    array = noise(64, 64)
    convert(npy("a.npy", array), chunks=8)
    with (
        web_server(ranges=False) as (url, _),
        pytest.warns(chunkify.ChunkifyWarning, match="ignores range"),
    ):
        np.testing.assert_array_equal(chunkify.open(url)["a"]["image"][0, 40:], array[40:])
