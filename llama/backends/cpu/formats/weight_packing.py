"""Writes weights in the panel layout of `PackedWeights`. The weight formats build on these functions."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cpu.allocator import BumpAllocator, get_data_address, get_element_type
from llama.backends.cpu.codegen.memory_streams import CACHE_LINE_BYTES, NUM_STREAMS
from llama.backends.cpu.codegen.microkernel import ELEMENTS_PER_WORD, GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Address
from llama.backends.cpu.codegen.simd import LANES
from llama.backends.cpu.codegen.weight_compression import BLOCK_WEIGHTS
from llama.backends.cpu.formats.packed_weights import GROUP_WEIGHTS, PackedWeights

SLAB_WEIGHTS = 1 << 19  # are packed at a time, which bounds the size of the temporary copies
MIN_PARALLEL_WEIGHTS = 1 << 25  # for a smaller matrix, starting threads can take longer than it saves
MAX_PACKING_THREADS = 8  # each has its own temporary copies

ResultT = TypeVar("ResultT")


def pad_rows(rows: Tensor, multiple: int) -> Tensor:
    """Append zeros along the first dimension, up to a multiple of `multiple`."""
    num_missing = -len(rows) % multiple
    return torch.cat([rows, rows.new_zeros(num_missing, *rows.shape[1:])]) if num_missing else rows


def interleave_gate_halves(rows: Tensor) -> Tensor:
    """Reorder the first dimension from all of g and then all of u to alternating runs of 16 of each."""
    halves = [pad_rows(half, LANES).unflatten(0, (-1, LANES)) for half in rows.chunk(2)]
    return torch.stack(halves, 1).flatten(0, 2)


def stack_matrices(matrices: Tensor, is_gated: bool) -> Tensor:
    """Concatenate the rows of `matrices` [num_matrices, num_outputs, num_inputs], each padded to whole panels."""
    num_matrices, num_outputs, num_inputs = matrices.shape
    stacked = matrices.new_zeros(num_matrices, ceil_div(num_outputs, PANEL_WIDTH) * PANEL_WIDTH, num_inputs)
    for matrix, destination in zip(matrices, stacked, strict=True):
        rows = interleave_gate_halves(matrix) if is_gated else matrix
        destination[: len(rows)] = rows
    return stacked.flatten(0, 1)


def pack_bias(allocator: BumpAllocator, bias: Tensor | None, is_gated: bool) -> Address:
    if bias is not None:
        bias = pad_rows(interleave_gate_halves(bias) if is_gated else bias, PANEL_WIDTH)
    return allocator.copy_tensor(bias)


def map_slabs(pack_slab: Callable[[int, Tensor], ResultT], weight: Tensor) -> list[ResultT]:
    """Call `pack_slab(first_panel, slab)` for each slab of `weight`, and return the results in order.

    A slab is [num_panels, 32, num_groups, 64], padded with zeros. The calls may be concurrent.
    """
    slab_rows = PANEL_WIDTH * max(1, SLAB_WEIGHTS // (PANEL_WIDTH * weight.shape[1]))

    def pack_rows(first_row: int) -> ResultT:
        slab = weight[first_row : first_row + slab_rows]
        slab = F.pad(slab, (0, -slab.shape[1] % GROUP_SIZE, 0, -len(slab) % PANEL_WIDTH))
        return pack_slab(first_row // PANEL_WIDTH, slab.view(-1, PANEL_WIDTH, slab.shape[1] // GROUP_SIZE, GROUP_SIZE))

    first_rows = range(0, len(weight), slab_rows)
    if weight.numel() < MIN_PARALLEL_WEIGHTS:
        return list(map(pack_rows, first_rows))
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # otherwise each thread would start its own team of threads
    try:
        with ThreadPoolExecutor(min(num_threads, MAX_PACKING_THREADS)) as executor:
            return list(executor.map(pack_rows, first_rows))
    finally:
        torch.set_num_threads(num_threads)


def to_panel_order(slab: Tensor) -> Tensor:
    """Return the elements of `slab` in the order [panel][group][word][output][element of the word]."""
    word_dtype = torch.int32 if ELEMENTS_PER_WORD[get_element_type(slab.dtype)] > 1 else slab.dtype
    return slab.view(word_dtype).permute(0, 2, 3, 1).contiguous().view(slab.dtype)


class PanelWriter:
    """Allocates a packed matrix of `shape`, and fills it one slab at a time.

    `dtype` is that of the weights after decompression. In a compressed format, a block of 128 weights takes
    `compressed_block_lines` cache lines, or each element packs `weights_per_element` weights. Each output has
    `scales_per_output` scales.
    """

    def __init__(
        self,
        allocator: BumpAllocator,
        shape: torch.Size,
        dtype: torch.dtype,
        *,
        compressed_block_lines: int | None = None,
        weights_per_element: int = 1,
        scales_per_output: int = 0,
        scales_per_group: int = 1,
        scale_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self._dtype = dtype
        self._scales_per_group = scales_per_group
        self._num_inputs = shape[1]
        self.num_panels = ceil_div(shape[0], PANEL_WIDTH)
        self.num_groups = ceil_div(shape[1], GROUP_SIZE)
        self._num_streams = min(NUM_STREAMS, compressed_block_lines or NUM_STREAMS)
        block_lines = compressed_block_lines or BLOCK_WEIGHTS * dtype.itemsize // CACHE_LINE_BYTES
        group_lines = GROUP_WEIGHTS // BLOCK_WEIGHTS * block_lines // weights_per_element
        self._group_lines = group_lines // self._num_streams  # in each stream
        # An odd number of cache lines maps the streams to different cache sets.
        stream_lines = self.num_panels * self.num_groups * self._group_lines | 1
        data = allocator.allocate(self._num_streams * stream_lines * CACHE_LINE_BYTES, torch.uint8)
        self._streams = data.view(self._num_streams, stream_lines, CACHE_LINE_BYTES)
        scales = allocator.allocate(self.num_panels * scales_per_output * PANEL_WIDTH, scale_dtype)
        self._scales = scales.view(self.num_panels, scales_per_output, PANEL_WIDTH)

    def write_blocks(self, first_panel: int, lines: Sequence[np.ndarray]) -> None:
        """Write a slab's blocks. `lines[i]` is uint8 [num_blocks, 64], and holds cache line i of every block."""
        first_line = first_panel * self.num_groups * self._group_lines
        block_stride = len(lines) // self._num_streams
        for index, data in enumerate(lines):
            line_in_stream, stream = divmod(index, self._num_streams)
            self._streams.numpy()[stream, first_line + line_in_stream :: block_stride][: len(data)] = data

    def write_uncompressed(self, first_panel: int, slab: Tensor) -> None:
        lines = to_panel_order(slab).view(torch.uint8).view(-1, self._num_streams, CACHE_LINE_BYTES)
        self.write_blocks(first_panel, list(lines.numpy().swapaxes(0, 1)))

    def write_scales(self, first_panel: int, scales: Tensor) -> None:
        """Write a slab's `scales` [num_panels, 32, scales_per_output]."""
        self._scales[first_panel : first_panel + len(scales)] = scales.mT

    def build(self, metadata: Any) -> PackedWeights:
        return PackedWeights(
            data=get_data_address(self._streams.view(self._dtype)),
            num_inputs=self._num_inputs,
            num_panels=self.num_panels,
            num_groups=self.num_groups,
            num_streams=self._num_streams,
            stream_stride=self._streams[0].nbytes,
            group_stride=self._group_lines * CACHE_LINE_BYTES,
            scales=get_data_address(self._scales),
            scales_per_group=self._scales_per_group,
            metadata=metadata,
        )
