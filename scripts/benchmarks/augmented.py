"""Time per augmented sample, for chunkify and the peers, measured in many short turns."""

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import chunkify
from benchmarks import data
from benchmarks.timing import isolated, warm_cache
from chunkify import augment as A

TURNS = 12
OURS, AVX2, TWO_THREADS = "PatchLoader", "PatchLoader, AVX2", "PatchLoader, two threads"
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
_WITHOUT_PAGE_FAULTS = {
    f"MALLOC_{name}_": str(1 << 30) for name in ("TOP_PAD", "MMAP_THRESHOLD", "TRIM_THRESHOLD")
}
_ONLY_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}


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


def _peer(work: Path, race: Race, name: str) -> Callable[[], None]:
    import blosc2

    from benchmarks import augment_peers as peers

    peers.one_thread()
    folder, options = _peers_folder(work, race), {"mmap_mode": "r", "dparams": {"nthreads": 1}}
    warm_cache(folder)
    cases = [
        [blosc2.open(f"{folder}/{case}-{field}", mode="r", **options) for field in range(2)]
        for case in range(len(data.cases(work, race.job.data)))
    ]
    builders = {"nnU-Net": peers.nnunet, "MONAI": peers.monai, "SimpleITK": peers.simpleitk}
    build = builders.get(name) or functools.partial(peers.opencv, planar=name != "OpenCV")
    sample = build(cases, race.job.window[0])

    def turn() -> None:
        for _ in range(race.theirs):
            sample()

    return turn


def _ours(work: Path, race: Race, threads: int) -> Callable[[], None]:
    from chunkify.torch import PatchLoader

    path, windows = work / f"{race.job.name}.zarr", chunkify.RandomWindows(race.ours * threads)
    options = {"normalize": "zscore", "augment": STEPS[race.steps], "threads": threads, "seed": 0}
    loader = PatchLoader(path, windows, race.job.batch, **options)
    warm_cache(path)

    def turn() -> None:
        for _ in loader:
            pass

    return turn


def _serve(pipe, work: Path, race: Race, name: str) -> None:
    """Run a turn whenever asked, and reply with the CPU and wall-clock ms per sample."""
    threads, is_peer = 2 if name == TWO_THREADS else 1, name in PEERS[race.steps]
    turn = _peer(work, race, name) if is_peer else _ours(work, race, threads)
    samples = race.theirs if is_peer else race.ours * threads
    while pipe.recv():
        processor, clock = time.process_time(), time.perf_counter()
        turn()
        seconds = time.process_time() - processor, time.perf_counter() - clock
        pipe.send([1000 * elapsed / samples for elapsed in seconds])


@contextlib.contextmanager
def _contender(work: Path, race: Race, name: str) -> Iterator[Callable[[], list[float]]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    variables = _WITHOUT_PAGE_FAULTS if name in PEERS[race.steps] else {}
    process = context.Process(target=_serve, args=(theirs, work, race, name))
    with mock.patch.dict(os.environ, _ONLY_AVX2 if name == AVX2 else variables):
        process.start()
    theirs.close()

    def turn() -> list[float]:
        ours.send(True)
        return ours.recv()

    turn(), turn()  # Compiling; and nnU-Net's blur times itself for each size of kernel.
    yield turn
    ours.send(False)
    process.join()


def run_race(work: Path, race: Race, turns: int = TURNS) -> dict[str, dict[str, float]]:
    with contextlib.ExitStack() as stack:
        names = *PEERS[race.steps], OURS, AVX2, TWO_THREADS
        contenders = {name: stack.enter_context(_contender(work, race, name)) for name in names}
        rounds = [{name: turn() for name, turn in contenders.items()} for _ in range(turns)]
    return {
        name: {
            kind: sum(times[name][at] for times in rounds) / turns
            for at, kind in enumerate(("processor", "clock"))
        }
        for name in names
    }


def augmented(work: Path) -> dict:
    results = {}
    for title, race in RACES.items():
        isolated(_peers_folder, work, race)
        data.converted(work, race.job)
        results[title] = run_race(work, race)
        print(title, results[title], flush=True)
    return results
