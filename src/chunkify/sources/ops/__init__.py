"""Sources made from sources: placed, resampled, stacked, or read as labels."""
