"""Ways in which torch's habits could give a wrong batch or a wrong prediction."""

import collections
import random
import types

import numpy as np
import pytest
from helpers import convert, noise, npy, tiff

from chunkify import GridWindows, UsageError

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, Subset  # noqa: E402

from chunkify.torch import PatchDataset, PatchLoader, predict  # noqa: E402

GRID = GridWindows()


@pytest.fixture
def store():
    return convert(npy("a.npy", noise(16, 16)))


class OwnGenerator:
    def __init__(self):
        self.generator = torch.Generator()

    def __call__(self, image):
        return torch.rand(image.shape, generator=self.generator)


@pytest.mark.parametrize(
    "draw",
    [
        OwnGenerator(),
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.randint_like(x, 3, 99),
        lambda x: torch.randint_like(x, high=99, dtype=torch.int32),
        lambda x: torch.nn.functional.dropout(torch.ones(64)),
        lambda x: torch.nn.Dropout2d()(torch.ones(1, 64, 2, 2)),
        lambda x: torch.distributions.Beta(2.0, 2.0).sample((4,)),
        lambda x: torch.empty(4).log_normal_(),
    ],
)
def test_the_seed_and_the_epoch_reach_torchs_draws(store, draw):
    def epochs(threads):
        def transform(sample):
            return {"drawn": draw(sample["image"])}

        loader = PatchLoader(store, GRID, seed=0, threads=threads, transform=transform)
        return torch.cat([batch["drawn"] for _ in range(2) for batch in loader])

    first = epochs(1)
    assert torch.equal(first, epochs(3))
    assert len(first.unique(dim=0)) == 8


SETTINGS = types.SimpleNamespace(rng=np.random.default_rng(0))


class UsesAGlobal:
    def __call__(self, sample):
        return {"drawn": SETTINGS.rng.random()}


class HoldsAMethod:
    def __init__(self):
        self.draw = random.Random(0).random

    def __call__(self, sample):
        return {"drawn": self.draw()}


@pytest.mark.parametrize(
    "transform", [UsesAGlobal(), HoldsAMethod(), lambda _: {"drawn": SETTINGS.rng.random()}]
)
def test_workers_do_not_repeat_a_generator_that_copying_misses(store, transform):
    loader = DataLoader(PatchDataset(store, GRID, transform=transform), num_workers=2)
    assert len({batch["drawn"].item() for _ in range(2) for batch in loader}) == 8


def test_seeded_dropout_is_still_dropout(store):
    def transform(sample):
        return {"x": torch.nn.functional.dropout2d(torch.ones(1, 4000, 2, 2), 0.25)}

    planes = next(iter(PatchLoader(store, GRID, transform=transform)))["x"].reshape(4000, 4)
    torch.testing.assert_close(planes.unique(dim=0), torch.tensor([[0.0] * 4, [4 / 3] * 4]))
    assert planes.mean() == pytest.approx(1, abs=0.05)


def test_a_dataset_sees_changes_to_its_transform(store):
    class Scheduled:
        strength = 1

        def __call__(self, sample):
            return {"strength": self.strength}

    plain, drawing = Scheduled(), Scheduled()
    drawing.generator = np.random.default_rng()
    datasets = [PatchDataset(store, GRID, transform=transform) for transform in (plain, drawing)]
    assert [dataset[0]["strength"] for dataset in datasets] == [1, 1]
    plain.strength = drawing.strength = 2
    datasets[1].set_epoch(1)
    assert [dataset[0]["strength"] for dataset in datasets] == [2, 2]


def test_a_subclass_is_applied_once(store):
    class Item(PatchDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return sample | {"start": sample["start"] + 1}

    class Items(PatchDataset):
        def __getitems__(self, indexes):
            return [
                sample | {"start": sample["start"] + 1} for sample in super().__getitems__(indexes)
            ]

    class ItemFromItems(PatchDataset):
        def __getitem__(self, index):
            [sample] = self.__getitems__([index])
            return sample | {"start": sample["start"] + 1}

    datasets = [subclass(store, GRID) for subclass in (Item, Items, ItemFromItems)]
    for dataset in (*datasets, Subset(datasets[0], [0, 1])):
        assert next(iter(DataLoader(dataset, 2)))["start"].tolist() == [[1, 1], [1, 9]]
        assert dataset[1]["start"].tolist() == [1, 9]


def test_a_default_device_changes_nothing(store):
    def transform(sample):
        return sample | {"drawn": torch.rand(1)}

    torch.set_default_device("meta")
    try:
        sample = PatchDataset(store, GRID, transform=transform)[0]
        batch = next(iter(PatchLoader(store, GRID)))
        found = predict(lambda x: x, store, "p.zarr", activation=torch.abs, quiet=True)
    finally:
        torch.set_default_device(None)
    assert torch.equal(sample["image"], batch["image"][0])
    np.testing.assert_allclose(found["a"]["prediction"][0], noise(16, 16), rtol=1e-5)


def test_nested_tensors_reach_the_device(store):
    pair = collections.namedtuple("pair", "x rest")

    def collate(samples):
        return [pair(sample["image"], ({"y": sample["start"]}, "text")) for sample in samples]

    [found] = next(iter(PatchLoader(store, GRID, collate_fn=collate, device="meta")))
    assert (found.x.is_meta, found.rest[0]["y"].is_meta, found.rest[1]) == (True, True, "text")


def test_a_data_loaders_arguments_point_to_ours(store):
    with pytest.raises(UsageError, match="use threads="):
        PatchLoader(store, GRID, num_workers=2)


def test_a_map_is_undone_for_its_own_label():
    cover = np.resize(np.array([10, 20, 30, 30], "u1"), (8, 8))
    labels = {"clouds": tiff("c.tif", cover // 10 * 5), "cover": tiff("v.tif", cover)}
    scores = np.stack([cover == number for number in (10, 20, 30)]).astype("f4")
    store = convert(image=tiff("a.tif", scores), label=labels)
    numbers = {10: 0, 20: 1, 30: 2}
    options = {"classes": True, "overwrite": True, "quiet": True}
    for label_map in (numbers, {"cover": numbers}):
        found = predict(lambda x: x, store, "p.zarr", label_map=label_map, **options)
        np.testing.assert_array_equal(found["a"]["prediction"][0], cover)
    with pytest.raises(UsageError, match="fits each of clouds, cover"):
        predict(lambda x: x, store, "p.zarr", label_map={10: 0}, **options)


@pytest.mark.parametrize(
    "sigmoid", ["sigmoid", torch.sigmoid, torch.nn.Sigmoid(), lambda x: x.sigmoid()]
)
def test_an_argmax_of_sigmoids_is_pointed_out(store, sigmoid):
    with pytest.raises(UsageError, match="likeliest is no class"):
        predict(lambda x: x.repeat(1, 3, 1, 1), store, "p.zarr", activation=sigmoid, classes=True)
