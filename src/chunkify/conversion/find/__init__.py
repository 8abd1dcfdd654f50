"""Step one: which files make up each case. None is opened."""
