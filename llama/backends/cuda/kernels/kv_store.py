"""Applies the rotary embedding, and stores and loads cached keys and values.

One layer's unit of a block has the keys [num_kv_heads][block_size][head_dim], and then the values, with `value_dim`.
In a format with scales it ends with the float32 scales, [keys, values][num_kv_heads][block_size]. A byte of a 4-bit
vector has an even element in its low half, and the next element in its high half.

A `cache` parameter is the tuple (unit, block_table, kv_head) for one sequence, layer and KV head. `unit` points to the
layer's unit in page 0, and `block_table` is indexed by position // block_size: see `skip_expired_blocks`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.cuda.kernels.common import (
    INFINITY,
    compute_inverse_rms,
    launch_dependents,
    load_cache_pointer,
    load_item,
    load_num_expired,
    wait_for_dependencies,
)
from llama.backends.op_specs import INT4_PEAKS

_INT4_PEAKS = constexpr(INT4_PEAKS)
_NUM_INT4_PEAKS = constexpr(len(INT4_PEAKS))


@dataclass(frozen=True, kw_only=True)
class AttentionConstants:
    num_heads: int
    num_kv_heads: int
    group_size: int  # the query heads that one program processes, which share a KV head
    groups_per_kv_head: int
    head_dim: int  # of a query and a key
    padded_head_dim: int
    value_dim: int
    padded_value_dim: int
    is_latent: bool  # a score also has the product of a latent query and the value
    q_stride: int
    q_head_stride: int
    kv_stride: int
    scale: float
    norm_eps: float
    num_sinks: int
    block_size: int
    pages_per_block: int
    page_size: int  # in elements of `storage_dtype`
    unit_size: int  # in elements of `storage_dtype`
    storage_dtype: tl.dtype
    max_stored_value: float
    has_scales: bool
    key_packing: int  # see `KVFormat`
    value_packing: int
    num_key_ranges: int  # of `KVTransform.key_means`
    key_range_shift: int
    sink_head_offset: int  # in `q`, from a query head to the one for the sinks, if those are already rotated
    operand_dtype: tl.dtype  # of the matrix multiplications


@triton.jit
def rotary_table_kernel(
    out: tensor,
    positions: tensor,
    first_visible: tensor,
    cycles_per_position: tensor,
    NUM_SINKS: constexpr,
    ROPE_SCALE: constexpr,
    HEAD_DIM: constexpr,
    PADDED_HEAD_DIM: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Write [num_tokens][for the other keys, for the sinks][cosines, signed sines][head_dim], which layers share."""
    launch_dependents(USE_PDL)
    token = tl.program_id(0)
    for_sinks = tl.arange(0, 2)[:, None]
    dim = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    position = tl.load(positions + token)
    position = tl.where(for_sinks == 1, position - tl.load(first_visible + token) + NUM_SINKS, position)
    cycles = position.to(tl.float64) * tl.load(cycles_per_position + dim % (HEAD_DIM // 2))
    angle = (cycles - tl.floor(cycles + 0.5)).to(tl.float32) * 6.283185307179586
    wait_for_dependencies(USE_PDL)
    cosines = out + (token * 2 + for_sinks) * 2 * HEAD_DIM + dim
    tl.store(cosines, tl.cos(angle) * ROPE_SCALE, dim < HEAD_DIM)
    tl.store(cosines + HEAD_DIM, tl.sin(angle) * tl.where(dim < HEAD_DIM // 2, -ROPE_SCALE, ROPE_SCALE), dim < HEAD_DIM)


@triton.jit
def _load_vectors(
    vector: tensor,
    token: tensor,
    norm: tensor,
    rotary_table: tensor,
    FOR_SINKS: constexpr,
    IS_VALUE: constexpr,
    ATTN: constexpr,
) -> tensor:
    """Load a column of pointers to vectors, and apply `norm` and `rotary_table` unless they are None."""
    size: constexpr = ATTN.value_dim if IS_VALUE else ATTN.head_dim
    dim = tl.arange(0, ATTN.padded_value_dim if IS_VALUE else ATTN.padded_head_dim)[None, :]
    mask = dim < size
    paired_dim = (dim + size // 2) % size
    x = tl.load(vector + dim, mask, 0).to(tl.float32)
    if rotary_table is not None:
        paired = tl.load(vector + paired_dim, mask, 0).to(tl.float32)
        cosines = rotary_table + (token * 2 + FOR_SINKS) * 2 * ATTN.head_dim + dim
        cos = tl.load(cosines, mask, 0)
        sin = tl.load(cosines + ATTN.head_dim, mask, 0)
    if norm is not None:
        inverse_rms = compute_inverse_rms(tl.sum(x * x, 1, keep_dims=True) / size, ATTN.norm_eps, False)
        x *= inverse_rms * tl.load(norm + dim, mask, 0).to(tl.float32)
        if rotary_table is not None:
            paired *= inverse_rms * tl.load(norm + paired_dim, mask, 0).to(tl.float32)
    if rotary_table is not None:
        # With a plain sum, Triton converts each of the four operands to the tensor-core layout, one load at a time.
        x = tl.sum(tl.join(x * cos, paired * sin), 2)
    return x


@triton.jit
def load_queries(
    q: tensor, token: tensor, head: tensor, norm: tensor, rotary_table: tensor, FOR_SINKS: constexpr, ATTN: constexpr
) -> tensor:
    """Return normalized and rotated queries in `ATTN.operand_dtype`. `token` is a column, and `head` broadcasts."""
    vector = q + (token * ATTN.q_stride + (head + FOR_SINKS * ATTN.sink_head_offset) * ATTN.q_head_stride)
    return _load_vectors(vector, token, norm, rotary_table, FOR_SINKS, False, ATTN).to(ATTN.operand_dtype)


@triton.jit
def load_new_kv(
    k: tensor,
    v: tensor,
    token: tensor,
    kv_head: tensor,
    k_norm: tensor,
    v_norm: tensor,
    rotary_table: tensor,
    ATTN: constexpr,
) -> tl.tuple:
    """Return the float32 keys and values that the tokens in the column `token` will store."""
    key = k + (token * ATTN.kv_stride + kv_head * ATTN.head_dim)
    value = v + (token * ATTN.kv_stride + kv_head * ATTN.value_dim)
    keys = _load_vectors(key, token, k_norm, rotary_table, 0, False, ATTN)
    return keys, _load_vectors(value, token, v_norm, None, 0, True, ATTN)


@triton.jit
def skip_expired_blocks(cache: tl.tuple, num_expired: tensor, ATTN: constexpr) -> tl.tuple:
    """Given the `cache` for the sinks, return the one for the positions from `first_visible` on.

    If any block has expired, all those positions are after the expired blocks, so one offset applies to them all.
    """
    unit, block_table, kv_head = cache
    return unit, block_table - num_expired * ATTN.pages_per_block, kv_head


@triton.jit
def locate_kv(cache: tl.tuple, positions: tensor, mask: tensor, ATTN: constexpr) -> tl.tuple:
    """Return pointers to the (keys, values, key_scales, value_scales) at `positions`, which are valid under `mask`."""
    unit, block_table, kv_head = cache
    # The compiler can't prove that positions are non-negative, and signed division takes more instructions.
    block_index = (positions.to(tl.uint32) // ATTN.block_size).to(tl.int32)
    block_offset = (positions.to(tl.uint32) % ATTN.block_size).to(tl.int32)
    pages = tl.load(block_table + block_index * ATTN.pages_per_block, mask, 0)
    units = unit + pages.to(tl.int64) * ATTN.page_size
    vector_index = kv_head * ATTN.block_size + block_offset
    num_keys: constexpr = ATTN.num_kv_heads * ATTN.block_size
    key_size: constexpr = ATTN.head_dim // ATTN.key_packing
    value_size: constexpr = ATTN.value_dim // ATTN.value_packing
    keys = (units + vector_index * key_size)[:, None] + tl.arange(0, ATTN.padded_head_dim // ATTN.key_packing)[None, :]
    values = keys  # so that one set of addresses serves both where they have one size
    if value_size != key_size:
        value_indices = tl.arange(0, ATTN.padded_value_dim // ATTN.value_packing)
        values = (units + vector_index * value_size)[:, None] + value_indices[None, :]
    scales = (units + num_keys * (key_size + value_size)).to(tl.pointer_type(tl.float32)) + vector_index
    return keys, values + num_keys * key_size, scales, scales + num_keys


@triton.jit
def _quantize_int4(x: tensor) -> tl.tuple:
    """Return float32 codes and their scale, by the rule that `INT4_PEAKS` describes. `x` is within [−1, 1]."""
    best_codes = tl.zeros_like(x)
    best_scale = tl.zeros([x.shape[0], 1], tl.float32)
    best_fit = best_scale
    for index in tl.static_range(_NUM_INT4_PEAKS):
        codes = tl.minimum(tl.maximum(tl.floor(x * _INT4_PEAKS[index] + 0.5), -8.0), 7.0)
        product = tl.sum(codes * x, 1, keep_dims=True)
        scale = product / tl.maximum(tl.sum(codes * codes, 1, keep_dims=True), 1.0)
        is_better = product * scale > best_fit
        best_codes = tl.where(is_better, codes, best_codes)
        best_scale = tl.where(is_better, scale, best_scale)
        best_fit = tl.where(is_better, product * scale, best_fit)
    return best_codes, best_scale


@triton.jit
def _store_vectors(
    x: tensor, vectors: tensor, scales: tensor, mask: tensor, SIZE: constexpr, PACKING: constexpr, ATTN: constexpr
) -> tensor:
    """Store the keys or values `x`, and return them in float32 with the rounding of the cache.

    An element that is non-finite or overflows `ATTN.storage_dtype` is stored as NaN (or with a NaN scale), so that it
    reaches the hidden state. `tl.max` discards NaN, and 0 · magnitude is NaN for an infinite magnitude.
    """
    scale = 1.0
    if ATTN.has_scales:
        magnitude = tl.max(tl.where(x == x, tl.abs(x), INFINITY), 1, keep_dims=True)
        if PACKING == 2:
            x, scale = _quantize_int4(x / tl.maximum(magnitude, 1e-30))
            scale = scale * magnitude + 0 * magnitude
        else:
            scale = tl.maximum(magnitude, 1e-30) / ATTN.max_stored_value + 0 * magnitude
            x = tl.floor(x / scale + 0.5)
        tl.store(scales[:, None], scale, mask[:, None])
    stored = tl.where(tl.abs(x) <= ATTN.max_stored_value, x, float("nan")).to(ATTN.storage_dtype)
    packed = stored
    if PACKING == 2:
        even, odd = tl.split(tl.reshape(stored, [x.shape[0], x.shape[1] // 2, 2]))
        packed = (even & 15) | (odd << 4)
    tl.store(vectors, packed, mask[:, None] & (tl.arange(0, vectors.shape[1]) < SIZE // PACKING)[None, :])
    return stored.to(tl.float32) * scale


@triton.jit
def load_key_means(key_means: tensor, kv_head: tensor, positions: tensor, ATTN: constexpr) -> tensor:
    """Return float32 rows of `KVTransform.key_means`. `positions` is a column or a scalar."""
    index = kv_head * ATTN.num_key_ranges + tl.minimum(positions >> ATTN.key_range_shift, ATTN.num_key_ranges - 1)
    dim = tl.arange(0, ATTN.padded_head_dim)[None, :]
    return tl.load(key_means + index * ATTN.head_dim + dim, dim < ATTN.head_dim, 0).to(tl.float32)


@triton.jit
def store_kv(kv: tl.tuple, pointers: tl.tuple, mask: tensor, ATTN: constexpr) -> tl.tuple:
    """Store the result of `load_new_kv` at that of `locate_kv`, and return it with the rounding of the cache."""
    k, v = kv
    keys, values, key_scales, value_scales = pointers
    k = _store_vectors(k, keys, key_scales, mask, ATTN.head_dim, ATTN.key_packing, ATTN)
    return k, _store_vectors(v, values, value_scales, mask, ATTN.value_dim, ATTN.value_packing, ATTN)


@triton.jit
def _load_stored_vectors(vectors: tensor, mask: tensor, SIZE: constexpr, PACKING: constexpr) -> tensor:
    """Return one element of the storage dtype for each element of the vectors."""
    x = tl.load(vectors, mask[:, None] & (tl.arange(0, vectors.shape[1]) < SIZE // PACKING)[None, :], 0)
    if PACKING == 2:
        x = tl.interleave((x << 4) >> 4, x >> 4)
    return x


@triton.jit
def load_kv(cache: tl.tuple, key_means: tensor, positions: tensor, mask: tensor, ATTN: constexpr) -> tl.tuple:
    """Return (k, v, k_scale, v_scale). Positions outside `mask` are never read, since they may be freed or NaN.

    Unless `key_means` is None, `positions` must lie in one of its ranges, and k has its scale and its mean applied.
    """
    keys, values, key_scales, value_scales = locate_kv(cache, positions, mask, ATTN)
    k = _load_stored_vectors(keys, mask, ATTN.head_dim, ATTN.key_packing)
    v = _load_stored_vectors(values, mask, ATTN.value_dim, ATTN.value_packing)
    if key_means is not None:
        mean = load_key_means(key_means, cache[2], tl.min(positions), ATTN)
        k = (k.to(tl.float32) * tl.load(key_scales, mask, 0)[:, None] + mean).to(ATTN.operand_dtype)
        return k, v, tl.full(positions.shape, 1, tl.float32), tl.load(value_scales, mask, 0)
    elif ATTN.has_scales:
        return k, v, tl.load(key_scales, mask, 0), tl.load(value_scales, mask, 0)
    else:
        return k, v, 1.0, 1.0


@triton.jit(do_not_specialize=["layer_page", "layer_slot"])
def prefill_store_kernel(
    queries: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    rotary_table: tensor,
    q_norm: tensor,
    k_norm: tensor,
    v_norm: tensor,
    key_means: tensor,
    worklist: tensor,
    layer_page: tensor,
    layer_slot: tensor,
    ATTN: constexpr,
    TILE_TOKENS: constexpr,
    PADDED_TILE_TOKENS: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Write the rotated queries of prefills, and store their keys and values unless `k` is None.

    queries: [num_tokens][for the other keys, for the sinks][num_heads][head_dim].
    """
    launch_dependents(USE_PDL)
    head = tl.program_id(0)
    dim = tl.arange(0, ATTN.padded_head_dim)[None, :]
    unit = load_cache_pointer(worklist, ATTN.storage_dtype) + layer_slot * ATTN.unit_size
    wait_for_dependencies(USE_PDL)
    for index in range(tl.program_id(1), tl.load(worklist), tl.num_programs(1)):
        first_token, num_tokens, first_position, block_table, tile_index, _num_tiles = load_item(worklist, index)
        num_expired = load_num_expired(worklist, index)
        offset = tile_index * TILE_TOKENS + tl.arange(0, PADDED_TILE_TOKENS)
        stop = tl.minimum(num_tokens, (tile_index + 1) * TILE_TOKENS)
        token = first_token + tl.minimum(offset, stop - 1)[:, None]
        mask = offset < stop
        if head < ATTN.num_heads:
            for for_sinks in tl.static_range(2 if ATTN.num_sinks else 1):
                rotated = load_queries(q, token, head, q_norm, rotary_table, for_sinks, ATTN)
                destination = queries + ((token * 2 + for_sinks) * ATTN.num_heads + head) * ATTN.head_dim + dim
                tl.store(destination, rotated, mask[:, None] & (dim < ATTN.head_dim))
        elif k is not None:
            kv_head = head - ATTN.num_heads
            cache = skip_expired_blocks((unit, block_table + layer_page, kv_head), num_expired, ATTN)
            pointers = locate_kv(cache, first_position + offset, mask, ATTN)
            key, value = load_new_kv(k, v, token, kv_head, k_norm, v_norm, rotary_table, ATTN)
            if key_means is not None:
                key -= load_key_means(key_means, kv_head, first_position + offset[:, None], ATTN)
            store_kv((key, value), pointers, mask, ATTN)
