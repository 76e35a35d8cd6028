"""Moves and counts the bytes of gRPC calls. The rest of the server sees only `interface.py`."""
