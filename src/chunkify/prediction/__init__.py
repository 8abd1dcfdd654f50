"""From a model's outputs to a store: stitching, heads and tasks. It knows no torch."""
