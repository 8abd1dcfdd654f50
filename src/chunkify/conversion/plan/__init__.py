"""Step two: read the headers, settle the grids, and cut the work into tasks."""
