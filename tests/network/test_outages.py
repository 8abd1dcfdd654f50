"""Each fault of a network, against MinIO and a web server behind a faulty proxy."""

import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import services
from helpers import check_batches, cli, convert, noise, npy, pairs

import chunkify
from chunkify.network import connection, outages
from chunkify.store.storage import lock
from chunkify.store.storage.locations import open_storage

pytest.importorskip("s3fs")

FAULTS = [500, 503, 429, "hang-up", "half a reply", "stall", "trickle"]


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(connection, "_FIRST_RATE", 1e9)


@pytest.mark.filterwarnings("ignore:.*is not answering")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_range_is_read_again(remote, hasty, fault):
    array = noise(64, 64)
    convert(npy("a.npy", array), remote.output, chunks=8)
    field = chunkify.open(remote.url)["a"]["image"]
    field[0, 0, 0]
    remote.proxy.requests.clear()
    remote.proxy.fail(fault, times=3)
    np.testing.assert_array_equal(field[0, 32:], array[32:])
    assert len(remote.proxy.requests) == 2 + 3


@pytest.mark.filterwarnings("ignore:.*is not answering")
@pytest.mark.parametrize("fault", [503, "hang-up", "stall"])
def test_a_failure_while_opening_is_not_taken_for_a_missing_file(remote, hasty, fault):
    arrays, patterns = pairs(1)
    convert(output=remote.output, **patterns)
    seen = []

    def first_twice(request):
        seen.append(request.path)
        return fault if seen.count(request.path) <= 2 else None

    remote.proxy.fault = first_twice
    check_batches(chunkify.open(remote.url), arrays, threads=1)


