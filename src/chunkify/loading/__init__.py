"""From windows to batches: normalising, threads, epochs and ranks."""
