"""The embedding lookup. It reads rows from packed GEMM weights, so that a tied head's weights are stored once."""

from typing import NamedTuple

from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, NUM_STREAMS, StreamLayout
from llama.backends.cpu.codegen.microkernel import ELEMENTS_PER_WORD, GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Pointer, cast_like, define_type_constant, get_item_bytes, jit_inline
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, fma, load, splat, store_first
from llama.backends.cpu.formats.activation_packing import GROUP_VECTORS
from llama.backends.cpu.formats.dispatch import decompress, dequantize_group, get_compressed_blocks, is_compressed
from llama.backends.cpu.formats.packed_weights import GROUP_WEIGHTS, PackedWeights, get_group_address
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_position, get_row

_get_elements_per_word = define_type_constant(ELEMENTS_PER_WORD.__getitem__)


class EmbeddingScratchOffsets(NamedTuple):
    gathered: int  # one group of one row
    decompressed: int  # one group of a panel


class EmbeddingArgs(NamedTuple):
    weights: PackedWeights
    is_positional: int  # if set, the row is that of the token's position, and is added to `out`
    scale: float
    out: MatrixView
    offsets: EmbeddingScratchOffsets


def reserve_embedding_scratch(layout: ScratchLayout) -> EmbeddingScratchOffsets:
    return EmbeddingScratchOffsets(
        gathered=layout.reserve(GROUP_SIZE), decompressed=layout.reserve(GROUP_WEIGHTS, "int16")
    )


@jit_inline
def _gather_group(weights: PackedWeights, panel: int, lane: int, group: int, buffer: Pointer, out: Pointer) -> None:
    """Copy one group of the weights of output `lane` of `panel` to `out`, decompressing into `buffer` if needed."""
    weight_bytes = get_item_bytes(weights.data)
    data = cast_like(weights.data, get_group_address(weights, panel, group))
    stream_stride = weights.stream_stride // weight_bytes
    if is_compressed(weights):
        data = cast_like(weights.data, buffer)
        stream_stride = GROUP_WEIGHTS // NUM_STREAMS
        streams = StreamLayout(start=data, stream_stride=stream_stride * weight_bytes, num_streams=NUM_STREAMS)
        decompress(weights, get_compressed_blocks(weights, panel, group, True), GROUP_WEIGHTS, streams)
    per_word = _get_elements_per_word(weights.data)
    per_line = CACHE_LINE_BYTES // weight_bytes
    for i in range(GROUP_SIZE):
        index_in_word = i & (per_word - 1)
        line, index_in_line = divmod((i - index_in_word) * PANEL_WIDTH + lane * per_word + index_in_word, per_line)
        out[i] = data[line % NUM_STREAMS * stream_stride + line // NUM_STREAMS * per_line + index_in_line]


def embed(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """Each task is one token."""
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_tokens)
    weights = args.weights
    out = get_row(args.out, task)
    panel, lane = divmod(get_position(batch, task) if args.is_positional else batch.token_ids[task], PANEL_WIDTH)
    gathered = cast_like(weights.data, scratch + args.offsets.gathered)
    for group in range(weights.num_groups):
        _gather_group(weights, panel, lane, group, scratch + args.offsets.decompressed, gathered)
        values, group_scale = dequantize_group(weights, panel, lane, group, gathered)
        scale = splat(args.scale) * splat(group_scale)
        for vector in range(GROUP_VECTORS):
            start = group * GROUP_SIZE + vector * LANES
            addend = load(out + start) if args.is_positional else splat(0)
            store_first(out + start, fma(values[vector], scale, addend), weights.num_inputs - start)
    return 0
