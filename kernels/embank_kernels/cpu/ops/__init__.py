"""The kernels and their launchers. They reach the codes of a row only through its codec."""
