"""Torch models as they are deployed, in Python and through `chunkify predict`."""

import fractions
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import cli, convert, itk_affine, noise, only, pairs, volume

import chunkify
from chunkify import UsageError

torch = pytest.importorskip("torch")
from chunkify.torch import PatchDataset, predict, predictions  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
WINDOW = torch.zeros(3, 1, 8, 8, 8)
FORMS = {
    "program": lambda model: torch.export.export(model, (WINDOW,)),
    "module": lambda model: torch.export.export(model, (WINDOW[:1],)).module(),
    "traced": lambda model: torch.jit.trace(model, WINDOW, check_trace=False),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "bfloat16": lambda model: model.bfloat16(),
}


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Conv3d(1, 3, 3, padding=1), torch.nn.BatchNorm3d(3))


@pytest.fixture
def store():
    made = convert(**pairs()[1], spacing=2)
    PatchDataset(made, chunkify.RandomWindows(1), normalize="zscore").setup.save("setup.json")
    return made


@pytest.mark.parametrize("form", FORMS)
def test_a_deployed_model_predicts_as_the_plain_one(store, form):
    plain = network()
    expected = next(predictions(plain, store, setup="setup.json"))["prediction"]
    assert plain.training and torch.is_grad_enabled()
    found = predict(FORMS[form](plain.eval()), store, "p.zarr", setup="setup.json", resume=True)
    tolerance = 0.05 if form == "bfloat16" else 1e-5
    np.testing.assert_allclose(found["c0"]["prediction"][...], expected, atol=tolerance)
    with pytest.raises(UsageError, match="another model"):
        predict(FORMS[form](network(1).eval()), store, "p.zarr", setup="setup.json", resume=True)


@pytest.mark.parametrize("form", ["program", "traced"])
def test_a_model_that_was_deployed_in_training_mode_is_refused(store, form):
    with pytest.raises(UsageError, match="training mode"):
        predict(FORMS[form](network()), store, "p.zarr")


def test_keras_predicts_from_numpy_and_a_torch_model_is_sent_to_its_own_predict(store):
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((8, 8, 8, 1)), keras.layers.Dense(1, use_bias=False)])
    found = chunkify.predict(model, store, "p.zarr", channels_last=True, resume=True)
    expected = store["c0"]["image"][...] * model.get_weights()[0].item()
    np.testing.assert_allclose(found["c0"]["prediction"][...], expected, 1e-5)
    with pytest.raises(UsageError, match="chunkify.torch"):
        chunkify.predict(network(), store, "q.zarr")


@pytest.fixture
def command(store):
    torch.export.save(FORMS["program"](network().eval()), "a.pt2")
    FORMS["traced"](network(1).eval()).save("b.pt")
    for name, length in (("x", 40), ("y", 9)):
        volume(f"new/{name}.mha", noise(length, 15, 20), spacing=(1.5, 1, 1))
    arguments = "a.pt2", "b.pt", "new", "--setup", "setup.json", "-o", "found/{case}.mha"
    return lambda *more: cli("predict", *arguments, *more)


def test_the_command_leads_from_files_to_files_also_in_parts(command):
    scans = chunkify.convert("new", "new.zarr", like="s.zarr")
    options = {"normalize": chunkify.Normalize.fit("s.zarr"), "classes": True, "batch_size": 3}
    expected = predict([network(), network(1)], scans, "p.zarr", **options)
    for part in ("2/2", "1/2"):
        assert "without --part" in command("--classes", "--part", part).stdout
    assert command("--classes").stdout.split() == ["found/x.mha", "found/y.mha"]
    assert sorted(path.name for path in Path("found").iterdir()) == ["x.mha", "y.mha"]
    for name in "xy":
        found, scan = (sitk.ReadImage(f"{folder}/{name}.mha") for folder in ("found", "new"))
        np.testing.assert_allclose(itk_affine(found), itk_affine(scan))
        np.testing.assert_array_equal(
            sitk.GetArrayFromImage(found), expected[name]["prediction"][0]
        )
    assert "already exists" in command("--classes").stderr
    assert command("--overwrite").exit_code == 0
    assert sitk.ReadImage("found/x.mha").GetNumberOfComponentsPerPixel() == 3


def test_an_interrupted_command_goes_on_without_predicting_again(command, monkeypatch):
    def interrupted(store, output, **_):
        volume("found/x.mha", noise(2, 2, 2))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(chunkify, "export", interrupted)
        assert "Run the same command" in command().stderr
    monkeypatch.setattr("chunkify.prediction.run.run_tasks", None)
    assert command().exit_code == 0
    assert sitk.ReadImage("found/x.mha").GetSize() == (20, 15, 40)


@pytest.mark.parametrize(
    ("output", "message"),
    [("out/{case}.png", "Cannot tell a format"), ("out/{name}.npy", "{name}")],
)
def test_the_command_refuses_a_wrong_output_before_it_converts(command, output, message):
    assert message in cli("predict", "a.pt2", "new", "--setup", "setup.json", "-o", output).stderr
    assert not Path("out").exists()


def test_the_command_takes_a_store_and_refuses_what_cannot_work(command):
    def run(*arguments):
        return cli("predict", *arguments, "--setup", "setup.json", "-o", "p.zarr")

    assert run("a.pt2", "s.zarr").exit_code == 0
    assert only(chunkify.open("p.zarr").select("c0"))["prediction"].shape[0] == 3
    assert "--overwrite" in run("b.pt", "s.zarr").stderr
    assert "--threshold is for one channel" in command("--threshold", 1).stderr
    assert "The model failed" in command("--size", 4).stderr
    assert "no model of torch.export" in run("a.onnx", "new").stderr
    assert "Cannot read gone.pt2" in run("gone.pt2", "new").stderr
    never = cli(
        "predict", "a.pt2", "new", "--setup", "setup.json", "-o", "new/{case}.mha", "--overwrite"
    )
    assert "never overwritten" in never.stderr


def test_the_command_never_unpickles(command):
    torch.save(network(), "b.pt")
    assert "b.pt is no model of torch.export or TorchScript" in command().stderr
    pickled = io.BytesIO()
    torch.save(((fractions.Fraction(1, 2),), {}), pickled)
    with zipfile.ZipFile("a.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("a.pt2", "w") as archive:
        for name, content in members.items():
            is_inputs = "sample_inputs" in name or "example_inputs" in name  # By torch's version.
            archive.writestr(name, pickled.getvalue() if is_inputs else content)
    assert "a.pt2 holds a pickled fractions.Fraction" in command().stderr
