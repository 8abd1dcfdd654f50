"""`chunkify convert`."""

import os
from typing import TYPE_CHECKING, Any

import click

from chunkify.cli.common import PATH, is_quiet, say, verbosity
from chunkify.conversion.options import parsers
from chunkify.conversion.options.declarations import OPTIONS, Option, flag
from chunkify.conversion.options.per_field import Repeated
from chunkify.errors import counted, without_secrets

if TYPE_CHECKING:
    from chunkify.conversion.run import Outcome

_SECTIONS = {
    "Most conversions need only these": "output patch image label like dry_run config",
    "Tables of cases, and more fields": "manifest case_column attrs target optional",
    "Labels": "classes overlap threshold burn",
    "CT, MRI and microscope volumes": "spacing orient series voxel_size",
    "Maps and satellite scenes": "mask invalid nodata crs align categorical",
    "Photographs": "resize keypoints keypoint_coords exif alpha",
    "Arrays, NetCDF and time series": "array time_axis channel_axis case_axis",
    "Any kind of data": "channels crop dtype interpolation",
    "Size and layout": "codec chunks shards slow_storage stack",
    "Clusters": "workers memory part scheduler",
    "Refusals and updates": "skip_bad accept overwrite prune repair",
}


def _click_option(key: str, option: Option) -> click.Option:
    names = [option.short, flag(key)] if option.short else [flag(key)]
    if option.metavar is None:
        return click.Option(names, is_flag=True, help=option.help)
    kind = PATH if option.parse in (parsers.path, parsers.paths, parsers.source) else None
    return click.Option(names, type=kind, multiple=True, metavar=option.metavar, help=option.help)


class _Grouped(click.Command):
    """Shows the options in sections, by the kind of data that needs them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (option for option in self.get_params(ctx) if isinstance(option, click.Option))
        records = {option.name: option.get_help_record(ctx) for option in options}
        sections = {
            title: [records.pop(name) for name in names.split()]
            for title, names in _SECTIONS.items()
        }
        for title, listed in (sections | {"Messages": list(records.values())}).items():
            with formatter.section(title):
                formatter.write_dl(list(filter(None, listed)))


@click.command(
    "convert",
    cls=_Grouped,
    params=[
        _click_option(key, option)
        for key, option in OPTIONS.items()
        if key not in ("sources", "quiet")
    ],
    no_args_is_help=True,
    short_help="Make, finish or update a store.",
)
@click.argument("sources", nargs=-1, type=PATH)
@click.option(
    "--config", type=PATH, metavar="TOML", help="A recipe with these options as its keys."
)
@verbosity
def command(config: str | None, **options: Any) -> None:
    """Convert files into a store. Run the same command again to finish or update it.

    SOURCES are files, folders, globs or URLs, and each file becomes a case. To pair files, give
    patterns in their place: {case} names the case, {channel} a band, {class} the mask of one
    class, and {time} a date.

    \b
    Examples:
      chunkify convert scans/ -o scans.zarr --patch 96
      chunkify convert -o ct.zarr --patch 96 --image 'ct/{case}.nrrd' --label 'seg/{case}.nrrd'
      chunkify convert -o layers.zarr --patch 7,7 --image 'layers/{channel}.tif'
      chunkify convert -o chips.zarr --patch 512 --manifest train.csv --image B02,B03 --label mask
    """
    from chunkify.conversion.options.recipe import make_request
    from chunkify.conversion.run import run
    from chunkify.files.runs import one_run

    options["quiet"] = is_quiet()
    given = {
        key: Repeated(value) if isinstance(value, tuple) else value
        for key, value in options.items()
        if value
    }
    click.get_current_context().with_resource(one_run())
    request = make_request(given, config)
    outcome = run(request)
    for case, reason in outcome.skipped.items():
        say("Left out", f"{case}: {reason}", "yellow")
    if outcome.plan:
        click.echo(without_secrets(outcome.plan))
    elif request.part and not request.quiet:
        click.echo(
            "Part {}/{} is done. When all are, finish with:\n  {}".format(
                *request.part, request.command()
            )
        )
    elif not request.quiet:
        echo_summary(outcome)


def echo_summary(outcome: "Outcome") -> None:
    from chunkify.reports.info import sizes
    from chunkify.runtime.sizes import format_size
    from chunkify.store.store import as_view

    if (store := outcome.store) is None:
        return
    index = as_view(store).index
    size = sizes(index)
    path = index.storage.url
    if path.startswith(os.getcwd() + os.sep):
        path = os.path.relpath(path)
    counts = [f"{outcome.converted:,} converted"]
    if len(store) > outcome.converted:
        counts.append(f"{len(store) - outcome.converted:,} already there")
    if index.schema.has_dates:
        counts.append(f"{outcome.converted_dates:,} of {len(index.rows) - len(index):,} dates new")
    if outcome.skipped:
        counts.append(f"{len(outcome.skipped):,} left out")
    normalize = ', normalize="zscore"' if index.schema.images else ""
    times = ", times=chunkify.Times(4)" if index.schema.has_dates else ""
    click.echo(
        f"{path}: {counted(len(store), 'case')} ({', '.join(counts)}), "
        f"{format_size(size['store'])} from {format_size(size['sources'])} of sources. Load it "
        "with:\n\n  import chunkify\n"
        f"  store = chunkify.open({path!r})\n"
        "  for batch in chunkify.Loader(store, chunkify.RandomWindows(100), "
        f"batch_size=4{times}{normalize}):\n      "
        f"{', '.join(f'batch[{name!r}]' for name in store.fields)}\n"
    )
