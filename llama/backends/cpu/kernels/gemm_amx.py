"""GEMM with Intel AMX.

A tile of x is [chunk][2 registers][row][16 words]. The registers hold 16 rows each or, if x is split, the same 16 rows
twice: the rounded values, and then their rounding errors. That gives 16 bits of precision with bfloat16 or int8.

Registers 0 to 3 hold the sums of those two with a panel's two halves; 4 and 5 hold x, and 6 and 7 hold the weights.
"""

from typing import NamedTuple

from llama.backends.cpu.codegen import amx
from llama.backends.cpu.codegen.amx import REGISTER_ROWS, REGISTER_WORDS
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, StreamLayout
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_floats,
    as_ints,
    cast_like,
    ceil_div,
    get_address,
    get_element_bytes,
    get_item_bytes,
    is_integer,
    jit_function,
    jit_inline,
    prefetch,
    prefetch_l2,
)
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import (
    LANES,
    Vec,
    compute_max_magnitude,
    fma,
    load,
    reduce_max,
    splat,
    store,
    store_two,
)
from llama.backends.cpu.formats.activation_packing import GROUP_VECTORS, apply_hadamard, load_group
from llama.backends.cpu.formats.base import WeightFormat
from llama.backends.cpu.formats.dispatch import decompress, get_compressed_blocks, is_compressed
from llama.backends.cpu.formats.packed_weights import GROUP_WEIGHTS, PackedWeights, get_group_address, get_group_scales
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

BLOCK_BYTES = 1 << 20  # of packed activations. AMX is faster than L3, so this is half of L2
MIN_THREAD_ROWS = 128  # more than for vectors, because decompression takes a larger fraction of the time
CHUNK_WORDS = 2 * REGISTER_WORDS  # of x, and of a panel
SECOND_SUMS_OFFSET = REGISTER_ROWS * PANEL_WIDTH  # the sums of the second register of x
PAGE_BYTES = 4096
NUM_INTERLEAVED_PAGES = 8
INT8_ERROR_SCALE = 254  # the units of an int8 rounding error in one unit of the rounded value
RING_GROUPS = 4  # if only one tile reads the decompressed groups, they cycle through a ring buffer that stays in L1


class AmxScratchOffsets(NamedTuple):
    packed_block: int  # one int32: the first row of the block that is in `tiles`, or −1
    sums: int
    row_scales: int
    input_row: int
    decompressed: int  # one panel
    tiles: int


def plan_gemm_amx(
    weight_format: WeightFormat, weights: PackedWeights, max_num_rows: int, layout: ScratchLayout
) -> GemmBlocking:
    """Choose the block size, and reserve the scratch buffers for it in `layout`."""
    activations = weight_format.activations
    block_rows = min(ceil_div.py_func(BLOCK_BYTES, weights.num_inputs * activations.bytes_per_input), max_num_rows)
    block_rows = ceil_div.py_func(block_rows, 2 * REGISTER_ROWS) * 2 * REGISTER_ROWS
    num_tiles = block_rows // (REGISTER_ROWS if activations.is_split else 2 * REGISTER_ROWS)
    tile_words = weights.num_groups * get_element_bytes(activations.dtype) * CHUNK_WORDS
    offsets = AmxScratchOffsets(
        packed_block=layout.reserve(1, "int32"),
        sums=layout.reserve(2 * CHUNK_WORDS),
        row_scales=layout.reserve(block_rows),
        input_row=layout.reserve(weights.num_groups * GROUP_SIZE + LANES),
        decompressed=layout.reserve(tile_words),
        tiles=layout.reserve(num_tiles * tile_words),
    )
    return GemmBlocking(block_rows=block_rows, min_thread_rows=MIN_THREAD_ROWS, offsets=offsets)


@jit_inline
def _store_split(args: GemmArgs, out: Pointer, first: Vec, second: Vec) -> None:
    """Store two vectors as `args.x_type` and, if x is split, their rounding errors in the second register."""
    rounded = cast_like(args.x_type, out)
    store_two(rounded, first, second)
    if args.is_split:
        error_scale = splat(INT8_ERROR_SCALE if is_integer(args.x_type) else 1)
        first_error = (first - load(rounded)) * error_scale
        second_error = (second - load(rounded + LANES)) * error_scale
        store_two(cast_like(args.x_type, out + REGISTER_WORDS), first_error, second_error)


