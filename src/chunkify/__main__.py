"""`python -m chunkify`."""

from chunkify.cli.main import program

program()
