"""Time per augmented sample, for chunkify and the peers, measured in many short turns."""

import functools
from dataclasses import dataclass
from pathlib import Path

import chunkify
from benchmarks import data, turns
from benchmarks.timing import isolated, warm_cache
from benchmarks.turns import Times, Turn
from chunkify import augment as A

TURNS = 12
STEPS = {
    "A": "nnunet",
    "B": [
        *(A.Rotate(30), A.Zoom(0.7, 1.4), A.Flip()),
        *(A.Gain(0.75, 1.25), A.Gamma(0.7, 1.5), A.Noise(0.1)),
    ],
    "C": [A.Rotate(180), A.Zoom(0.8, 1.2), A.Flip(), A.Gain(0.8, 1.2)],
}
PEERS = {
    "A": ("nnU-Net", "MONAI"),
    "B": ("SimpleITK",),
    "C": ("OpenCV", "OpenCV, a band at a time"),
}


@dataclass(frozen=True)
class Race:
    steps: str
    job: data.Job
    ours: int
    theirs: int
    """`ours` and `theirs` are the samples in one turn, for chunkify and for a peer."""


CHIPS = data.Job("chips256", "chips", (256, 256), 16, (4, 32, 512), (4, 512, 512))
RACES = {
    "A 128³": Race("A", data.JOBS["volumes128"], 100, 30),
    "A 64³": Race("A", data.JOBS["volumes64"], 480, 100),
    "B 128³": Race("B", data.JOBS["volumes128"], 40, 6),
    "B 64³": Race("B", data.JOBS["volumes64"], 320, 30),
    "C": Race("C", CHIPS, 960, 300),
}


def _peers_folder(work: Path, race: Race) -> Path:
    """Write the peers' blosc2 files: nnU-Net's layout for job A, else the stored type in LZ4."""
    import blosc2

    from benchmarks import augment_peers, peers

    def write(folder: Path) -> None:
        for case, fields in enumerate(peers.fields_of(work, race.job)):
            arrays = [peers.read_files(paths) for paths in fields]
            if race.steps == "A":
                augment_peers.write_as_nnunet(*arrays, f"{folder}/{case}", race.job.window[0])
                continue
            for field, array in enumerate(arrays):
                shapes = {
                    name: (min(shape[0], len(array)), *shape[1:])
                    for name, shape in (("chunks", race.job.chunks), ("blocks", race.job.blocks))
                }
                options = {"cparams": {"codec": blosc2.Codec.LZ4}, "mode": "w", **shapes}
                blosc2.asarray(array, urlpath=f"{folder}/{case}-{field}", **options)

    return data.made(work / f"{race.job.name}-{race.steps}", write)


def _peer(work: Path, race: Race, name: str) -> Turn:
    import blosc2

    from benchmarks import augment_peers as peers

    peers.one_thread()
    folder = _peers_folder(work, race)
    options = {"mmap_mode": "r", "dparams": {"nthreads": 1}}
    warm_cache(folder)
    cases = [
        [blosc2.open(f"{folder}/{case}-{field}", mode="r", **options) for field in range(2)]
        for case in range(len(data.cases(work, race.job.data)))
    ]
    builders = {"nnU-Net": peers.nnunet, "MONAI": peers.monai, "SimpleITK": peers.simpleitk}
    build = builders.get(name) or functools.partial(peers.opencv, planar=name != "OpenCV")
    sample = build(cases, race.job.window[0])

    def turn() -> int:
        for _ in range(race.theirs):
            sample()
        return race.theirs

    return turn


def _ours(work: Path, race: Race, threads: int) -> Turn:
    from chunkify.torch import PatchLoader

    path = work / f"{race.job.name}.zarr"
    windows = chunkify.RandomWindows(race.ours * threads)
    options = {"normalize": "zscore", "augment": STEPS[race.steps], "threads": threads, "seed": 0}
    loader = PatchLoader(path, windows, race.job.batch, **options)
    warm_cache(path)
    return turns.epoch_of(loader)


def augmented(work: Path) -> dict[str, Times]:
    results = {}
    for title, race in RACES.items():
        isolated(_peers_folder, work, race)
        data.converted(work, race.job)
        peers = {name: turns.peer(_peer, work, race, name) for name in PEERS[race.steps]}
        results[title] = turns.race(peers | turns.ours(_ours, work, race), TURNS)
        print(title, results[title], flush=True)
    return results
