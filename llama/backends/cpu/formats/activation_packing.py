"""Rounds or quantizes one row of float32 activations into a tile of x, in the layout of `Microkernel`."""

import math

import numpy as np

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.integer_dot import (
    INT16_RUN_SIZE,
    MAX_INPUT_NORM,
    compute_zero_point_correction,
    store_int16_corrections,
)
from llama.backends.cpu.codegen.microkernel import (
    CORRECTIONS_OFFSET,
    GROUP_SIZE,
    INT8_CHUNK_WORDS,
    INT8_SUM_BIAS,
    SCALES_OFFSET,
    get_chunk_words,
)
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_bytes,
    cast_like,
    ceil_div,
    get_item_bytes,
    jit_function,
    jit_inline,
)
from llama.backends.cpu.codegen.simd import (
    LANES,
    Vec,
    absolute,
    compute_max_magnitude,
    fma,
    hadamard,
    load,
    load_first,
    maximum,
    reduce_max,
    reduce_sum,
    reduce_sum_by_pair_parity,
    splat,
    store,
    swap_neighbors,
)

Group = tuple[Vec, Vec, Vec, Vec]  # the values of 64 inputs
GROUP_VECTORS = GROUP_SIZE // LANES
_USES_INT16_ACCUMULATORS = HOST.uses_int16_accumulators
_SECOND_RUN_SCALE_OFFSET = LANES if _USES_INT16_ACCUMULATORS else 0  # otherwise the whole group has one scale


@jit_inline
def load_group(x: Pointer, num_valid: int) -> Group:
    """Load 64 elements, with zeros in place of those from index `num_valid` on."""
    if num_valid >= GROUP_SIZE:
        return load(x), load(x + LANES), load(x + 2 * LANES), load(x + 3 * LANES)
    return (
        load_first(x, num_valid),
        load_first(x + LANES, num_valid - LANES),
        load_first(x + 2 * LANES, num_valid - 2 * LANES),
        load_first(x + 3 * LANES, num_valid - 3 * LANES),
    )


@jit_inline
def store_group(out: Pointer, group: Group) -> None:
    for vector in range(GROUP_VECTORS):
        store(out + vector * LANES, group[vector])


@jit_inline
def apply_hadamard(group: Group) -> Group:
    """Apply the unnormalized 64-point Hadamard transform."""
    a, b, c, d = group
    first_sum = a + b
    first_difference = a - b
    second_sum = c + d
    second_difference = c - d
    return (
        hadamard(first_sum + second_sum),
        hadamard(first_difference + second_difference),
        hadamard(first_sum - second_sum),
        hadamard(first_difference - second_difference),
    )


@jit_function
def round_row(x_type: Pointer, x: Pointer, width: int, tile: Pointer, row: int) -> None:
    """Store `x` [width] in row `row` of `tile`, as the element type of `x_type`: float32 or bfloat16."""
    vectors_per_chunk = 4 // get_item_bytes(x_type)
    chunk_words = get_chunk_words(x_type)
    for start in range(0, width, GROUP_SIZE):
        group = load_group(x + start, width - start)
        first_chunk = tile + start // LANES // vectors_per_chunk * chunk_words
        for vector in range(GROUP_VECTORS):
            chunk_row = cast_like(x_type, first_chunk + vector // vectors_per_chunk * chunk_words + row * LANES)
            store(chunk_row + vector % vectors_per_chunk * LANES, group[vector])


@jit_inline
def _compute_run_range(first: Vec, second: Vec) -> float:
    """Return the magnitude that maps to 127. The multiplication saturates if two neighbors add up to more."""
    pair_sums = maximum(absolute(first + swap_neighbors(first)), absolute(second + swap_neighbors(second)))
    magnitudes = maximum(maximum(absolute(first), absolute(second)), pair_sums)
    squared_norms = reduce_sum_by_pair_parity(fma(first, first, second * second)) * splat((127 / MAX_INPUT_NORM) ** 2)
    return math.sqrt(reduce_max(maximum(magnitudes * magnitudes, squared_norms)) + np.float32(1e-30))


@jit_inline
def _fit_run_scale(exact: Pointer, quantized: Pointer) -> float:
    """Return the least-squares scale. An outlier is uniform after the rotation, so its whole run rounds one way."""
    first = load(quantized)
    second = load(quantized + LANES)
    dot_product = reduce_sum(fma(load(exact), first, load(exact + LANES) * second))
    return dot_product / max(reduce_sum(fma(first, first, second * second)), np.float32(1))


@jit_function
def quantize_row_int8(x: Pointer, width: int, rotated: Pointer, tile: Pointer, row: int) -> None:
    """Rotate `x` [width] into the buffer `rotated`, which may be `x`, and store it as int8 in row `row` of `tile`.

    It takes four loops, because a single one would be a long dependency chain that the CPU can't overlap.
    """
    num_groups = ceil_div(width, GROUP_SIZE)
    for index in range(num_groups):
        start = index * GROUP_SIZE
        store_group(rotated + start, apply_hadamard(load_group(x + start, width - start)))
    for index in range(num_groups):
        a, b, c, d = load_group(rotated + index * GROUP_SIZE, GROUP_SIZE)
        scales = tile + (index * INT8_CHUNK_WORDS + SCALES_OFFSET + row)
        if _USES_INT16_ACCUMULATORS:
            scales[0] = _compute_run_range(a, b) * np.float32(1 / 127)
            scales[LANES] = _compute_run_range(c, d) * np.float32(1 / 127)
        else:
            magnitudes = compute_max_magnitude(a, compute_max_magnitude(b, splat(1e-30)))
            magnitudes = compute_max_magnitude(c, compute_max_magnitude(d, magnitudes))
            scales[0] = reduce_max(magnitudes) * np.float32(1 / 127)
    for index in range(num_groups):
        chunk = tile + index * INT8_CHUNK_WORDS
        group = load_group(rotated + index * GROUP_SIZE, GROUP_SIZE)
        scales = chunk + (SCALES_OFFSET + row)
        factors = np.float32(1) / scales[0], np.float32(1) / scales[_SECOND_RUN_SCALE_OFFSET]
        for vector in range(GROUP_VECTORS):
            factor = splat(factors[vector * LANES // INT16_RUN_SIZE])
            store(as_bytes(chunk + row * LANES) + vector * LANES, group[vector] * factor)
    for index in range(num_groups):
        chunk = tile + index * INT8_CHUNK_WORDS
        quantized = as_bytes(chunk + row * LANES)
        if _USES_INT16_ACCUMULATORS:
            store_int16_corrections(quantized, chunk + (CORRECTIONS_OFFSET + row))
            for run in range(GROUP_SIZE // INT16_RUN_SIZE):
                exact = rotated + (index * GROUP_SIZE + run * INT16_RUN_SIZE)
                chunk[SCALES_OFFSET + row + run * LANES] = _fit_run_scale(exact, quantized + run * INT16_RUN_SIZE)
        else:
            bias = np.float32(INT8_SUM_BIAS + compute_zero_point_correction(quantized))
            chunk[CORRECTIONS_OFFSET + row] = -bias * chunk[SCALES_OFFSET + row]
