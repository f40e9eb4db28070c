"""Paged attention with an online softmax.

A query attends to the sinks and to the positions from its `Batch.first_visible` to its own. A `softmax` parameter is
the tuple (row_max, exp_sum, weighted_values), with `row_max` in base 2. Tiles of keys start at multiples of their size,
which lets the compiler simplify the block-table arithmetic.

Latent attention uses the same kernels. Its key is the rotary part, its value is the latent, and a score adds the
product of the value and a latent query. So a `query` parameter is the tuple (rotated, latent).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.cuda.kernels.common import (
    INFINITY,
    LOG2_E,
    launch_dependents,
    load_cache_pointer,
    load_first_visible,
    load_item,
    load_num_expired,
    wait_for_dependencies,
)
from llama.backends.cuda.kernels.kv_store import (
    load_key_means,
    load_kv,
    load_new_kv,
    load_queries,
    locate_kv,
    skip_expired_blocks,
    store_kv,
)

#: The floats after a split's weighted values: its `row_max` and `exp_sum`, and padding for alignment.
NUM_SPLIT_STATISTICS = constexpr(4)
_MIN_SCORE = constexpr(-1e30)  # finite, so that a tile with no visible key adds zeros
_SINK_TILE_KEYS = constexpr(16)


@triton.jit
def _locate_outputs(out: tensor, token: tensor, head: tensor, ATTN: constexpr) -> tl.tuple:
    """Return pointers to vectors of `out` [num_tokens, num_heads, value_dim], and the mask of their elements."""
    dim = tl.arange(0, ATTN.padded_value_dim)[None, :]
    return out + (token * ATTN.num_heads + head) * ATTN.value_dim + dim, dim < ATTN.value_dim


@triton.jit
def _load_latent_queries(latent_q: tensor, token: tensor, head: tensor, mask: tensor, ATTN: constexpr) -> tensor:
    """`latent_q` is laid out like the outputs. Without `ATTN.is_latent` it is None, and the result is unused."""
    if ATTN.is_latent:
        pointers, dim_mask = _locate_outputs(latent_q, token, head, ATTN)
        return tl.load(pointers, mask & dim_mask, 0).to(ATTN.operand_dtype)
    else:
        return 0.0


@triton.jit
def _update_softmax(softmax: tl.tuple, query: tl.tuple, kv: tl.tuple, is_visible: tensor, ATTN: constexpr) -> tl.tuple:
    """Add the tile `kv` from `load_kv`. `is_visible` [queries, keys] is None if every query attends to every key."""
    row_max, exp_sum, weighted_values = softmax
    q, latent_q = query
    k, v, k_scale, v_scale = kv
    scores = tl.dot(q, tl.trans(k.to(ATTN.operand_dtype)), input_precision="tf32x3")
    v = v.to(ATTN.operand_dtype)
    if ATTN.is_latent:
        scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="tf32x3")
    if ATTN.has_scales:
        scores *= k_scale[None, :]
    if is_visible is not None:
        scores = tl.where(is_visible, scores, -INFINITY)
    new_max = tl.maximum(row_max, tl.max(scores, 1) * (ATTN.scale * LOG2_E))
    weights = tl.exp2(scores * (ATTN.scale * LOG2_E) - new_max[:, None])
    rescale_factor = tl.exp2(row_max - new_max)
    exp_sum = exp_sum * rescale_factor + tl.sum(weights, 1)
    if ATTN.has_scales:  # a factor of 128 moves from v to its scale, which could otherwise underflow in float16
        weights = weights * (v_scale * 128)[None, :]
        v = v * 0.0078125
    weights = weights.to(ATTN.operand_dtype)
    return new_max, exp_sum, tl.dot(weights, v, weighted_values * rescale_factor[:, None], input_precision="tf32x3")


@triton.jit
def _attend_to_sinks(
    softmax: tl.tuple,
    query: tl.tuple,
    cache: tl.tuple,
    key_means: tensor,
    num_keys: tensor,
    query_positions: tensor,
    ATTN: constexpr,
) -> tl.tuple:
    """Attend to the first `num_keys` positions, except those after a query's own."""
    for start in range(0, num_keys, _SINK_TILE_KEYS):
        keys = start + tl.arange(0, _SINK_TILE_KEYS)
        is_visible = keys[None, :] <= tl.minimum(query_positions, num_keys - 1)
        softmax = _update_softmax(
            softmax, query, load_kv(cache, key_means, keys, keys < num_keys, ATTN), is_visible, ATTN
        )
    return softmax


