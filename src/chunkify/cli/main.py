"""The entry point: commands, and how errors and signals become messages and exit statuses."""

import atexit
import gc
import io
import signal
import sys
import warnings
from typing import Any

import click

from chunkify import __version__
from chunkify.cli import bench, convert, demo, export, info, nnunet, predict, preview, verify
from chunkify.cli.common import is_quiet, say, verbosity
from chunkify.errors import (
    ChunkifyError,
    ChunkifyWarning,
    UsageError,
    advice_for,
    suggestion,
    without_secrets,
)
from chunkify.spelling import with_flags

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(number: int, frame: object) -> None:
    raise _Terminated


def _show_warning(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, ChunkifyWarning) or not is_quiet():
        say("Warning", str(message), "yellow")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}. {suggestion(args[0], self.commands)}")
        return super().resolve_command(ctx, args)

    @with_flags()
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # Escape what the terminal cannot encode.
            sys.stdout.reconfigure(errors="backslashreplace")
        previous = signal.signal(signal.SIGTERM, _terminate)  # Clean up as after Ctrl-C.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", ChunkifyWarning)
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except ChunkifyError as error:
            say("Error", str(error), "red")
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except click.UsageError as error:  # Its message may quote a URL with secrets.
            raise click.UsageError(without_secrets(error.format_message()), error.ctx) from None
        except BrokenPipeError:  # click ends quietly, as after `| head`.
            raise
        except OSError as error:
            say("Error", f"{error}. {advice_for(error, 'Check the path and the disk.')}", "red")
            sys.exit(1)
        except MemoryError:
            say("Error", "Out of memory. Use fewer --workers, or a smaller size.", "red")
            sys.exit(1)
        except KeyboardInterrupt as stop:
            resumes = ctx.invoked_subcommand in ("convert", "predict")
            say(
                "Stopped",
                "Run the same command to go on." if resumes else "Not finished.",
                "yellow",
            )
            sys.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group(
    cls=_Commands,
    commands=[
        module.command
        for module in (convert, info, preview, verify, predict, export, nnunet, bench, demo)
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="chunkify", message="%(prog)s %(version)s")
@verbosity
def main() -> None:
    """Convert volumes, rasters and arrays into compressed Zarr laid out for training.

    \b
    Example:
      chunkify convert scans/ -o scans.zarr --patch 96
      chunkify info scans.zarr
    """


def program() -> None:
    """Run `main` as a process, with few garbage collections: most objects live until exit."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Or Python would search them all again before it exits.
    main(prog_name="chunkify")
