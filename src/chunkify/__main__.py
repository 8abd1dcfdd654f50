"""`python -m chunkify`."""

from chunkify.cli.main import program

if __name__ == "__main__":  # A spawned process imports this module again.
    program()
