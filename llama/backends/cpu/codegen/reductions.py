"""Reductions over a float32 array of any length."""

import math

import numpy as np

from llama.backends.cpu.codegen.pointers import Pointer, jit_inline
from llama.backends.cpu.codegen.simd import LANES, absolute, fma, load_first, maximum, reduce_max, reduce_sum, splat


@jit_inline
def sum_squares(x: Pointer, count: int) -> float:
    sums = splat(0)
    for i in range(0, count, LANES):
        values = load_first(x + i, count - i)
        sums = fma(values, values, sums)
    return reduce_sum(sums)


@jit_inline
def compute_dot_product(x: Pointer, y: Pointer, count: int) -> float:
    sums = splat(0)
    for i in range(0, count, LANES):
        sums = fma(load_first(x + i, count - i), load_first(y + i, count - i), sums)
    return reduce_sum(sums)


@jit_inline
def compute_l2_norm(x: Pointer, count: int) -> float:
    """The result is never zero, so it can be a divisor."""
    return math.sqrt(sum_squares(x, count) + np.float32(1e-30))


@jit_inline
def find_max_magnitude(x: Pointer, count: int) -> float:
    """The result is never zero, so it can be a divisor."""
    magnitudes = splat(1e-30)
    for i in range(0, count, LANES):
        magnitudes = maximum(absolute(load_first(x + i, count - i)), magnitudes)
    return reduce_max(magnitudes)
