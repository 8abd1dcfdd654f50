"""`chunkify demo`."""

import contextlib
import tempfile
from pathlib import Path

import click

from chunkify.cli.bench import echo_speeds
from chunkify.cli.common import is_quiet, verbosity
from chunkify.cli.convert import echo_summary
from chunkify.errors import UsageError


@click.command("demo", short_help="Generate a small dataset, convert it and time it.")
@click.option(
    "--keep",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Keep the files in this new folder.",
)
@verbosity
def command(keep: Path | None) -> None:
    """Generate four CT-like volumes, convert them, and compare reading speeds.

    \b
    Example:
      chunkify demo --keep demo && chunkify preview demo/ct.zarr
    """
    from chunkify.cli.phantoms import write_phantoms
    from chunkify.conversion.options.recipe import make_request
    from chunkify.conversion.run import run
    from chunkify.reports.bench import bench
    from chunkify.runtime.progress import Console
    from chunkify.store.store import as_store

    if keep and keep.exists() and (keep.is_file() or any(keep.iterdir())):
        raise UsageError(f"{keep} is not empty. Give --keep a new folder.")
    console = Console(is_quiet())
    with contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        console.notes(
            [
                "Generating four volumes. The first run also compiles the kernel, which is then "
                "cached."
            ]
        )
        try:
            write_phantoms(folder, 4, (96, 256, 256))
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. Give --keep another folder."
            ) from error
        patterns = {
            "image": folder / "images/{case}.nrrd",
            "label": folder / "masks/{case}_seg.nrrd",
        }
        outcome = run(
            make_request(
                {"output": folder / "ct.zarr", "patch": 64, "quiet": is_quiet(), **patterns}, None
            )
        )
        if keep and not is_quiet():
            echo_summary(outcome)
        echo_speeds(bench(as_store(folder / "ct.zarr"), None, 8, None, 1.0))
