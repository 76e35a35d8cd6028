"""Ids that are kept apart from their vectors: those that were given, and those that were not."""
