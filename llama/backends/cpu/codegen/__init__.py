"""Numba extensions in which the kernels are written: typed pointers, SIMD vectors and microkernels."""
