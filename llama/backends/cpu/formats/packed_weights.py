"""The memory layout that all weight formats share.

A panel holds the weights of 32 outputs as [word][output][element of the word], in groups of 64 inputs. With a gate, it
holds 16 outputs of g and the matching 16 of u. The cache lines are interleaved over the streams of `memory_streams`.
"""

from typing import Any, NamedTuple

from llama.backends.cpu.codegen.memory_streams import StreamLayout
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Pointer, as_bytes, jit_inline
from llama.backends.cpu.codegen.simd import load, store

GROUP_WEIGHTS = GROUP_SIZE * PANEL_WIDTH


class PackedWeights(NamedTuple):
    data: Pointer  # its element type is that of the weights after decompression
    num_inputs: int
    num_panels: int
    num_groups: int  # in each panel
    num_streams: int
    stream_stride: int  # in bytes
    group_stride: int  # in bytes, within each stream
    scales: Pointer  # bfloat16: [panel][group][output] for int8, [panel][output] for int16, and empty for floats
    scales_per_group: int  # of each output. The 4-bit formats have several, as float16 or float32
    metadata: Any  # an instance of the format's `metadata_class`, by whose type the kernels identify the format


@jit_inline
def get_group_address(weights: PackedWeights, panel: int, group: int) -> Pointer:
    """Return a byte pointer into the first stream."""
    return as_bytes(weights.data) + (panel * weights.num_groups + group) * weights.group_stride


@jit_inline
def get_streams(weights: PackedWeights, start: Pointer) -> StreamLayout:
    return StreamLayout(start=start, stream_stride=weights.stream_stride, num_streams=weights.num_streams)


@jit_inline
def get_group_scales(weights: PackedWeights, panel: int, group: int) -> Pointer:
    return weights.scales + (panel * weights.num_groups + group) * weights.scales_per_group * PANEL_WIDTH


@jit_inline
def load_scale(scale: Pointer, buffer: Pointer) -> Any:
    """Return the 16-bit float at `scale` as a float32. It overwrites one vector of `buffer`."""
    store(buffer, load(scale))
    return buffer[0]
