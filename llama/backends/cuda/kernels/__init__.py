"""Triton kernels. Uppercase parameters are compile-time constants, and some of them are frozen dataclasses."""
