"""Dequantizes the 4-bit codes of a `PackedWeight` in registers."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.quantized_weights import INT4_GROUP_SIZE, ZERO_POINT

_GROUP_SIZE = constexpr(INT4_GROUP_SIZE)
_ZERO_POINT = constexpr(ZERO_POINT)


@triton.jit
def load_int4_tile(
    weight: tensor, scales: tensor, rows: tensor, start: tensor, WIDTH: constexpr, NUM_INPUTS: constexpr
) -> tensor:
    """Return float32 [len(rows), NUM_INPUTS], from input `start` on. `rows` is int64. Inputs past `WIDTH` are zero."""
    byte = start // 2 + tl.arange(0, NUM_INPUTS // 2)[None, :]
    packed = tl.load(weight + rows[:, None] * (WIDTH // 2) + byte, byte < WIDTH // 2, 0).to(tl.int32)
    # The codes go into the mantissa of 2²³, since the conversion unit is slower than the memory.
    biased = (tl.interleave(packed & 15, packed >> 4) | 0x4B000000).to(tl.float32, bitcast=True)
    codes = tl.reshape(biased - 8388608.0, rows.shape[0], NUM_INPUTS // _GROUP_SIZE, _GROUP_SIZE)
    group = start // _GROUP_SIZE + tl.arange(0, NUM_INPUTS // _GROUP_SIZE)[None, :, None]
    index = rows[:, None, None] * (WIDTH // _GROUP_SIZE) + group
    mask = group < WIDTH // _GROUP_SIZE
    if scales.dtype.element_ty == tl.float16:
        values = (codes - _ZERO_POINT) * tl.load(scales + index, mask, 0).to(tl.float32)
    else:
        values = codes * tl.load(scales + 2 * index, mask, 0) + tl.load(scales + 2 * index + 1, mask, 0)
    return tl.reshape(values, rows.shape[0], NUM_INPUTS)
