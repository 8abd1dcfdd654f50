"""Find the files that make up each case, without reading their headers."""
