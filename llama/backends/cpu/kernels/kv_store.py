"""Normalizes and rotates queries and keys, and writes keys and values to the cache."""

from typing import NamedTuple

from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    ceil_div,
    get_address,
    get_item_bytes,
    jit_inline,
    prefetch,
    prefetch_for_write,
)
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES
from llama.backends.cpu.formats.kv import (
    get_interleave_factor,
    get_key_fields,
    get_value_fields,
    has_transform,
    store_token,
)
from llama.backends.cpu.formats.kv_quantization import EncodingScratch, KVSlot
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, BatchMetadata, MatrixView, get_position, get_row
from llama.backends.cpu.kernels.kv_layout import AttentionShape, KVLayerLayout, locate_slot
from llama.backends.cpu.kernels.kv_transform import KVTransformArgs, transform_key, transform_query, transform_vector
from llama.backends.cpu.kernels.non_finite import check_range
from llama.backends.cpu.kernels.rms_norm import RMSNormArgs, apply_rms_norm
from llama.backends.cpu.kernels.rope import apply_rope

TOKENS_PER_TASK = 8


class StoreKVOffsets(NamedTuple):
    normalized: int
    rotated_key: int
    transformed: int
    scales: int
    encoded: int


def reserve_store_kv_scratch(layout: ScratchLayout, head_dim: int) -> StoreKVOffsets:
    return StoreKVOffsets(
        normalized=layout.reserve(head_dim + LANES),
        rotated_key=layout.reserve(head_dim),
        transformed=layout.reserve(head_dim + LANES),
        scales=layout.reserve(2),
        encoded=layout.reserve(head_dim),
    )


class StoreKVArgs(NamedTuple):
    shape: AttentionShape
    layer: KVLayerLayout
    qkv: MatrixView
    q_norm: RMSNormArgs
    k_norm: RMSNormArgs
    v_norm: RMSNormArgs
    transform: KVTransformArgs
    reads_shared_kv: int  # if set, `qkv` has only the queries, and nothing is stored
    q_scale: float
    angles: MatrixView  # null if there is no rotary embedding
    sink_angles: MatrixView
    queries: MatrixView  # output
    sink_queries: MatrixView  # output, if there are sinks
    max_query_magnitude: float  # a larger element counts as non-finite
    max_kv_magnitude: float
    offsets: StoreKVOffsets


@jit_inline
def _locate_token(args: StoreKVArgs, batch: BatchMetadata, kv_head: int, token: int) -> KVSlot:
    slot: KVSlot = locate_slot(
        args.shape, args.layer, batch, batch.sequence_indices[token], kv_head, get_position(batch, token)
    )
    return slot


@jit_inline
def _prefetch_slots(args: StoreKVArgs, batch: BatchMetadata, kv_head: int, start: int, stop: int) -> None:
    """A key is a column that spans its whole block, so all the cache lines are requested at once."""
    key_size = args.shape.head_dim // get_key_fields(args.layer.kv_type)
    value_size = args.shape.head_dim // get_value_fields(args.layer.kv_type)
    block_size = 1 << args.shape.block_shift
    line_elements = CACHE_LINE_BYTES // get_item_bytes(args.layer.kv_type)
    interleave_factor = get_interleave_factor(args.layer.kv_type)
    for token in range(start, stop):
        slot = _locate_token(args, batch, kv_head, token)
        if token == start or batch.sequence_indices[token] != batch.sequence_indices[token - 1]:
            for i in range(0, key_size * block_size, max(line_elements, block_size * interleave_factor)):
                prefetch(slot.key + i)
        for i in range(0, value_size * interleave_factor, line_elements):
            prefetch(slot.value + i)


