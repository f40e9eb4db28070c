"""Prepares the vectors that a `KVTransform` applies to. cuBLAS multiplies them, and attention reads the products."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.cuda.kernels.common import launch_dependents, wait_for_dependencies
from llama.backends.cuda.kernels.kv_store import load_new_kv, load_queries


@triton.jit
def rotate_heads_kernel(
    out: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    rotary_table: tensor,
    q_norm: tensor,
    k_norm: tensor,
    v_norm: tensor,
    ATTN: constexpr,
    NUM_VECTORS: constexpr,
    PADDED_GROUP_SIZE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Normalize and rotate one token's vectors for one KV head.

    out: [num_tokens, NUM_VECTORS, head_dim]. A token has its queries, its queries for the sinks if there are sinks,
    and unless `k` is None its keys and its values.
    """
    launch_dependents(USE_PDL)
    token = tl.program_id(0) + tl.full([1, 1], 0, tl.int32)
    kv_head = tl.program_id(1)
    group_index = tl.arange(0, PADDED_GROUP_SIZE)[:, None]
    head = kv_head * ATTN.group_size + tl.minimum(group_index, ATTN.group_size - 1)
    dim = tl.arange(0, ATTN.padded_head_dim)[None, :]
    mask = dim < ATTN.head_dim
    vectors = out + token * (NUM_VECTORS * ATTN.head_dim) + dim
    wait_for_dependencies(USE_PDL)
    for for_sinks in tl.static_range(2 if ATTN.num_sinks else 1):
        queries = load_queries(q, token, head, q_norm, rotary_table, for_sinks, ATTN)
        destination = vectors + (for_sinks * ATTN.num_heads + head) * ATTN.head_dim
        tl.store(destination, queries, mask & (group_index < ATTN.group_size))
    if k is not None:
        key, value = load_new_kv(k, v, token, kv_head, k_norm, v_norm, rotary_table, ATTN)
        tl.store(vectors + (NUM_VECTORS - 2 * ATTN.num_kv_heads + kv_head) * ATTN.head_dim, key, mask)
        tl.store(vectors + (NUM_VECTORS - ATTN.num_kv_heads + kv_head) * ATTN.head_dim, value, mask)
