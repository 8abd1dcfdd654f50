"""Pipelines in the loaders: their seeds, their preset, and what they refuse."""

import json
import pickle

import fsspec
import numpy as np
import pytest
from helpers import ROOT, batch_of, convert, noise, npy, pairs

import chunkify
from chunkify import Loader, RandomWindows, UsageError
from chunkify import augment as A
from chunkify.augment import program, reader

EVERY_STEP = A.Pipeline(
    [
        *(A.Flip(), A.Rot90(p=0.5), A.Rotate(30, p=0.5), A.Zoom(0.7, 1.4, p=0.5)),
        *(A.Shift(3, p=0.5), A.Elastic(2, 6, p=0.5), A.ResizedCrop(p=0.3), A.Gain(0.8, 1.2)),
        *(A.Offset(0.2), A.Contrast(0.7, 1.3), A.Gamma(0.7, 1.5), A.Noise(0.3)),
        *(A.Blur(0.5, 1, p=0.5), A.LowResolution(0.5, 1, p=0.5)),
    ],
    "linear",
)


@pytest.fixture
def store():
    return convert(**pairs()[1])


def loader_of(store, steps=EVERY_STEP, batch_size=4, **options):
    options = {"seed": 0, "normalize": "zscore", "shuffle": True} | options
    return Loader(store, RandomWindows(24), batch_size, augment=steps, **options)


def joined(batches):
    batches = list(batches)
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def digest_of(samples):
    """Numbers that every draw enters, and that rounding hardly moves."""
    weights = np.cos(np.arange(8**3)).reshape(8, 8, 8)
    return {
        "image": (samples["image"] * weights).sum(axis=(1, 2, 3, 4)).round(3).tolist(),
        "label": samples["label"].sum(axis=(1, 2, 3, 4)).tolist(),
        "matrix": (samples["matrix"] * weights[0, :4, :4]).sum(axis=(1, 2)).round(6).tolist(),
    }


@pytest.mark.parametrize("name", ["nnunet", "every step"])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_seeded_draws_are_pinned(name, threads, read_path):
    """Users' seeded runs depend on these. Never regenerate them."""
    golden = json.loads((ROOT / "tests/fixtures/augmented.json").read_text())[name]
    found = digest_of(golden_samples(name, threads))
    for key, numbers in golden.items():
        np.testing.assert_allclose(found[key], numbers, atol=0.01, err_msg=key)


