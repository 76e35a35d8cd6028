"""The log of commits, and each kind of write that adds to it."""
