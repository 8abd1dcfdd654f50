"""`chunkify bench`."""

from typing import TYPE_CHECKING

import click

from chunkify.cli.common import augment_option, echo_rows, size_option, store_argument, verbosity
from chunkify.runtime.threads import MOST_THREADS

if TYPE_CHECKING:
    from chunkify.reports.bench import Speeds


@click.command("bench", short_help="Measure samples per second on your own disk.")
@store_argument
@size_option
@click.option(
    "--batch-size", type=click.IntRange(1), metavar="N", help="By default, about 16 MB of samples."
)
@click.option(
    "--threads",
    type=click.IntRange(1, MOST_THREADS),
    metavar="N",
    help="By default, the cores allowed.",
)
@click.option(
    "--seconds", type=click.FloatRange(0), default=3.0, metavar="S", help="For each measurement."
)
@augment_option
@verbosity
def command(
    store: str,
    size: str | None,
    batch_size: int | None,
    threads: int | None,
    seconds: float,
    augment: str | None,
) -> None:
    """Read random windows from STORE, and then from its source files.

    \b
    Example:
      chunkify bench ct.zarr --batch-size 8
    """
    from chunkify.reports.bench import bench
    from chunkify.store.store import as_store

    echo_speeds(bench(as_store(store), size, batch_size, threads, seconds, augment))


def echo_speeds(speeds: "Speeds") -> None:
    from chunkify.geometry.boxes import format_shape

    if speeds.sources:
        sources = f"{speeds.sources:,.1f} samples/s{', not augmented' if speeds.augment else ''}"
        gain = f" ({speeds.store / speeds.sources:,.0f} times as many)"
    else:
        sources = f"not measured: {speeds.sources_problem}"
        gain = ""
    echo_rows(
        [
            [
                "windows",
                f"{format_shape(speeds.size)}, batches of {speeds.batch_size}, {speeds.threads} "
                f"threads{f', augmented as {speeds.augment}' if speeds.augment else ''}",
            ],
            ["read path", "native kernel" if speeds.native else "portable (slower)"],
            [
                "decoded",
                f"{speeds.decoded_per_wanted:.2f} bytes per byte wanted (constant chunks need "
                "none)",
            ],
            ["from the sources", sources],
            ["from the store", f"{speeds.store:,.0f} samples/s{gain}"],
        ]
    )
