"""Boxes of voxels, grids in the world, and coordinate reference systems."""
