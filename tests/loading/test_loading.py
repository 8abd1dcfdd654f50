import contextlib
import gc
import itertools
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import convert, noise, npy, pairs, tiff, window, windows_of

import chunkify
from chunkify import CenteredWindows, GridWindows, Loader, Normalize, RandomWindows, UsageError

WHOLE = GridWindows(size="all")


@pytest.fixture
def store():
    return convert(**pairs()[1])


def whole_images(store, normalize):
    return np.concatenate([batch["image"] for batch in Loader(store, WHOLE, normalize=normalize)])


def test_normalisations_equal_numpy(store):
    images, _ = (
        np.stack([case[key][...] for case in store.values()]).astype(float) for key in store.fields
    )
    per_case = {"axis": (1, 2, 3, 4), "keepdims": True}
    np.testing.assert_allclose(
        whole_images(store, "zscore"), (images - images.mean()) / images.std(), atol=1e-5
    )
    np.testing.assert_allclose(
        whole_images(store, "case"),
        (images - images.mean(**per_case)) / images.std(**per_case),
        atol=1e-5,
    )
    np.testing.assert_allclose(
        whole_images(store, Normalize.fit(store, "case", center=False)),
        images / images.std(**per_case),
        atol=1e-5,
    )
    np.testing.assert_allclose(
        whole_images(store, Normalize(5, 2, clip=(100, 200))), (images.clip(100, 200) - 5) / 2
    )
    view = store.select("c1")
    np.testing.assert_array_equal(whole_images(view, "zscore"), whole_images(store, "zscore")[1:2])
    np.testing.assert_allclose(Normalize.fit(view).mean, images[1].mean())


def test_ct_clips_to_the_foreground():
    rng = np.random.default_rng(0)
    label = np.zeros((64, 128, 128), "u1")
    label[10:40, 30:90, 30:90] = 1
    image = np.where(label, rng.normal(100, 20, label.shape), -1000).astype("i2")
    store = convert(
        image=npy("i.npy", image), label=npy("l.npy", label), patch=32, shards=(32, 128, 128)
    )
    fitted = Normalize.fit(store, "ct")
    inside = image[label > 0]
    np.testing.assert_allclose(np.ravel(fitted.clip), np.percentile(inside, [0.5, 99.5]), atol=5)
    np.testing.assert_allclose(
        [fitted.mean[0], fitted.std[0]], [inside.mean(), inside.std()], atol=1
    )
    np.testing.assert_allclose(
        whole_images(store, "ct")[0, 0],
        (image.clip(*fitted.clip) - fitted.mean) / fitted.std,
        atol=1e-5,
    )
    fitted.save("n.json")
    assert Normalize.load("n.json") == fitted


def test_constant_channels_zeros_and_other_channels():
    array = np.stack([np.full((30, 30), 0.1, "f4"), noise(30, 30, dtype="f4")])
    array[1, :20] = 0
    store = convert(tiff("a.tif", array), shards=8)
    assert not whole_images(store, "zscore")[0, 0].any()
    fitted = Normalize.fit(store, nonzero=True)
    np.testing.assert_allclose(
        [fitted.mean[1], fitted.std[1]], [array[1, 20:].mean(), array[1, 20:].std()], rtol=1e-6
    )
    with pytest.raises(UsageError, match=r"band1, band2.*band2, band1"):
        Loader(convert("a.tif", "t.zarr", channels="band2,band1"), WHOLE, normalize=fitted)


def test_scales_are_applied_before_pooling():
    def scaled(file):
        file.scales, file.offsets = [0.5], [-10]

    real = noise(20, 20)
    tiff("d/a.tif", real)
    tiff("d/b.tif", (real + 10) * 2, edit=scaled)
    expected = (real - real.mean()) / real.std()
    np.testing.assert_allclose(
        whole_images(convert("d"), "zscore")[:, 0], [expected] * 2, atol=1e-5
    )


def test_label_types_fills_and_maps(read_path):
    label = np.choose(noise(9, 9, high=5) - 1, [0, -3, 614_454_277, 255]).astype("i4")
    store = convert(image=tiff("a.tif", noise(9, 9)), label=tiff("l.tif", label, nodata=255))
    windows = chunkify.ListedWindows("a", [(-2, 3)])

    def read(**options):
        return next(iter(Loader(store, windows, **options)))["label"][0]

    expected = window(label[None], (-2, 3), (8, 8), 255)
    np.testing.assert_array_equal(read(), expected.astype("i8"), strict=True)
    np.testing.assert_array_equal(read(label_fill=-100), np.where(expected == 255, -100, expected))
    mapped = np.select([expected == -3, expected > 255], [1, 2], expected).astype("u1")
    np.testing.assert_array_equal(read(label_map={-3: 1, 614_454_277: 2}), mapped, strict=True)


