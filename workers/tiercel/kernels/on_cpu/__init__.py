"""Kernels in Numba. They compute in fp32, vectorised over the last dimension, on as many threads as torch."""