def test_training_waits_out_an_outage_with_one_warning(remote, monkeypatch):
    monkeypatch.setattr("chunkify.network.outages._warned_at", {})
    arrays, patterns = pairs(2)
    convert(output=remote.output, **patterns)
    store = chunkify.open(remote.url)
    check_batches(store, arrays)
    remote.proxy.fail_for(503, seconds=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_batches(store, arrays, count=40)
    [warning] = [record for record in caught if record.category is chunkify.ChunkifyWarning]
    assert "status 503" in str(warning.message) and remote.url.startswith(
        str(warning.message).split()[0]
    )


def test_the_patience_lasts_a_minute_and_backs_off(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(outages.time, "monotonic", lambda: clock[-1])
    monkeypatch.setattr(outages, "pause", lambda seconds: clock.append(clock[-1] + seconds))
    outage = outages.Outage("s3://minute", has_answered=True)
    with pytest.warns(chunkify.ChunkifyWarning), pytest.raises(chunkify.StoreError):
        while True:
            outage.wait_or_raise("key", ConnectionResetError())
    assert 60 < clock[-1] < 75 and len(clock) < 45


@pytest.mark.filterwarnings("ignore:.*is not answering")
@pytest.mark.parametrize(("fault", "cause"), [(503, "status 503"), ("stall", "timed out")])
def test_a_longer_outage_ends_in_one_sentence(remote, hasty, monkeypatch, fault, cause):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.3)
    convert(npy("a.npy", noise(9, 9)), remote.output)
    remote.proxy.fail_for(fault, seconds=999)
    result = cli("info", remote.url)
    message = " ".join(result.stderr.split()).rpartition("Error: ")[2]
    assert result.exit_code == 1 and cause in message and ". " not in message


def test_time_that_a_request_spent_well_is_no_outage(http, monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.5)
    convert(npy("a.npy", noise(9, 9)))

    def slow_failure():
        time.sleep(0.6)
        return 503

    faults = iter([slow_failure, lambda: 503])
    http.proxy.fault = lambda request: next(faults, lambda: None)()
    assert list(chunkify.open(http.url)) == ["a"]


@pytest.mark.filterwarnings("ignore:.*is not answering")
def test_a_slow_line_is_given_more_time(http, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_RATE", 40e6)  # A tenth of a second for a whole file.
    convert(npy("a.npy", noise(9, 9)))
    storage = open_storage(http.url)
    storage.size("zarr.json")
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0)
    http.proxy.delay = 0.3
    assert storage.read("zarr.json") == Path("s.zarr/zarr.json").read_bytes()


@pytest.mark.parametrize("fault", [403, 404, 503])
@pytest.mark.parametrize("address", ["me:SECRET@{}", "{}?sig=SECRET&a=b"])
def test_no_message_shows_a_secret(http, monkeypatch, fault, address):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(outages, "_QUIET_SECONDS", 0)
    http.proxy.fail_for(fault, seconds=999)
    result = cli("info", "http://" + address.format(http.url.removeprefix("http://")))
    assert "s.zarr" in result.stderr and "SECRET" not in result.stderr


@pytest.mark.parametrize("url", ["local://{}", "zip://s.zarr::{}"])
def test_a_file_in_place_of_a_store_is_no_outage(url):
    with pytest.raises(chunkify.StoreError, match="Check the address"):
        chunkify.open(url.format(Path(npy("a.npy", noise(9))).absolute()))


def test_a_refusal_is_not_tried_again(remote):
    remote.proxy.fail_for(403, seconds=999)
    with pytest.raises(chunkify.StoreError, match=r"status 403, Forbidden.*credentials"):
        chunkify.open(remote.url)
    assert len(remote.proxy.requests) == 1


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_an_address_that_never_answered_is_given_up_sooner(bucket, monkeypatch, scheme):
    monkeypatch.setattr(outages, "_NO_SUCH_HOST_SECONDS", 0)
    address = f"127.0.0.1:{services.free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    with pytest.raises(chunkify.StoreError, match="check the address"):  # And it does not warn.
        chunkify.open(f"{scheme}://{address if scheme == 'http' else 'bucket'}/nowhere.zarr")


TRAIN = """
import signal, sys, time, chunkify
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
batches = iter(chunkify.Loader(sys.argv[1], chunkify.RandomWindows(10**6), 2))
next(batches)
print(flush=True)
while sys.argv[2] == "waiting":
    next(batches)
for _ in range(100):
    next(batches)
    time.sleep(0.3)
"""


@pytest.mark.parametrize("doing", ["waiting", "stepping"])
def test_ctrl_c_ends_a_run_whose_requests_never_will(remote, doing):
    convert(output=remote.output, **pairs(1)[1])
    command = [sys.executable, "-c", TRAIN, remote.url, doing]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            process.stdout.readline()
            stalled = []

            def stall(request):
                stalled.append(request)
                return "stall"

            remote.proxy.fault = stall
            services.wait_for(lambda: stalled, "a stalled request")
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(40) == -signal.SIGINT  # The loader's own patience is longer.
        finally:
            process.kill()


@pytest.mark.parametrize("fault", [501, 400, "ignored condition", "lost reply"])
def test_converting_needs_no_condition_and_no_reply_to_its_lease(s3, fault):
    faults = iter([fault] * (1 if fault == "lost reply" else 99))
    s3.proxy.fault = lambda request: request.headers["If-None-Match"] and next(faults, None)
    arrays, patterns = pairs(1)
    check_batches(convert(output=s3.url, **patterns), arrays)
    storage = open_storage(s3.url)
    assert "lease" not in storage.names("_chunkify")
    with lock.exclusive(storage), pytest.raises(chunkify.StoreError, match="Another run"):
        convert(output=s3.url, **patterns)


def test_without_conditions_the_later_of_two_claims_wins(s3, monkeypatch):
    s3.proxy.fault = lambda request: request.headers["If-None-Match"] and 501
    storage = open_storage(s3.url)
    rival = lambda _: storage._put("lease", b"rival", "overwrite")  # noqa: E731
    monkeypatch.setattr("chunkify.store.storage.remote.pause", rival)
    with pytest.raises(FileExistsError):
        storage.claim("lease", b"ours")


@pytest.mark.filterwarnings("ignore:.*is not answering")
def test_converting_survives_a_fault_in_every_request(s3):
    seen = set()

    def first_time(request):
        key = request.command, request.path, request.headers["Range"]
        is_new = key not in seen
        seen.add(key)
        return ("lost reply" if request.command in ("PUT", "DELETE") else 503) if is_new else None

    s3.proxy.fault = first_time
    arrays, patterns = pairs(2)
    check_batches(convert(output=s3.url, **patterns), arrays)
    assert cli("verify", s3.url, "--sources").exit_code == 0
