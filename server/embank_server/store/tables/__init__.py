"""A table's rows, from a caller's arrays to the files that servers map."""
