"""A roofline model: a workload's time at the memory bandwidth and multiply-add rate that microbenchmarks measure."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from benchmarks.cpu.arrivals import make_batching_step, simulate_arrivals
from benchmarks.cpu.step_cost import StepCostCounter
from llama.backends.cpu.allocator import map_memory
from llama.backends.cpu.codegen import amx
from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.microkernel import emit_multiply_add
from llama.backends.cpu.codegen.pointers import (
    I64,
    as_bfloat16,
    as_bytes,
    as_floats,
    define_intrinsic,
    emit_pointer_cast,
    intrinsic,
    prefetch,
)
from llama.backends.cpu.codegen.simd import FLOATS, INTS, LANES, load, maximum, reduce_max, splat
from llama.backends.cpu.formats.registry import find_formats
from llama.backends.cpu.kernels.gemm_amx import NUM_INTERLEAVED_PAGES, PAGE_BYTES, prefetch_pages
from llama.cache_config import build_cache_config
from llama.models import read_config
from llama.options import ModelOptions
from llama.system_resources import count_usable_cores

BUFFER_BYTES = 512 << 20
NUM_READ_PASSES = 3
NUM_READ_STREAMS = 4
NUM_MULTIPLY_ITERATIONS = 8_000_000
MULTIPLY_ADDS_PER_LANE = {"float32": 1, "bfloat16": 2, "int16": 2, "int8": 4}
VECTOR_BYTES = 4 * LANES

#: Takes the positions that a step computes for each sequence. Returns seconds [weights, state][memory, compute].
CostModel = Callable[[Collection[range]], np.ndarray]


@numba.njit(nogil=True)
def _read_with_prefetch(address: int, num_bytes: int, interleaves_pages: bool) -> float:
    data = as_floats(address)
    maxima = splat(0)
    prefetched_address = address
    for index in range(0, num_bytes // 4, LANES):
        if interleaves_pages:
            target_address = address + 4 * index + NUM_INTERLEAVED_PAGES * PAGE_BYTES
            prefetched_address = prefetch_pages(prefetched_address, target_address)
        else:
            prefetch(data + index + 1024)
        maxima = maximum(load(data + index), maxima)
    return float(reduce_max(maxima))


@numba.njit(nogil=True)
def _read_streams(address: int, num_bytes: int) -> float:
    """Read several streams with only the hardware prefetcher, which gets more bandwidth on some cores."""
    data = as_floats(address)
    maxima = splat(0)
    stream_length = num_bytes // 4 // NUM_READ_STREAMS - LANES
    for index in range(0, stream_length, LANES):
        for stream in range(NUM_READ_STREAMS):
            maxima = maximum(load(data + (stream * stream_length + index)), maxima)
    return float(reduce_max(maxima))


@cache
def _compile_amx_loop(dtype: str) -> Callable[[int], None]:
    cast = as_bytes if dtype == "int8" else as_bfloat16

    @numba.njit("void(int64)", nogil=True)
    def run_loop(address: int) -> None:
        amx.configure_tiles()
        for _ in range(NUM_MULTIPLY_ITERATIONS):
            amx.multiply_tiles(cast(address), 0, 4, 6)
            amx.multiply_tiles(cast(address), 1, 4, 7)
            amx.multiply_tiles(cast(address), 2, 5, 6)
            amx.multiply_tiles(cast(address), 3, 5, 7)
        amx.release_tiles()

    return run_loop


@cache
def _compile_simd_loop(dtype: str) -> Callable[[int], None]:
    """The accumulators stay in registers. They are loaded first and stored last, so LLVM can't remove the loop."""

    def emit_loop(builder: ir.IRBuilder, data: ir.Value) -> None:
        sum_type = INTS if dtype.startswith("int") else FLOATS
        pointers = [
            emit_pointer_cast(builder, builder.gep(data, [I64(VECTOR_BYTES * index)]), sum_type)
            for index in range(HOST.num_accumulators)
        ]
        accumulators = [cgutils.alloca_once_value(builder, builder.load(pointer, align=1)) for pointer in pointers]
        with cgutils.for_range(builder, I64(NUM_MULTIPLY_ITERATIONS)) as loop:
            offset = builder.and_(loop.index, I64(VECTOR_BYTES))
            words = builder.load(emit_pointer_cast(builder, builder.gep(data, [offset]), INTS), align=1)
            column = builder.bitcast(words, FLOATS) if dtype == "float32" else words
            for accumulator in accumulators:
                # If multiply and add are separate instructions, LLVM would compute identical products only once.
                operand = builder.load(accumulator) if sum_type is INTS and not HOST.has_vnni else column
                total = emit_multiply_add(builder, HOST, dtype, operand, words, builder.load(accumulator))
                builder.store(total, accumulator)
        for pointer, accumulator in zip(pointers, accumulators, strict=True):
            builder.store(builder.load(accumulator), pointer, align=1)

    multiply_add = intrinsic(lambda typing_context, data: define_intrinsic(types.void, (data,), emit_loop))

    @numba.njit("void(int64)", nogil=True)
    def run_loop(address: int) -> None:
        multiply_add(as_floats(address))

    return run_loop


