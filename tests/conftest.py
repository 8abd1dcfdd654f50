import os
from pathlib import Path

import pytest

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