def test_keys_types_attrs_and_tuples():
    _, patterns = pairs()
    Path("a.csv").write_text("case,age,site\nc0,40.5,b\nc1,50,a\nc2,60,b\n")
    store = convert(attrs="a.csv", **patterns)
    [batch] = Loader(store, WHOLE, 3, attrs=True, dtype="float16", channels_last=True)
    assert {
        key: (value.dtype.name, value.shape) for key, value in batch.items() if key != "case"
    } == {
        "image": ("float16", (3, 12, 20, 24, 1)),
        "label": ("uint8", (3, 12, 20, 24, 1)),
        "start": ("int64", (3, 3)),
        "age": ("float32", (3,)),
    }
    loader = Loader(
        store.select(["c2"]), WHOLE, fields="image", attrs="site", as_tuple=True, dtype="int32"
    )
    [(x, y)] = loader
    assert (x.dtype, y.tolist(), loader.vocabulary) == ("i4", [1], {"site": ["a", "b"]})
    with pytest.raises(UsageError, match="cannot hold"):
        Loader(store, WHOLE, dtype="uint8")


def test_the_golden_sequence(store):
    loader = Loader(store, RandomWindows(4, foreground=0.5), 2, shuffle=True, seed=7)
    assert windows_of(loader) + windows_of(loader) == [
        ("c1", (4, 12, 16)),
        ("c2", (3, 5, 4)),
        ("c2", (4, 12, 16)),
        ("c2", (1, 0, 8)),
        ("c2", (4, 12, 16)),
        ("c1", (4, 12, 16)),
        ("c1", (0, 10, 6)),
        ("c0", (1, 8, 16)),
    ]


def test_order_is_free_of_threads_and_each_window_comes_once(store):
    ordered = windows_of(Loader(store, GridWindows(0.5), 5))
    runs = [
        Loader(store, GridWindows(0.5), size, shuffle=True, seed=1, threads=n)
        for size, n in ((5, 1), (3, 4))
    ]
    first, second = map(windows_of, runs)
    assert first == second != ordered
    assert sorted(first) == sorted(set(ordered)) == sorted(later := windows_of(runs[0]))
    assert later != first
    unseeded = Loader(store, RandomWindows(9), 3)
    fixed = Loader(store, RandomWindows(9, fixed=True), 3)
    assert windows_of(unseeded) != windows_of(unseeded)
    assert windows_of(fixed) == windows_of(fixed) == windows_of(pickle.loads(pickle.dumps(fixed)))


@pytest.mark.parametrize("count", [3, 12, 13, 14, 15, 23])
def test_ranks_are_disjoint_and_in_step(count):
    store = convert(npy("a.npy", noise(count)), patch=1)
    for options, least in (
        ({}, count - 2),
        ({"drop_last": True}, count // 12 * 12),
        ({"exact": True}, count),
    ):
        loaders = [
            Loader(store, GridWindows(), 4, shuffle=True, rank=n, world_size=3, **options)
            for n in range(3)
        ]
        batches = [list(loader) for loader in loaders]
        seen = windows_of(itertools.chain(*batches))
        assert list(map(len, batches)) == list(map(len, loaders))
        assert len(set(seen)) == len(seen) >= least
        assert "exact" in options or len(set(map(len, batches))) == 1


@pytest.mark.parametrize("done", [0, 1, 3, 6])
def test_state_resumes_exactly(store, done):
    def make(**options):
        return Loader(store, RandomWindows(22), 4, shuffle=True, **options)

    loader = make(threads=3)
    list(loader)
    iterator = iter(loader)
    assert len(list(itertools.islice(iterator, done))) == done
    state = pickle.loads(pickle.dumps(loader.state_dict()))
    rest = windows_of(iterator)
    following = windows_of(loader)
    resumed = make(threads=1)
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert (windows_of(resumed), windows_of(resumed)) == (rest, following)
    ranks = [make(rank=n, world_size=2) for n in range(2)]
    for rank_loader in ranks:
        rank_loader.load_state_dict(state)
    assert sorted(windows_of(itertools.chain(*ranks))) == sorted(rest)
    with pytest.raises(UsageError, match="another loader"):
        Loader(store, RandomWindows(23)).load_state_dict(state)


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt])
def test_leaving_early_leaves_nothing(store, stop):
    def loop():
        for _ in loader:
            assert threading.active_count() > before[0]
            if stop:
                raise stop
            break

    loader = Loader(store, RandomWindows(1000), 2, threads=3)
    gc.collect()
    before = threading.active_count(), psutil.Process().num_fds()
    with pytest.raises(stop) if stop else contextlib.nullcontext():
        loop()
    assert (threading.active_count(), psutil.Process().num_fds()) == before


