"""The benchmark. `scripts/benchmark` runs it, and docs/performance.md gives its method."""
