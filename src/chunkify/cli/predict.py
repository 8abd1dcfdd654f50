"""`chunkify predict`."""

from typing import Any

import click

from chunkify.cli.common import PATH, is_quiet, verbosity

_PATTERN = "[NAME=]PATTERN"


@click.command(
    "predict", short_help="Run a model on new files, and export the results.", no_args_is_help=True
)
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="MODEL... [SOURCES]...")
@click.option("--setup", required=True, type=PATH, metavar="JSON", help="From loader.setup.save.")
@click.option(
    "-o", "--output", required=True, type=PATH, help="Files, with {case}; or a store, *.zarr."
)
@click.option(
    "--image", multiple=True, metavar=_PATTERN, help="In place of SOURCES, as in convert."
)
@click.option("--mask", multiple=True, metavar=_PATTERN, help="Where the images have data.")
@click.option("--manifest", type=PATH, metavar="CSV", help="One row a case, as in convert.")
@click.option("--case-column", metavar="NAME", help="The column that names the cases.")
@click.option("--accept", multiple=True, metavar="KIND", help="Lift a refusal of convert.")
@click.option("--classes", is_flag=True, help="Write the likeliest class, and not the scores.")
@click.option("--threshold", type=float, metavar="N", help="For one channel, or for regions.")
@click.option("--activation", metavar="softmax|sigmoid", help="Applied after blending.")
@click.option("--mirror", is_flag=True, help="Average over the mirrors that training used.")
@click.option("--overlap", default=0.5, metavar="SHARE", help="Of the windows; by default 0.5.")
@click.option("--size", metavar="SIZE", help="The window, if not the training's.")
@click.option("--step", default="1", metavar="SIZE", help="Between windows of one answer each.")
@click.option("--covers", metavar="window|middle", help="What a smaller output stands for.")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="The windows in a batch.")
@click.option("--device", metavar="NAME", help="By default cuda if there is a GPU, and else cpu.")
@click.option("--part", metavar="I/N|auto[/N]", help="Do one share; a run without it finishes.")
@click.option("--overwrite", is_flag=True, help="Replace existing results, but never a source.")
@verbosity
def command(**options: Any) -> None:
    """Convert new files as the training's were, run MODEL on them, and write its output.

    A MODEL is a file of torch.export (.pt2) or of TorchScript (.pt or .ts), and several are an
    ensemble. SOURCES are files, folders or globs, or one store. The results overlay the sources.
    Running the same command again goes on where it stopped.

    \b
    Example:
      chunkify predict model.pt2 new/ --setup setup.json --classes -o 'found/{case}.nii.gz'
    """
    from chunkify.cli.predicting import predict_files

    written = predict_files(**options, quiet=is_quiet())
    if not is_quiet():
        done = f"Part {options['part']} is done. When all are, run the command without --part."
        click.echo("\n".join(written) or done)
