"""`chunkify verify`."""

import click

from chunkify.cli.common import is_quiet, store_argument, verbosity
from chunkify.errors import DamagedStoreError, counted, without_secrets


@click.command("verify", short_help="Check every byte of a store.")
@store_argument
@click.option("--sources", is_flag=True, help="Also compare every voxel with the source files.")
@verbosity
def command(store: str, sources: bool) -> None:
    """Find flipped bits, and truncated, missing or swapped files, in STORE.

    \b
    Example:
      chunkify verify ct.zarr --sources
    """
    from chunkify.reports.verify import verify
    from chunkify.runtime.progress import Console
    from chunkify.store.format.root import open_index
    from chunkify.store.storage.locations import open_storage

    index = open_index(open_storage(store))
    problems = verify(index, sources, Console(is_quiet()))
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