def test_a_view_of_a_batch_stays_valid(store):
    kept = [
        (batch["image"][0, 0, 1], batch["case"][0], batch["start"][0])
        for batch in Loader(store, RandomWindows(200), 2)
    ]
    for view, name, start in kept:
        np.testing.assert_array_equal(view, store[name].read(start)["image"][0, 1])


def test_memory_is_flat_over_a_million_samples():
    store = convert(npy("a.npy", noise(1000, 1000)), patch=16)
    marks = []
    for done, _ in enumerate(Loader(store, CenteredWindows(size=2), 500, shuffle=True)):
        if done == 64:
            tracemalloc.start()
        if done // 64 in (4, 29) and done % 8 == 0:
            gc.collect()  # This also empties the interpreter's free lists.
            marks.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert done == 1999
    # Half a byte a sample. The least of each, since batches are in flight.
    assert min(marks[8:]) - min(marks[:8]) < 400_000


def test_large_batches_are_shared_among_threads(store, monkeypatch):
    def blank(sample):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            all_three.wait(60)  # It breaks unless three threads work on the one batch at once.
        sample["image"][0, 0] = 0
        return sample

    seen = set()
    all_three = threading.Barrier(3)

    expected = next(iter(Loader(store, RandomWindows(7, seed=0), 7)))["image"]
    expected[:, 0, 0] = 0
    monkeypatch.setattr("chunkify.loading.prefetch._PART_BYTES", 100)
    [batch] = Loader(store, RandomWindows(7, seed=0), 7, threads=3, transform=blank)
    np.testing.assert_array_equal(batch["image"], expected)
    assert len(seen) == 3


def test_a_transform_may_change_size_and_keys_and_is_seeded(store):
    def jitter(sample, rng):
        return {"x": sample["image"][:, :3] + rng.random(), "name": sample["case"], "n": 1}

    first, second = (
        list(Loader(store, RandomWindows(8), 4, seed=3, threads=n, transform=jitter))
        for n in (1, 3)
    )
    assert (first[0]["x"].shape, first[0]["n"].tolist(), len(first[0]["name"])) == (
        (4, 1, 3, 8, 8),
        [1] * 4,
        4,
    )
    np.testing.assert_array_equal(first[1]["x"], second[1]["x"])
    assert len(np.unique(first[0]["x"][:, 0, 0, 0, 0] % 1)) == 4


def test_a_transforms_error_names_the_window(store):
    def broken(sample):
        return 1 / 0

    with pytest.raises(chunkify.TransformError, match=r"case 'c1' at \(1, 2, 3\)") as caught:
        list(Loader(store, chunkify.ListedWindows("c1", [(1, 2, 3)]), transform=broken))
    assert caught.value.__cause__.__traceback__.tb_next is not None
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_the_share_spent_waiting(store, monkeypatch):
    clock = itertools.chain([0.0], itertools.accumulate(itertools.cycle([3.0, 1.0])))  # Step, wait.
    monkeypatch.setattr(
        "chunkify.loading.loader.time", type("Clock", (), {"perf_counter": lambda: next(clock)})
    )
    loader = Loader(store, RandomWindows(6))
    list(loader)
    assert loader.wait_share == 0.25


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"rank": 1, "world_size": 3}])
def test_small_batches_that_share_a_read_are_those_read_one_by_one(store, options):
    shared, single = (
        list(Loader(store, RandomWindows(2003, size=2), 3, seed=0, transform=each, **options))
        for each in (None, lambda sample: sample)
    )
    assert [batch["case"] for batch in shared] == [batch["case"] for batch in single]
    for key in ("image", "label", "start"):
        np.testing.assert_array_equal(
            *(np.concatenate([b[key] for b in batches]) for batches in (shared, single))
        )


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.select(0),
        lambda store: chunkify.GridWindows("0.5"),
        lambda store: chunkify.RandomWindows(4, class_weights={1: "a"}),
        lambda store: list(chunkify.Loader(store, chunkify.GridWindows(), rank="0", world_size=2)),
        lambda store: chunkify.Loader(store, chunkify.GridWindows(), seed="a"),
        lambda store: chunkify.Loader(store, chunkify.GridWindows(), image_fill="a"),
    ],
)
def test_an_argument_of_the_wrong_type_gets_a_message(call):
    store = convert(noise(8, 8))
    with pytest.raises(chunkify.ChunkifyError):
        call(store)
