"""Multiplies the outliers, the weights that int16 can't represent, by float32 inputs, one band of rows at a time."""

from typing import NamedTuple

from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Pointer, ceil_div, jit_function, jit_inline, prefetch
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, splat, store
from llama.backends.cpu.formats.base import RowBlock
from llama.backends.cpu.formats.int16.outlier_codegen import (
    BAND_SIZES,
    MAX_BAND_SIZE,
    MIN_BAND_SIZE,
    OUTLIERS_PER_RUN,
    SPAN_INPUTS,
    accumulate_outliers,
    transpose,
)
from llama.backends.cpu.formats.packed_weights import PackedWeights, get_streams


class OutlierScratchOffsets(NamedTuple):
    sums: int  # [output][row of the band]
    products: int  # [row][output]
    pending_rows: int  # [row of the band][input], until the band is full
    inputs: int  # [band][input][row of the band]


def reserve_outlier_scratch(layout: ScratchLayout, weights: PackedWeights, block_rows: int) -> OutlierScratchOffsets:
    width = weights.num_groups * GROUP_SIZE
    padded_rows = block_rows + MAX_BAND_SIZE
    return OutlierScratchOffsets(
        sums=layout.reserve(PANEL_WIDTH * MAX_BAND_SIZE),
        products=layout.reserve(padded_rows * PANEL_WIDTH),
        pending_rows=layout.reserve(MAX_BAND_SIZE * (width + LANES)),
        inputs=layout.reserve(padded_rows * width),
    )


@jit_inline
def _get_band_size(block: RowBlock) -> int:
    if block.num_rows <= BAND_SIZES[0]:
        return BAND_SIZES[0]
    return BAND_SIZES[1] if block.num_rows <= BAND_SIZES[1] else BAND_SIZES[2]


@jit_inline
def get_outliers(weights: PackedWeights, panel: int, input_index: int) -> tuple[Pointer, int]:
    """Return the outliers of `panel` in the span that contains `input_index`, and their number."""
    num_spans = ceil_div(weights.num_inputs, SPAN_INPUTS)
    bounds = weights.metadata.first_outliers + (panel * num_spans + input_index // SPAN_INPUTS)
    return weights.metadata.outliers + bounds[0], bounds[1] - bounds[0]


@jit_inline
def get_row_buffer(weights: PackedWeights, block: RowBlock, row: int) -> Pointer:
    """Return where the float32 copy of `row` must be written before `transpose_full_band`."""
    stride = weights.num_groups * GROUP_SIZE + LANES
    return block.scratch + (block.offsets.pending_rows + (row & _get_band_size(block) - 1) * stride)


@jit_inline
def transpose_full_band(weights: PackedWeights, block: RowBlock, row: int) -> None:
    """If `row` is the last of its band or of the block, transpose the pending rows into `inputs`."""
    band_size = _get_band_size(block)
    width = weights.num_groups * GROUP_SIZE
    if (row + 1) & band_size - 1 == 0 or row + 1 == block.num_rows:
        for unused_row in range(row + 1, (row | band_size - 1) + 1):  # stale bits may be subnormal, which can be slow
            for i in range(0, width, LANES):
                store(get_row_buffer(weights, block, unused_row) + i, splat(0))
        inputs = block.scratch + (block.offsets.inputs + (row & -band_size) * width)
        transpose(band_size, block.scratch + block.offsets.pending_rows, width + LANES, width, inputs, band_size)


@jit_function
def multiply_outliers(weights: PackedWeights, block: RowBlock, panel: int, prefetch_address: Pointer) -> int:
    """Write the products of the outliers of `panel` and the rows of `block` to `products`.

    With few rows it also prefetches, so that memory is not idle. Returns the number of bytes prefetched from each
    stream at `prefetch_address`.
    """
    band_size = _get_band_size(block)
    width = weights.num_groups * GROUP_SIZE
    sums = block.scratch + block.offsets.sums
    prefetched_bytes = 0
    next_outliers, num_next_outliers = get_outliers(weights, panel + 1, 0)
    for i in range(0, num_next_outliers + LANES, LANES):
        prefetch(next_outliers + i)
    for row in range(0, block.num_rows, band_size):
        for i in range(0, PANEL_WIDTH * band_size, LANES):
            store(sums + i, splat(0))
        for span_start in range(0, width, SPAN_INPUTS):
            outliers, num_outliers = get_outliers(weights, panel, span_start)
            num_runs = num_outliers // OUTLIERS_PER_RUN
            inputs = block.scratch + (block.offsets.inputs + row * width + span_start * band_size)
            streams = get_streams(weights, prefetch_address + prefetched_bytes)
            accumulate_outliers(band_size, outliers, num_runs, inputs, sums, streams)
            if band_size == MIN_BAND_SIZE:
                prefetched_bytes += num_runs * CACHE_LINE_BYTES
        for output in range(0, PANEL_WIDTH, LANES):
            products = block.scratch + (block.offsets.products + row * PANEL_WIDTH + output)
            transpose(LANES, sums + output * band_size, band_size, band_size, products, PANEL_WIDTH)
    return prefetched_bytes
