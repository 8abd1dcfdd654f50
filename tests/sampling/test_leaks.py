"""No side of a split knows anything of another."""

import pickle
import shutil

import dicoms
import numpy as np
import pytest
from helpers import UTM, convert, noise, tiff, whole_batch
from rasterio import Affine

import chunkify
from chunkify.errors import UsageError


@pytest.mark.parametrize("method", ["zscore", "ct", "percentile"])
def test_every_view_of_a_split_has_the_first_ones_statistics(method):
    images = {f"c{n}": noise(8, 8, seed=n) + 1000 * n for n in range(12)}
    store = convert(image=images, label={case: np.ones((8, 8), "u1") for case in images})

    def fitted(view):
        return chunkify.Loader(view, chunkify.GridWindows(), normalize=method).normalize

    for train, val in (store.split(0.5, 0.5), *store.folds(3)):
        relatives = train, val, val.select(next(iter(val))), pickle.loads(pickle.dumps(val))
        for view in (*relatives, *val.split(0.5, 0.5)):
            assert fitted(view) == chunkify.Normalize.fit(train, method) != fitted(store)
        inner, inner_val = train.split(0.5, 0.5)
        assert fitted(inner_val) == chunkify.Normalize.fit(inner, method)


@pytest.mark.parametrize("method", ["zscore", "ct", "percentile"])
def test_a_view_of_blocks_is_fitted_on_its_blocks(method):
    scene = noise(60, 60, dtype="f4", high=10)
    label = {"a": np.ones((60, 60), "u1")}
    _, val = convert(image={"a": scene}, label=label, patch=10).split(0.5, 0.5, blocks=10)
    for batch in chunkify.Loader(val, chunkify.GridWindows(overlap=0)):
        y, x = batch["start"][0]
        scene[y : y + 10, x : x + 10] = 1000
    train, _ = convert(image={"a": scene}, label=label, patch=10).split(0.5, 0.5, blocks=10)
    known = scene[scene < 1000]
    expected = np.percentile(known, 2) if method == "percentile" else known.mean()
    assert chunkify.Normalize.fit(train, method).mean[0] == pytest.approx(expected)


def scan(folder, number, **tags):
    dicoms.series(
        folder, noise(2, 8, 8, seed=number), range(2), SeriesInstanceUID=f"1.2.{number}", **tags
    )


def sides_of(store):
    for seed in range(6):
        yield from (store.split(0.5, 0.5, seed=seed), *store.folds(3, seed=seed))


@pytest.mark.parametrize("tag", ["PatientID", "PatientName", "StudyInstanceUID"])
def test_a_patient_stays_on_one_side_even_if_all_have_one_id(tag):
    for number in range(12):
        scan(
            f"in/{number // 2}_{number}", number, **{"PatientID": "X", tag: f"1.{number // 2 + 1}"}
        )
    store = convert("in")
    shutil.move("in/0_0", "elsewhere")
    scan("in/0_later", 99, **{"PatientID": "X", tag: "1.1"})
    with pytest.raises(UsageError, match="patients may be the same.*group="):
        convert("in").split(0.5, 0.5)
    shutil.move("elsewhere", "in/0_0")
    for stored in (store, convert("in")):
        for train, val in sides_of(stored):
            assert {name[0] for name in train}.isdisjoint(name[0] for name in val)
            assert len(train) + len(val) == len(stored)
            assert len(train) > 0 < len(val)


def test_cases_that_nothing_links_split_by_their_names():
    for number in range(8):
        scan(f"in/c{number}", number, PatientID="X")
    plain = convert({f"c{number}": noise(8, 8) for number in range(8)}, "plain.zarr")
    for ours, theirs in zip(sides_of(convert("in")), sides_of(plain), strict=True):
        assert list(map(list, ours)) == list(map(list, theirs))


def test_overlapping_ground_stays_on_one_side_and_neighbours_need_not():
    for tile in range(6):
        tiff(f"in/{tile}_old.tif", noise(8, 8), UTM * Affine.translation(8 * tile, 0))
        tiff(f"in/{tile}_new.tif", noise(8, 8), UTM * Affine.translation(8 * tile, 3))
    for train, val in sides_of(convert("in")):
        assert {name[0] for name in train}.isdisjoint(name[0] for name in val)
    dates = chunkify.open("s.zarr").select(["0_old", "0_new"])
    with pytest.raises(UsageError, match="blocks=.*group='case'"):
        dates.split(0.5, 0.5)
    assert list(map(len, dates.split(0.5, 0.5, group="case"))) == [1, 1]


def test_no_side_is_empty():
    store = convert({f"c{n}": noise(8, 8) for n in range(4)})
    for seed in range(30):
        assert all(store.split(0.8, 0.1, 0.1, seed=seed))
        for side in store.split(0.8, 0.2, seed=seed, blocks=8):
            assert len(whole_batch(side)["case"])


def test_a_split_by_blocks_drops_no_case():
    tiff("in/fine.tif", noise(64, 64))
    tiff("in/rough.tif", noise(16, 16), UTM * Affine.scale(4))
    with pytest.warns(chunkify.ChunkifyWarning):
        store = convert("in")
        with pytest.raises(UsageError, match="'rough' would get no window.*larger blocks="):
            chunkify.Loader(store.split(0.5, 0.5, blocks=16)[0], chunkify.GridWindows())
    for side in store.split(0.5, 0.5, blocks=32):
        batches = chunkify.Loader(side, chunkify.GridWindows())
        assert {batch["case"][0] for batch in batches} == {"fine", "rough"}
