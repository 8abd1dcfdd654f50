"""Ways in which a batch could hold a wrong number. Each gives the right one, or says why not."""

import gc
import itertools
import json
import multiprocessing
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import UTM, cli, convert, noise, npy, tiff
from rasterio import Affine

import chunkify
from chunkify import ChunkifyWarning, GridWindows, Loader, PointWindows, RandomWindows, UsageError
from chunkify.loading import prefetch
from chunkify.loading.batcher import Batcher
from chunkify.sampling import foreground

GRID = GridWindows()


@pytest.fixture
def store():
    for name in "abc":
        npy(f"d/{name}.npy", noise(16, 16))
    Path("a.csv").write_text("case,age,target,dose\na,,7,1.5\nb,50,8,<0.1\nc,60,9,2\n")
    return convert("d", attrs="a.csv")


def first(store, windows=GRID, *arguments, **options):
    return next(iter(Loader(store, windows, *arguments, **options)))


def test_an_odd_cell_is_named_where_it_is_used(store):
    Path("p.csv").write_text("case,row,col,height\nb,1,1,2.5\nb,2,2,#DIV/0!\nb,3,3,4\n")
    with pytest.raises(chunkify.SourceError, match=r"p\.csv, line 3: the target is '#DIV/0!'"):
        PointWindows("p.csv", row="row", col="col", case="case", target="height")
    with pytest.raises(chunkify.SourceError, match=r"'dose' of case 'b' is '<0\.1'"):
        first(store, attrs="dose")


def test_all_attrs_means_those_of_every_case(store):
    with pytest.warns(ChunkifyWarning) as caught:
        assert {"age", "target"} & first(store, attrs=True).keys() == {"target"}
    assert ["'age' is empty for case 'a'" in str(warning.message) for warning in caught] == [
        True,
        False,
    ]
    with pytest.warns(ChunkifyWarning, match="'dose' of case 'b'"):
        assert first(store.select(["b", "c"]), attrs=True)["age"].tolist() == [50]


def test_an_attr_replaces_no_key(store):
    with pytest.raises(UsageError, match="'target' has the name of a sample's key"):
        first(store, PointWindows(row=[3], col=[3], case=["b"], target=[100]), attrs="target")


def test_a_point_goes_to_the_first_scene_that_has_data_there():
    for n, valid in enumerate((slice(0, 8), slice(8, 16), slice(0, 16))):
        scene = np.zeros((8, 32), "u2")
        scene[:, valid] = n + 1
        tiff(f"d/{n}.tif", scene, UTM * Affine.translation(4 * n, 0), nodata=0)
    points = PointWindows(x=UTM.c + np.array([55, 135, 215, 305]), y=[UTM.f - 35] * 4)
    batch = first(convert("d", patch=1), points, 4)
    assert (batch["case"], batch["image"].ravel().tolist()) == ([*"0120"], [1, 2, 3, 0])


def labelled(nodata=None, **labels):
    files = {
        name: tiff(f"{name}.tif", np.resize(np.array(values, "u1"), (8, 8)), nodata=nodata)
        for name, values in labels.items()
    }
    return convert(image=tiff("a.tif", noise(8, 8)), label=files)


def test_nodata_is_not_merged_into_a_class():
    store = labelled(0, label=[0, 10, 20, 20])
    numbers = {10: 0, 20: 1}
    for options in ({"label_map": numbers}, {"label_map": numbers | {0: 255}}):
        assert first(store, **options)["label"][0, 0, 0, :3].tolist() == [255, 0, 1]


def test_nor_is_padding():
    store = labelled(label=[10, 20])
    numbers = {10: 0, 20: 1}
    label = first(store, GridWindows(size=12), label_map=numbers)["label"]
    assert np.count_nonzero(label == 255) == label.size - np.prod(next(iter(store.values())).shape)


def test_each_label_takes_a_map_of_its_own():
    store = labelled(clouds=[2, 10], cover=[10, 20])
    with pytest.raises(UsageError, match="each of clouds, cover"):
        first(store, label_map={10: 0, 20: 1})
    batch = first(store, label_map={"cover": {10: 0, 20: 1}})
    assert [np.unique(batch[key]).tolist() for key in ("clouds", "cover")] == [[2, 10], [0, 1]]
    with pytest.raises(UsageError, match="Did you mean 'cover'"):
        first(store, label_map={"covr": {10: 0}})


