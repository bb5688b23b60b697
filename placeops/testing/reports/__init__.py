"""A check's results, and the files that they are written to."""