@jit_function
def _pack_row(args: GemmArgs, x: Pointer, next_row: Pointer, buffer: Pointer, out: Pointer) -> float:
    """Pack `x` into the row of a tile at `out`, while prefetching `next_row`. Returns the row's scale."""
    width = args.weights.num_inputs
    chunks_per_group = get_item_bytes(args.x_type)
    scale = 1.0
    if is_integer(args.x_type):
        magnitudes = splat(1e-30)
        for start in range(0, width, GROUP_SIZE):
            group = apply_hadamard(load_group(x + start, width - start))
            for vector in range(GROUP_VECTORS):
                store(buffer + start + vector * LANES, group[vector])
                magnitudes = compute_max_magnitude(group[vector], magnitudes)
        x = buffer
        width = args.weights.num_groups * GROUP_SIZE
        scale = reduce_max(magnitudes) * (1 / 127)
    factor = splat(1 / scale)
    for start in range(0, width, GROUP_SIZE):
        for vector in range(GROUP_VECTORS):
            prefetch(next_row + (start + vector * LANES))
        a, b, c, d = load_group(x + start, width - start)
        chunk = out + start // GROUP_SIZE * chunks_per_group * CHUNK_WORDS
        _store_split(args, chunk, a * factor, b * factor)
        _store_split(args, chunk + (CHUNK_WORDS if chunks_per_group == 2 else LANES // 2), c * factor, d * factor)
    return scale


@jit_inline
def _multiply_chunk(args: GemmArgs, x: Pointer, columns: Pointer, has_two_registers: bool) -> None:
    amx.stream_tile(4, x, LANES)
    amx.load_tile(6, columns, PANEL_WIDTH)
    amx.multiply_tiles(args.x_type, 0, 4, 6)
    amx.load_tile(7, columns + LANES, PANEL_WIDTH)
    amx.multiply_tiles(args.x_type, 1, 4, 7)
    if has_two_registers:
        amx.stream_tile(5, x + REGISTER_WORDS, LANES)
        amx.multiply_tiles(args.x_type, 2, 5, 6)
        amx.multiply_tiles(args.x_type, 3, 5, 7)


@jit_inline
def _decompress_group(weights: PackedWeights, panel: int, group: int, out: Pointer) -> None:
    streams = StreamLayout(start=cast_like(weights.data, out), stream_stride=0, num_streams=1)
    decompress(weights, get_compressed_blocks(weights, panel, group, True), GROUP_WEIGHTS, streams)


@jit_inline
def _load_sums(args: GemmArgs, sums: Pointer, row_scale: float, column_scales: Pointer) -> Vec:
    if is_integer(args.x_type):
        combined = fma(load(as_ints(sums + SECOND_SUMS_OFFSET)), splat(1 / INT8_ERROR_SCALE), load(as_ints(sums)))
        return combined * splat(row_scale) * load(column_scales)
    return load(sums) + load(sums + SECOND_SUMS_OFFSET) if args.is_split else load(sums)


@jit_inline
def _finish_rows(
    args: GemmArgs, sums: Pointer, row_scales: Pointer, tile_start: int, rows: range, panel: int, base_panel: int
) -> None:
    """Write the outputs of `rows`, which belong to the tile whose first row is `tile_start`."""
    column_scales = get_group_scales(args.weights, panel, 0)
    for row in rows:
        row_sums = sums + (row - tile_start) * PANEL_WIDTH
        first = _load_sums(args, row_sums, row_scales[row], column_scales)
        second = _load_sums(args, row_sums + LANES, row_scales[row], column_scales + LANES)
        apply_epilogue(args, first, second, row, panel - base_panel)


@jit_inline
def prefetch_pages(address: int, stop: int) -> int:
    """Prefetch from `address` to at least `stop`, and return the address reached.

    The order interleaves the cache lines of several pages, which gives a Xeon core 1.3× the bandwidth.
    """
    span = NUM_INTERLEAVED_PAGES * PAGE_BYTES
    while address < stop:
        first_line = (address & -span) + (address & (span - 1)) // NUM_INTERLEAVED_PAGES
        for page in range(NUM_INTERLEAVED_PAGES):
            prefetch_l2(as_floats(first_line + page * PAGE_BYTES))
        address += CACHE_LINE_BYTES * NUM_INTERLEAVED_PAGES
    return address


def gemm_amx(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    weights = args.weights
    offsets = args.blocking.offsets
    packed_block = as_ints(scratch + offsets.packed_block)
    if task == COUNT_TASKS:
        packed_block[0] = -1
        return count_tasks(args, batch)

    first_row, num_rows, panels, base_panel = get_task_range(args, batch, task)
    max_tile_rows = REGISTER_ROWS if args.is_split else 2 * REGISTER_ROWS
    num_tiles = ceil_div(num_rows, max_tile_rows)
    num_groups = weights.num_groups
    chunks_per_group = get_item_bytes(args.x_type)
    group_words = chunks_per_group * CHUNK_WORDS
    sums = scratch + offsets.sums
    row_scales = scratch + (offsets.row_scales - first_row)  # indexed by the row in the batch
    decompressed = scratch + offsets.decompressed
    tiles = scratch + offsets.tiles
    if packed_block[0] != first_row:
        packed_block[0] = first_row
        buffer = scratch + offsets.input_row
        for index in range(num_rows):
            row = first_row + index
            out = tiles + index // max_tile_rows * num_groups * group_words + index % max_tile_rows * LANES
            next_row = get_input_row(args, first_row + min(index + 1, num_rows - 1))
            row_scales[row] = _pack_row(args, prepare_input_row(args, row, buffer), next_row, buffer, out)

    # While AMX multiplies, the core decompresses the next group, prefetches, and runs the previous tile's epilogue.
    group_mask = RING_GROUPS - 1
    prefetch_stop = get_address(get_group_address(weights, panels.start, 0)) + NUM_INTERLEAVED_PAGES * PAGE_BYTES
    if num_tiles > 1:
        group_mask = -1
        prefetch_stop += num_groups * weights.group_stride
    prefetch_address = prefetch_stop & -CACHE_LINE_BYTES * NUM_INTERLEAVED_PAGES
    prefetch_stride = ceil_div(weights.group_stride, num_tiles * chunks_per_group)
    epilogue_rows_per_chunk = ceil_div(max_tile_rows, num_groups * chunks_per_group)
    # The rows from `pending_start` to `pending_stop` of the previous tile still need their epilogue.
    previous_panel = previous_tile_start = pending_start = pending_stop = 0
    for panel in panels:
        if is_compressed(weights):
            _decompress_group(weights, panel, 0, decompressed)
        if is_integer(args.x_type):
            prefetch(get_group_scales(weights, panel, 0))
        for tile in range(num_tiles):
            tile_start = first_row + tile * max_tile_rows
            tile_rows = min(max_tile_rows, num_rows - tile * max_tile_rows)
            has_two_registers = args.is_split != 0 or tile_rows > REGISTER_ROWS
            amx.zero_tile(0)
            amx.zero_tile(1)
            amx.zero_tile(2)
            amx.zero_tile(3)
            for group in range(num_groups):
                columns = as_floats(get_group_address(weights, panel, group))
                if is_compressed(weights):
                    columns = decompressed + (group & group_mask) * group_words
                    if tile == 0 and group + 1 < num_groups:
                        next_columns = decompressed + (group + 1 & group_mask) * group_words
                        _decompress_group(weights, panel, group + 1, next_columns)
                x = tiles + (tile * num_groups + group) * group_words
                for chunk in range(chunks_per_group):
                    _multiply_chunk(args, x + chunk * CHUNK_WORDS, columns + chunk * CHUNK_WORDS, has_two_registers)
                    prefetch_stop += prefetch_stride
                    prefetch_address = prefetch_pages(prefetch_address, prefetch_stop)
                    row_offset = (group * chunks_per_group + chunk) * epilogue_rows_per_chunk
                    num_prefetch_rows = min(epilogue_rows_per_chunk, tile_rows - row_offset)
                    prefetch_for_epilogue(args, num_prefetch_rows, tile_start + row_offset, panel - base_panel)
                    stop = min(pending_stop, pending_start + epilogue_rows_per_chunk)
                    rows = range(pending_start, stop)
                    _finish_rows(args, sums, row_scales, previous_tile_start, rows, previous_panel, base_panel)
                    pending_start = stop
            amx.store_tile(0, sums, PANEL_WIDTH)
            amx.store_tile(1, sums + LANES, PANEL_WIDTH)
            if has_two_registers:
                amx.store_tile(2, sums + SECOND_SUMS_OFFSET, PANEL_WIDTH)
                amx.store_tile(3, sums + (SECOND_SUMS_OFFSET + LANES), PANEL_WIDTH)
            previous_panel = panel
            previous_tile_start = tile_start
            pending_start = tile_start
            pending_stop = tile_start + tile_rows
    rows = range(pending_start, pending_stop)
    _finish_rows(args, sums, row_scales, previous_tile_start, rows, previous_panel, base_panel)
    return 0
