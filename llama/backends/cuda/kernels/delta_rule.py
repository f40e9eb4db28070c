"""The gated delta rule, which updates the cached state in place.

A token adds k · uᵀ to the decayed state, where u = β · (v − Sᵀ·k) is its correction. Within a chunk of tokens, the
corrections solve a triangular system whose matrix doesn't depend on the state (Yang et al., "Gated Delta Networks").
So a prefill inverts the matrices of all chunks in parallel, and then advances the state a chunk at a time.

`chunk_terms` is float32 [num_tokens, num_value_heads, NUM_CHUNK_TERMS], and has all that doesn't depend on the state: a
row of that inverse, a row of the decayed products of q and k, and the four factors of `_advance_by_chunk`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.cuda.kernels.common import (
    LOG2_E,
    apply_activation,
    launch_dependents,
    load_item,
    wait_for_dependencies,
)
from llama.backends.cuda.kernels.ssm import compute_pairwise_decay, load_state

_LOG2_CHUNK_TOKENS = constexpr(5)
CHUNK_TOKENS = constexpr(1 << _LOG2_CHUNK_TOKENS.value)
NUM_CHUNK_TERMS = constexpr(2 * CHUNK_TOKENS.value + 4)
_L2_NORM_EPS = constexpr(1e-6)


@dataclass(frozen=True, kw_only=True)
class DeltaRuleConstants:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    padded_key_dim: int
    value_dim: int
    query_scale: float
    qkv_stride: int
    a_stride: int
    b_stride: int
    precision: str  # of the matrix multiplications


@triton.jit
def _load_queries_and_keys(qkv: tensor, token: tensor, mask: tensor, head: tensor, RULE: constexpr) -> tl.tuple:
    """Return the float32 q and k [tokens, padded_key_dim] of the value head `head`, before their normalization."""
    dim = tl.arange(0, RULE.padded_key_dim)[None, :]
    key_head = head // (RULE.num_value_heads // RULE.num_key_heads)
    queries = qkv + token[:, None] * RULE.qkv_stride + key_head * RULE.key_dim + dim
    element_mask = mask[:, None] & (dim < RULE.key_dim)
    q = tl.load(queries, element_mask, 0).to(tl.float32)
    return q, tl.load(queries + RULE.num_key_heads * RULE.key_dim, element_mask, 0).to(tl.float32)


@triton.jit
def _compute_inverse_norms(x: tensor) -> tensor:
    return tl.rsqrt(tl.sum(x * x, 1) + _L2_NORM_EPS)


@triton.jit
def _load_gates(gate_inputs: tl.tuple, token: tensor, mask: tensor, head: tensor, RULE: constexpr) -> tl.tuple:
    """Return each token's base-2 log decay, which is zero outside `mask`, and its β."""
    a, b, A, dt_bias = gate_inputs
    dt = tl.load(a + token * RULE.a_stride + head, mask, 0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    log_decay = tl.where(mask, apply_activation(dt, "softplus") * (tl.load(A + head) * LOG2_E), 0)
    return log_decay, apply_activation(tl.load(b + token * RULE.b_stride + head, mask, 0).to(tl.float32), "sigmoid")


@triton.jit
def _locate_chunk_terms(chunk_terms: tensor, token: tensor, head: tensor, RULE: constexpr) -> tl.tuple:
    """Return pointers to the rows of the inverse, the rows of the products, and each token's first factor."""
    terms = chunk_terms + (token * RULE.num_value_heads + head) * NUM_CHUNK_TERMS
    inverse = terms[:, None] + tl.arange(0, CHUNK_TOKENS)[None, :]
    return inverse, inverse + CHUNK_TOKENS, terms + 2 * CHUNK_TOKENS


@triton.jit
def _invert_unit_triangular(lower: tensor) -> tensor:
    """Return the inverse of I + L, where L is the part of `lower` below the diagonal.

    Each level merges pairs of inverted diagonal blocks. A power series in L would lose all precision for similar keys.
    """
    row = tl.arange(0, CHUNK_TOKENS)[:, None]
    column = tl.arange(0, CHUNK_TOKENS)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row > column) & (row ^ column == 1), -lower, 0.0))
    for level in tl.static_range(1, _LOG2_CHUNK_TOKENS):
        off_diagonal_blocks = tl.where((row > column) & ((row ^ column) >> level == 1), lower, 0.0)
        product = tl.dot(inverse, off_diagonal_blocks, input_precision="tf32x3")
        inverse -= tl.dot(product, inverse, input_precision="tf32x3")
    return inverse


