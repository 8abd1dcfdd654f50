"""`accelerate` and `chunkify nnunet`, against the real nnU-Net."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import nnunets
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import cli, python
from scipy import ndimage, stats

from chunkify import SourceError, StoreError, UsageError

pytest.importorskip("nnunetv2")
import torch
from batchgeneratorsv2.transforms.base.basic_transform import ImageOnlyTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find_trainer

from chunkify.nnunet import accelerate, feed, prepared

PATCHES = {"3d_fullres": (16, 16, 16), "2d": (32, 24), "thick": (4, 24, 24)}
REGIONS = {"background": 0, "whole": [1, 2], "lesion": 2}
KINDS = {
    "plain": {},
    "masked regions": {"labels": REGIONS, "regions_class_order": [1, 2], "channels": 2},
    "ignore": {"labels": nnunets.CLASSES | {"ignore": 3}, "order": (2, 0, 1)},
    "ignored regions": {"labels": REGIONS | {"ignore": 3}, "regions_class_order": [1, 2]},
}
USED, NOT_USED = "chunkify loads the batches", "chunkify is NOT used"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name, value in nnunets.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(feed, "_TargetLoader", functools.partial(feed._TargetLoader, seed=0))
    np.random.seed(0)
    torch.manual_seed(0)


def case(number, kind):
    """A textured head with an organ and a lesion. Each case has another shape."""
    rng = np.random.default_rng(number)
    shape = (22 + number, 34 - number, 30)
    places = np.indices(shape) / np.reshape(shape, (3, 1, 1, 1))
    distance = np.linalg.norm(places.T - rng.uniform(0.35, 0.65, 3), axis=-1).T
    label = np.digitize(distance, (0.28, 0.12)).astype("u1")
    texture = ndimage.gaussian_filter(rng.normal(0, 60, shape), 0.7)
    channels = [200 + 80.0 * label + texture, 300 - 50.0 * label + texture]
    if kind.startswith("masked"):
        channels = [image * (np.linalg.norm(places - 0.5, axis=0) < 0.5) for image in channels]
    if kind.startswith("ignore"):
        label[:, :, 17:] = 3
    return [image.astype("f4") for image in channels[: KINDS[kind].get("channels", 1)]], label


def data_set(kind="plain", name="3d_fullres", names=None):
    options = {"channels": KINDS[kind].get("channels", 1), "masked": kind.startswith("masked")}
    plans = {key: nnunets.configuration(key, patch, **options) for key, patch in PATCHES.items()}
    plans["3d_lowres"] = nnunets.configuration("3d_lowres", (16, 16, 16), spacing=1.3, **options)
    plans["cascade"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    folder = nnunets.describe(plans, **KINDS[kind])
    names = names or [f"case_{number}" for number in range(6)]
    nnunets.preprocess(folder, {key: case(n, kind) for n, key in enumerate(names)}, [name])
    return folder / f"nnUNetPlans_{name}"


def started(kind=nnUNetTrainer, name="3d_fullres"):
    """Return an accelerated trainer's loaders, and its log."""
    trainer = nnunets.trainer(accelerate(kind), name)
    return trainer.get_dataloaders(), Path(trainer.log_file).read_text()


def layout(batch):
    targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
    tensors = [(tensor.shape, tensor.dtype) for tensor in (batch["data"], *targets)]
    return sorted(batch), type(batch["target"]), tensors, type(batch["keys"])


def measures(batch):
    """For each sample, numbers that its window and each kind of step would change."""
    image = batch["data"].numpy()
    target = batch["target"]
    label = (target[0] if isinstance(target, list) else target).numpy()
    per_voxel = {
        "mean": image,
        "power": image**2,
        "skew": image**3,
        "zeros": image == 0,
        "roughness in x": abs(np.diff(image, axis=-1)),
        "roughness across": abs(np.diff(image, axis=2)),
        "slope": image * np.linspace(-1, 1, image.shape[-1]),
        "foreground": label > 0,
        "last class or region": label[:, -1:] == 2 if label.shape[1] == 1 else label[:, -1:],
        "label edges": np.diff(label.astype(int), axis=-1) != 0,
        "image on label": image[:, :1] * (label[:, :1] == 1),
    }
    means = {name: values.reshape(len(image), -1).mean(1) for name, values in per_voxel.items()}
    return {name: values.round(6) for name, values in means.items()}


def unlike(ours, theirs, batches=250):
    """Return the measures whose distributions differ, for each row of a batch."""
    drawn = [[measures(next(loader)) for _ in range(batches)] for loader in (ours, theirs)]
    return [
        (name, row)
        for name in drawn[0][0]
        for row in range(2)
        if stats.ks_2samp(*([b[name][row] for b in side] for side in drawn)).pvalue < 1e-4
    ]


