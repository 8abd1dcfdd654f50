"""The options and the output that commands share."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from chunkify.errors import without_secrets

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(readable=False)
"""Lets the shell complete file names. It checks nothing, since a path may be a URL."""

store_argument = click.argument("store", type=PATH)
augment_option = click.option(
    "--augment", type=click.Choice(["nnunet"]), help="Normalise, and augment with this preset."
)
size_option = click.option("--size", metavar="SIZE", help="The window, if not the store's patch.")


def verbosity(command: _Command) -> _Command:
    """Add `-q` and `-v`, which work both before and after a command's name."""

    def quiet(ctx: click.Context, _: click.Parameter, given: bool) -> None:
        ctx.meta["quiet"] = given or ctx.meta.get("quiet", False)

    def verbose(ctx: click.Context, _: click.Parameter, given: bool) -> None:
        log = logging.getLogger("chunkify")
        if given and not log.handlers:
            log.addHandler(logging.StreamHandler())
            log.setLevel(logging.INFO)

    flag: dict[str, Any] = {"is_flag": True, "expose_value": False}
    command = click.option(
        "-v", "--verbose", callback=verbose, help="Show every task and note.", **flag
    )(command)
    return click.option(
        "-q", "--quiet", callback=quiet, help="Show no progress, notes or summary.", **flag
    )(command)


def is_quiet() -> bool:
    ctx = click.get_current_context(silent=True)
    return bool(ctx and ctx.meta.get("quiet"))


def say(kind: str, message: str, colour: str) -> None:
    """Print a message on stderr, after a coloured label such as `Error:`."""
    label = (
        f"{kind}:" if os.environ.get("NO_COLOR") else click.style(f"{kind}:", fg=colour, bold=True)
    )
    click.echo(f"{label} {without_secrets(message)}", err=True)


def echo_rows(rows: list[list[str]], indent: str = "") -> None:
    """Print a table, with each column as wide as its longest cell."""
    widths = [max(len(row[at]) for row in rows) for at in range(len(rows[0]))]
    for row in rows:
        click.echo((indent + "  ".join(map(str.ljust, row, widths))).rstrip())
