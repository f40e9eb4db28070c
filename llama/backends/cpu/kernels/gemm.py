"""GEMM with the vector microkernel.

A task packs a block of rows into tiles, unless its thread already has, and multiplies them by a few panels. If the
tiles read a panel more than once, it is processed in slices of inputs, which the first tile decompresses for the rest.
"""

from typing import Any, NamedTuple

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.gemm_microkernel import (
    SCALE_PREFETCH_GROUPS,
    GemmTileArgs,
    has_two_accumulator_sets,
)
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, NUM_STREAMS, StreamLayout
from llama.backends.cpu.codegen.microkernel import (
    CHUNK_WORDS,
    GROUP_SIZE,
    TILE_ROWS,
    count_chunk_words,
    count_tile_rows,
    get_chunk_words,
    get_single_pass_rows,
    get_tile_rows,
)
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_ints,
    cast_like,
    ceil_div,
    get_element_bytes,
    get_item_bytes,
    jit_inline,
    prefetch,
)
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, Vec, load, splat, store
from llama.backends.cpu.formats.base import RowBlock, TileRow, WeightFormat
from llama.backends.cpu.formats.dispatch import (
    begin_panel,
    decompress_and_multiply_tile,
    finalize_sums,
    get_compressed_blocks,
    is_compressed,
    multiply_tile,
    pack_activations,
)
from llama.backends.cpu.formats.packed_weights import (
    GROUP_WEIGHTS,
    PackedWeights,
    get_group_address,
    get_group_scales,
    get_streams,
)
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS
from llama.backends.cpu.kernels.gemm_common import (
    GemmArgs,
    GemmBlocking,
    apply_epilogue,
    count_tasks,
    get_input_row,
    get_task_range,
    prefetch_for_epilogue,
    prepare_input_row,
)

BLOCK_BYTES = 2 << 20  # of packed activations: one core's share of L3
MAX_BLOCK_TILES = 48
#: A thread with rows of its own decompresses all the weights, and a thread that shares the rows packs all of them.
MIN_THREAD_ROWS = 64
FEATURES_PER_THREAD_ROW = 12

#: The prefetch distances of the weights, summed over the streams. The second is beyond the end of the current slice.
SINGLE_PASS_PREFETCH_BYTES = 8192 if NUM_STREAMS == 1 else 2048
SLICE_PREFETCH_BYTES = 4096

#: A tile's sums are a panel's two vectors, either in two accumulator sets or for the rows of the tallest tile.
TILE_SUM_WORDS = 2 * max(2 * CHUNK_WORDS, count_chunk_words("bfloat16"))
MAX_SLICE_GROUPS = 32
#: Three groups of float32 stay in L1, but AVX2's tile is faster with longer slices.
MAX_FLOAT32_SLICE_GROUPS = MAX_SLICE_GROUPS // 2 if HOST.is_avx2_only else 3
SLICE_BYTES = MAX_SLICE_GROUPS * GROUP_WEIGHTS * 2


class GemmScratchOffsets(NamedTuple):
    packed_block: int  # one int32: the first row of the block that is in `tiles`, or −1
    zeros: int
    sums: int  # of each tile, between slices
    decompressed: int  # one slice
    input_row: int
    tiles: int
    format_buffers: Any  # the result of `WeightFormat.reserve_scratch`


