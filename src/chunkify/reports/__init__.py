"""Look at a store, check it, measure it and get data back out."""
