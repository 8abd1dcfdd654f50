"""Read the headers of the files that were found, and sort them into each case's parts."""
