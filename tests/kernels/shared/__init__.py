"""The tests that hold every back end to the reference. They need only pytest and the kernels.

EMBANK_TEST_BACKEND picks one: `numba` (the default), `cuda`, or `interpreter`, which runs the
Triton kernels on CPU tensors and needs TRITON_INTERPRET=1 and `-p harness.gpu.interpreter`.
"""
