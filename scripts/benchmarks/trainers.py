"""chunkify inside nnU-Net's trainer: what a sample costs, the extra disk, and the Dice."""

import itertools
import json
import os
import shutil
from pathlib import Path

import nnunets
import numpy as np

from benchmarks import accuracy, real_data, realistic, turns
from benchmarks.real_data import JOBS, REGIONS, Job
from benchmarks.timing import isolated, warm_cache
from benchmarks.turns import OURS, Contender, Turn

IN_TRAINER = "in the trainer"
_EPOCHS, _STEPS = 5, 100


def _in_trainer(work: Path, job: Job) -> Turn:
    """The training loader, on the files that nnU-Net's own loader reads in the realistic race."""
    os.environ.update(nnunets.environment(work / f"{job.name}-trainer"), nnUNet_n_proc_DA="1")
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    import chunkify.nnunet
    from benchmarks import real_peers

    is_mri, size = job.sources == "mri", 12 if job.is_flat else 2
    channels = 4 if is_mri else 1
    classes = chunkify.open(work / f"{job.name}.zarr").classes
    labels = REGIONS if is_mri else {str(n): n for n in range(1, max(classes) + 1)}
    plan = nnunets.configuration("job", job.patch[job.is_flat :], channels, is_mri, 1, 6, size)
    plan["data_identifier"] = str(real_peers.preprocessed(work, job))
    order = {"regions_class_order": [1, 2, 3]} if is_mri else {}
    nnunets.describe({"job": plan}, channels, {"background": 0} | labels, **order)
    trainer = nnunets.trainer(chunkify.nnunet.accelerate(nnUNetTrainer), "job", "all")
    trainer.dataset_class = nnUNetDatasetBlosc2  # It cannot tell, beside our folder's marker.
    batches, _ = trainer.get_dataloaders()
    warm_cache(batches._prepared.home)
    count = 2 * realistic.SAMPLES[job.name][0] // size

    def turn() -> int:
        samples = sum(len(next(batches)["data"]) for _ in range(count))
        turns.until_idle()  # It reads ahead, which must count as its own time.
        return samples

    return turn


def _bytes_in(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def trainer(work: Path) -> dict[str, dict[str, float]]:
    from benchmarks import real_peers

    results = {}
    for job in JOBS.values():
        real_data.converted(work, job)
        folder = isolated(real_peers.preprocessed, work, job)
        levels = {"deep_supervision": job.scales[1:]}
        contenders = {
            OURS: Contender(realistic.volumes, (work, job, levels, 1)),
            IN_TRAINER: Contender(_in_trainer, (work, job)),
        }
        times = turns.race(contenders, realistic.TURNS)
        results[job.name] = {name: own["processor"] for name, own in times.items()}
        results[job.name]["files"] = _bytes_in(folder, "*")
        results[job.name]["store"] = _bytes_in(folder, "chunkify/**/*")
    return results


def _validation_dice(seed: int, is_accelerated: bool) -> float:
    import torch
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from chunkify.nnunet import accelerate

    torch.manual_seed(seed)
    np.random.seed(seed)
    trainer = nnunets.trainer(accelerate(nnUNetTrainer) if is_accelerated else nnUNetTrainer)
    trainer.num_epochs, trainer.num_iterations_per_epoch = _EPOCHS, _STEPS
    trainer.num_val_iterations_per_epoch = 2
    trainer.run_training()
    trainer.perform_actual_validation()
    summary = json.loads(Path(trainer.output_folder, "validation/summary.json").read_text())
    shutil.rmtree(trainer.output_folder)
    return summary["foreground_mean"]["Dice"]


def trainer_accuracy(work: Path) -> dict[str, list[float]]:
    os.environ.update(nnunets.environment(work / "halves-trainer"))
    plans = {"3d_fullres": nnunets.configuration("3d_fullres", (32, 32, 32))}
    folder = nnunets.describe(plans, labels={"background": 0, "bone": 1, "muscle": 2})
    cases = {f"side_{n}": (image, label[0]) for n, (image, label) in enumerate(accuracy.halves())}
    isolated(nnunets.preprocess, folder, cases, plans)
    (folder / "splits_final.json").write_text('[{"train": ["side_0"], "val": ["side_1"]}]')
    arms = {"`chunkify nnunet`": True, "`nnUNetv2_train`": False}
    results: dict[str, list[float]] = {arm: [] for arm in arms}
    for seed, arm in itertools.product(range(accuracy.SEEDS), arms):
        results[arm].append(isolated(_validation_dice, seed, arms[arm]))
    return results
