"""The recipes, the examples and the docs' snippets, run as a reader would run them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
from helpers import ROOT, cli, itk_affine, python
from scipy.io import loadmat

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def toy_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    python(ROOT / "examples/make_data.py", cwd=folder)
    return folder / "data"


@pytest.fixture(autouse=True)
def checkout(in_tmp_path, toy_data):
    shutil.copytree(toy_data, "data")
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, name)


def check_volumes():
    scan, found = map(sitk.ReadImage, ("data/volumes/new/scan.nrrd", "data/predicted/scan.nii.gz"))
    np.testing.assert_allclose(itk_affine(found), itk_affine(scan), atol=1e-4)
    bright, organ = sitk.GetArrayFromImage(scan) > 100, sitk.GetArrayFromImage(found) > 0
    assert (bright & organ).sum() / (bright | organ).sum() > 0.6


def check_layers():
    with (
        rasterio.open("data/new_layers/layer5.tif") as wet,
        rasterio.open("data/species.tif") as map_,
    ):
        assert (map_.transform, map_.tags(1)["CLASS_1"]) == (wet.transform, "oak")
        assert (map_.read(1) == (wet.read(1) < 0)).mean() > 0.75


def check_rows():
    recording, rebuilt = (
        np.load(f"data/{name}/day3.npy") for name in ("new_recordings", "rebuilt")
    )
    assert np.corrcoef(rebuilt.ravel(), recording.ravel())[0, 1] > 0.5


def check_chips():
    with rasterio.open("data/clouds/coast.tif") as clouds:
        assert (clouds.read(1) == np.tri(70, 90)).mean() > 0.95


def check_augment():
    files = [f"data/new_photos/{number}" for number in range(64, 68)]
    found = [np.loadtxt(f"{file}.csv", delimiter=",", skiprows=1) for file in files]
    truth = [loadmat(f"{file}.mat")["landmarks"].T - 1 for file in files]
    assert np.abs(np.subtract(found, truth)).mean() < 6


@pytest.mark.parametrize("job", ["volumes", "layers", "rows", "chips", "augment"])
def test_each_job_converts_and_learns_and_predicts_on_new_data(job):
    assert cli("convert", "--config", f"configs/{job}.toml").exit_code == 0
    losses = [float(n) for n in re.findall(r"loss (\S+)", python(f"examples/{job}.py").stdout)]
    assert losses[-1] < 0.8 * losses[0], losses
    globals()[f"check_{job}"]()


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page):
    """`sh` and `python` blocks run in order. `console` blocks need more than the toy data."""
    for job in ("volumes", "layers", "rows"):
        cli("convert", "--config", f"configs/{job}.toml")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)
    shell, code = (
        "\n".join(text for kind, text in blocks if kind == language)
        for language in ("sh", "python")
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert subprocess.run(["bash", "-ec", shell], env=os.environ | {"PATH": path}).returncode == 0
    Path("snippets.py").write_text(code)
    python("snippets.py")
