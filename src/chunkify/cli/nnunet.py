"""`chunkify nnunet`."""

import gc
import signal

import click

_PYTHONS_GC_THRESHOLD = 700


@click.command(
    "nnunet",
    short_help="Run nnUNetv2_train with chunkify's loaders.",
    # It has no short options, since click would find -h in -pretrained_weights.
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Train with nnU-Net. The ARGUMENTS are those of nnUNetv2_train, and -h lists them.

    Only the loaders change. The first run makes a store from the preprocessed files.

    \b
    Example:
      chunkify nnunet 137 3d_fullres 0
    """
    from chunkify.nnunet.launch import train

    # The process is nnU-Net's now: its garbage holds GPU memory, and it ends workers by SIGTERM.
    gc.set_threshold(_PYTHONS_GC_THRESHOLD)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    train(arguments)
