"""The CPU kernels on one thread, beside FBGEMM and torch. `make compare-kernels` runs them."""