@triton.jit
def delta_rule_chunks_kernel(
    chunk_terms: tensor,
    qkv: tensor,
    a: tensor,
    b: tensor,
    A: tensor,
    dt_bias: tensor,
    worklist: tensor,
    RULE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program computes the terms of one value head for one chunk."""
    launch_dependents(USE_PDL)
    head = tl.program_id(0)
    wait_for_dependencies(USE_PDL)
    for index in range(tl.program_id(1), tl.load(worklist), tl.num_programs(1)):
        first_token, num_tokens, _first_position, _block_table, chunk_index, _num_chunks = load_item(worklist, index)
        offset = chunk_index * CHUNK_TOKENS + tl.arange(0, CHUNK_TOKENS)
        mask = offset < num_tokens
        q, k = _load_queries_and_keys(qkv, first_token + offset, mask, head, RULE)
        log_decay, beta = _load_gates((a, b, A, dt_bias), first_token + offset, mask, head, RULE)
        q_scale = _compute_inverse_norms(q) * RULE.query_scale
        k_scale = _compute_inverse_norms(k)
        cumulative = tl.cumsum(log_decay, 0)
        total = tl.min(cumulative)
        decay = compute_pairwise_decay(cumulative) * k_scale[None, :]
        overlaps = tl.dot(k, tl.trans(k), input_precision=RULE.precision) * decay * (beta * k_scale)[:, None]
        products = tl.dot(q, tl.trans(k), input_precision=RULE.precision) * decay * q_scale[:, None]
        inverse_rows, product_rows, factors = _locate_chunk_terms(chunk_terms, first_token + offset, head, RULE)
        tl.store(product_rows, products, mask[:, None])
        tl.store(factors, q_scale * tl.exp2(cumulative), mask)
        tl.store(factors + 1, k_scale * tl.exp2(cumulative), mask)
        tl.store(factors + 2, k_scale * tl.exp2(total - cumulative), mask)
        tl.store(factors + 3, tl.exp2(total), mask)
        tl.store(inverse_rows, _invert_unit_triangular(overlaps) * beta[None, :], mask[:, None])


@triton.jit
def _advance_by_token(h: tensor, q: tensor, k: tensor, v: tensor, gates: tl.tuple, RULE: constexpr) -> tl.tuple:
    """Return the output [1, channels] and the next state."""
    log_decay, beta = gates
    q = tl.trans(q * (_compute_inverse_norms(q) * RULE.query_scale)[:, None])
    k = tl.trans(k * _compute_inverse_norms(k)[:, None])
    h *= tl.exp2(log_decay)[:, None]
    h += k * (beta[:, None] * (v - tl.sum(h * k, 0, keep_dims=True)))
    return tl.sum(h * q, 0, keep_dims=True), h


@triton.jit
def _advance_by_chunk(
    h: tensor, q: tensor, k: tensor, v: tensor, terms: tl.tuple, mask: tensor, RULE: constexpr
) -> tl.tuple:
    """Return the outputs [CHUNK_TOKENS, channels] and the state after them. `terms` is from `_locate_chunk_terms`."""
    inverse_rows, product_rows, factors = terms
    q_factor = tl.load(factors, mask, 0)[:, None]  # the normalization, and the decay from the chunk's start
    k_factor = tl.load(factors + 1, mask, 0)[:, None]
    update_factor = tl.load(factors + 2, mask, 0)[:, None]  # k's normalization, and the decay to the chunk's end
    chunk_decay = tl.max(tl.load(factors + 3, mask, 0))
    errors = v - k_factor * tl.dot(k, h, input_precision=RULE.precision)
    corrections = tl.dot(tl.load(inverse_rows, mask[:, None], 0), errors, input_precision=RULE.precision)
    y = q_factor * tl.dot(q, h, input_precision=RULE.precision)
    y = tl.dot(tl.load(product_rows, mask[:, None], 0), corrections, y, input_precision=RULE.precision)
    return y, tl.dot(tl.trans(k), update_factor * corrections, chunk_decay * h, input_precision=RULE.precision)


@triton.jit(do_not_specialize=["first_slot"])
def delta_rule_kernel(
    out: tensor,
    chunk_terms: tensor,
    qkv: tensor,
    a: tensor,
    b: tensor,
    A: tensor,
    dt_bias: tensor,
    worklist: tensor,
    first_slot: tensor,
    STATE: constexpr,
    RULE: constexpr,
    TILE_CHANNELS: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program keeps some columns of one head's state in float32 registers. For decode, `chunk_terms` is None."""
    launch_dependents(USE_PDL)
    tile_tokens: constexpr = 1 if chunk_terms is None else CHUNK_TOKENS
    tiles_per_head: constexpr = (RULE.value_dim + TILE_CHANNELS - 1) // TILE_CHANNELS
    head = tl.program_id(0) // tiles_per_head
    head_channel = tl.program_id(0) % tiles_per_head * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    channel = head * RULE.value_dim + head_channel
    values = qkv + 2 * RULE.num_key_heads * RULE.key_dim + channel
    for index in range(tl.program_id(1), tl.load(worklist), tl.num_programs(1)):
        first_token, num_tokens, _first_position, _block_table, _part_index, _num_parts = load_item(worklist, index)
        state, state_mask, h = load_state(worklist, index, first_slot, head, head_channel, RULE.value_dim, STATE)
        wait_for_dependencies(USE_PDL)
        for start in range(0, num_tokens, tile_tokens):
            offset = start + tl.arange(0, tile_tokens)
            token = first_token + offset
            token_mask = offset < num_tokens
            mask = token_mask[:, None] & (head_channel < RULE.value_dim)
            v = tl.load(values + token[:, None] * RULE.qkv_stride, mask, 0).to(tl.float32)
            q, k = _load_queries_and_keys(qkv, token, token_mask, head, RULE)
            if chunk_terms is None:
                y, h = _advance_by_token(
                    h, q, k, v, _load_gates((a, b, A, dt_bias), token, token_mask, head, RULE), RULE
                )
            else:
                y, h = _advance_by_chunk(
                    h, q, k, v, _locate_chunk_terms(chunk_terms, token, head, RULE), token_mask, RULE
                )
            tl.store(out + token[:, None] * STATE.num_channels + channel, y, mask)
        tl.debug_barrier()  # every thread has read the old state
        tl.store(state, h, state_mask)
    wait_for_dependencies(USE_PDL)
