"""Input files wherever they are: on a disk, at a URL, or in a zip archive."""
