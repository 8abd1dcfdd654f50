"""`chunkify verify`."""

import click

from chunkify.cli.common import is_quiet, store_argument, verbosity
from chunkify.errors import DamagedStoreError, counted, without_secrets


@click.command("verify", short_help="Check every byte of a store.")
@store_argument
@click.argument("recipe", required=False)
@click.option("--config", metavar="RECIPE", help="The same as giving RECIPE, as for convert.")
@click.option("--sources", is_flag=True, help="Also compare every voxel with the source files.")
@verbosity
def command(store: str, recipe: str | None, config: str | None, sources: bool) -> None:
    """Find flipped bits, and truncated, missing or swapped files, in STORE.

    With a RECIPE of convert, the sources are found by that. A store whose cases a table names
    needs one, since it holds no paths.

    \b
    Example:
      chunkify verify ct.zarr --sources
    """
    from chunkify.reports.verify import verify
    from chunkify.runtime.progress import Console
    from chunkify.store.format.root import open_index
    from chunkify.store.storage.locations import open_storage

    index = open_index(open_storage(store))
    recipe = recipe or config
    sources = sources or bool(recipe)
    problems = verify(index, sources, Console(is_quiet()), recipe)
    for problem in problems:
        click.echo(without_secrets(problem))
    if problems:
        raise DamagedStoreError(
            f"{store} has {counted(len(problems), 'problem')}. Run the convert "
            "command that made it with --repair, which also converts changed sources. Sources "
            "that are gone must be brought back, or their cases dropped with --prune."
        )
    if not is_quiet():
        verdict = "are sound and equal their sources" if sources else "are sound"
        click.echo(f"{without_secrets(store)}: all {len(index):,} cases {verdict}.")
