"""Interleaved memory streams: consecutive cache lines of the weights are distributed round-robin over several arrays.

A loop that reads several streams has a hardware prefetcher running ahead in each. Software prefetches can't replace
those on cores that keep few of them in flight.
"""

from typing import NamedTuple

from cache.common.math import ceil_div
from llama.backends.cpu.codegen.cpu_features import HOST, CpuFeatures
from llama.backends.cpu.codegen.ir_values import IRValue, to_llvm, unpack_fields
from llama.backends.cpu.codegen.pointers import I64, Pointer

CACHE_LINE_BYTES = 64
NUM_STREAMS = HOST.num_streams


class StreamLayout(NamedTuple):
    start: Pointer  # in the first stream
    stream_stride: int  # in bytes
    num_streams: int


class StreamAddressing:
    """Emits the address arithmetic for `layout`, which is a `StreamLayout` struct."""

    def __init__(self, cpu: CpuFeatures, layout: IRValue) -> None:
        fields = unpack_fields(layout, StreamLayout)
        self.cpu = cpu
        self.start: IRValue = fields.start
        self.stream_stride: IRValue = fields.stream_stride
        self.num_streams: IRValue = fields.num_streams

    def compute_step_stride(self, step_bytes: int) -> int:
        """Return the bytes by which each stream advances in a loop step that reads `step_bytes` in total."""
        if self.cpu.num_streams == 1:
            return step_bytes
        return ceil_div(step_bytes, self.cpu.num_streams * CACHE_LINE_BYTES) * CACHE_LINE_BYTES

    def locate(self, step_start: IRValue, offset: IRValue | int) -> IRValue:
        """Return the address of byte `offset` of the step that begins at `step_start` in the first stream."""
        if self.cpu.num_streams == 1:
            return step_start + offset
        builder = step_start.builder
        num_streams = I64(self.cpu.num_streams)
        line = builder.udiv(to_llvm(offset), I64(CACHE_LINE_BYTES))
        line_start = IRValue(builder, builder.udiv(line, num_streams)) * CACHE_LINE_BYTES
        offset_in_stream = line_start + IRValue(builder, builder.urem(to_llvm(offset), I64(CACHE_LINE_BYTES)))
        return step_start + self.stream_stride * IRValue(builder, builder.urem(line, num_streams)) + offset_in_stream
