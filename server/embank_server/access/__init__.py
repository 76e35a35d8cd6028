"""Named callers, and the tables that each may read and write."""
