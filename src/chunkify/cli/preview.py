"""`chunkify preview`."""

import click

from chunkify.cli.common import augment_option, is_quiet, size_option, store_argument, verbosity


@click.command("preview", short_help="Draw sampled windows with their labels.")
@store_argument
@click.option(
    "-o", "--output", default="preview.png", type=click.Path(), metavar="PNG", show_default=True
)
@click.option(
    "--count", default=6, type=click.IntRange(1, 200), metavar="N", help="Windows to draw."
)
@click.option("--case", "cases", multiple=True, metavar="NAME", help="Sample only these cases.")
@size_option
@click.option("--field", metavar="NAME", help="The image to show. By default, the first.")
@click.option("--label", metavar="NAME", help="The label to draw. By default, the first.")
@click.option("--channels", metavar="A[,B,C]", help="One channel, or red, green and blue.")
@click.option("--window", metavar="LOW,HIGH", help="The values shown as black and as white.")
@click.option("--scene", is_flag=True, help="Also draw whole cases, with their windows.")
@click.option("--seed", default=0, metavar="N", help="Another seed gives other windows.")
@augment_option
@verbosity
def command(
    store: str,
    output: str,
    count: int,
    cases: tuple[str, ...],
    size: str | None,
    field: str | None,
    label: str | None,
    channels: str | None,
    window: str | None,
    scene: bool,
    seed: int,
    augment: str | None,
) -> None:
    """Write a sheet of windows of STORE. Most are centred on a label.

    \b
    Example:
      chunkify preview chips.zarr -o sheet.png --channels B04,B03,B02
    """
    from chunkify.reports.preview import preview, windows_to_show
    from chunkify.store.store import as_store

    view = as_store(store).select(cases or None)
    loader = windows_to_show(
        view, count, size, field, label, seed, augment, is_windowed=bool(window)
    )
    preview(
        loader,
        output,
        count=count,
        field=field,
        label=label,
        channels=channels,
        window=window,
        scene=scene,
    )
    if not is_quiet():
        click.echo(output)