@triton.jit(do_not_specialize=["layer_page", "layer_slot"])
def decode_attention_kernel(
    out: tensor,
    latent_q: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    rotary_table: tensor,
    q_norm: tensor,
    k_norm: tensor,
    v_norm: tensor,
    split_results: tensor,
    key_means: tensor,
    worklist: tensor,
    layer_page: tensor,
    layer_slot: tensor,
    ATTN: constexpr,
    PADDED_GROUP_SIZE: constexpr,
    TILE_KEYS: constexpr,
    PREFETCH: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program takes one group of query heads and one split of a sequence's cached keys.

    Split 0 also attends to the new token. It stores that token, or loads it if `k` is None: an earlier layer stored it.
    """
    launch_dependents(USE_PDL)
    group = tl.program_id(0)
    kv_head = group // ATTN.groups_per_kv_head
    index = tl.program_id(1)
    token, _num_tokens, position, block_table, split_index, num_splits = load_item(worklist, index)
    first_visible = load_first_visible(worklist, index)
    unit = load_cache_pointer(worklist, ATTN.storage_dtype) + layer_slot * ATTN.unit_size
    sink_cache = (unit, block_table + layer_page, kv_head)
    cache = skip_expired_blocks(sink_cache, load_num_expired(worklist, index), ATTN)
    if index >= tl.load(worklist):
        if index == 0:
            wait_for_dependencies(USE_PDL)
        return
    first_tile_start = first_visible // TILE_KEYS * TILE_KEYS
    split_size = tl.cdiv(tl.maximum(position - first_tile_start, 0), num_splits * TILE_KEYS) * TILE_KEYS
    start = first_tile_start + split_index * split_size
    stop = tl.minimum(start + split_size, position)
    if PREFETCH:
        prefetched_keys = start + tl.arange(0, TILE_KEYS)
        prefetch_mask = (prefetched_keys >= first_visible) & (prefetched_keys < stop)
        prefetched_kv = load_kv(cache, key_means, prefetched_keys, prefetch_mask, ATTN)
    # The new key and value are repeated for each query head: with one shape, all three loads are in flight together.
    group_index = tl.arange(0, PADDED_GROUP_SIZE)
    store_mask = group_index == tl.where((split_index == 0) & (group % ATTN.groups_per_kv_head == 0), 0, -1)
    new_positions = position + group_index * 0
    new_pointers = locate_kv(cache, new_positions, store_mask, ATTN)
    tokens = token + tl.full([PADDED_GROUP_SIZE, 1], 0, tl.int32)
    head = group * ATTN.group_size + tl.minimum(group_index[:, None], ATTN.group_size - 1)
    head_mask = group_index[:, None] < ATTN.group_size
    wait_for_dependencies(USE_PDL)

    rotated = load_queries(q, tokens, head, q_norm, rotary_table, 0, ATTN)
    latent = _load_latent_queries(latent_q, token, head, head_mask, ATTN)
    if k is None:
        key, value, key_scale, value_scale = load_kv(cache, key_means, new_positions, new_positions >= 0, ATTN)
        key = key.to(tl.float32)
        value = value.to(tl.float32)
        if ATTN.has_scales:
            key *= key_scale[:, None]
            value *= value_scale[:, None]
    else:
        key, value = load_new_kv(k, v, tokens, kv_head, k_norm, v_norm, rotary_table, ATTN)
        if key_means is not None:
            key_mean = load_key_means(key_means, kv_head, position, ATTN)
            key -= key_mean
        key, value = store_kv((key, value), new_pointers, store_mask, ATTN)
        if key_means is not None:
            key += key_mean
    score = tl.sum(rotated.to(tl.float32) * key, 1)
    if ATTN.is_latent:
        score += tl.sum(latent.to(tl.float32) * value, 1)
    row_max = tl.where(split_index == 0, score * (ATTN.scale * LOG2_E), _MIN_SCORE)
    exp_sum = tl.where(split_index == 0, 1 + 0 * row_max, 0)  # NaN if the score is non-finite, even with no other key
    softmax = (row_max, exp_sum, exp_sum[:, None] * value)
    if PREFETCH:
        softmax = _update_softmax(softmax, (rotated, latent), prefetched_kv, prefetch_mask[None, :], ATTN)
        start += TILE_KEYS
    for tile_start in range(start, stop, TILE_KEYS):
        keys = tile_start + tl.arange(0, TILE_KEYS)
        mask = (keys >= first_visible) & (keys < stop)
        is_visible = (keys[None, :] >= first_visible) & (keys[None, :] < stop)
        softmax = _update_softmax(
            softmax, (rotated, latent), load_kv(cache, key_means, keys, mask, ATTN), is_visible, ATTN
        )
    if ATTN.num_sinks:
        sink_query = (load_queries(q, tokens, head, q_norm, rotary_table, 1, ATTN), latent)
        num_sinks = tl.where(split_index == num_splits - 1, tl.minimum(ATTN.num_sinks, position), 0)
        softmax = _attend_to_sinks(softmax, sink_query, sink_cache, key_means, num_sinks, position, ATTN)

    row_max, exp_sum, weighted_values = softmax
    if num_splits == 1:
        destination, dim_mask = _locate_outputs(out, token, head, ATTN)
        tl.store(destination, weighted_values / exp_sum[:, None], head_mask & dim_mask)
    else:
        result = split_results + (index * ATTN.num_heads + head) * (ATTN.padded_value_dim + NUM_SPLIT_STATISTICS)
        tl.store(result + tl.arange(0, ATTN.padded_value_dim)[None, :], weighted_values, head_mask)
        tl.store(result + ATTN.padded_value_dim, row_max[:, None], head_mask)
        tl.store(result + ATTN.padded_value_dim + 1, exp_sum[:, None], head_mask)


@triton.jit
def reduce_splits_kernel(
    out: tensor, split_results: tensor, worklist: tensor, ATTN: constexpr, MAX_SPLITS: constexpr, USE_PDL: constexpr
) -> None:
    """A program merges one query head's results for the sequences that `decode_attention_kernel` split."""
    launch_dependents(USE_PDL)
    head = tl.program_id(0)
    split_index = tl.arange(0, MAX_SPLITS)[:, None]
    dim = tl.arange(0, ATTN.padded_value_dim)[None, :]
    result_size: constexpr = ATTN.padded_value_dim + NUM_SPLIT_STATISTICS
    for index in range(tl.program_id(1), tl.load(worklist), tl.num_programs(1)):
        token, _num_tokens, _position, _block_table, first_split, num_splits = load_item(worklist, index)
        result = split_results + ((first_split + split_index) * ATTN.num_heads + head) * result_size
        mask = split_index < num_splits
        wait_for_dependencies(USE_PDL)
        weighted_values = tl.load(result + dim, mask, 0)
        row_max = tl.load(result + ATTN.padded_value_dim, mask, _MIN_SCORE)
        exp_sum = tl.load(result + ATTN.padded_value_dim + 1, mask, 0)
        rescale_factor = tl.exp2(row_max - tl.max(row_max))
        merged = tl.sum(weighted_values * rescale_factor, 0, keep_dims=True) / tl.sum(exp_sum * rescale_factor)
        destination, dim_mask = _locate_outputs(out, token, head, ATTN)
        tl.store(destination, merged, dim_mask)
    wait_for_dependencies(USE_PDL)


@triton.jit(do_not_specialize=["layer_page", "layer_slot"])
def prefill_attention_kernel(
    out: tensor,
    latent_q: tensor,
    queries: tensor,
    first_visible: tensor,
    key_means: tensor,
    worklist: tensor,
    layer_page: tensor,
    layer_slot: tensor,
    ATTN: constexpr,
    TILE_QUERIES: constexpr,
    TILE_KEYS: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program takes one group's queries for a tile of tokens. The last tiles go first, as they have the most keys.

    Interior tiles of keys are those that every query attends to in full, and they need no mask. The tiles before and
    after them share one masked loop.
    """
    launch_dependents(USE_PDL)
    tile_tokens: constexpr = TILE_QUERIES // ATTN.group_size
    group = tl.program_id(0)
    kv_head = group // ATTN.groups_per_kv_head
    query_index = tl.arange(0, TILE_QUERIES)[:, None]
    dim = tl.arange(0, ATTN.padded_head_dim)[None, :]
    unit = load_cache_pointer(worklist, ATTN.storage_dtype) + layer_slot * ATTN.unit_size
    num_items = tl.load(worklist)
    wait_for_dependencies(USE_PDL)
    for reverse_index in range(tl.program_id(1), num_items, tl.num_programs(1)):
        index = num_items - 1 - reverse_index
        first_token, num_tokens, first_position, block_table, tile_index, _num_tiles = load_item(worklist, index)
        sink_cache = (unit, block_table + layer_page, kv_head)
        cache = skip_expired_blocks(sink_cache, load_num_expired(worklist, index), ATTN)
        start = tile_index * tile_tokens
        stop = tl.minimum(num_tokens, start + tile_tokens)
        min_first_visible = tl.load(first_visible + first_token + start)
        max_first_visible = tl.load(first_visible + first_token + stop - 1)
        stop_position = first_position + stop
        offset = start + query_index // ATTN.group_size
        head = group * ATTN.group_size + query_index % ATTN.group_size
        query_mask = (offset < stop) & (dim < ATTN.head_dim)
        query_pointers = queries + ((first_token + offset) * 2 * ATTN.num_heads + head) * ATTN.head_dim + dim
        softmax = (
            tl.full([TILE_QUERIES], _MIN_SCORE, tl.float32),
            tl.zeros([TILE_QUERIES], tl.float32),
            tl.full([TILE_QUERIES, ATTN.padded_value_dim], 0, tl.float32),
        )
        latent = _load_latent_queries(latent_q, first_token + offset, head, offset < stop, ATTN)
        if ATTN.num_sinks:
            sink_query = (tl.load(query_pointers + ATTN.num_heads * ATTN.head_dim, query_mask, 0), latent)
            num_sinks = tl.minimum(ATTN.num_sinks, stop_position)
            softmax = _attend_to_sinks(
                softmax, sink_query, sink_cache, key_means, num_sinks, first_position + offset, ATTN
            )
        query = (tl.load(query_pointers, query_mask, 0), latent)

        first_interior_tile = tl.cdiv(max_first_visible, TILE_KEYS)
        num_interior_tiles = tl.maximum((first_position + start) // TILE_KEYS - first_interior_tile, 0)
        for interior_tile in range(first_interior_tile, first_interior_tile + num_interior_tiles):
            interior_keys = interior_tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
            interior_kv = load_kv(cache, key_means, interior_keys, tl.full([TILE_KEYS], True, tl.int1), ATTN)
            softmax = _update_softmax(softmax, query, interior_kv, None, ATTN)

        clamped_offset = tl.minimum(offset, stop - 1)  # padding queries repeat the last token's range
        query_first_visible = tl.load(first_visible + first_token + clamped_offset)
        for edge_tile in range(min_first_visible // TILE_KEYS, tl.cdiv(stop_position, TILE_KEYS) - num_interior_tiles):
            key_tile = edge_tile + tl.where(edge_tile < first_interior_tile, 0, num_interior_tiles)
            keys = key_tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
            kv = load_kv(cache, key_means, keys, (keys >= min_first_visible) & (keys < stop_position), ATTN)
            is_visible = (keys[None, :] >= query_first_visible) & (keys[None, :] <= first_position + clamped_offset)
            softmax = _update_softmax(softmax, query, kv, is_visible, ATTN)

        _row_max, exp_sum, weighted_values = softmax
        destination, dim_mask = _locate_outputs(out, first_token + offset, head, ATTN)
        tl.store(destination, weighted_values / exp_sum[:, None], (offset < stop) & dim_mask)
