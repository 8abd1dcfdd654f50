"""Step three: run the tasks, and commit or repair the store."""
