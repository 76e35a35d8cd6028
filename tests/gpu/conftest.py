from harness.gpu.target import BACKEND

# The interpreter has to be set up before Triton is imported, so it gets a process of its own.
collect_ignore = [] if BACKEND in ("interpreter", "cuda") else ["on_device"]
