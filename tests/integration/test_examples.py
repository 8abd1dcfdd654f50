"""The recipes, the examples and the docs' snippets, run as a reader would run them."""

import importlib.util
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
from helpers import ROOT, cli, itk_affine, python
from rasterio.warp import Resampling, reproject
from scipy.io import loadmat
from snippets import run_page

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


def check_volumes(mask="data/predicted/scan.nii.gz"):
    scan = sitk.ReadImage("data/volumes/new/scan.nrrd")
    found = sitk.ReadImage(mask)
    np.testing.assert_allclose(itk_affine(found), itk_affine(scan), atol=1e-4)
    bright = sitk.GetArrayFromImage(scan) > 100
    organ = sitk.GetArrayFromImage(found) > 0
    assert (bright & organ).sum() / (bright | organ).sum() > 0.6


def check_field_plots():
    with (
        rasterio.open("data/new_layers/layer5.tif") as wet,
        rasterio.open("data/species.tif") as map_,
    ):
        assert (map_.transform, map_.tags(1)["CLASS_1"]) == (wet.transform, "oak")
        assert (map_.read(1) == (wet.read(1) < 0)).mean() > 0.75


def check_recordings():
    recording, rebuilt = (
        np.load(f"data/{name}/day3.npy") for name in ("new_recordings", "rebuilt")
    )
    assert np.corrcoef(rebuilt.ravel(), recording.ravel())[0, 1] > 0.5


def check_cloud_masks():
    with rasterio.open("data/clouds/coast.tif") as clouds:
        assert (clouds.read(1) == np.tri(70, 90)).mean() > 0.95


def check_landmarks():
    files = [f"data/new_photos/{number}" for number in range(64, 68)]
    found = [np.loadtxt(f"{file}.csv", delimiter=",", skiprows=1) for file in files]
    truth = [loadmat(f"{file}.mat")["landmarks"].T - 1 for file in files]
    assert np.abs(np.subtract(found, truth)).mean() < 6


def skip_without_its_libraries(path):
    libraries = "keras|lightning|monai|nnunetv2|torchgeo|torchio"
    for name in re.findall(rf"^(?:from|import) ({libraries})", path.read_text(), re.MULTILINE):
        if not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")


JOBS = {
    "volumes": check_volumes,
    "field_plots": check_field_plots,
    "recordings": check_recordings,
    "cloud_masks": check_cloud_masks,
    "landmarks": check_landmarks,
}


@pytest.mark.parametrize("job", JOBS)
def test_each_job_converts_and_learns_and_predicts_on_new_data(job):
    skip_without_its_libraries(ROOT / f"examples/{job}.py")
    assert cli("convert", "--config", f"configs/{job}.toml").exit_code == 0
    losses = [float(n) for n in re.findall(r"loss (\S+)", python(f"examples/{job}.py").stdout)]
    assert losses[-1] < 0.8 * losses[0], losses
    JOBS[job]()


def check_crop_types():
    with rasterio.open("crops.tif") as found, rasterio.open("data/farm_truth/east.tif") as truth:
        assert (found.transform, found.tags(1)["CLASS_1"]) == (truth.transform, "wheat")
        assert found.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (found.read(1) == truth.read(1)).mean() > 0.85


def check_land_cover():
    with rasterio.open("cover.tif") as found:
        classes = found.read(1, masked=True)
        truth = np.zeros(classes.shape, np.uint8)
        grid = {"dst_transform": found.transform, "dst_crs": found.crs, "init_dest_nodata": False}
        for path in Path("data/cover/tiles").glob("*.tif"):
            with rasterio.open(path) as tile:
                reproject(rasterio.band(tile, 1), truth, resampling=Resampling.nearest, **grid)
    assert classes.count() > 1.8 * 96 * 96
    assert (classes == truth).mean() > 0.9


RESULTS = {
    "docs/tutorial.md": lambda: check_volumes("found/scan.nii.gz"),
    "docs/dates.md": check_crop_types,
    "docs/maps.md": check_land_cover,
}
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if re.search("```(python|sh)", page.read_text())
]


@pytest.mark.parametrize("page", PAGES)
def test_the_snippets_of_a_page_run(page):
    skip_without_its_libraries(ROOT / page)
    run_page(ROOT / page)
    if page in RESULTS:
        RESULTS[page]()
