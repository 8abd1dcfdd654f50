"""`deep_supervision=`, `regions=`, `label_map=` and `as_2d=` together, against torch and NumPy."""

import numpy as np
import pytest
from helpers import batch_of, convert, noise, npy

from chunkify import Loader, RandomWindows, UsageError
from chunkify import augment as A

torch = pytest.importorskip("torch")
from chunkify.torch import PatchDataset, PatchLoader  # noqa: E402

SCALES = [0.5, (1, 0.25, 0.25)]


def shrunk(label, scale):
    """What nnU-Net does to a batch of labels."""
    shape = [round(n) for n in np.multiply(label.shape[2:], scale).tolist()]
    floats = torch.as_tensor(np.array(label, "f4"))
    return torch.nn.functional.interpolate(floats, shape, mode="nearest-exact").numpy()


@pytest.fixture
def store():
    image = noise(20, 30, 40)
    label = noise(20, 30, 40, seed=1, high=5)
    return convert(image=npy("i.npy", image), label=npy("l.npy", label), patch=(8, 16, 24))


@pytest.mark.parametrize("seed", range(40))
def test_any_options_equal_numpy_and_torch_on_the_plain_batch(seed, read_path):
    rng = np.random.default_rng(seed)
    has_map, has_regions, as_2d, last, has_gaps, is_wide = map(bool, rng.random(6) < 0.5)
    label = noise(9, 30, 90, seed=seed, high=40) * (100 if is_wide else 1)
    classes = np.unique(label).tolist()
    ignored = 250
    label[4:, :9] = ignored if has_gaps else 0
    label = label.astype("u1" if seed % 2 and not is_wide else "i2")
    files = {"image": npy("i.npy", noise(2, 9, 30, 90)), "label": npy("l.npy", label)}
    store = convert(**files, channel_axis=0, nodata={"label": ignored} if has_gaps else None)
    size = int(rng.choice([3, 5, 11])), int(rng.integers(4, 34)), int(rng.integers(4, 100))
    steps = [None, [A.Flip(), A.Rot90()], [A.Zoom(0.7, 1.4, p=0.6), A.Rotate(30, p=0.4)]][seed % 3]
    plain = batch_of(store, steps, 5, size)
    image = plain["image"]
    expected = plain["label"].astype(int)
    options = {"as_2d": as_2d}
    if has_map:
        options["label_map"] = {old: int(rng.choice(classes)) for old in classes[1:]}
        expected = np.vectorize(lambda old: options["label_map"].get(old, old))(expected)
        classes = sorted({0, *options["label_map"].values()})
    if has_regions:
        members = [rng.choice(classes, 6).tolist() for _ in range(rng.choice([1, 3, 7, 8, 16]))]
        options["regions"] = {f"region {n}": own for n, own in enumerate(members)}
        inside = np.concatenate([np.isin(expected, own) for own in members], axis=1)
        expected = np.where(expected == ignored, ignored, inside)
    if as_2d:
        image = image.reshape(5, -1, *size[1:])
        expected = expected[:, :, size[0] // 2]
    scales = [0.5, 1, rng.uniform(0.3, 1, 3 - as_2d).tolist()]
    batch = batch_of(store, steps, 5, size, deep_supervision=scales, channels_last=last, **options)
    found = [batch["image"], batch["label"], *batch["label_levels"]]
    wanted = [image, expected, expected, *(shrunk(expected, scale) for scale in scales)]
    for own, right in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(np.moveaxis(own, -1 if last else 1, 1), right)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4"])
def test_negative_classes_are_renumbered(dtype, read_path):
    label = np.array([-128, -1, 0, 1, 127], dtype)[noise(16, 64, high=6) - 1]
    label[:4], label[4:8] = -1, 127
    store = convert(image=npy("i.npy", noise(16, 64)), label=npy("l.npy", label), patch=(16, 64))
    found = batch_of(store, None, 1, label_map={-1: 7, -128: 0})["label"][0, 0]
    np.testing.assert_array_equal(found, np.select([label == -1, label == -128], [7, 0], label))


def cropped(sample):
    return sample | {"label": sample["label"][:, :, 4:12]}


@pytest.mark.parametrize("transform", [None, cropped])
@pytest.mark.parametrize("kind", ["NumPy", "torch", "DataLoader"])
def test_every_loader_gives_the_levels_of_the_label_that_it_gives(store, kind, transform):
    options = {"deep_supervision": SCALES, "augment": "nnunet", "transform": transform}
    if kind == "DataLoader":
        loader = torch.utils.data.DataLoader(PatchDataset(store, RandomWindows(7), **options), 2)
    else:
        loader = (Loader if kind == "NumPy" else PatchLoader)(store, RandomWindows(7), 2, **options)
    batches = list(loader)
    assert [len(batch["label_levels"][2]) for batch in batches] == [2, 2, 2, 1]
    for batch in batches:
        for level, scale in zip(batch["label_levels"], [1, *SCALES], strict=True):
            assert type(level) is type(batch["label"])
            assert level.dtype == batch["label"].dtype
            np.testing.assert_array_equal(level, shrunk(np.asarray(batch["label"]), scale))


def test_a_tuple_holds_the_levels(store):
    [(_, levels)] = PatchLoader(store, RandomWindows(2), 2, deep_supervision=SCALES, as_tuple=True)
    assert [level.shape[2:] for level in levels] == [(8, 16, 24), (4, 8, 12), (8, 4, 6)]


@pytest.mark.parametrize("scales", [True, 0.5, [2], [0], [(0.5, 0.5)], ["half"], [0.01], "0.5"])
def test_scales_that_cannot_be(store, scales):
    with pytest.raises(UsageError, match=r"as in \[0.5, 0.25\]"):
        Loader(store, RandomWindows(1), deep_supervision=scales)


def test_levels_need_a_label(store):
    with pytest.raises(UsageError, match="needs a label"):
        Loader(store, RandomWindows(1), deep_supervision=[0.5], fields="image")
