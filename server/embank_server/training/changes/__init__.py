"""Two ways to learn which rows of a shard have changed: scanning them, and watching lookups."""
