"""`python -m chunkify`."""

from chunkify.cli.main import main

main(prog_name="chunkify")