def test_a_tuple_drops_no_image_unnoticed():
    store = convert(image={"before": npy("a.npy", noise(8, 8)), "after": "a.npy"})
    with pytest.raises(UsageError, match=r"as_tuple=\('before', 'after'\)"):
        first(store, as_tuple=True)
    assert len(first(store, as_tuple=("before", "after"))) == 2


@pytest.mark.parametrize(("stored", "value", "dtype"), [("u2", 65535, "f2"), ("f8", -1e39, "f4")])
def test_a_float_type_that_would_overflow_is_refused(stored, value, dtype):
    store = convert(npy("a.npy", np.resize(np.array([0, value], stored), (8, 8))))
    with pytest.raises(UsageError, match=r"case 'a' reaches .*normalize="):
        first(store, dtype=dtype)
    assert set(first(store, dtype=dtype, normalize="zscore")["image"].ravel()) == {-1, 1}
    with pytest.raises(UsageError, match="cannot hold image_fill"):
        first(store, dtype=dtype, normalize="zscore", image_fill=1e39)


def test_a_state_fits_only_its_own_windows(store):
    def listed(start):
        return chunkify.ListedWindows("a", [(start, 0)] * 8)

    view = store.select(["a", "b"])
    makers = [
        lambda: Loader(view, GRID),
        lambda: Loader(store.select(["a", "c"]), GRID),
        lambda: Loader(view, RandomWindows(8)),
        lambda: Loader(view, RandomWindows(8, size=4)),
        lambda: Loader(view, RandomWindows(8, seed=1)),
        lambda: Loader(view.split(0.5, 0.5, blocks=8)[0], RandomWindows(8)),
        lambda: Loader(view, listed(0)),
        lambda: Loader(view, listed(1)),
    ]
    for make, other in itertools.permutations(makers, 2):
        state = json.loads(json.dumps(make().state_dict()))
        make().load_state_dict(state)
        with pytest.raises(UsageError, match="another loader"):
            other().load_state_dict(state)


def test_a_collate_function_makes_the_batch(store):
    def ragged(sample):
        return sample | {"boxes": np.zeros((sample["start"][1], 4))}

    with pytest.raises(chunkify.TransformError, match="collate_fn="):
        first(store, GRID, 2, transform=ragged)
    batch = first(store, GRID, 2, transform=ragged, collate_fn=tuple)
    assert [sample["boxes"].shape for sample in batch] == [(0, 4), (8, 4)]
    assert list(Loader(store, GRID, 5, collate_fn=len)) == [5, 5, 2]


def test_a_key_that_only_a_later_sample_has_is_not_dropped(store):
    with pytest.raises(chunkify.TransformError, match="'late'"):
        first(store, GRID, 2, transform=lambda s: s | {"late": 1} if s["start"][1] else s)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_continue_a_loop_but_can_begin_one(store):
    def child():
        with pytest.raises(UsageError, match="before the process was forked"):
            list(iterator)
        assert len(list(loader)) == 500

    loader = Loader(store, RandomWindows(500))
    next(iterator := iter(loader))
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert (process.exitcode, len(list(iterator))) == (0, 499)


class Jitter:
    def __init__(self):
        self.random = random.Random()

    def __call__(self, sample):
        return {"drawn": self.random.random()}


GENERATOR = random.Random()
STRENGTH = 1.0
CALLS = 0


def helper():
    return GENERATOR.random()


def scheduled(sample):
    return {"drawn": helper(), "drawn_directly": GENERATOR.random(), "strength": STRENGTH}


def counting(sample):
    global CALLS
    CALLS += 1
    return {"drawn": GENERATOR.random()}


@pytest.mark.parametrize("transform", [Jitter(), Jitter().__call__, scheduled, counting])
def test_a_transforms_own_generator_follows_the_seed_and_the_epoch(store, transform):
    def draws(threads):
        loader = Loader(store, GRID, 2, seed=0, threads=threads, transform=transform)
        return [n for _ in range(2) for batch in loader for n in batch["drawn"].tolist()]

    state = GENERATOR.getstate()
    assert draws(1) == draws(3)
    assert (len(set(draws(1))), GENERATOR.getstate()) == (24, state)


