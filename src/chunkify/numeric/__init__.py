"""Algorithms that know nothing of stores: random numbers by counter, digests, and finding rows."""
