"""What the kernels are built from: the Numba decorators and the vector instructions."""
