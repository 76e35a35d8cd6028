"""A batch of lookups, from the bytes of their messages to those of their replies: see `step.py`."""
