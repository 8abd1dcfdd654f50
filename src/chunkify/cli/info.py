"""`chunkify info`."""

import json
from typing import Any

import click

from chunkify.cli.common import echo_rows, store_argument, verbosity
from chunkify.errors import listing

_ROWS = 16


@click.command("info", short_help="Summarise a store, and what may hurt training.")
@store_argument
@click.option("--json", "as_json", is_flag=True, help="Print everything, for scripts.")
@verbosity
def command(store: str, as_json: bool) -> None:
    """Show STORE's cases, shapes, statistics, classes, layout and size.

    \b
    Example:
      chunkify info ct.zarr
    """
    from chunkify.geometry.boxes import format_shape
    from chunkify.reports.info import span, summary
    from chunkify.runtime.sizes import format_size
    from chunkify.store.format.root import open_index
    from chunkify.store.storage.locations import open_storage

    report = summary(open_index(open_storage(store)))
    if as_json:
        click.echo(json.dumps(report, indent=1))
        return
    size = {key: format_size(value) for key, value in report["bytes"].items()}
    comparison = (
        f"{report['bytes']['store'] / report['bytes']['sources']:.2f} of the sources' "
        f"{size['sources']}, "
        if report["bytes"]["sources"]
        else ""
    )
    slots = "dates" if next(iter(report["fields"].values()))["has_dates"] else "cases"
    stacked = (
        f", {report['cases_per_shard']:,} {slots} each" if report["cases_per_shard"] > 1 else ""
    )
    dates = report["dates"]
    rows = [
        ["store", report["path"]],
        ["cases", f"{report['case_count']:,} ({listing(report['cases'], 4)})"],
        [
            "dates",
            dates and f"{dates['first']} to {dates['last']}, a case {span(dates['per_case'])}",
        ],
        ["shape", span(report["shape"])],
        ["spacing", span(report["spacing"]) if report["spacing"] else ""],
        [
            "orientation",
            listing(f"{code} ({count:,})" for code, count in report["orientations"].items()),
        ],
        ["CRS", listing(report["crs"], 4)],
        ["bounds", _bounds(report["bounds"]) if report["bounds"] else ""],
        ["attrs", listing(report["attrs"], 12)],
        ["keypoints", listing(report["keypoints"], 12)],
        [
            "layout",
            f"patch {format_shape(report['patch'])}, shards "
            f"{format_shape(report['shard'])}{stacked}, codec {report['codec']}",
        ],
        ["size", f"{size['store']}: {comparison}{size['uncompressed']} uncompressed"],
    ]
    echo_rows([row for row in rows if row[1]])
    for name, field in report["fields"].items():
        nodata = f", nodata {listing(map(_cell, field['nodata']), 3)}" if field["nodata"] else ""
        click.echo(
            f"\n{name}: {listing(field['dtypes'])}{nodata}{', by date' * field['has_dates']}, "
            f"chunks {format_shape(field['chunks'])}, {field['decoded_per_wanted']:.2f} bytes "
            "decoded per byte wanted"
        )
        _echo_table(field["classes"] if "classes" in field else field["channels"])
    if report["hints"]:
        click.echo("\nMay hurt training:\n" + "\n".join(f"  - {hint}" for hint in report["hints"]))


def _bounds(ends: dict[str, Any]) -> str:
    text = "x {left:.10g} to {right:.10g}, y {bottom:.10g} to {top:.10g}".format(**ends)
    return f"{text} in {ends['crs']}" if ends["crs"] else text


def _echo_table(items: list[dict[str, Any]]) -> None:
    if items:
        shares = ("share", "valid")
        rows = [
            [f"{v:.2%}" if k in shares else _cell(v) for k, v in item.items()]
            for item in items[:_ROWS]
        ]
        echo_rows([list(items[0]), *rows], indent="  ")
    if len(items) > _ROWS:
        click.echo(f"  ... and {len(items) - _ROWS:,} more, which --json lists")


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else value
