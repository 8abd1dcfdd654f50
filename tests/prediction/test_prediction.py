"""What `predict` makes of each kind of model."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
from helpers import UTM, convert, itk_affine, noise, npy, only, pairs, tiff, volume, whole_batch

import chunkify
from chunkify import GridWindows, UsageError

torch = pytest.importorskip("torch")
from chunkify.torch import predict  # noqa: E402


@pytest.fixture
def store():
    return convert(**pairs()[1])


def run(model, store, **options):
    found = predict(model, store, "p.zarr", overwrite=True, quiet=True, **options)
    return next(iter(found.values()))["prediction"][...]


@pytest.mark.parametrize(
    "shapes", [[(37,)], [(21, 30), (5, 9)], [(13, 8, 20), (3, 17, 6)], [(9, 10)] * 33]
)
@pytest.mark.parametrize("overlap", [0, 0.5, 0.7])
def test_an_identity_model_returns_the_input(shapes, overlap, monkeypatch):
    monkeypatch.setattr("chunkify.store.write.slabs._SLAB_BYTES", 1)
    for n, shape in enumerate(shapes):
        npy(f"d/{n}.npy", noise(2, *shape, seed=n))
    store = convert("d", channel_axis=0)
    result = predict(torch.nn.Identity(), store, "p.zarr", overlap=overlap, quiet=True)
    assert list(result) == list(store)
    for name, case in store.items():
        np.testing.assert_allclose(result[name]["prediction"][...], case["image"][...], rtol=1e-5)


def test_blending_equals_monais():
    inferers = pytest.importorskip("monai.inferers")
    array = noise(37, 50, dtype="f4")
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 5, padding=2), torch.nn.Dropout())
    result = predict(model, convert(npy("a.npy", array), patch=16), "p.zarr", quiet=True)
    assert model.training
    with torch.no_grad():
        # MONAI's own is clipped at 0.001.
        bell = torch.exp(-0.5 * ((torch.arange(16) - 7.5) / 2) ** 2)
        expected = inferers.sliding_window_inference(
            torch.tensor(array)[None, None],
            (16, 16),
            1,
            model.eval(),
            0.5,
            roi_weight_map=bell[:, None] * bell,
        )
    np.testing.assert_allclose(result["a"]["prediction"][...], expected[0], atol=2e-3)


def test_classes_activations_and_refusals(store):
    def model(x):
        return torch.cat([500 - x, x - 500], dim=1)

    image = store["c0"]["image"][...]
    clear = image != 500
    np.testing.assert_array_equal(
        run(model, store, classes=True, label_map={0: 0, 2: 1, 1: 2})[clear],
        2 * (image > 500)[clear],
    )
    np.testing.assert_array_equal(run(lambda x: x, store, threshold=500.5), image > 500)
    np.testing.assert_allclose(run(model, store, activation="softmax").sum(axis=0), 1, rtol=1e-6)
    for bad, options, message in (
        (model, {"normalize": "zscore"}, "never saw"),
        (lambda x: x[..., 1:], {}, "must return"),
        (model, {}, "already exists"),
    ):
        with pytest.raises(UsageError, match=message):
            predict(bad, store, "p.zarr", **options)


def test_one_answer_a_window_makes_a_map():
    array = noise(2, 15, 18)
    store = convert(tiff("a.tif", array), patch=7)
    for step, rows, columns in (
        (1, range(15), range(18)),
        (
            3,
            np.minimum((np.arange(15) + 1) // 3 * 3, 12),
            np.minimum((np.arange(18) + 1) // 3 * 3, 15),
        ),
    ):
        case = predict(
            lambda x: x[:, :, 3, 3], store, f"{step}.zarr", step=step, batch_size=50, quiet=True
        )["a"]
        np.testing.assert_array_equal(case["prediction"][...], array[:, *np.ix_(rows, columns)])
        assert (case.crs, case.transform) == (store["a"].crs, store["a"].transform)


def test_a_prediction_is_exported_on_the_scans_own_grid():
    array = np.zeros((20, 24, 28), "i2")
    array[4:12, 6:18, 8:16] = 100
    volume("scan.nrrd", array, direction=np.diag([-1, 1, -1]))
    store = convert("scan.nrrd", spacing=(1.5, 1, 0.5), orient="LPS")
    chunkify.export(
        predict(lambda x: x, store, "p.zarr", threshold=50, grid="store", quiet=True), "out.nii.gz"
    )
    exported = sitk.ReadImage("out.nii.gz")
    np.testing.assert_allclose(
        itk_affine(exported), itk_affine(sitk.ReadImage("scan.nrrd")), atol=1e-5
    )
    wrong = sitk.GetArrayFromImage(exported) != (array > 0)
    assert wrong.sum() <= 8  # The box's corners are rounded.


def test_a_window_that_spans_an_axis_has_one_place_on_it():
    array = noise(6, 10, dtype="f4")
    store = convert(npy("a.npy", array), patch="all")
    found = predict(lambda x: x.mean((1, 2, 3)), store, "whole.zarr", quiet=True)
    np.testing.assert_allclose(found["a"]["prediction"][0], np.full((6, 10), array.mean()), 1e-6)
    found = predict(lambda x: x[:, 0, 1].amax(1), store, "rows.zarr", size=(3, 10), quiet=True)
    np.testing.assert_array_equal(found["a"]["prediction"][0].T, [array.max(axis=1)] * 10)
    with pytest.raises(UsageError, match="export"):
        predict(lambda x: x, store, "p.nii.gz")


def test_a_keras_model_predicts_with_its_channels_last():
    keras = pytest.importorskip("keras")
    array = noise(3, 12, 20)
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Dense(2)])
    store = convert(tiff("a.tif", array))
    found = predict(model, store, "p.zarr", channels_last=True, quiet=True)["a"]["prediction"]
    expected = np.einsum("cyx,ck->kyx", array, model.get_weights()[0])
    np.testing.assert_allclose(found[...], expected, atol=0.01)


@pytest.fixture
def small_blocks(monkeypatch):
    """Many blocks, of which most must wait in files."""
    monkeypatch.setattr("chunkify.prediction.stitching._BLOCK_VALUES", 1)
    monkeypatch.setattr("chunkify.prediction.resampling._PIECE_VALUES", 500)
    monkeypatch.setattr("chunkify.prediction.device._MOST_ROOM", 20_000)


def test_an_ensemble_with_mirrors_equals_monai_in_3d_whatever_the_room(request):
    inferers = pytest.importorskip("monai.inferers")
    array = noise(19, 22, 17, dtype="f4") / 1000
    models = [
        torch.nn.Sequential(torch.nn.Conv3d(1, 3, 3, padding=1), torch.nn.Dropout()) for _ in "ab"
    ]
    store = convert(npy("a.npy", array))
    bell = torch.exp(-0.5 * (torch.arange(8) - 3.5) ** 2)
    found = run(models, store, mirror=(0, -1))
    assert all(model.training for model in models)

    def mean(x):
        mirrors = [(), (2,), (4,), (2, 4)]
        return sum(member.eval()(x.flip(n)).flip(n) for member in models for n in mirrors) / 8

    with torch.no_grad():
        weights = bell[:, None, None] * bell[:, None] * bell
        expected = inferers.sliding_window_inference(
            torch.tensor(array)[None, None], (8, 8, 8), 1, mean, 0.5, roi_weight_map=weights
        )
    np.testing.assert_allclose(found, expected[0], atol=1e-5)
    request.getfixturevalue("small_blocks")
    np.testing.assert_allclose(run(models, store, mirror=(0, -1)), expected[0], atol=1e-5)
    assert not Path("p.zarr/_chunkify/scratch").exists()
    assert np.abs(run(models, store, mirror=True) - found).max() > 0.01
    with pytest.raises(UsageError, match=r"some of \(0, 1, 2\)"):
        run(models, store, mirror=3)
    with pytest.raises(UsageError, match="models that agree"):
        run([models[0], torch.nn.Identity()], store)


@pytest.mark.parametrize("size", [8, 12, 40])
def test_a_smaller_output_is_the_windows_middle(size):
    array = noise(21, 30, dtype="f4") / 1000
    layer = torch.nn.Conv2d(1, 2, 5)
    store = convert(npy("a.npy", array), patch=size)
    with torch.no_grad():
        expected = layer(torch.tensor(np.pad(array, 2))[None])
    np.testing.assert_allclose(run(lambda x: [layer(x), x], store, mirror=()), expected, atol=1e-5)
    with pytest.raises(UsageError, match="2 times coarser"):
        run(torch.nn.Conv2d(1, 2, 3, stride=2, padding=1), store)


def test_rows_are_reconstructed_from_their_neighbours():
    array = noise(20, 50, dtype="f4")
    store = convert(npy("a.npy", array), patch="4,all")

    def blank(sample):
        sample["image"][0, sample["center"][0]] = 0
        return sample

    padded = np.pad(array, [(2, 1), (0, 0)])
    expected = padded[:-3] + padded[1:-2] + padded[3:]
    for model in (lambda x: x[:, 0].sum(1), lambda x: x.sum(2), lambda x: x.sum(2, keepdim=True)):
        np.testing.assert_array_equal(run(model, store, transform=blank, mirror=True)[0], expected)


def test_a_2d_model_predicts_the_middle_slice(store):
    image = store["c0"]["image"][0]
    found = run(lambda x: x[:, 1:], store, size=(3, 8, 8), as_2d=True, mirror=True)
    np.testing.assert_allclose(found, [image, np.pad(image[1:], [(0, 1), (0, 0), (0, 0)])], 1e-6)


def test_regions_become_classes_again():
    classes = np.array([0, 1, 2, 4], "u1")[noise(9, 9, high=5) - 1]
    regions = {"core": (1, 4), "whole": (1, "edema", 4), "enhancing": 4}
    masks = np.array([np.isin(classes, members) for members in ((1, 4), (1, 2, 4), 4)], "f4")
    store = convert(image=tiff("a.tif", masks), label=tiff("b.tif", classes), classes="edema=2")
    for model, options in (
        (lambda x: x * 2 - 1, {}),
        (lambda x: x * 2 - 1, {"activation": "sigmoid"}),
        (lambda x: x, {"threshold": 0.5}),
    ):
        found = run(model, store, regions=regions, classes=True, **options)
        np.testing.assert_array_equal(found[0], classes)
    scores = predict(lambda x: x, store, "q.zarr", regions=regions, quiet=True)
    assert only(scores)["prediction"].channels == tuple(regions)
    with pytest.raises(UsageError, match="names 3, and the model gives 1"):
        run(lambda x: x[:, :1], store, regions=regions)


def test_targets_are_no_inputs_and_class_layers_go_in_as_they_are():
    tiff("d/a.tif", noise(9, 9))
    tiff("d/soil.tif", soil := noise(9, 9, seed=1, high=4))
    store = convert(image="d/{channel}.tif", target=tiff("t.tif", soil), categorical="soil")
    found = run(lambda x: x, store, normalize=chunkify.Normalize.fit(store))
    assert len(found) == 2 and abs(found[0].mean()) < 1e-5
    np.testing.assert_allclose(found[1], soil, 1e-6)
    with pytest.raises(UsageError, match="is a target"):
        run(lambda x: x, store, fields=["image", "target"])


@pytest.mark.parametrize("kind", ["dense", "one answer"])
def test_nodata_skips_the_model_and_is_masked_in_the_export(kind):
    array = noise(2, 64, 64)
    seen = []
    array[:, :, :37], array[1, 50:] = -1, -1
    store = convert(tiff("a.tif", array, nodata=-1), patch=7)

    def model(x):
        seen.extend(x.flatten(1).any(dim=1).tolist())
        return x[:, :1] if kind == "dense" else x[:, :1, 3, 3]

    chunkify.export(predict(model, store, "p.zarr", threshold=500.5, quiet=True), "out.tif")
    assert all(seen[1:]) and len(seen) > 100  # The first is a trial.
    with rasterio.open("out.tif") as file:
        np.testing.assert_array_equal(file.read_masks(1) != 0, array[0] != -1)
        assert file.nodata == 255
        np.testing.assert_array_equal(file.read(1), np.where(array[0] == -1, 255, array[0] > 500))


def test_a_view_of_blocks_is_predicted_and_the_rest_is_masked():
    store = convert(tiff("a.tif", noise(96, 96)))
    model = torch.nn.Conv2d(1, 1, 3, padding=1)
    _, val = store.split(0.7, 0.3, blocks=24)
    inside = np.zeros((96, 96), bool)
    for batch in chunkify.Loader(val, GridWindows()):
        row, column = batch["start"][0]
        inside[row : row + 8, column : column + 8] = True
    expected = run(model, store)[0]
    calls = []
    model.register_forward_hook(lambda _, x, y: calls.append(len(y)))
    found = whole_batch(predict(model, val, "v.zarr", quiet=True))
    np.testing.assert_array_equal(found["valid"][0, 0], inside)
    np.testing.assert_allclose(found["prediction"][0, 0], expected * inside, atol=1e-3)
    assert sum(calls) < 0.6 * 23**2


TURN = [[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "options",
    [
        {"spacing": (4.5, 3.1, 1.7)},
        {"spacing": (1.5, 1, 0.7), "orient": "SRA"},
        {"orient": "IRP"},
        {"like": "turned.nrrd"},
        {"crop": "2:17,:,3:20", "spacing": 1.9},
    ],
    ids=str,
)
def test_scores_on_the_source_grid_equal_simpleitks(options, small_blocks):
    volume("turned.nrrd", noise(22, 40, 40), direction=TURN, spacing=(2, 2, 3), origin=(10, 5, 27))
    store = convert(volume("a.nrrd", noise(20, 24, 28, dtype="f4")), **options)
    predict(lambda x: torch.cat([x, -x], 1), store, "p.zarr", grid="source", quiet=True)
    chunkify.export(store, "store.nrrd", grid="store")
    chunkify.export("p.zarr", "out.nrrd")
    found = sitk.ReadImage("out.nrrd")
    assert found.GetSpacing() == (1, 2, 3) and (
        "crop" in options or found.GetSize() == (28, 24, 20)
    )
    expected = sitk.Resample(sitk.ReadImage("store.nrrd"), found, defaultPixelValue=np.nan)
    expected, found = map(sitk.GetArrayFromImage, (expected, found))
    known = np.isfinite(expected)
    assert known.mean() > 0.8
    np.testing.assert_allclose(
        found[known], np.transpose([expected[known], -expected[known]]), atol=0.01
    )


def test_classes_come_back_from_another_crs_and_from_a_crop(small_blocks):
    ramp = np.add.outer(np.arange(60.0), np.arange(50.0)).astype("f4") + 1
    store = convert(tiff("a.tif", ramp), crs=3035)
    assert run(lambda x: x, store, threshold=50.5, grid="store")[0].shape == only(store).shape
    found = run(lambda x: x, store, threshold=50.5)[0]
    np.testing.assert_array_equal(found[2:-2, 2:-2], ramp[2:-2, 2:-2] > 50.5)
    assert only(chunkify.open("p.zarr")).transform == UTM
    padded = np.pad(noise(6, 9, 9), 5)
    store = convert(volume("b.nrrd", padded), "c.zarr", crop="nonzero")
    np.testing.assert_array_equal(
        run(lambda x: x, store, threshold=0, grid="source")[0], padded > 0
    )


def test_the_aorta_keeps_its_dice_on_the_source_grid(samples):
    """The ideal model knows how much of each coarse voxel is aorta."""
    aorta = sitk.ReadImage(samples / "volumes/totalsegmentator/aorta.nii.gz")
    store = convert(volume("a.nrrd", sitk.Cast(aorta, sitk.sitkFloat32)), spacing=2.2, patch=48)
    truth = sitk.GetArrayFromImage(aorta) > 0
    dice = {}
    for grid in ("source", "store"):
        run(lambda x: torch.cat([1 - x, x], 1), store, classes=True, grid=grid)
        found = np.load(*chunkify.export("p.zarr", f"{grid}.npy")) > 0
        dice[grid] = 2 * (found & truth).sum() / (found.sum() + truth.sum())
    print(dice)
    assert dice["source"] > 0.99 > dice["store"]


def test_the_argmax_equals_numpys():
    from chunkify.prediction.argmax import argmax

    scores = np.random.default_rng(0).choice([-np.inf, 0, 1, 2, np.inf, np.nan], (3, 5000))
    expected = np.where(np.isnan(scores).any(axis=0), -1, scores.argmax(axis=0))
    np.testing.assert_array_equal(argmax(scores.astype("f4")), expected)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_predictions_export_spares_the_files_that_it_came_from(overwrite):
    image = volume("i.nrrd", noise(9, 9, 9))
    label = volume("l.nrrd", noise(9, 9, 9, high=3))
    first = predict(lambda x: x, convert(image=image, label=label), "p.zarr", quiet=True)
    second = predict(lambda x: x, first, "q.zarr", quiet=True)
    for store in (first, second):
        for path in (image, label):
            with pytest.raises(UsageError, match="never overwritten"):
                chunkify.export(store, path, overwrite=overwrite)


def test_landmarks_are_not_taken_for_a_row():
    store = convert(npy("a.npy", noise(20, 20)))
    with pytest.raises(UsageError, match="landmarks"):
        predict(lambda x: torch.ones(len(x), 3, 2), store, "p.zarr")