def golden_samples(name, threads):
    z, y, x = np.indices((12, 20, 24))
    image, label = (z * 37 + y * y + x * 11) % 101, (z // 5 + y // 7 + x // 9) % 3
    store = convert(image=npy("i.npy", image), label=npy("l.npy", label))
    return joined(loader_of(store, name if name == "nnunet" else EVERY_STEP, threads=threads))


def test_batch_size_ranks_resuming_and_pickling_change_nothing(store):
    whole = joined(loader_of(store))
    np.testing.assert_equal(joined(loader_of(store, batch_size=5, threads=4)), whole)
    np.testing.assert_equal(joined(pickle.loads(pickle.dumps(loader_of(store)))), whole)
    ranks = joined(b for n in (0, 1) for b in loader_of(store, rank=n, world_size=2))
    assert sorted(map(bytes, ranks["image"])) == sorted(map(bytes, whole["image"]))
    first = loader_of(store)
    resumed = loader_of(store, seed=5)
    head = next(iter(first))
    resumed.load_state_dict(first.state_dict())
    np.testing.assert_equal(joined([head, *resumed]), whole)
    assert not set(map(bytes, joined(resumed)["image"])) & set(map(bytes, whole["image"]))


def test_a_remote_store_gives_the_same(store, read_path):
    fsspec.filesystem("memory").put("s.zarr", f"/{read_path}/s.zarr", recursive=True)
    remote = chunkify.open(f"memory://{read_path}/s.zarr")
    np.testing.assert_equal(joined(loader_of(remote)), joined(loader_of(store)))


def test_a_batch_is_one_native_call(store, monkeypatch):
    loader = loader_of(store, batch_size=24)
    calls = []
    real = reader.augment
    list(loader)
    monkeypatch.setattr(reader, "augment", lambda *arguments: calls.append(real(*arguments)))
    loader._threads = 1
    list(loader)
    assert len(calls) == 1
    assert real.entry.targetoptions["nogil"]


def test_the_transform_comes_last_and_sees_the_matrix(store):
    def transform(sample):
        return sample | {"image": sample["image"] * 2, "scale": np.linalg.det(sample["matrix"])}

    plain = joined(loader_of(store))
    doubled = joined(loader_of(store, transform=transform))
    np.testing.assert_array_equal(doubled["image"], 2 * plain["image"])
    np.testing.assert_array_equal(doubled["scale"], np.linalg.det(plain["matrix"]))


def test_the_torch_loaders_agree(store):
    torch = pytest.importorskip("torch")
    from chunkify.torch import PatchDataset, PatchLoader

    windows = RandomWindows(24, seed=0)
    options = {"augment": EVERY_STEP, "normalize": "zscore"}
    expected = joined(Loader(store, windows, 4, seed=0, **options))
    stock = torch.utils.data.DataLoader(PatchDataset(store, windows, **options), 3, num_workers=2)
    for loader in (PatchLoader(store, windows, 4, seed=0, **options), stock):
        np.testing.assert_equal(joined(loader), expected)


@pytest.mark.parametrize(
    ("patch", "degrees", "axes"),
    [
        ((128, 128, 128), 30, None),
        ((64, 192, 160), 30, None),
        ((40, 224, 224), 180, (1, 2)),
        ((512, 384), 180, None),
        ((512, 256), 15, None),
    ],
)
def test_the_preset_has_nnunets_rule_for_patches(patch, degrees, axes):
    pipeline = A.nnunet(patch)
    turn, zoom, *_, low, _, _, flip = pipeline
    assert (turn, zoom.axes, low.axes) == (A.Rotate(degrees, axes, p=0.2), axes, axes)
    assert (flip, pipeline.labels) == (A.Flip(), "linear")
    assert [step.p for step in pipeline] == [0.2, 0.2, 0.1, 0.2, 0.15, 0.15, 0.25, 0.1, 0.3, 0.5]


def test_a_mirror_swaps_classes_by_name_or_number(read_path):
    left, right = np.zeros((2, 8, 8), "u1")
    left[:, :3], right[:, 5:] = 1, 1
    npy("m/left.npy", left)
    npy("m/right.npy", right)
    npy("a.npy", noise(8, 8))
    for overlap, swap, options in (
        ("refuse", [("left", "right")], {}),
        ("refuse", {"label": [(1, 2)]}, {"label_map": {1: 700, 2: 5}}),
        ("channels", [(1, 2)], {"channels_last": True}),
    ):
        store = convert(image="a.npy", label="m/{class}.npy", overlap=overlap, overwrite=True)
        batch = batch_of(store, [A.Flip(1, swap=swap)], **options)
        assert len(np.unique(batch["image"], axis=0)) == 2
        assert (batch["label"] == batch_of(store, None, **options)["label"]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "nnunett", "Did you mean 'nnunet'"),
        (lambda: [A.Flip], "no step of chunkify.augment"),
        (lambda: lambda sample: sample, "as transform="),
        (lambda: [A.Zoom(0.001, 1)], "low cannot be 0.001"),
        (lambda: [A.Zoom(1.4, 0.7)], "high cannot be 0.7"),
        (lambda: [A.Rotate((-30, 30))], "degrees cannot be"),
        (lambda: [A.Noise(float("nan"))], "sigma cannot be nan"),
        (lambda: [A.Flip(p=50)], "p cannot be 50"),
        (lambda: [A.Flip(axes=(1, 3))], "from 0 to 2"),
        (lambda: [A.Rotate(9, axes=1, p=0)], "plane of two axes"),
        (lambda: [A.Shift((1, 2))], "each of the 3 axes"),
        (lambda: [A.Elastic(1, 4), A.Elastic(1, 8)], "one Elastic"),
        (lambda: [A.Gain(1, 2, fields="label")], "which is no image"),
        (lambda: [A.Flip(swap=[(1, 7)])], "no pair of keypoints or of a label's classes"),
        (lambda: [A.Flip(swap=(1, 2))], "list of pairs"),
        (lambda: [A.Flip(swap=[(0, 1)])], "whose padding is 0"),
        (lambda: A.Pipeline([], "cubic"), "labels cannot be 'cubic'"),
        (lambda: A.nnunet(96), "size on each axis"),
    ],
)
def test_a_wrong_step_is_refused_before_training(store, make, message):
    with pytest.raises(UsageError, match=message):
        Loader(store, RandomWindows(1), augment=make())


