"""The kernels that latent attention (MLA) adds to those of attention.

A block stores each token's vector once, in the layout of floating-point keys: [rank + rope_dim][block_size]. The values
are the first `rank` elements of the keys, so a task transposes them into its scratch buffer, once for all its queries.
"""

from typing import Any, NamedTuple

from numba.core import types
from numba.extending import overload

from llama.backends.cpu.codegen.pointers import JIT_OPTIONS, Pointer, cast_like, get_address
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, load, store_first, transpose
from llama.backends.cpu.formats.kv_quantization import store_float_key
from llama.backends.cpu.kernels.attention_plan import SEGMENTS_PER_SPAN
from llama.backends.cpu.kernels.attention_tile import FIRST_SEGMENT, KEYS, STOP_SEGMENT, VALUES
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_position, get_row
from llama.backends.cpu.kernels.kv_layout import AttentionShape, KVLayerLayout, locate_slot
from llama.backends.cpu.kernels.non_finite import check_range
from llama.backends.cpu.kernels.rms_norm import RMSNormArgs, apply_rms_norm
from llama.backends.cpu.kernels.rope import apply_rope


class StoreLatentArgs(NamedTuple):
    shape: AttentionShape  # its value_dim is the rank
    layer: KVLayerLayout
    q: MatrixView  # [num_tokens, num_heads · (nope_dim + rope_dim)]
    nope_dim: int
    kv: MatrixView
    latent_norm: RMSNormArgs
    q_scale: float
    angles: MatrixView
    sink_angles: MatrixView
    queries: MatrixView  # the first `rank` elements of each head are an input, and the others an output
    sink_queries: MatrixView  # output, if there are sinks
    max_query_magnitude: float  # a larger element counts as non-finite
    max_kv_magnitude: float
    key_offset: int  # of float32 [head_dim + LANES] in the scratch buffer
    encoded_offset: int  # of float32 [head_dim]


def store_latent(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """A task completes one token's queries with their rotary elements, and writes its vector to the cache."""
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_tokens)
    shape = args.shape
    rank = shape.value_dim
    rope_dim = shape.head_dim - rank
    for head in range(shape.num_heads):
        source = get_row(args.q, task) + (head * (args.nope_dim + rope_dim) + args.nope_dim)
        query = get_row(args.queries, task) + head * shape.head_dim
        apply_rope(source, rope_dim, args.angles, task, args.q_scale, query + rank)
        if shape.num_sinks:
            sink_query = get_row(args.sink_queries, task) + head * shape.head_dim
            for i in range(0, rank, LANES):
                store_first(sink_query + i, load(query + i), rank - i)
            apply_rope(source, rope_dim, args.sink_angles, task, args.q_scale, sink_query + rank)
    check_range(batch, task, get_row(args.queries, task), shape.num_heads * shape.head_dim, args.max_query_magnitude)

    key = scratch + args.key_offset
    apply_rms_norm(args.latent_norm, get_row(args.kv, task), rank, key)
    apply_rope(get_row(args.kv, task) + rank, rope_dim, args.angles, task, 1.0, key + rank)
    check_range(batch, task, key, shape.head_dim, args.max_kv_magnitude)
    slot = locate_slot(shape, args.layer, batch, batch.sequence_indices[task], 0, get_position(batch, task))
    store_float_key(slot.key, key, shape.head_dim, 1 << shape.block_shift, scratch + args.encoded_offset)
    return 0


class LatentValues(NamedTuple):
    offset: int  # of one span's values, [tokens][value_stride], in the scratch buffer


def reserve_latent_values(layout: ScratchLayout, shape: AttentionShape, dtype: str) -> LatentValues:
    return LatentValues(offset=layout.reserve((SEGMENTS_PER_SPAN * LANES + 1) * shape.value_stride, dtype))


def prepare_values(
    latent_values: Any, kv_type: Pointer, shape: AttentionShape, span: Pointer, scratch: Pointer
) -> None:
    """Transpose the values out of the keys of the span table `span`, and write their addresses to it.

    `latent_values` is a `LatentValues`, or the empty tuple if the cache holds the values. A kernel's call with the
    empty tuple compiles to nothing.
    """
    for segment in range(span[FIRST_SEGMENT], span[STOP_SEGMENT]):
        keys = cast_like(kv_type, span[KEYS + segment])
        values = cast_like(kv_type, scratch + latent_values.offset) + segment * LANES * shape.value_stride
        for i in range(0, shape.value_dim, LANES):
            transpose(keys + (i << shape.block_shift), 1 << shape.block_shift, values + i, shape.value_stride)
        span[VALUES + segment] = get_address(values)


@overload(prepare_values, jit_options=JIT_OPTIONS | {"forceinline": True}, strict=False)
def _resolve_prepare_values(latent_values: Any, *arguments: Any) -> Any:
    return prepare_values if isinstance(latent_values, types.BaseNamedTuple) else lambda latent_values, *arguments: None
