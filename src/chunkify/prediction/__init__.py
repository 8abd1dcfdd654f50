"""Turn a model's outputs into a store: stitching, heads and tasks. It imports no torch."""
