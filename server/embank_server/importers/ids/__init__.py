"""Ids that are stored apart from their vectors: reading them, and spotting forgotten ones."""
