"""The scales of 4-bit weights, and the quantization of a row of inputs to int8."""

import numpy as np
import torch
from torch import Tensor

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.microkernel import CORRECTIONS_OFFSET, GROUP_SIZE, INT8_CHUNK_WORDS, SCALES_OFFSET
from llama.backends.cpu.codegen.pointers import Pointer, as_bytes, as_ints, ceil_div, jit_function
from llama.backends.cpu.codegen.simd import LANES, compute_max_magnitude, fma, reduce_max, reduce_sum, splat, store
from llama.backends.cpu.formats.activation_packing import load_group
from llama.backends.cpu.formats.int4.codegen import RUNS_PER_GROUP
from llama.backends.quantized_weights import INT4_GROUP_SIZE, ZERO_POINT

ROUNDING_BIAS = 1.5 * 2**23  # adding it rounds a float32 to an integer
#: Of a lane's two int16 accumulators, only the first starts from the correction. Neither can then overflow.
_CORRECTION_MASK = 0xFFFF if HOST.uses_int16_accumulators else -1


def split_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Factor `scales` [..., n] into float16 [..., n] and a power of two [..., 1], which extends float16's range."""
    _, exponents = scales.abs().amax(-1, keepdim=True).frexp()
    output_scales = torch.exp2((exponents - 15).clamp_min(-126).float())
    return (scales / output_scales).half(), output_scales


@jit_function
def quantize_inputs(x: Pointer, width: int, tile: Pointer, row: int, has_offsets: bool) -> None:
    """Store `x` [width] as int8 in row `row` of `tile`, with each run's scale and correction for `Int4Microkernel`.

    It takes two loops, because a single one would be a long dependency chain that the CPU can't overlap.
    """
    num_groups = ceil_div(width, GROUP_SIZE)
    for index in range(num_groups):
        group = load_group(x + index * GROUP_SIZE, width - index * GROUP_SIZE)
        for run in range(RUNS_PER_GROUP):
            magnitudes = compute_max_magnitude(group[2 * run], compute_max_magnitude(group[2 * run + 1], splat(1e-30)))
            scale = reduce_max(magnitudes) * np.float32(1 / 127)
            tile[index * INT8_CHUNK_WORDS + run * LANES + SCALES_OFFSET + row] = scale
    bias = splat(ROUNDING_BIAS)
    for index in range(num_groups):
        chunk = tile + index * INT8_CHUNK_WORDS
        group = load_group(x + index * GROUP_SIZE, width - index * GROUP_SIZE)
        for run in range(RUNS_PER_GROUP):
            fields = chunk + (run * LANES + row)
            scale = fields[SCALES_OFFSET]
            factor = splat(np.float32(1) / scale)
            first = fma(group[2 * run], factor, bias) - bias
            second = fma(group[2 * run + 1], factor, bias) - bias
            quantized = as_bytes(chunk + row * LANES) + run * INT4_GROUP_SIZE
            store(quantized, first)
            store(quantized + LANES, second)
            total = reduce_sum(first + second)
            fields[SCALES_OFFSET] = scale + total * np.float32(0)  # NaN if any input is not finite
            if has_offsets:
                fields[CORRECTIONS_OFFSET] = total * scale
            else:
                as_ints(fields)[CORRECTIONS_OFFSET] = -ZERO_POINT * np.int32(total) & _CORRECTION_MASK