@pytest.mark.parametrize(
    ("trainer", "kind", "name"),
    [
        ("nnUNetTrainer", "plain", "3d_fullres"),
        ("nnUNetTrainer", "masked regions", "3d_fullres"),
        ("nnUNetTrainer", "masked regions", "2d"),
        ("nnUNetTrainer", "ignored regions", "thick"),
        ("nnUNetTrainerNoMirroring", "ignore", "3d_lowres"),
        ("nnUNetTrainer_DASegOrd0", "ignore", "2d"),
        ("nnUNetTrainerNoDA", "plain", "3d_fullres"),
        ("nnUNetTrainerNoDeepSupervision", "plain", "thick"),
        ("nnUNetTrainer_probabilisticOversampling_010", "plain", "2d"),
    ],
)
def test_batches_agree_with_nnunets_own(trainer, kind, name):
    data_set(kind, name)
    ours, log = started(find_trainer(trainer), name)
    assert USED in log
    theirs = nnunets.trainer(find_trainer(trainer), name).get_dataloaders()
    for own, stock in zip(ours, theirs, strict=True):
        assert layout(next(own)) == layout(next(stock))
        cases = {key for _ in range(30) for key in next(own)["keys"]}
        assert cases == set(stock.data_loader.indices)
    assert unlike(ours[0], theirs[0]) == []


class Noisy(nnUNetTrainer):
    @staticmethod
    def get_training_transforms(*arguments, **options):
        transforms = nnUNetTrainer.get_training_transforms(*arguments, **options)
        noise = transforms.transforms[1]
        noise.apply_probability, noise.transform.noise_variance = 1, (0, 1)
        return transforms


def test_a_subclass_is_followed_and_the_comparison_can_tell():
    data_set()
    (ours, _), log = started(Noisy)
    assert USED in log
    assert unlike(ours, nnunets.trainer(Noisy).get_dataloaders()[0], 100) == []
    assert unlike(ours, nnunets.trainer(nnUNetTrainer).get_dataloaders()[0], 100) != []


class Negative(ImageOnlyTransform):
    def _apply_to_image(self, image, **_):
        return -image


def edited(edit):
    class Edited(nnUNetTrainer):
        @staticmethod
        def get_training_transforms(*arguments, **options):
            transforms = nnUNetTrainer.get_training_transforms(*arguments, **options)
            edit(transforms.transforms)
            return transforms

    return Edited


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (edited(lambda steps: steps.insert(2, Negative())), "Negative there"),
        (edited(lambda steps: setattr(steps[0], "p_elastic_deform", 0.2)), "p_elastic_deform=0.2"),
        (edited(lambda steps: setattr(steps[0], "added_later", 1)), "added_later"),
        ("nnUNetTrainerDA5", "no step for"),
    ],
)
def test_what_has_no_translation_keeps_nnunets_loader_and_says_so(kind, reason):
    folder = data_set()
    (train, _), log = started(find_trainer(kind) if isinstance(kind, str) else kind)
    assert NOT_USED in log
    assert reason in log
    assert isinstance(train.data_loader, nnUNetDataLoader)
    assert not (folder / "chunkify").exists()


def test_a_cascade_keeps_nnunets_loader():
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2 as Files

    folder = data_set()
    trainer = nnunets.trainer(accelerate(nnUNetTrainer), "cascade")
    os.makedirs(trainer.folder_with_segs_from_previous_stage)
    for name in Files.get_identifiers(str(folder)):
        label = Files(str(folder)).load_case(name)[1][0]
        Files.save_seg(label, f"{trainer.folder_with_segs_from_previous_stage}/{name}")
    assert next(trainer.get_dataloaders()[0])["data"].shape == (2, 3, 16, 16, 16)
    assert "a cascade needs" in Path(trainer.log_file).read_text()


def test_changed_internals_get_a_plain_message(monkeypatch):
    data_set()
    make_batch, get_bbox = nnUNetDataLoader.generate_train_batch, nnUNetDataLoader.get_bbox

    def with_new_argument(self):
        with monkeypatch.context() as patch:
            patch.setattr(nnUNetDataLoader, "get_bbox", get_bbox)
            return make_batch(self)

    with monkeypatch.context() as patch:
        patch.setattr(nnUNetDataLoader, "generate_train_batch", with_new_argument)
        patch.setattr(nnUNetDataLoader, "get_bbox", lambda self, shape, force, places, new: None)
        assert "differs inside from 2.8.1" in started()[1]

    def halved(self):
        batch = make_batch(self)
        return batch | {"data": batch["data"] / 2}

    monkeypatch.setattr(nnUNetDataLoader, "generate_train_batch", halved)
    assert "a trial batch differed" in started()[1]
    monkeypatch.delattr("nnunetv2.run.run_training.recursive_find_trainer_class_by_name")
    result = cli("nnunet", 7, "3d_fullres", 0)
    assert (result.exit_code, "Use nnUNetv2_train" in result.stderr) == (1, True)
    with pytest.raises(UsageError, match="takes a trainer's class"):
        accelerate("nnUNetTrainer")


