import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import network
import pytest
import services

os.environ.setdefault("KERAS_BACKEND", "torch")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["native", "portable"])
def read_path(request, monkeypatch):
    monkeypatch.setenv("CHUNKIFY_PORTABLE", "1" if request.param == "portable" else "0")
    return request.param


@pytest.fixture(scope="session")
def samples():
    folder = os.environ.get("CHUNKIFY_SAMPLES")
    if not folder or not Path(folder).is_dir():
        pytest.skip("CHUNKIFY_SAMPLES does not name the folder of public samples")
    return Path(folder)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with services.minio(tmp_path_factory.mktemp("minio")) as environment:
        yield environment


@pytest.fixture
def bucket(minio, monkeypatch):
    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    # `verify` reads through zarr, which would use an earlier test's client, and its closed proxy.
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    return "s3://bucket"


@dataclass
class Remote:
    """Convert to `output`, and read at `url`, which leads through the proxy."""

    output: str
    url: str
    proxy: network.Proxy


@pytest.fixture
def s3(bucket, minio, monkeypatch):
    with network.proxy(int(minio["AWS_ENDPOINT_URL"].rpartition(":")[2])) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        url = f"{bucket}/{uuid.uuid4().hex}.zarr"
        yield Remote(url, url, proxy)


@pytest.fixture
def http():
    with network.web_server() as port, network.proxy(port) as proxy:
        yield Remote("s.zarr", f"{proxy.url}/s.zarr", proxy)


@pytest.fixture(params=["s3", "http"])
def remote(request):
    return request.getfixturevalue(request.param)
