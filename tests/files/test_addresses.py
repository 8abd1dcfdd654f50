"""The file that a URL means is the one that is read, and its secrets go nowhere else."""

import gzip
import os
import socket
import time
import traceback
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import network
import numpy as np
import pytest
import zarr
from helpers import cli, convert, noise, npy, only

import chunkify

pytest.importorskip("s3fs")


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("name", ["id", "key", "token", "design", "sp", "sig", "password"])
def test_urls_that_differ_only_in_a_query_are_two_files(name):
    arrays = {case: noise(9, 9, seed=seed) for seed, case in enumerate("ab")}
    for case, array in arrays.items():
        npy(f"{case}.npy", array)

    def choose(request):
        url = urlsplit(request.path)
        request.path = f"/{parse_qs(url.query)[name][0]}.npy" if url.path == "/x.npy" else "/none"
        request.send_file()

    with network.scripted(choose) as url:
        rows = [f"{case},{url}/x.npy?{name}={case}" for case in arrays]
        Path("m.csv").write_text("\n".join(["case,image", *rows]))
        store = convert(manifest="m.csv", image="image")
    for case, array in arrays.items():
        np.testing.assert_array_equal(store[case]["image"][0], array)


@pytest.mark.parametrize("given", ["source", "manifest", "recipe", "redirect"])
def test_a_url_is_sent_as_it_is_spelt(given):
    npy("a.npy", array := noise(9, 9))
    query = "?type=application%2Foctet-stream&v=%7e&Signature=a~b_/"
    asked = []

    def check(request):
        if request.path == "/hub.npy":
            return request.answer(302, headers={"Location": f"/%61.npy{query}"})
        asked.append(request.path)
        if request.path.endswith(query):
            request.send_file()
        else:
            request.answer(403)

    with network.scripted(check) as url:
        Path("m.csv").write_text(f"image\n{url}/%61.npy{query}")
        Path("r.toml").write_text(f'sources = ["{url}/%61.npy{query}"]')
        options = {
            "source": {"sources": f"{url}/%61.npy{query}"},
            "manifest": {"manifest": f"{url}/m.csv{query}", "image": "image"},
            "recipe": {"config": f"{url}/r.toml{query}"},
            "redirect": {"sources": f"{url}/hub.npy"},
        }
        np.testing.assert_array_equal(only(convert(**options[given]))["image"][0], array)
    assert f"/%61.npy{query}" in asked


def test_a_signature_is_forgotten_when_its_run_ends():
    npy("a.npy", noise(9, 9))
    with network.web_server(allows=lambda request: "sig=" not in request.path) as port:
        with pytest.raises(chunkify.SourceError, match="status 403"):
            convert(f"http://127.0.0.1:{port}/a.npy?sig=expired")
        assert list(convert(f"http://127.0.0.1:{port}/a.npy")) == ["a"]


def test_verify_does_not_compare_with_the_file_that_a_url_means_without_its_query():
    npy("a.npy", noise(9, 9))
    with network.web_server() as port:
        convert(f"http://127.0.0.1:{port}/a.npy?versionId=1")
        assert "was given with a query" in cli("verify", "s.zarr", "--sources").output


def test_a_store_opens_with_a_containers_token():
    convert(npy("a.npy", array := noise(20, 20)), "my store.zarr")
    token = "?sv=2024-11-04&sr=c&sig=SECRET%2F"
    with network.web_server(allows=lambda request: request.path.endswith(token)) as port:
        url = f"http://127.0.0.1:{port}/my store.zarr{token}"
        store = chunkify.open(url)
        np.testing.assert_array_equal(store["a"]["image"][0], array)
        assert list(chunkify.open(store.path)) == ["a"]
        assert "SECRET" not in repr(store)
        assert cli("verify", url).exit_code == 0
        assert list(convert("a.npy", "like.zarr", like=url)) == ["a"]


@pytest.mark.parametrize("status", [200, 403, 404])
@pytest.mark.parametrize(
    "form", ["me:SECRET@{}", "SECRET@{}", "{}?sig=SECRET", "{}?SECRET", "{}?a=1&token=SECRET"]
)
def test_no_command_or_traceback_shows_a_secret(form, status):
    convert(npy("a.npy", noise(20, 20)))

    def answer(request):
        if status == 200:
            request.send_file()
        else:
            request.answer(status)

    with network.scripted(answer) as url:
        store, source = (
            f"http://{form.format(f'{url[7:]}/{name}')}" for name in ("s.zarr", "a.npy")
        )
        results = [
            cli("info", store),
            cli("info", store, "--json"),
            cli("verify", store),
            cli("info", "s.zarr", store),
            cli("preview", store, "-o", "sheet.png"),
            cli("export", store, "out/{case}.npy"),
            cli("convert", source, "-o", "t.zarr", "--patch", 8, "-v", "--part", "1/1"),
            cli("convert", source, "-o", "t.zarr", "--patch", source * 9),
        ]
        shown = [result.output for result in results]
        for call in (lambda: chunkify.open(store), lambda: convert(source, "u.zarr")):
            try:
                shown.append(repr(call()))
            except chunkify.ChunkifyError:
                shown.append(traceback.format_exc())
    assert (results[0].exit_code == 0) == (status == 200)
    assert "SECRET" not in "".join(shown)


