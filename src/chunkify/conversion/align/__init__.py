"""Bring the parts of each case to one grid, as the fields that will be stored."""
