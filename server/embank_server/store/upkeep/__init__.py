"""Looking after a store: compaction, pruning, checks, repairs and copies."""