def test_a_transform_reads_and_writes_the_modules_own_globals(store, monkeypatch):
    batches = iter(Loader(store, RandomWindows(99), threads=1, transform=scheduled))
    assert next(batches)["strength"] == 1
    monkeypatch.setitem(globals(), "STRENGTH", 2.0)
    assert list(batches)[-1]["strength"] == 2
    monkeypatch.setitem(globals(), "CALLS", 0)
    assert len(list(Loader(store, GRID, threads=1, transform=counting))) == CALLS == 12


def test_reading_ahead_is_bounded_in_bytes(store, monkeypatch):
    started = []
    real = Batcher.start

    def counting_start(*arguments):
        started.append(1)
        return real(*arguments)

    monkeypatch.setattr(Batcher, "start", counting_start)
    monkeypatch.setattr(prefetch, "PREFETCH_BYTES", 3 * 4 * 8 * 8 * 4)
    first(store, RandomWindows(4000), 4, threads=64, transform=dict)
    assert len(started) == 3 + 1


def test_foreground_positions_are_kept_up_to_a_size(monkeypatch):
    monkeypatch.setattr(foreground, "POSITIONS_CACHE_BYTES", 5000)
    for n in range(12):
        npy(f"d/{n}.npy", noise(16, 16, high=3, seed=n))
    store = convert(image="d/{case}.npy", label="d/{case}.npy")
    loader = Loader(store, RandomWindows(200, foreground=1), 200)
    assert len(set(next(iter(loader))["case"])) == 12
    assert 0 < len(loader._pipeline.bound.take.__self__._voxels[0]._samples.cache) <= 3


DEEP, HUGE = "[" * 5000 + "]" * 5000, "9" * 5000


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"patch = {DEEP}", "nested"),
        (f"patch = {HUGE}", "4,300 digits"),
        (f"patch = 0x{HUGE}", "--patch cannot be"),
        (f"spacing = {HUGE[:400]}", "--spacing cannot be"),
        (f"memory = '{HUGE[:400]}'", "Cannot read the size"),
        (f"workers = {HUGE[:40]}", "--workers cannot be"),
        (f"part = '1/{HUGE[:15]}'", "up to 1,000,000"),
    ],
    ids=lambda text: text[:12],
)
def test_an_absurd_recipe_is_refused_for_its_cause(line, cause):
    gc.collect()  # An earlier test's finaliser would fail if it ran at the limit of recursion.
    Path("r.toml").write_text(line)
    result = cli("convert", "--config", "r.toml", "a.npy", "-o", "s.zarr")
    assert (result.exit_code, cause in result.stderr, len(result.stderr) < 400) == (2, True, True)


@pytest.mark.parametrize(
    ("value", "cause"), [(DEEP, "nested"), (HUGE, "digits"), (HUGE[:400], "digits")], ids="abc"
)
def test_absurd_geojson_is_refused_for_its_cause(value, cause):
    Path("p.json").write_text(f'{{"geometry": {{"type": "Point", "coordinates": [{value}, 1]}}}}')
    with pytest.raises(chunkify.SourceError, match=cause):
        PointWindows("p.json")


def test_an_absurd_batch_is_refused(store):
    with pytest.raises(UsageError, match="Use a smaller batch_size or size"):
        first(store, RandomWindows(1, size=2**30))
    with pytest.raises(UsageError, match="count cannot be"):
        RandomWindows(10**5000)


def test_many_channels_and_many_ids():
    assert (
        len(convert(npy("a.npy", noise(20_000, 2)), channel_axis=0)["a"]["image"].channels)
        == 20_000
    )
    ids = npy("ids.npy", np.arange(10_000, dtype="i4").reshape(100, 100) // 2)
    convert(image=ids, label=ids, output="t.zarr")
    classes = json.loads(cli("info", "t.zarr", "--json").stdout)["fields"]["label"]["classes"]
    assert [(entry["number"], entry["voxels"]) for entry in classes] == [
        (n, 2) for n in range(5000)
    ]