def test_integers_are_refused_where_steps_would_round_them(store):
    with pytest.raises(UsageError, match=r"Rotate\(9\) gives values that dtype=int16 cannot hold"):
        Loader(store, RandomWindows(1), augment=[A.Flip(), A.Rotate(9)], dtype="int16")


def test_a_box_over_the_limit_is_refused_before_training(monkeypatch):
    store = convert(npy("a.npy", noise(200, 200)))
    monkeypatch.setattr(program, "BOX_BYTES", 4000)
    Loader(store, RandomWindows(1), augment=[A.Zoom(0.5, 1)])
    with pytest.raises(UsageError, match=r"would be made from .* Zoom out less"):
        Loader(store, RandomWindows(1), augment=[A.Zoom(0.05, 1)])


def test_a_swap_that_would_catch_a_merged_class_is_refused():
    store = convert(label=npy("l.npy", noise(8, 8, high=4)), image="l.npy")
    with pytest.raises(UsageError, match="from all others"):
        batch_of(store, [A.Flip(swap=np.array([(1, 2)]))], label_map={3: 1})


def test_seeded_windows_seed_a_loader_that_has_no_seed(store):
    def matrices(**options):
        return joined(Loader(store, RandomWindows(8, seed=3), augment="nnunet", **options))[
            "matrix"
        ]

    assert (matrices() == matrices()).all()
    assert (matrices(seed=1) != matrices(seed=2)).any()


@pytest.mark.parametrize("size", [(1, 16, 16), (16, 1, 16), (16, 16, 1)])
@pytest.mark.parametrize("steps", ["nnunet", [A.ResizedCrop(), A.Rotate(30), A.Elastic(4, 8)]])
def test_a_window_of_one_slice_stays_in_it(size, steps):
    slices = np.indices((40, 40, 40))[size.index(1)]
    store = convert(image=npy("a.npy", slices), label="a.npy")
    steps = A.nnunet(size).steps[:2] if steps == "nnunet" else steps
    batch = batch_of(store, steps, 40, size, valid=True)
    slice_index = batch["start"][:, size.index(1)].reshape(-1, 1, 1, 1, 1)
    for key in ("image", "label"):
        assert np.abs(batch[key] - slice_index)[batch["valid"]].max() < 1e-4


@pytest.mark.parametrize("outside", [3, 1000])
@pytest.mark.parametrize("warp", [A.Flip(), A.Rotate(30), A.Zoom(0.7, 1.4)], ids=repr)
def test_a_mask_blanks_the_chosen_channels_after_all_other_steps(outside, warp, read_path):
    label = np.array([0, 1, outside])[noise(9, 20, 21, high=4) - 1]
    files = {"image": npy("i.npy", noise(3, 9, 20, 21)), "label": npy("l.npy", label)}
    store = convert(**files, channel_axis=0)
    steps = [warp, A.Noise(5), A.Gain(2, 3)]
    plain = batch_of(store, steps, size=(7, 13, 25), label_fill=outside)
    mask = A.Mask(outside, channels=[0, 2], becomes=0)
    masked = batch_of(store, [*steps, mask], size=(7, 13, 25), label_fill=outside)
    is_outside = plain["label"] == outside
    is_blanked = is_outside & np.reshape([True, False, True], (3, 1, 1, 1))
    np.testing.assert_array_equal(masked["image"], np.where(is_blanked, 0, plain["image"]))
    np.testing.assert_array_equal(masked["label"], np.where(is_outside, 0, plain["label"]))


def test_padding_that_is_filled_first_is_like_stored_zeros():
    values = noise(5, 6, dtype="f4")
    steps = [A.Gamma(0.5, 2), A.Blur(1, 2), A.Offset(3)]
    small = convert(npy("small/a.npy", values), "small.zarr")
    padded = convert(npy("padded/a.npy", np.pad(values, [(0, 3), (0, 2)])), "padded.zarr")
    windows = chunkify.ListedWindows(["a"], [(0, 0)])
    filled = batch_of(small, A.Pipeline(steps, fill_first=True), windows=windows)["image"]
    np.testing.assert_allclose(filled, batch_of(padded, steps, windows=windows)["image"], 1e-5)
