"""One module a file format. `sources.readers` lists them."""
