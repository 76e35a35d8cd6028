"""Moves and counts the bytes of gRPC calls. `seam.py` is all that the rest of the server sees."""
