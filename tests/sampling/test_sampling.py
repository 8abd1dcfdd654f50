import collections
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio.warp
from helpers import UTM, convert, noise, npy, pairs, ramp, tiff, volume, window, windows_of

import chunkify
from chunkify import (
    CenteredWindows,
    GridWindows,
    ListedWindows,
    Loader,
    PointWindows,
    RandomWindows,
    UsageError,
)
from chunkify.numeric import counters
from chunkify.sampling.windows import bind
from chunkify.store.store import as_view


def everything(store, windows, **options):
    [batch] = Loader(store, windows, len(Loader(store, windows)), **options)
    return batch


@pytest.mark.parametrize("count", [1, 2, 5, 17, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(counters.permute(7, np.arange(count), count)) == list(range(count))


def test_random_windows_are_uniform_and_weighted():
    npy("d/large.npy", noise(11, 27))
    npy("d/small.npy", noise(3, 9))
    store = convert("d")
    found = collections.Counter(windows_of([everything(store, RandomWindows(16000, seed=0))]))
    assert set(found) == {("large", (y, x)) for y in range(4) for x in range(20)} | {
        ("small", (-2, 0)),
        ("small", (-2, 1)),
    }
    assert all(60 < count < 140 for (name, _), count in found.items() if name == "large")
    by_size = everything(store, RandomWindows(8000, seed=0, weight="size"))["case"]
    assert by_size.count("small") / 8000 == pytest.approx(27 / 324, abs=0.01)


def test_foreground_classes_are_equally_likely_or_weighted():
    _, patterns = pairs()
    volume("images/empty.nrrd", noise(3, 20, 24))
    volume("masks/empty_seg.nrrd", np.zeros((3, 20, 24), "u1"))
    store = convert(shards=8, **patterns)

    def shares(**options):
        labels = everything(store, RandomWindows(2000, size=1, seed=0, **options))["label"]
        return np.bincount(labels.ravel(), minlength=3) / 2000

    np.testing.assert_allclose(shares(foreground=1), [0, 0.5, 0.5], atol=0.04)
    np.testing.assert_allclose(
        shares(foreground=1, class_weights={1: 3, 2: 1}), [0, 0.75, 0.25], atol=0.04
    )
    np.testing.assert_allclose(shares(foreground=1, background=None), [1 / 3] * 3, atol=0.04)
    np.testing.assert_allclose(shares(foreground=0.3)[2], 0.15, atol=0.03)
    at_border = everything(store, RandomWindows(9, foreground=1, class_weights={2: 1}))
    assert at_border["start"].tolist() == [[4, 12, 16]] * 9
    with pytest.warns(chunkify.ChunkifyWarning, match="no labelled voxel"):
        assert not everything(store.select("empty"), RandomWindows(4, foreground=1))["label"].any()


@pytest.mark.parametrize(("share", "ranks"), [(0.5, 2), (0.25, 4), (0.33, 3), (0.75, 4)])
def test_every_rank_and_every_epoch_gets_its_share_of_foreground(share, ranks):
    label = np.zeros((500, 500), "u1")
    label[9, 9] = 1
    store = convert(image=npy("a.npy", label), label=npy("l.npy", label))

    def labelled(count, **options):
        windows = RandomWindows(count, size=1, foreground=share)
        [batch] = Loader(store, windows, count, **options)
        return batch["label"].ravel()

    for rank in range(ranks):
        labels = labelled(1200, seed=0, rank=rank, world_size=ranks)
        assert labels.mean() == pytest.approx(share, abs=0.08)
    for count in range(1, 30):
        assert labelled(count, seed=count).sum() == np.ceil(share * count)


def test_nodata_is_never_foreground():
    label = np.full((40, 40), 255, "u1")
    label[5, 5], label[30, 9] = 0, 3
    store = convert(image=tiff("a.tif", noise(40, 40)), label=tiff("l.tif", label, nodata=255))
    assert set(
        everything(store, RandomWindows(50, size=1, foreground=1, background=None))["label"].flat
    ) == {0, 3}
    batch = everything(store, PointWindows.from_label(size=3))
    assert (batch["target"].tolist(), batch["start"].tolist()) == ([0, 3], [[4, 4], [29, 8]])


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_min_valid_is_exact_even_when_data_is_rare(share):
    array = np.zeros((600, 600), "u1")
    array[300:320, 410:425] = 1
    store = convert(tiff("d/a.tif", array, nodata=0), shards=200)
    valid = everything(store, RandomWindows(200, min_valid=share, seed=0), valid=True)[
        "valid"
    ].mean(axis=(1, 2, 3))
    assert share <= valid.min() < share + 0.1
    with pytest.raises(UsageError, match="min_valid"):
        everything(store, RandomWindows(2, size=64, min_valid=share))


@pytest.mark.parametrize("overlap", [0, 0.5, (0.25, 0.9)])
def test_a_grid_covers_every_voxel(overlap):
    npy("d/a.npy", noise(21, 16))
    npy("d/b.npy", noise(5, 30))
    store = convert("d")
    seen = {name: np.zeros(case.shape, int) for name, case in store.items()}
    for name, (y, x) in windows_of(Loader(store, GridWindows(overlap), 7)):
        seen[name][max(y, 0) : y + 8, max(x, 0) : x + 8] += 1
    assert all(counts.min() == 1 for counts in seen.values())


def test_centred_rows():
    array = ramp(12, 5)
    store = convert(npy("a.npy", array), patch="4,all")
    shifted = everything(store, CenteredWindows((1, None), "shift"))
    assert shifted["start"][:, 0].tolist() == [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 8]
    np.testing.assert_array_equal(
        shifted["image"][np.arange(12), 0, shifted["center"][:, 0]], array
    )
    assert everything(store, CenteredWindows((5, None)))["start"].tolist() == [
        [-2, 0],
        [3, 0],
        [8, 0],
    ]
    assert everything(store, CenteredWindows((5, None), "skip"))["start"].tolist() == [
        [3, 0],
        [8, 0],
    ]


def test_a_window_on_every_pixel_needs_no_list():
    import tracemalloc

    store = convert(npy("a.npy", np.zeros((3000, 3000), "u1")), patch=100)
    tracemalloc.start()
    bound = bind(CenteredWindows(size=7), as_view(store))
    last = bound.take(np.array([bound.count - 1]), 0, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (bound.count, last.starts.tolist(), peak < 100_000) == (9_000_000, [[2996, 2996]], True)


def test_crop_records_equal_slicing_and_padding():
    arrays, patterns = pairs()
    store = convert(**patterns)
    crops = [
        ((0, 5), (2, 10), (20, 99), ((3, 0), (0, 0), (0, 4))),
        ((4, 10), (4, 12), (3, 11), ((1, 1), (0, 0), (0, 0))),
    ]
    records = [
        {"image_path": "images/c1.nrrd", "annot_path": "masks/c1_seg.nrrd", "pad": crop[3]}
        | {
            f"{axis}_{end}": value
            for axis, ends in zip("zyx", crop, strict=False)
            for end, value in zip(("start", "end"), ends, strict=True)
        }
        for crop in crops
    ]
    batch = everything(store, ListedWindows.from_records(records))
    for row, crop in enumerate(crops):
        for key, array in zip(("image", "label"), arrays["c1"], strict=True):
            np.testing.assert_array_equal(
                batch[key][row, 0], np.pad(array[*(slice(*ends) for ends in crop[:3])], crop[3])
            )
    for other, change, message in (
        (convert(output="t.zarr", spacing=2, **patterns), {}, "cropped or resampled"),
        (store, {"image_path": "other/c1.nrrd"}, "source of 0 cases"),
        (store, {"annot_path": "masks/c2_seg.nrrd"}, "not converted with"),
    ):
        with pytest.raises(UsageError, match=message):
            Loader(other, ListedWindows.from_records([records[0] | change]))


def test_points_from_csv_geojson_and_arrays():
    array = ramp(40, 50)
    rows = [3, 20, 39]
    columns = [4, 31, 0]
    store = convert(tiff("a.tif", array), patch=7)
    lon, lat = rasterio.warp.transform(
        "EPSG:32633", "EPSG:4326", *rasterio.transform.xy(UTM, rows, columns)
    )
    points = list(zip(lon, lat, ["oak", "ash", "oak"], strict=True))
    Path("p.csv").write_text(
        "Lon;Lat;Species\n"
        + "".join(f"{x};{y};{name}\n" for x, y, name in points).replace(".", ",")
    )
    features = [
        {"geometry": {"type": "Point", "coordinates": [x, y]}, "properties": {"species": name}}
        for x, y, name in points
    ]
    Path("p.geojson").write_text(json.dumps({"features": features}))
    for windows in (
        PointWindows("p.csv", x="lon", y="lat", crs=4326, target="species"),
        PointWindows("p.geojson", target="species"),
        PointWindows(row=rows, col=columns, target=["oak", "ash", "oak"]),
    ):
        batch = everything(store, windows)
        assert (windows.vocabulary, batch["target"].tolist(), batch["center"].tolist()) == (
            ["ash", "oak"],
            [1, 0, 1],
            [[3, 3]] * 3,
        )
        np.testing.assert_array_equal(batch["image"][:, 0, 3, 3], array[rows, columns])
        np.testing.assert_array_equal(batch["image"][2], window(array[None], (36, -3), (7, 7)))
    Path("p.csv").write_text(f"lon,lat,h\n{lon[0]},{lat[0]},1.5\n\n0,0,2\n3,999,3\n")
    with pytest.raises(chunkify.SourceError, match="line 4, 5: 2 of 3 points lie outside"):
        Loader(store, PointWindows("p.csv", x="lon", y="lat", crs=4326))
    with pytest.warns(chunkify.ChunkifyWarning, match="line 4, 5"):
        [batch] = Loader(
            store, PointWindows("p.csv", x="lon", y="lat", crs=4326, target="h", outside="drop")
        )
    assert batch["target"].tolist() == [1.5]


def test_a_case_keeps_its_side_and_a_group_stays_together():
    def with_cases(count):
        for n in range(count):
            npy(f"d/{n}.npy", noise(4, 4))
        Path("a.csv").write_text(
            "case,patient\n" + "".join(f"{n},p{n // 4}\n" for n in range(count))
        )
        return convert("d", f"{count}.zarr", attrs="a.csv")

    (train, val) = with_cases(40).split(0.8, 0.2, seed=1)
    store = with_cases(200)
    more_train, more_val = store.split(0.8, 0.2, seed=1)
    assert set(train) < set(more_train)
    assert set(val) < set(more_val)
    assert (len(more_train) + len(more_val), 25 < len(more_val) < 55) == (200, True)
    assert all(more_train.split(0.8, 0.2, seed=1))
    first, second = (
        {case.attrs["patient"] for case in side.values()}
        for side in store.split(0.5, 0.5, group="patient")
    )
    assert first.isdisjoint(second)
    with pytest.raises(chunkify.UsageError, match="2 sides cannot be made of 1 case"):
        store.select("0").split(0.5, 0.5)


@pytest.mark.parametrize(
    "windows",
    [
        RandomWindows(3000, seed=0),
        RandomWindows(3000, seed=0, foreground=0.5, min_valid=0.5),
        GridWindows(0.5),
        CenteredWindows(1),
        CenteredWindows(3, "shift"),
        PointWindows.from_label(),
    ],
)
def test_windows_of_spatial_blocks_never_overlap(windows):
    store = convert(
        image=tiff("a.tif", noise(100, 90)), label=tiff("l.tif", noise(100, 90, high=3)), patch=7
    )
    covered = np.zeros((2, 100, 90), bool)
    for side, view in zip(covered, store.split(0.75, 0.25, blocks=20), strict=True):
        for _, (y, x) in windows_of(Loader(view, windows, 512)):
            side[max(y, 0) : y + 7, max(x, 0) : x + 7] = True
    assert not covered.all(axis=0).any()
    assert covered.any(axis=0).mean() > 0.85
    assert covered[1].mean() == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda s: PointWindows(row=3, col=4), "list of values"),
        (lambda s: PointWindows("p.csv", row="r", col="c", target=["a", "b"]), "one column"),
        (lambda s: ListedWindows("c0", [(0, 0, 0), (0, 0)]), "one integer an axis"),
        (lambda s: RandomWindows(8, foreground="0.3"), "share from 0 to 1"),
        (lambda s: RandomWindows(8, foreground=1, class_weights=[1, 2]), "{1: 3, 2: 1}"),
        (lambda s: s.split(0.5, 0.5, seed=None), "whole number"),
        (lambda s: Loader(s, GridWindows(), label_map=[0, 1]), "{4: 3}"),
        (lambda s: Loader(s, GridWindows(), normalize="n.json"), "Normalize.load"),
        (lambda s: Loader(s["c0"], GridWindows()), "store.select('c0')"),
        (lambda s: s.select(s["c0"]), "Give it case.name"),
        (lambda s: s.select([s["c0"]]), "Give it case.name"),
    ],
)
def test_a_wrong_argument_is_told_its_fix(call, fix):
    with pytest.raises(UsageError) as caught:
        call(convert(**pairs(1)[1]))
    assert fix in str(caught.value)