def test_the_store_is_made_once_and_again_after_a_new_preprocessing(monkeypatch):
    names = ["Liver", "liver", "a b,c", "007", "é{case}", "x[1]"]
    folder = data_set(names=names)
    (train, val), _ = started()
    assert {key for own in (train, val) for _ in range(30) for key in next(own)["keys"]} == {*names}
    with monkeypatch.context() as patch:
        patch.setattr(prepared, "_make", None)
        assert USED in started()[1]
    for path in folder.glob("007*"):
        path.unlink()
    nnunets.preprocess(folder.parent, {"007": case(9, "plain")}, ["3d_fullres"])
    assert prepared.Prepared(str(folder), (16, 16, 16)).shape("007") == (31, 25, 30)


def test_a_store_that_cannot_be_made_names_the_cure(monkeypatch):
    folder = data_set()
    (folder / "chunkify/cases.csv").mkdir(parents=True)
    with pytest.raises(StoreError, match="Set CHUNKIFY_NNUNET_STORES"):
        started()
    monkeypatch.setenv("CHUNKIFY_NNUNET_STORES", "elsewhere")
    assert USED in started()[1]
    (folder / "case_1.b2nd").write_bytes((folder / "case_1.b2nd").read_bytes()[:200])
    with pytest.raises(SourceError, match=r"(?s)case_1\.b2nd.*Preprocess Dataset007_Toy again"):
        prepared.Prepared(str(folder), (16, 16, 16))


RANK = """
import json, numpy, torch, nnunets
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from chunkify.nnunet import accelerate

torch.distributed.init_process_group("gloo")
numpy.random.seed(0)
trainer = nnunets.trainer(accelerate(nnUNetTrainer), fold="all")
trainer.device = torch.device("cpu")
val = trainer.get_dataloaders()[1]
batches = [next(val) for _ in range(20)]
print(json.dumps([[batch["data"].sum().item(), len(batch["data"])] for batch in batches]))
"""


def test_two_ranks_share_one_conversion_and_get_other_windows():
    data_set()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "PYTHONPATH": str(Path(nnunets.__file__).parent)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", RANK]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": n}, **options) for n in "01"
    ]
    try:
        outputs, errors = zip(*(rank.communicate(timeout=300) for rank in ranks), strict=True)
    finally:
        for rank in ranks:
            rank.kill()
    assert "".join(errors).count("This happens once") == 1, errors
    first, second = (dict(json.loads(output.splitlines()[-1])) for output in outputs)
    assert {*first.values(), *second.values()} == {1}  # The plan's batch of two is shared out.
    assert len(first.keys() & second.keys()) < 5 < len(first)


SHORT = """
import os
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Short(nnUNetTrainer):
    def on_train_start(self):
        self.num_epochs, self.num_iterations_per_epoch = int(os.environ["EPOCHS"]), 60
        self.num_val_iterations_per_epoch = 5
        super().on_train_start()
"""


def test_it_trains_and_continues_and_stock_nnunet_predicts(monkeypatch):
    folder = data_set().parent
    Path("mine").mkdir()
    Path("mine/short.py").write_text(SHORT)
    monkeypatch.setenv("nnUNet_extTrainer", os.path.abspath("mine"))
    command = "-m", "chunkify", "nnunet", 7, "3d_fullres", 0, "-tr", "Short", "-device", "cpu"
    first = python(*command, env=os.environ | {"EPOCHS": "1"})
    second = python(*command, "--c", env=os.environ | {"EPOCHS": "2"})
    assert [USED in done.stdout for done in (first, second)] == [True, True]
    assert ["This happens once" in done.stderr for done in (first, second)] == [True, False]
    assert ("Epoch 0" in second.stdout, "Epoch 1" in second.stdout) == (False, True)
    [checkpoint] = Path("nnUNet_results").glob("*/Short__nnUNetPlans__3d_fullres/*/*_final.pth")
    assert b"chunkify" not in checkpoint.read_bytes()
    program = Path(sys.executable).with_name("nnUNetv2_predict")
    model = "-d", 7, "-c", "3d_fullres", "-f", 0, "-tr", "Short", "-device", "cpu"
    python(program, "-i", folder / "images", "-o", "found", *model, "-npp", 0, "-nps", 0)
    found = sitk.GetArrayFromImage(sitk.ReadImage("found/case_0.nrrd")) > 0
    truth = case(0, "plain")[1] > 0
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.7
