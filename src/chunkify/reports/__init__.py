"""Look at a store, check it and measure it."""
