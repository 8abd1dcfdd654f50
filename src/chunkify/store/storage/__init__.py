"""Where the files are: a folder or a URL, and the lock on it."""
