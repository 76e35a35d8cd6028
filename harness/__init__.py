"""What the tests and the benchmarks share: real servers, raw clients, and meters."""