def test_too_few_blocks_are_pointed_out():
    with pytest.raises(chunkify.UsageError, match="too few blocks"):
        convert(npy("a.npy", noise(30, 30))).split(0.8, 0.2, blocks=20)


def with_rarities(*rarities):
    rows = [f"c{number},{rarity}" for number, rarity in enumerate(rarities)]
    Path("a.csv").write_text("\n".join(["case,rarity", *rows]))
    return convert(**pairs(len(rarities))[1], attrs="a.csv")


@pytest.mark.parametrize("options", [{}, {"foreground": 1}, {"min_valid": 0.5}], ids=str)
def test_cases_are_drawn_by_the_weight_in_an_attr(options):
    windows = RandomWindows(4000, size=2, weight="rarity", seed=0, **options)
    counts = collections.Counter(everything(with_rarities(1.5, 0, 4.5), windows)["case"])
    assert counts == pytest.approx({"c0": 1000, "c2": 3000}, abs=90)


@pytest.mark.parametrize(
    ("rarities", "attr", "message"),
    [
        ((1, 2), "rarty", "Did you mean 'rarity'"),
        ((1, -2), "rarity", "c1.* is -2, which is no weight"),
        ((1, ""), "rarity", "c1.* is empty"),
        ((0, 0), "rarity", "every case"),
    ],
)
def test_weights_that_are_none_are_refused(rarities, attr, message):
    with pytest.raises(UsageError, match=message):
        Loader(with_rarities(*rarities), RandomWindows(4, weight=attr))