class Roofline:
    """A runner whose steps take the greater of their memory time and compute time, with no speculative decoding."""

    def __init__(self, options: ModelOptions, weights_bytes: int) -> None:
        config = read_config(Path(options.model))
        self._cost_counter = StepCostCounter(build_cache_config(config, options), weights_bytes)
        fastest_format = find_formats(config.dtype, options, is_recurrent=bool(config.ssm))[0]
        self._activation_format = fastest_format.activations
        self._num_threads = count_usable_cores()
        self._thread_pool = ThreadPoolExecutor(self._num_threads)
        self._buffer = map_memory(BUFFER_BYTES).zero_()
        self._bytes_per_thread = BUFFER_BYTES // self._num_threads

    def prepare(self, prefix: list[int], num_clients: int, max_length: int) -> None:
        self._prefix_length = len(prefix)

    def run(self, prompts: list[list[int]], output_length: int, arrival_times: list[float]) -> list[float]:
        cost_model = self.measure_cost_model()

        def estimate_batch(positions_by_client: dict[int, range]) -> float:
            return cost_model(positions_by_client.values()).sum(axis=0).max()

        prompt_positions = range(self._prefix_length, self._prefix_length + len(prompts[0]))
        return simulate_arrivals(arrival_times, make_batching_step(prompt_positions, output_length, estimate_batch))

    def measure_cost_model(self) -> CostModel:
        """Run the microbenchmarks, and return a cost model for the host's current speed."""
        bandwidth = self._measure_bandwidth()
        gemm_rate = self._measure_multiply_add_rate(self._activation_format.dtype, self._activation_format.uses_amx)
        attention_rate = self._measure_multiply_add_rate("int16", uses_amx=False)
        float32_rate = self._measure_multiply_add_rate("float32", uses_amx=False)

        def estimate_seconds(batch: Collection[range]) -> np.ndarray:
            cost = self._cost_counter.count_step(batch, self._prefix_length)
            mixer_seconds = cost.attention_multiply_adds / attention_rate + cost.delta_rule_multiply_adds / float32_rate
            return np.array(
                [
                    [cost.weight_bytes / bandwidth, cost.gemm_multiply_adds / gemm_rate],
                    [cost.state_bytes / bandwidth, mixer_seconds],
                ]
            )

        return estimate_seconds

    def _measure_bandwidth(self) -> float:
        """Return bytes/s, with the faster of two access patterns."""

        def read_single_stream(address: int) -> None:
            for _ in range(NUM_READ_PASSES):
                _read_with_prefetch(address, self._bytes_per_thread, HOST.has_amx)

        def read_multiple_streams(address: int) -> None:
            for _ in range(NUM_READ_PASSES):
                _read_streams(address, self._bytes_per_thread)

        seconds = min(self._measure_seconds(read_single_stream), self._measure_seconds(read_multiple_streams))
        return NUM_READ_PASSES * BUFFER_BYTES / seconds

    def _measure_multiply_add_rate(self, dtype: str, uses_amx: bool) -> float:
        if uses_amx:
            run_loop = _compile_amx_loop(dtype)
            vectors_per_iteration = 4 * amx.REGISTER_ROWS * LANES
        else:
            run_loop = _compile_simd_loop(dtype)
            vectors_per_iteration = HOST.num_accumulators
        num_vectors = self._num_threads * NUM_MULTIPLY_ITERATIONS * vectors_per_iteration
        return num_vectors * LANES * MULTIPLY_ADDS_PER_LANE[dtype] / self._measure_seconds(run_loop)

    def _measure_seconds(self, function: Callable[[int], object]) -> float:
        """Time `function` on all threads at once. Each call gets the address of its own part of the buffer."""
        start_time = time.perf_counter()
        addresses = self._buffer.data_ptr() + np.arange(self._num_threads) * self._bytes_per_thread
        list(self._thread_pool.map(function, addresses))
        return time.perf_counter() - start_time
