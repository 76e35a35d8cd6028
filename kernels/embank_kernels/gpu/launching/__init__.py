"""How kernels are declared, compiled and handed to the driver."""