def anywhere(number, rng):
    return f"c{number % 3}", rng.integers(-4, 12, 3)


def test_drawn_windows_are_endless_seeded_and_resumed():
    arrays, patterns = pairs()
    store = convert(**patterns)
    windows = chunkify.DrawnWindows(anywhere)
    loader = Loader(store, windows, 2, seed=0)
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    state = loader.state_dict()
    later = [next(batches) for _ in range(2)]
    for number, (name, start) in enumerate(windows_of(first)):
        expected = window(arrays[f"c{number % 3}"][0][None], start, (8, 8, 8))
        assert name == f"c{number % 3}"
        np.testing.assert_array_equal(first[number // 2]["image"][number % 2], expected)
    resumed = Loader(store, windows, 4, seed=0, threads=1)
    resumed.load_state_dict(state)
    assert windows_of([next(iter(resumed))]) == windows_of(later)


def test_augmentation_reads_only_a_drawn_windows_context():
    store = convert(npy("a.npy", np.ones((40, 40), "f4")))
    windows = chunkify.DrawnWindows(lambda *_: ("a", (16, 16)), 1, context=8)
    [batch] = Loader(store, windows, augment=[chunkify.augment.Zoom(0.5, 0.5)])
    np.testing.assert_array_equal(batch["image"][0, 0], np.pad(np.ones((4, 4)), 2))


@pytest.mark.parametrize("drawn", [None, ("c0", (0, 0)), ("c0", (0.5, 0, 0)), ("c9", (0, 0, 0))])
def test_a_drawn_window_that_is_none_is_refused(drawn):
    windows = chunkify.DrawnWindows(lambda *_: drawn, 1)
    with pytest.raises(chunkify.ChunkifyError, match=r"draw returned|c9"):
        list(Loader(convert(**pairs()[1]), windows))