def plan_gemm(
    weight_format: WeightFormat, weights: PackedWeights, out_features: int, layout: ScratchLayout
) -> GemmBlocking:
    """Choose the block size, and reserve the scratch buffers for it in `layout`."""
    x_dtype = weight_format.activations.dtype
    tile_rows = count_tile_rows(x_dtype)
    tile_bytes = tile_rows * weights.num_inputs * weight_format.activations.bytes_per_input
    num_tiles = min(ceil_div.py_func(BLOCK_BYTES, tile_bytes), MAX_BLOCK_TILES)
    tile_words = weights.num_groups * get_element_bytes(x_dtype) * count_chunk_words(x_dtype)
    offsets = GemmScratchOffsets(
        packed_block=layout.reserve(1, "int32"),
        zeros=layout.reserve(TILE_SUM_WORDS),
        sums=layout.reserve(MAX_BLOCK_TILES * TILE_SUM_WORDS),
        decompressed=layout.reserve(SLICE_BYTES + 4 * CACHE_LINE_BYTES, "int8"),  # a tile may decompress an extra block
        input_row=layout.reserve(weights.num_groups * GROUP_SIZE + LANES),
        tiles=layout.reserve(num_tiles * tile_words),
        format_buffers=weight_format.reserve_scratch(layout, weights, num_tiles * tile_rows),
    )
    return GemmBlocking(
        block_rows=num_tiles * tile_rows,
        min_thread_rows=max(MIN_THREAD_ROWS, min(weights.num_inputs, out_features) // FEATURES_PER_THREAD_ROW),
        offsets=offsets,
    )


@jit_inline
def _count_rows_in_tile(num_rows: int, num_tiles: int, tile: int) -> int:
    """Rows are divided evenly among the tiles, because a short tile costs nearly as much as a full one."""
    min_rows, num_taller_tiles = divmod(num_rows, num_tiles)
    return min_rows + 1 if tile < num_taller_tiles else min_rows


@jit_inline
def _count_slice_groups(weights: PackedWeights, num_rows: int) -> int:
    """With few rows, a short slice stays in L1. With many rows, a long slice saves reloading the sums."""
    weight_bytes = get_item_bytes(weights.data)
    max_groups = MAX_FLOAT32_SLICE_GROUPS if weight_bytes == 4 else MAX_SLICE_GROUPS
    max_groups = min(4 // weight_bytes * ceil_div(num_rows, TILE_ROWS), max_groups)
    return ceil_div(weights.num_groups, ceil_div(weights.num_groups, max_groups))


@jit_inline
def _prefetch_first_weights(weights: PackedWeights, panel: int) -> None:
    """They arrive while x is being packed."""
    for offset in range(0, SINGLE_PASS_PREFETCH_BYTES // weights.num_streams, CACHE_LINE_BYTES):
        for stream in range(weights.num_streams):
            prefetch(get_group_address(weights, panel, 0) + (stream * weights.stream_stride + offset))
    if get_item_bytes(weights.data) == 1:
        for group in range(SCALE_PREFETCH_GROUPS):
            prefetch(get_group_scales(weights, panel, group))


@jit_inline
def _pack_block(args: GemmArgs, block: RowBlock, first_row: int, num_tiles: int, tile_words: int) -> None:
    buffer = block.scratch + args.blocking.offsets.input_row
    tiles = block.scratch + args.blocking.offsets.tiles
    index = 0
    for tile in range(num_tiles):
        for row in range(_count_rows_in_tile(block.num_rows, num_tiles, tile)):
            if index + 1 < block.num_rows:  # the next row may be in another core's cache
                next_row = get_input_row(args, first_row + index + 1)
                for i in range(0, args.weights.num_inputs, LANES):
                    prefetch(next_row + i)
            destination = TileRow(x_type=args.x_type, tile=tiles + tile * tile_words, row=row, index_in_block=index)
            pack_activations(
                args.weights, block, prepare_input_row(args, first_row + index, buffer), buffer, destination
            )
            index += 1


@jit_inline
def _load_sums(args: GemmArgs, sums: Pointer) -> Vec:
    if has_two_accumulator_sets(args.x_type, args.weights.data):
        return load(sums) + load(sums + 2 * CHUNK_WORDS)
    return load(sums)


@jit_inline
def _finish_tile(
    args: GemmArgs,
    block: RowBlock,
    first_row: int,
    tile_start: int,
    num_rows: int,
    sums: Pointer,
    panel: int,
    base_panel: int,
) -> None:
    """Write the outputs of the tile whose first row is `tile_start` within the block, which begins at `first_row`."""
    for row in range(num_rows):
        first = _load_sums(args, sums + row * LANES)
        second = _load_sums(args, sums + get_chunk_words(args.x_type) + row * LANES)
        first, second = finalize_sums(args.weights, block, panel, tile_start + row, first, second)
        apply_epilogue(args, first, second, first_row + tile_start + row, panel - base_panel)


def gemm(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    weights = args.weights
    offsets = args.blocking.offsets
    packed_block = as_ints(scratch + offsets.packed_block)
    if task == COUNT_TASKS:
        packed_block[0] = -1
        return count_tasks(args, batch)

    first_row, num_rows, panels, base_panel = get_task_range(args, batch, task)
    block = RowBlock(num_rows=num_rows, scratch=scratch, offsets=offsets.format_buffers)
    num_tiles = ceil_div(num_rows, get_tile_rows(args.x_type))
    chunks_per_group = get_item_bytes(args.x_type)  # a row has 64 bytes in each chunk
    group_words = chunks_per_group * get_chunk_words(args.x_type)
    tile_words = weights.num_groups * group_words
    zeros = scratch + offsets.zeros
    if packed_block[0] != first_row:
        packed_block[0] = first_row
        _prefetch_first_weights(weights, panels.start)
        for i in range(0, TILE_SUM_WORDS, LANES):
            store(zeros + i, splat(0))
        _pack_block(args, block, first_row, num_tiles, tile_words)

    rereads_weights = num_rows > get_single_pass_rows(args.x_type)
    slice_groups = weights.num_groups
    prefetch_distance = SINGLE_PASS_PREFETCH_BYTES // weights.num_streams
    if rereads_weights:
        slice_groups = _count_slice_groups(weights, num_rows)
        prefetch_distance = SLICE_PREFETCH_BYTES // weights.num_streams + slice_groups * weights.group_stride
    decompressed = StreamLayout(
        start=cast_like(weights.data, scratch + offsets.decompressed),
        stream_stride=SLICE_BYTES // NUM_STREAMS + CACHE_LINE_BYTES,
        num_streams=NUM_STREAMS,
    )
    for panel in panels:
        prefetched_bytes = begin_panel(weights, block, panel, get_group_address(weights, panel, 0) + prefetch_distance)
        if rereads_weights:
            prefetched_bytes = 0
        for group in range(0, weights.num_groups, slice_groups):
            num_groups = min(slice_groups, weights.num_groups - group)
            slice_start = get_group_address(weights, panel, group)
            is_last_slice = group + num_groups == weights.num_groups
            stored = get_streams(weights, cast_like(weights.data, slice_start))
            # Each tile prefetches an equal part of the next slice.
            prefetch_bytes = ceil_div(max(0, num_groups * weights.group_stride - prefetched_bytes), num_tiles)
            tile_start = 0
            for tile in range(num_tiles):
                tile_rows = _count_rows_in_tile(num_rows, num_tiles, tile)
                sums = scratch + offsets.sums
                if num_groups != weights.num_groups:
                    sums = sums + tile * TILE_SUM_WORDS
                if is_last_slice:
                    prefetch_for_epilogue(args, tile_rows, first_row + tile_start, panel - base_panel)
                prefetch_start = slice_start + (prefetch_distance + prefetched_bytes + tile * prefetch_bytes)
                tile_args = GemmTileArgs(
                    panel=decompressed if is_compressed(weights) else stored,
                    x=cast_like(args.x_type, scratch + (offsets.tiles + tile * tile_words + group * group_words)),
                    num_rows=tile_rows,
                    num_chunks=num_groups * chunks_per_group,
                    scales=get_group_scales(weights, panel, group),
                    prefetch=get_streams(weights, prefetch_start),
                    prefetch_bytes=prefetch_bytes,
                    initial_sums=sums if group else zeros,
                    out=sums,
                )
                if tile == 0 and is_compressed(weights):
                    blocks = get_compressed_blocks(weights, panel, group, rereads_weights)
                    decompress_and_multiply_tile(weights, blocks, tile_args)
                else:
                    multiply_tile(weights, tile_args)
                if is_last_slice:
                    _finish_tile(args, block, first_row, tile_start, tile_rows, sums, panel, base_panel)
                tile_start += tile_rows
    return 0
