"""Compare the planner's chunk shape with similar ones."""

import functools
import math
from dataclasses import replace
from pathlib import Path

from benchmarks import data, race
from benchmarks.converting import fresh
from benchmarks.data import JOBS
from benchmarks.timing import in_turns, isolated

_SWEEPS = {
    (64, 64, 64): [(16, 16, 16), (8, 16, 32), (16, 16, 32), (8, 16, 64), (32, 32, 32)],
    (96, 96, 96): [
        (16, 16, 16),
        (12, 16, 32),
        (16, 16, 48),
        (24, 24, 24),
        (8, 24, 48),
        (32, 32, 32),
    ],
    (97, 97, 97): [(17, 17, 17), (14, 14, 33), (13, 17, 49), (25, 25, 25), (33, 33, 33)],
    (128, 128, 128): [
        (16, 16, 16),
        (16, 16, 32),
        (8, 16, 64),
        (16, 32, 32),
        (16, 16, 64),
        (32, 32, 32),
    ],
    (48, 192, 192): [
        (8, 32, 32),
        (4, 32, 64),
        (8, 24, 48),
        (6, 16, 96),
        (16, 32, 32),
        (12, 48, 48),
    ],
    (1, 256, 256): [
        (1, 32, 64),
        (1, 64, 64),
        (1, 32, 128),
        (1, 64, 128),
        (1, 16, 256),
        (1, 128, 128),
    ],
    (224, 224): [(16, 32), (32, 32), (28, 56), (16, 112), (56, 56), (112, 112)],
}


def sweep(work: Path) -> dict:
    """Measure each chunk shape on two volumes, or on 16 chips for the 2D patch."""
    results = {}
    for patch, layouts in _SWEEPS.items():
        job = JOBS["volumes64" if len(patch) == 3 else "chips"]
        job = replace(job, window=patch, batch=max(2, min(32, 2**21 // math.prod(patch))))
        subset = data.made(work / f"few-{job.data}", functools.partial(_link_some, work, job.data))
        patterns = {
            k: v.replace(f"{work / job.data}/", f"{subset}/")
            for k, v in data.patterns(work, job.data).items()
        }
        stores = {"planner": data.converted(work, job, "sweep", **patterns)}
        chosen = next(iter(stores["planner"].values()))["image"].chunks[1:]
        for n, chunks in enumerate(layout for layout in layouts if layout != chosen):
            stores[" x ".join(map(str, chunks))] = data.converted(
                work, job, f"sweep{n}", chunks=chunks, **patterns
            )
        rates = isolated(
            in_turns, {name: race.patch_loader(store, job) for name, store in stores.items()}
        )
        results[" x ".join(map(str, patch))] = {"chunks": chosen, "rates": rates}
        print(patch, chosen, {name: round(value) for name, value in rates.items()}, flush=True)
        for store in stores.values():
            fresh(Path(store.path))
    return results


def _link_some(work: Path, name: str, folder: Path) -> None:
    for images, label in data.cases(work, name)[: 2 if name == "volumes" else 16]:
        for path in (*images, label):
            link = folder / path.relative_to(work / name)
            link.parent.mkdir(exist_ok=True)
            link.hardlink_to(path)
