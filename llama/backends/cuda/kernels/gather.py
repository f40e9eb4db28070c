"""Kernels that gather rows, check them for non-finite values, and copy pages."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.batch import SAMPLING_PARAMS_DTYPE, SAMPLING_PARAMS_WORDS
from llama.backends.cuda.batch_metadata import HeaderField
from llama.backends.cuda.kernels.common import (
    INFINITY,
    get_field_offset,
    launch_dependents,
    load_int64,
    wait_for_dependencies,
)
from llama.backends.cuda.kernels.int4 import load_int4_tile

_NUM_TOKENS = constexpr(HeaderField.NUM_TOKENS.value)
_NUM_LOGIT_ROWS = constexpr(HeaderField.NUM_LOGIT_ROWS.value)
_NON_FINITE_FLAGS = constexpr(HeaderField.NON_FINITE_FLAGS.value)
_PARAMS_WORDS = constexpr(SAMPLING_PARAMS_WORDS)
_TOKEN_INDEX = get_field_offset(SAMPLING_PARAMS_DTYPE, "token_index")


@triton.jit
def embedding_kernel(
    out: tensor,
    header: tensor,
    token_ids: tensor,
    positions: tensor,
    sampled_token_ids: tensor,
    weight: tensor,
    weight_scales: tensor,
    mask_bias: tensor,
    position_weight: tensor,
    SCALE: constexpr,
    WIDTH: constexpr,
    TILE_SIZE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Padding rows become token 0. A token with a nonzero `mask_bias` [vocab_size] gets a row of NaN."""
    launch_dependents(USE_PDL)
    row = tl.program_id(0)
    column = tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    is_in_batch = row < load_int64(header, _NUM_TOKENS)
    token_id = tl.where(is_in_batch, tl.load(token_ids + row), 0)
    wait_for_dependencies(USE_PDL)
    token_id = tl.load(sampled_token_ids + ~token_id, token_id < 0, token_id).to(tl.int64)
    if weight.dtype.element_ty == tl.uint8:
        start = tl.program_id(1) * TILE_SIZE
        tile = load_int4_tile(weight, weight_scales, token_id + tl.arange(0, 1), start, WIDTH, TILE_SIZE)
        x = tl.reshape(tile, TILE_SIZE) * SCALE
    else:
        x = tl.load(weight + token_id * WIDTH + column, column < WIDTH).to(tl.float32) * SCALE
        if weight_scales is not None:
            x *= tl.load(weight_scales + token_id)
    if mask_bias is not None:
        x += tl.where(tl.load(mask_bias + token_id) == 0, 0.0, float("nan"))
    if position_weight is not None:
        position = tl.load(positions + row, is_in_batch, 0).to(tl.int64)
        x += tl.load(position_weight + position * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, x, column < WIDTH)


@triton.jit
def gather_logit_rows_kernel(
    out: tensor,
    x: tensor,
    header: tensor,
    sampling_params: tensor,
    WIDTH: constexpr,
    X_STRIDE: constexpr,
    TILE_SIZE: constexpr,
    USE_PDL: constexpr,
) -> None:
    launch_dependents(USE_PDL)
    row = tl.program_id(0)
    column = tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    token = tl.load(sampling_params + row * _PARAMS_WORDS + _TOKEN_INDEX, row < load_int64(header, _NUM_LOGIT_ROWS), 0)
    wait_for_dependencies(USE_PDL)
    tl.store(out + row * WIDTH + column, tl.load(x + token * X_STRIDE + column, column < WIDTH), column < WIDTH)


@triton.jit
def flag_non_finite_kernel(
    x: tensor,
    header: tensor,
    sampling_params: tensor,
    WIDTH: constexpr,
    X_STRIDE: constexpr,
    TILE_SIZE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Set the host's flag of each token whose row of `x` has a NaN or an infinity. Padding rows are ignored.

    x: [num_logit_rows, WIDTH], or [num_tokens, WIDTH] if `sampling_params` is None.
    """
    launch_dependents(USE_PDL)
    row = tl.program_id(0)
    column = tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    if sampling_params is None:
        is_in_batch = row < load_int64(header, _NUM_TOKENS)
        token = row
    else:
        is_in_batch = row < load_int64(header, _NUM_LOGIT_ROWS)
        token = tl.load(sampling_params + row * _PARAMS_WORDS + _TOKEN_INDEX, is_in_batch, 0)
    flags = load_int64(header, _NON_FINITE_FLAGS).to(tl.pointer_type(tl.int32))
    wait_for_dependencies(USE_PDL)
    values = tl.load(x + row * X_STRIDE + column, tl.where(is_in_batch, column < WIDTH, False), 0).to(tl.float32)
    is_finite = tl.abs(values) < INFINITY  # false for NaN
    tl.store(flags + token, 1, tl.min(is_finite.to(tl.int32)) == 0)


@triton.jit(do_not_specialize=["first_word"])
def copy_pages_kernel(
    cache: tensor, metadata: tensor, first_word: tensor, PAGE_WORDS: constexpr, TILE_SIZE: constexpr, USE_PDL: constexpr
) -> None:
    """From `first_word` on, `metadata` has pairs of a source page and a destination page."""
    wait_for_dependencies(USE_PDL)
    tiles_per_page: constexpr = (PAGE_WORDS + TILE_SIZE - 1) // TILE_SIZE
    pair = metadata + first_word + tl.program_id(0) // tiles_per_page * 2
    offset = tl.program_id(0) % tiles_per_page * TILE_SIZE + tl.arange(0, TILE_SIZE)
    source = tl.load(pair).to(tl.int64)
    destination = tl.load(pair + 1).to(tl.int64)
    words = tl.load(cache + source * PAGE_WORDS + offset, offset < PAGE_WORDS)
    tl.store(cache + destination * PAGE_WORDS + offset, words, offset < PAGE_WORDS)
