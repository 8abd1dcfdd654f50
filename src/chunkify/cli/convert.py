"""`chunkify convert`."""

import os
from typing import TYPE_CHECKING, Any

import click

from chunkify.cli.common import is_quiet, say, verbosity

if TYPE_CHECKING:
    from chunkify.conversion.run import Outcome

_PATH = click.Path(readable=False)


@click.command("convert", no_args_is_help=True, short_help="Make, finish or update a store.")
@click.argument("sources", nargs=-1, type=_PATH)
@click.option("-o", "--output", type=_PATH, metavar="STORE", help="A folder or an fsspec URL.")
@click.option(
    "--patch", metavar="SIZE", help="The training window in z,y,x order: 96, 7,7 or 32,all."
)
@click.option(
    "--image", multiple=True, metavar="[NAME=]PATTERN", help="An image field's files or columns."
)
@click.option(
    "--label", multiple=True, metavar="[NAME=]PATTERN", help="A label field's files or column."
)
@click.option(
    "--config", type=_PATH, metavar="TOML", help="A recipe with these options as its keys."
)
@click.option(
    "--manifest", type=_PATH, metavar="CSV", help="One row a case; fields then name columns."
)
@click.option("--attrs", type=_PATH, metavar="CSV", help="Columns to keep with the cases.")
@click.option("--case-column", metavar="NAME", help="The column that names the cases.")
@click.option(
    "--channels",
    multiple=True,
    metavar="[FIELD:]A,B,...",
    help="Select and order an image's channels, by default the first's.",
)
@click.option("--channel-axis", type=int, metavar="N", help="The channel axis of .npy images.")
@click.option("--array", metavar="NAME", help="The array to take from .npz files.")
@click.option("--alpha", metavar="mask|channel", help="What a band tagged as alpha is.")
@click.option("--classes", metavar="A,B,...", help="Select named classes, and number them from 1.")
@click.option(
    "--overlap",
    metavar="first|last|channels",
    help="Where classes overlap: which wins, or keep all.",
)
@click.option("--crop", metavar="A:B,...", help="Keep this part of each source: 1700:2300,:")
@click.option("--align", is_flag=True, help="Resample every field onto the first image's grid.")
@click.option(
    "--like",
    type=_PATH,
    metavar="FILE|STORE",
    help="Take a file's grid, or prepare as for a store.",
)
@click.option("--spacing", metavar="Z,Y,X|median", help="Resample to this spacing.")
@click.option("--orient", metavar="CODE", help="Turn volumes to this orientation, such as LPS.")
@click.option("--crs", metavar="CRS", help="Reproject rasters, such as to EPSG:3857.")
@click.option("--resize", metavar="SIZE", help="Resample every case to this shape.")
@click.option("--codec", metavar="fast|small", help="LZ4 (the default) or zstd.")
@click.option("--chunks", metavar="SIZE", help="Override the planner's chunks.")
@click.option("--shards", metavar="SIZE", help="Override the planner's shards.")
@click.option("--stack", metavar="auto|never", help="Whether many small cases share files.")
@click.option("--slow-storage", is_flag=True, help="Plan larger chunks, as for a network drive.")
@click.option("--workers", type=int, metavar="N", help="By default, all the cores allowed.")
@click.option(
    "--memory", metavar="SIZE", help="What the tasks of one process may use, such as 8GB."
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on a dask.distributed cluster.")
@click.option(
    "--part", metavar="I/N|auto[/N]", help="Do one share; a run without --part then finishes."
)
@click.option("--skip-bad", is_flag=True, help="Leave out the cases that cannot be converted.")
@click.option("--prune", is_flag=True, help="Delete cases without sources, and old revisions.")
@click.option("--repair", is_flag=True, help="Check every file, and write damaged ones again.")
@click.option("--overwrite", is_flag=True, help="Start anew.")
@click.option("--dry-run", is_flag=True, help="Print the plan and write nothing.")
@verbosity
def command(config: str | None, **options: Any) -> None:
    """Convert SOURCES (files, folders or globs: one case a file), or what patterns find.

    In a pattern, {case} pairs files, {channel} stacks them, and {class} merges masks into one
    label. Running the same command again finishes or updates the store.

    \b
    Examples:
      chunkify convert recordings/ -o rows.zarr --patch 32,all
      chunkify convert -o ct.zarr --patch 96 --image 'ct/{case}.nrrd' --label 'seg/{case}.nrrd'
      chunkify convert -o layers.zarr --patch 7,7 --image 'layers/{channel}.tif'
      chunkify convert -o chips.zarr --patch 512 --manifest train.csv --image B02,B03 --label mask
    """
    from chunkify.conversion.recipe import make_recipe
    from chunkify.conversion.run import run

    options["quiet"] = is_quiet()
    options["channels"] = _one_text(options["channels"]) or None
    given = {key: value for key, value in options.items() if value is not False and value != ()}
    recipe = make_recipe(given, config)
    outcome = run(recipe)
    for case, reason in outcome.skipped.items():
        say("Left out", f"{case}: {reason}", "yellow")
    if outcome.plan:
        click.echo(outcome.plan)
    elif recipe.part and not recipe.quiet:
        click.echo(
            "Part {}/{} is done. When all are, finish with:\n  {}".format(
                *recipe.part, recipe.command()
            )
        )
    elif not recipe.quiet:
        echo_summary(outcome)


def _one_text(repeated: tuple[str, ...]) -> str:
    """The values of a repeated option as one. For each field, the last one counts."""
    latest = {text.partition(":")[0] if ":" in text else "": text for text in repeated}
    return ",".join(latest[field] for field in sorted(latest))


def echo_summary(outcome: "Outcome") -> None:
    from chunkify.reports.info import sizes
    from chunkify.sizes import format_size
    from chunkify.store.store import parts_of

    if (store := outcome.store) is None:
        return
    index = parts_of(store)[0]
    size, path = sizes(index), store.path
    if path.startswith(os.getcwd() + os.sep):
        path = os.path.relpath(path)
    counts = [f"{outcome.converted:,} converted"]
    counts += [f"{len(store) - outcome.converted:,} already there"] * (
        len(store) > outcome.converted
    )
    counts += [f"{len(outcome.skipped):,} left out"] * bool(outcome.skipped)
    normalize = ', normalize="zscore"' * any(not spec.is_label for spec in index.schema.fields)
    click.echo(
        f"{path}: {len(store):,} case{'s' * (len(store) != 1)} ({', '.join(counts)}), "
        f"{format_size(size['store'])} from {format_size(size['sources'])} of sources. Load it "
        "with:\n\n  import chunkify\n"
        f"  store = chunkify.open({path!r})\n"
        "  for batch in chunkify.Loader(store, chunkify.RandomWindows(100), "
        f"batch_size=4{normalize}):\n      "
        f"{', '.join(f'batch[{name!r}]' for name in store.fields)}\n"
    )
