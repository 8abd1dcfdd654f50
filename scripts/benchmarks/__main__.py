"""Run sections of the benchmark, each in a process of its own."""

import argparse
from pathlib import Path

from benchmarks import (
    accuracy,
    augmented,
    converting,
    large,
    maps,
    photographs,
    predicting,
    race,
    realistic,
    remote,
    report,
    series,
    sweep,
    trainers,
    training,
    waiting,
)
from benchmarks.timing import isolated

SECTIONS = {
    section.__name__: section
    for section in (
        realistic.realistic,
        realistic.options,
        photographs.jpeg_speed,
        photographs.jpeg_room,
        series.dates,
        series.series_growth,
        trainers.trainer,
        trainers.trainer_accuracy,
        waiting.starting,
        waiting.resampling,
        augmented.augmented,
        accuracy.accuracy,
        race.warm,
        race.cold,
        converting.conversion,
        converting.encoder,
        remote.remote,
        sweep.sweep,
        training.training,
        large.memory,
        large.stacks,
        large.scale,
        maps.maps,
        predicting.prediction,
    )
}

parser = argparse.ArgumentParser(prog="scripts/benchmark")
parser.add_argument("sections", nargs="*", help=f"by default all of: {', '.join(SECTIONS)}")
parser.add_argument("--work", type=Path, default=Path("data/benchmark"), help="needs 60 GB")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown.pop()!r}")
for name in options.sections or SECTIONS:
    report.write(name, isolated(SECTIONS[name], options.work.resolve()))
