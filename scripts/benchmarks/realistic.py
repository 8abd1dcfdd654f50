"""The realistic race, and what each option of the loader adds to it."""

from pathlib import Path

import chunkify
from benchmarks import real_data, turns
from benchmarks.real_data import JOBS, REGIONS, Job
from benchmarks.timing import isolated, warm_cache
from benchmarks.turns import Contender, Times, Turn
from chunkify import augment as A

TURNS = 15
NNUNET, NEAREST = "nnU-Net", "nnU-Net, nearest labels"
SAMPLES = {"brats": (20, 5), "totalseg": (60, 10), "aniso": (80, 15), "slices": (480, 50)}
"""In one turn: ours, and nnU-Net's."""
_OPTIONS = {
    "none": {},
    "`deep_supervision=`, four smaller labels": {"deep_supervision": JOBS["totalseg"].scales[1:]},
    "`regions=`, three": {"regions": REGIONS},
    "`regions=`, five of 20 classes each": {
        "regions": {str(n): range(20 * n + 1, 20 * n + 21) for n in range(5)}
    },
    "`label_map=`, of 118 classes": {"label_map": {n: n % 14 for n in range(118)}},
    "`channels_last=True`": {"channels_last": True},
    "`valid=True`": {"valid": True},
    '`dtype="float16"`': {"dtype": "float16"},
}


def volumes(work: Path, job: Job, options: dict, threads: int) -> Turn:
    from chunkify.torch import PatchLoader

    path = work / f"{job.name}.zarr"
    normalize = "ct"
    if job.sources == "mri":
        normalize = chunkify.Normalize.fit(path, "case", nonzero=True, keep_zero=True)
        options = options | {"regions": REGIONS}
    windows = chunkify.RandomWindows(SAMPLES[job.name][0] * threads, foreground=0.33)
    options = {"normalize": normalize, "augment": "nnunet", "as_2d": job.is_flat} | options
    warm_cache(path)
    batch = 12 if job.is_flat else 2
    return turns.epoch_of(PatchLoader(path, windows, batch, threads=threads, seed=0, **options))


def photo_samples(path: Path, threads: int) -> Turn:
    from chunkify.torch import PatchLoader

    windows = chunkify.CenteredWindows(None)
    options = {"normalize": "zscore", "augment": [A.ResizedCrop(), A.Flip(-1)], "shuffle": True}
    warm_cache(path)
    return turns.epoch_of(PatchLoader(path, windows, 100, threads=threads, seed=0, **options))


def realistic(work: Path) -> dict[str, Times]:
    from benchmarks import real_peers

    results = {}
    for job in JOBS.values():
        real_data.converted(work, job)
        isolated(real_peers.preprocessed, work, job)
        modes = {NNUNET: "bilinear", NEAREST: "nearest"}
        if job.name == "totalseg":  # A pass for each of its classes takes over a second.
            del modes[NNUNET]
        peers = {
            name: turns.peer(real_peers.nnunet, work, job, mode, SAMPLES[job.name][1])
            for name, mode in modes.items()
        }
        ours = turns.ours(volumes, work, job, {"deep_supervision": job.scales[1:]})
        results[job.name] = turns.race(peers | ours, TURNS)
        print(job.name, results[job.name], flush=True)
    pictures = f"{real_data.photos(work)}/{{case}}.jpg"
    chunkify.convert(
        None, work / "photos.zarr", image=pictures, patch=224, quiet=True, overwrite=True
    )
    peers = {
        "OpenCV, from JPEGs": turns.peer(real_peers.opencv, work, False),
        "OpenCV, from decoded pictures": turns.peer(real_peers.opencv, work, True),
    }
    return results | {
        "photos": turns.race(peers | turns.ours(photo_samples, work / "photos.zarr"), 2 * TURNS)
    }


def options(work: Path) -> Times:
    """Every option gets the same windows and draws."""
    job = JOBS["totalseg"]
    real_data.converted(work, job)
    contenders = {name: Contender(volumes, (work, job, own, 1)) for name, own in _OPTIONS.items()}
    return turns.race(contenders, 10)
