"""The RPCs of the Embeddings service: decoding requests, running them and encoding replies."""
