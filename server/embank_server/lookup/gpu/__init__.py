"""A batch on a GPU: one copy in, a few kernels, one copy out. Only a GPU server imports this."""
