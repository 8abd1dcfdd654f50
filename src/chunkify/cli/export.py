"""`chunkify export`."""

import click

from chunkify.cli.common import is_quiet, store_argument, verbosity


@click.command("export", short_help="Write cases as NIfTI, NRRD, MetaImage, TIFF or .npy.")
@store_argument
@click.argument("case", required=False)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(),
    help="A file, with {case} and {time} for many. One .tif joins maps.",
)
@click.option("--field", metavar="NAME", help="By default, the first.")
@click.option(
    "--grid", default="source", metavar="source|store", help="By default, the source's own."
)
@click.option("--overwrite", is_flag=True, help="Replace existing files, but never a source.")
@verbosity
def command(
    store: str, case: str | None, output: str, field: str | None, grid: str, overwrite: bool
) -> None:
    """Write CASE, or every case, of STORE so that it overlays the original file.

    \b
    Examples:
      chunkify export ct.zarr liver_01 -o liver_01.nrrd --field label
      chunkify export pred.zarr -o 'out/{case}.nii.gz'
    """
    from chunkify.export.api import export

    for path in export(store, output, case=case, field=field, grid=grid, overwrite=overwrite):
        if not is_quiet():
            click.echo(path)
