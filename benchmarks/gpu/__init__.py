"""The benchmarks of `make gpu-check`, and those of the GPU path that need no GPU."""
