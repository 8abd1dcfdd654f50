"""Which windows: arithmetic on shapes and indexes."""
