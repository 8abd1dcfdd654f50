"""Folds, balance, a normaliser for each field, regions and slices as channels."""

import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import batch_of, convert, noise, npy, window

import chunkify
from chunkify import GridWindows, Loader, Normalize, PointWindows, RandomWindows, UsageError
from chunkify import augment as A


@pytest.fixture
def patients():
    """15 patients with 1 to 3 scans each. A third of them has a high grade."""
    rows = [
        (f"s{p}_{n}", p, "low" if p % 3 else "high") for p in range(15) for n in range(1 + p // 5)
    ]
    Path("a.csv").write_text("case,patient,grade\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows))
    return convert({name: noise(8, 8) for name, _, _ in rows}, attrs="a.csv")


def attrs_of(store, name):
    return [case.attrs[name] for case in store.values()]


def test_folds_are_even_keep_groups_together_and_spread_strata(patients):
    assert sorted(len(val) for _, val in patients.folds(4)) == [7, 7, 8, 8]
    folds = patients.folds(5, group="patient", stratify="grade")
    assert sorted(name for _, val in folds for name in val) == sorted(patients)
    for train, val in folds:
        assert len(train) + len(val) == 30
        assert not set(attrs_of(train, "patient")) & set(attrs_of(val, "patient"))
        assert len(set(attrs_of(val.select(grade="high"), "patient"))) == 1
    assert patients.folds(seed=1) == patients.folds(5, seed=1) != patients.folds(seed=2)


@pytest.mark.parametrize(
    "options", [{"count": 1}, {"count": 16, "group": "patient"}, {"count": 3, "by": "grade"}]
)
def test_folds_that_cannot_be(patients, options):
    with pytest.raises(UsageError):
        patients.folds(**options)


def test_balance_makes_each_value_equally_likely(patients):
    def share(**options):
        names = batch_of(patients, None, 4000, windows=RandomWindows(4000, **options))["case"]
        return Counter(patients[name].attrs["grade"] for name in names)["high"] / 4000

    assert (share(), share(balance="grade")) == pytest.approx((0.3, 0.5), abs=0.03)


def test_each_field_has_its_own_normaliser():
    ct = noise(8, 8)
    pet = noise(8, 8, seed=1) * 3
    label = noise(8, 8, high=3) - 1
    store = convert(
        image={"ct": npy("a.npy", ct), "pet": npy("b.npy", pet)}, label=npy("c.npy", label)
    )
    loader = Loader(store, GridWindows(), normalize={"ct": "ct", "pet": "case"})
    [batch] = loader
    [alone] = Loader(store, GridWindows(), normalize="ct")
    np.testing.assert_array_equal(batch["ct"], alone["ct"])
    np.testing.assert_allclose(batch["pet"][0, 0], (pet - pet.mean()) / pet.std(), atol=1e-5)
    loader.normalize.save("n.json")
    assert Normalize.load("n.json") == pickle.loads(pickle.dumps(loader.normalize)) != Normalize()
    [batch] = Loader(store, GridWindows(), normalize={"ct": None, "pet": Normalize(1, 2)})
    np.testing.assert_equal((batch["ct"][0, 0], batch["pet"][0, 0]), (ct, (pet - 1) / 2))
    with pytest.raises(UsageError, match="no entry for 'pet'"):
        Loader(store, GridWindows(), normalize={"ct": "ct"})


def test_zeros_stay_zero(read_path):
    values = noise(8, 8) * (np.arange(8) > 2)
    store = convert(npy("a.npy", values))
    inside = values[values != 0]
    Normalize.fit(store, "case", nonzero=True, keep_zero=True).save("n.json")
    norm = Normalize.load("n.json")
    [batch] = Loader(store, GridWindows(), normalize=norm, valid=True)
    expected = np.where(values, (values - inside.mean()) / inside.std(), 0)
    np.testing.assert_allclose(batch["image"][0, 0], expected, atol=1e-5)
    assert batch["valid"].all()
    steps = [A.Blur(1, 1), A.Contrast(2, 2), A.Noise(1)]
    noisy = batch_of(store, steps, normalize=norm)["image"][:, 0]
    assert ((noisy != 0) == (values != 0)).all() and np.isfinite(noisy).all()
    with pytest.raises(UsageError, match="Drop image_fill"):
        Loader(store, GridWindows(), normalize=norm, image_fill=-1)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("transform", [None, dict])
def test_regions_and_slices_as_channels(last, transform):
    image = noise(2, 9, 10, 11)
    label = noise(9, 10, 11, dtype="u1", high=5)
    store = convert(
        image=npy("a.npy", image), label=npy("b.npy", label), channel_axis=0, classes="core=4"
    )
    options = {"as_2d": True, "regions": {"whole": (1, 2, "core"), "core": 4}, "valid": True}
    batch = batch_of(
        store, None, size=(3, 6, 7), channels_last=last, transform=transform, **options
    )
    for row, start in enumerate(batch["start"]):
        found = {
            key: np.moveaxis(batch[key][row], -1 if last else 0, 0)
            for key in ("image", "label", "valid")
        }
        middle = window(label[None], start, (3, 6, 7))[0, 1]
        np.testing.assert_array_equal(
            found["image"], window(image, start, (3, 6, 7)).reshape(6, 6, 7)
        )
        np.testing.assert_array_equal(found["label"], [np.isin(middle, (1, 2, 4)), middle == 4])
        assert found["valid"].shape == (1, 6, 7)
    with pytest.raises(UsageError, match="middle slice"):
        Loader(store, RandomWindows(1, size=(4, 6, 7)), as_2d=True)


def test_points_of_absent_cases_can_be_dropped():
    store = convert({"a": noise(9, 9)})
    points = {"case": ["gone", "a"], "row": [1, 2], "col": [3, 4]}
    with pytest.warns(chunkify.ChunkifyWarning, match="1 of 2 points"):
        [batch] = Loader(
            store, PointWindows(points, case="case", row="row", col="col", outside="drop"), 9
        )
    assert batch["case"] == ["a"]
    with pytest.raises(UsageError, match="no case 'gone'"):
        Loader(store, PointWindows(points, case="case", row="row", col="col"))


def test_a_preview_takes_a_window_and_keeps_its_legend_small():
    flat = convert({"a": np.full((8, 8), 50, "i2")})
    sheets = [np.asarray(chunkify.preview(flat, window=window)) for window in ("0,100", (0, 200))]
    assert [np.bincount(sheet.ravel())[40:].argmax() + 40 for sheet in sheets] == [127, 63]
    ids = np.arange(1024).reshape(32, 32)
    many = chunkify.preview(convert({"a": ids}, "t.zarr", label={"a": ids}, patch=32))
    few = chunkify.preview(convert({"a": ids}, "u.zarr", label={"a": ids % 2}, patch=32))
    assert many.height < few.height + 60
