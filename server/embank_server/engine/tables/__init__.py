"""Tables in memory, at each version that requests may read."""
