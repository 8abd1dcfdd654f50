"""Compiling and its cache, raw memory, and the C functions that compiled code calls."""
