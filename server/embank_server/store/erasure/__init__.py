"""Erasure: banning ids from tables for good, and removing their rows from the disk."""
