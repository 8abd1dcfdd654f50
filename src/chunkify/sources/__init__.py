"""From a file to a grid and slabs: one module a format, and the ways to move and combine them."""
