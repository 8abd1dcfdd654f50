"""From windows to filled arrays, and the check of every byte."""