def test_sizes_and_ranges_are_of_the_plain_bytes():
    convert(npy("a.npy", array := noise(200, 200)))

    def pack(request):
        if "identity" in request.headers.get("Accept-Encoding", ""):
            return request.send_file()
        request.send_file(gzip.compress, {"Content-Encoding": "gzip"})

    with network.scripted(pack) as url:
        np.testing.assert_array_equal(only(convert(f"{url}/a.npy", "t.zarr"))["image"][0], array)
        np.testing.assert_array_equal(only(chunkify.open(f"{url}/s.zarr"))["image"][0], array)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("lists", [False, True])
def test_an_update_notices_that_two_chunks_of_a_remote_zarr_changed_places(lists, zarr_format):
    array = zarr.create_array(
        "v.zarr", shape=(8, 8), dtype="u1", chunks=(4, 8), zarr_format=zarr_format
    )
    with network.web_server(lists=lists) as port:
        for top, bottom in (1, 2), (2, 1):
            array[:4], array[4:] = top, bottom
            store = convert(f"http://127.0.0.1:{port}/v.zarr")
            np.testing.assert_array_equal(store["v"]["image"][0], array[...])


def test_the_environments_proxy_is_followed_unless_the_host_is_exempt(monkeypatch):
    convert(npy("a.npy", array := noise(20, 20)))
    with network.scripted(lambda request: request.send_file()) as url, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        unreachable = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("http_proxy", url)
        np.testing.assert_array_equal(
            only(chunkify.open(f"{unreachable}/s.zarr"))["image"][0], array
        )
        monkeypatch.setenv("http_proxy", unreachable)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        np.testing.assert_array_equal(only(chunkify.open(f"{url}/s.zarr"))["image"][0], array)


def test_stores_on_one_server_share_connections():
    convert(npy("a.npy", noise(20, 20)))
    ports = set()

    def note(request):
        ports.add(request.client_address[1])
        request.send_file()

    with network.scripted(note) as url:
        for number in range(30):
            os.symlink("s.zarr", f"{number}.zarr")
            only(chunkify.open(f"{url}/{number}.zarr"))["image"][...]
    assert len(ports) < 15


def use_as_s3(url, monkeypatch):
    variables = {"ENDPOINT_URL": url, "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "key"}
    variables |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    variables |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)


def test_ranges_are_signed_for_the_buckets_region(monkeypatch):
    convert(npy("a.npy", array := noise(40, 40)), "bucket/s.zarr")
    agents = {True: set(), False: set()}

    def regional(request):
        is_right = "/eu-west-1/" in unquote(request.path) + request.headers.get("Authorization", "")
        agents[is_right].add(request.headers["User-Agent"])
        if is_right:
            return request.send_file()
        moved = b"<Error><Code>PermanentRedirect</Code></Error>"
        request.answer(301, moved, {"x-amz-bucket-region": "eu-west-1"})

    with network.scripted(regional) as url:
        use_as_s3(url, monkeypatch)
        np.testing.assert_array_equal(only(chunkify.open("s3://bucket/s.zarr"))["image"][0], array)
    assert "chunkify" in agents[True] - agents[False]


def test_a_listing_may_take_longer_than_any_one_request(monkeypatch):
    from chunkify.network import connection
    from chunkify.store.storage.locations import open_storage

    monkeypatch.setattr(connection, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(connection, "_FIRST_RATE", 10**12)
    pages = []

    def bucket(request):
        page = int(parse_qs(urlsplit(request.path).query).get("continuation-token", [0])[0])
        pages.append(page)
        time.sleep(0.05)
        listed = (
            f"<ListBucketResult><IsTruncated>{str(page < 69).lower()}</IsTruncated>"
            + f"<NextContinuationToken>{page + 1}</NextContinuationToken>" * (page < 69)
            + f"<Contents><Key>d/{page}</Key><Size>1</Size></Contents></ListBucketResult>"
        )
        request.answer(200, listed.encode())

    with network.scripted(bucket) as url:
        use_as_s3(url, monkeypatch)
        assert len(open_storage("s3://bucket/d").names("")) == 70
    assert pages == list(range(70))


@pytest.mark.parametrize(
    "error",
    [
        type("HttpResponseError", (Exception,), {"status_code": 403})(),
        type("HttpError", (Exception,), {"code": 401})(),
        type("ClientAuthenticationError", (Exception,), {})(),
        OSError("Forbidden: b/bucket/o"),
    ],
    ids=repr,
)
def test_wrong_keys_on_azure_or_gcs_are_no_outage(error, monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    calls = []

    def refuse(*arguments, **options):
        calls.append(arguments)
        raise error

    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse)
    with pytest.raises(chunkify.StoreError, match="Check the address and the credentials"):
        chunkify.open("memory://box/s.zarr")
    assert len(calls) == 1