@jit_inline
def _prefetch_activations(args: StoreKVArgs, kv_head: int, group_size: int, token: int) -> None:
    """Another core may have written them."""
    shape = args.shape
    qkv = get_row(args.qkv, token)
    for i in range(0, shape.head_dim, LANES):
        for head in range(kv_head * group_size, (kv_head + 1) * group_size):
            prefetch(qkv + (head * shape.head_dim + i))
            prefetch_for_write(get_row(args.queries, token) + (head * shape.head_dim + i))
        for head in (shape.num_heads + kv_head, shape.num_heads + shape.num_kv_heads + kv_head):
            prefetch(qkv + (head * shape.head_dim + i))


@jit_inline
def _normalize_head(norm: RMSNormArgs, x: Pointer, head_dim: int, buffer: Pointer) -> Pointer:
    """Return `x` if there is no norm, and otherwise the result in `buffer`."""
    if not get_address(norm.weight):
        return x
    apply_rms_norm(norm, x, head_dim, buffer)
    return buffer


def store_kv(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """A task processes TOKENS_PER_TASK tokens, for one KV head and its query heads."""
    args = args_pointer[0]
    batch = batch_pointer[0]
    shape = args.shape
    if task == COUNT_TASKS:
        return int(ceil_div(batch.num_tokens, TOKENS_PER_TASK) * shape.num_kv_heads)
    range_index, kv_head = divmod(task, shape.num_kv_heads)
    start = range_index * TOKENS_PER_TASK
    stop = min(batch.num_tokens, start + TOKENS_PER_TASK)
    head_dim = shape.head_dim
    group_size = shape.num_heads // shape.num_kv_heads
    group_width = group_size * head_dim
    first_column = kv_head * group_width
    normalized = scratch + args.offsets.normalized
    rotated_key = scratch + args.offsets.rotated_key
    transformed = scratch + args.offsets.transformed
    encoding_scratch = EncodingScratch(scales=scratch + args.offsets.scales, encoded=scratch + args.offsets.encoded)

    if not args.reads_shared_kv:
        _prefetch_slots(args, batch, kv_head, start, stop)
    for token in range(start, stop):
        if token + 1 < stop:
            _prefetch_activations(args, kv_head, group_size, token + 1)
        qkv = get_row(args.qkv, token)
        queries = get_row(args.queries, token)
        for column in range(first_column, first_column + group_width, head_dim):
            query = _normalize_head(args.q_norm, qkv + column, head_dim, normalized)
            apply_rope(query, head_dim, args.angles, token, args.q_scale, queries + column)
            if has_transform(args.layer.kv_type):
                transform_query(args.transform, kv_head, queries + column, head_dim, transformed)
            if shape.num_sinks:
                sink_query = get_row(args.sink_queries, token) + column
                apply_rope(query, head_dim, args.sink_angles, token, args.q_scale, sink_query)
                if has_transform(args.layer.kv_type):
                    transform_query(args.transform, kv_head, sink_query, head_dim, transformed)
        check_range(batch, token, queries + first_column, group_width, args.max_query_magnitude)
        if args.reads_shared_kv:
            continue

        key = _normalize_head(args.k_norm, qkv + (shape.num_heads + kv_head) * head_dim, head_dim, normalized)
        apply_rope(key, head_dim, args.angles, token, 1.0, rotated_key)
        value = qkv + (shape.num_heads + shape.num_kv_heads + kv_head) * head_dim
        value = _normalize_head(args.v_norm, value, head_dim, normalized)
        if has_transform(args.layer.kv_type):
            transform_key(args.transform, kv_head, get_position(batch, token), rotated_key, head_dim, transformed)
            transform_vector(args.transform.value, kv_head, value, head_dim, transformed)
            value = transformed
        check_range(batch, token, rotated_key, head_dim, args.max_kv_magnitude)
        check_range(batch, token, value, head_dim, args.max_kv_magnitude)
        slot = _locate_token(args, batch, kv_head, token)
        store_token(args.layer.kv_type, slot, rotated_key, value, head_dim, 1 << shape.block_shift, encoding_scratch)
    return 0
