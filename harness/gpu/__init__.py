"""The GPU path without a GPU: Triton's interpreter, and stand-ins for the driver and runtime."""
