"""The numba kernels: cached, serial, and free of the GIL."""
