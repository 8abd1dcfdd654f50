"""The sheet shows what a loader gives, and leaves the loader as it was."""

import numpy as np
import pytest
from helpers import cli, convert, noise, npy, pairs, picture
from PIL import Image

import chunkify
from chunkify import GridWindows, Loader, RandomWindows, UsageError
from chunkify import augment as A

RED = 255, 70, 70


def red_pixels(sheet, top=60):
    """Below the legend."""
    return np.argwhere((np.array(sheet)[top:] == RED).all(axis=2))


@pytest.fixture
def store():
    label = np.zeros((16, 16), "u1")
    label[6:10, 1:4] = 1
    return convert(image=npy("i.npy", noise(16, 16)), label=npy("l.npy", label), patch=16)


def test_augmenting_and_the_transform_are_drawn(store):
    def mirrored(sample):
        return sample | {key: sample[key][..., ::-1] for key in ("image", "label")}

    plain = chunkify.preview(Loader(store, GridWindows()), "a.png")
    assert np.array_equal(Image.open("a.png"), plain)
    sheets = [
        chunkify.preview(Loader(store, GridWindows(), **options))
        for options in (
            {"transform": mirrored},
            {
                "transform": lambda sample: (
                    mirrored(sample) | {"image": mirrored(sample)["image"][0]}
                )
            },
            {"augment": [A.Flip(1, p=1)], "channels_last": True, "as_tuple": True},
        )
    ]
    assert np.array_equal(*sheets[:2]) and np.array_equal(*sheets[1:])
    assert red_pixels(sheets[0])[:, 1].mean() - red_pixels(plain)[:, 1].mean() == pytest.approx(
        11 * 232 / 16, abs=2
    )


def test_the_loader_stays_where_it_is(store):
    loader = Loader(store, RandomWindows(20, size=8), 4, seed=0)
    next(iter(loader))
    before = loader.state_dict()
    chunkify.preview(loader)
    assert loader.state_dict() == before


def test_keypoints_are_drawn_where_they_are():
    def dot(y, x):
        points = {"keypoints": npy("k.npy", np.array([[y, x]])), "keypoint_coords": "index"}
        store = convert(npy("a.npy", noise(29, 29)), patch=29, overwrite=True, **points)
        return red_pixels(chunkify.preview(Loader(store, GridWindows()))).mean(axis=0)

    np.testing.assert_allclose(dot(20, 5) - dot(10, 25), (80, -160), atol=1)


def test_any_of_torchs_loaders_is_drawn(store):
    torch = pytest.importorskip("torch")
    from chunkify.torch import PatchDataset, PatchLoader

    dataset = PatchDataset(store, GridWindows())
    expected = chunkify.preview(Loader(store, GridWindows()))
    for loader in (
        dataset,
        torch.utils.data.DataLoader(dataset),
        PatchLoader(store, GridWindows(), collate_fn=list),
    ):
        assert np.array_equal(chunkify.preview(loader), expected)
    pair = dataset[0]["image"][None].bfloat16(), dataset[0]["label"].long()
    assert len(red_pixels(chunkify.preview([pair]))) == len(red_pixels(expected))


def test_what_cannot_be_drawn_is_refused(store):
    loader = Loader(store, GridWindows())
    for given, options, message in (
        (loader, {"field": "imag"}, "Did you mean 'image'"),
        (loader, {"output": "a.jpg"}, "must end in .png"),
        ([], {}, "gives no samples"),
        ([3], {}, "dicts or"),
    ):
        with pytest.raises(UsageError, match=message):
            chunkify.preview(given, **options)


def test_the_commands_take_the_preset():
    convert(**pairs()[1])
    cli("preview", "s.zarr", "-o", "a.png")
    cli("preview", "s.zarr", "-o", "b.png", "--augment", "nnunet")
    assert not np.array_equal(Image.open("a.png"), Image.open("b.png"))
    assert (
        "augmented as nnunet"
        in cli("bench", "s.zarr", "--augment", "nnunet", "--seconds", 0).output
    )


def test_a_photograph_keeps_its_grey_and_a_label_its_palette():
    photo = np.full((32, 32, 3), 70, "u1")
    photo[:4, :, 0] = photo[4:8, :, 2] = 255
    photo[8:10] = 0
    label = np.zeros((32, 32), "u1")
    label[28:] = 1
    mask = picture("mask.png", label, palette=[(0, 0, 0), (1, 99, 7)])
    chunkify.preview(convert(image=picture("a.png", photo), label=mask, patch=32), "p.png", count=1)
    counts = {colour: count for count, colour in Image.open("p.png").getcolors(1 << 24)}
    assert sum(counts.get((grey,) * 3, 0) for grey in (69, 70)) > 100 * 100
    assert (1, 99, 7) in counts
