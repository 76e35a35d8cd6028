"""Deleting the ids that nobody has written for some time."""
