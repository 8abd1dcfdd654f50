"""Algorithms on arrays that know nothing of stores: random numbers by counter, and finding rows."""
