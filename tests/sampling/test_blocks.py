"""Block splits of rasters that lie on one another, checked on the ground with rasterio."""

import numpy as np
import pytest
import rasterio
import rasterio.warp
from helpers import UTM, convert, noise, tiff, windows_of
from rasterio import Affine

import chunkify
from chunkify import CenteredWindows, GridWindows, Loader, PointWindows, RandomWindows

pytestmark = pytest.mark.filterwarnings("ignore:The cases differ in spacing")

[[EAST], [NORTH]] = rasterio.warp.transform("EPSG:32633", "EPSG:32632", [UTM.c], [UTM.f])
OTHERS = {
    "dates": [{}, {}, {}],
    "shifted": [{"transform": UTM * Affine.translation(n, n / 2)} for n in (13.5, 90, 170)],
    "finer": [{"transform": UTM * Affine.scale(0.5)}],
    "turned": [{"transform": UTM * Affine.translation(40, -30) * Affine.rotation(25)}],
    "next zone": [{"transform": Affine(10, 0, EAST, 0, -10, NORTH), "crs": "EPSG:32632"}],
}


def scenes(others):
    for n, place in enumerate([{}, *others]):
        tiff(f"i/{n}.tif", noise(128, 128, seed=n), **place)
        tiff(f"l/{n}.tif", noise(128, 128, high=3, seed=n), **place)
    return convert(image="i/{case}.tif", label="l/{case}.tif")


def ground(view, windows):
    """The cells of the first scene's grid that hold the centre of a pixel of some window."""
    covered = {name: np.zeros(case.shape, bool) for name, case in view.items()}
    for name, (y, x) in windows_of(Loader(view, windows, 1024)):
        covered[name][max(y, 0) : y + 8, max(x, 0) : x + 8] = True
    cells = set()
    for name, pixels in covered.items():
        assert pixels.any()
        world = rasterio.transform.xy(view[name].transform, *np.nonzero(pixels))
        world = rasterio.warp.transform(view[name].crs, "EPSG:32633", *world)
        rows, columns = rasterio.transform.rowcol(UTM, *world)
        cells |= set(zip(rows.tolist(), columns.tolist(), strict=True))
    return cells


@pytest.mark.parametrize("others", OTHERS)
def test_overlapping_scenes_share_no_ground_between_sides(others):
    sides = scenes(OTHERS[others]).split(0.6, 0.4, blocks=32)
    kinds = (
        GridWindows(0.5),
        CenteredWindows(3),
        RandomWindows(2000, seed=0, foreground=0.5),
        PointWindows.from_label(),
    )
    train, val = (set().union(*(ground(side, kind) for kind in kinds)) for side in sides)
    # Beyond the first scene, a cell may lie across two blocks of a scene on another grid.
    shared = {cell for cell in train & val if min(cell) >= 0 and max(cell) < 128}
    assert not shared
    assert len(train & val) < 0.02 * len(val)
    assert len(train | val) >= 128 * 128


def test_a_thin_overlap_costs_no_block():
    sides = scenes([{"transform": UTM * Affine.translation(126, 0)}]).split(0.6, 0.4, blocks=32)
    train, val = (ground(side, RandomWindows(20_000, seed=0)) for side in sides)
    assert not train & val
    assert len(train | val) > 0.99 * 128 * 254


def test_a_split_that_did_not_leak_stays_as_it_was():
    def validation(store, name):
        view = store.split(0.6, 0.4, blocks=32)[1].select(name)
        return [start for _, start in windows_of(Loader(view, GridWindows(), 99))]

    store = scenes([{"transform": UTM * Affine.translation(128, 0)}, {}])
    alone = {name: validation(store.select(name), name) for name in store}
    assert alone["0"] != alone["1"] != alone["2"] != alone["0"]
    assert [validation(store, name) for name in store] == [alone["0"], alone["1"], alone["0"]]


def test_blocks_too_small_for_a_coarser_scene_are_pointed_out():
    store = scenes([{"transform": UTM * Affine.scale(6)}])
    with pytest.warns(chunkify.ChunkifyWarning, match="too small for windows"):
        Loader(store.split(0.5, 0.5, blocks=32)[0], GridWindows())
