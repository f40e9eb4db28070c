"""The convolution and the scan. Both update the cache in place, so a 16-bit state is rounded after every token.

A layer's parameters are stored unit by unit, in the same way as its state.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from cache.strategies import StateKind
from llama.backends.batch import FIRST_POSITION, FIRST_TOKEN, NUM_TOKENS
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.pointers import (
    Address,
    Pointer,
    as_longs,
    cast_like,
    ceil_div,
    get_address,
    jit_function,
    jit_inline,
    prefetch,
)
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import (
    LANES,
    Vec,
    exp2,
    fma,
    load,
    load_first,
    maximum,
    minimum,
    silu,
    softplus,
    splat,
    store,
    store_first,
)
from llama.backends.cpu.kernels.batch_metadata import (
    COUNT_TASKS,
    BatchMetadata,
    MatrixView,
    get_row,
    get_sequence_fields,
)
from llama.backends.cpu.kernels.state_layout import (
    FIRST_CHANNEL,
    GROUP_COLUMN,
    MAX_UNITS_PER_TASK,
    NUM_CHANNELS,
    UNIT_FIELDS,
    StateLayout,
    build_state_layout,
    locate_unit,
)
from llama.backends.op_specs import LayerCacheRef

SCRATCH_LAYOUT = ScratchLayout()
_UNIT_ADDRESSES = SCRATCH_LAYOUT.reserve(MAX_UNITS_PER_TASK, "int64")
_DELTAS = SCRATCH_LAYOUT.reserve(MAX_UNITS_PER_TASK * LANES)


def pack_state_units(
    allocator: BumpAllocator, cache: LayerCacheRef, kind: StateKind, parameters: Tensor, num_groups: int = 1
) -> tuple[StateLayout, Address]:
    """Return the layout of a layer's state, and a copy of `parameters` [num_channels, n] as [num_units, n, 16]."""
    group_size = len(parameters) // num_groups
    layout = build_state_layout(allocator, cache, kind, num_groups, group_size)
    padded = F.pad(parameters.unflatten(0, (num_groups, group_size)), (0, 0, 0, -group_size % LANES))
    return layout, allocator.copy_tensor(padded.reshape(layout.num_units, LANES, -1).mT)


@jit_inline
def _count_tasks(layout: StateLayout, batch: BatchMetadata) -> int:
    return batch.num_sequences * ceil_div(layout.num_units, layout.units_per_task)


@jit_function
def _begin_task(layout: StateLayout, batch: BatchMetadata, task: int, addresses: Pointer) -> tuple[int, int, int, int]:
    """Write the `addresses` of the task's units, and zero the units if the sequence is at position 0.

    Returns the start and stop of the task's tokens, and those of its units.
    """
    sequence_index, range_index = divmod(task, ceil_div(layout.num_units, layout.units_per_task))
    fields = get_sequence_fields(batch, sequence_index)
    first_unit = range_index * layout.units_per_task
    stop_unit = min(layout.num_units, first_unit + layout.units_per_task)
    for index in range(first_unit, stop_unit):
        state = locate_unit(layout, batch, fields, index)
        addresses[index - first_unit] = get_address(state)
        for n in range(layout.depth):
            if fields[FIRST_POSITION]:
                prefetch(state + n * LANES)
            else:
                store(state + n * LANES, splat(0))
    return fields[FIRST_TOKEN], fields[FIRST_TOKEN] + fields[NUM_TOKENS], first_unit, stop_unit


@jit_inline
def _load_channels(matrix: MatrixView, token: int, unit: Pointer) -> Vec:
    return load_first(get_row(matrix, token) + unit[FIRST_CHANNEL], unit[NUM_CHANNELS])


class Conv1dArgs(NamedTuple):
    layout: StateLayout
    weights: Pointer  # for each unit, depth + 1 taps with the oldest first, and then the bias
    applies_silu: int
    x: MatrixView
    out: MatrixView


def convolve(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    layout = args.layout
    if task == COUNT_TASKS:
        return _count_tasks(layout, batch)
    depth = layout.depth
    addresses = as_longs(scratch + _UNIT_ADDRESSES)
    first_token, stop_token, first_unit, stop_unit = _begin_task(layout, batch, task, addresses)
    for token in range(first_token, stop_token):
        for index in range(first_unit, stop_unit):
            unit = layout.units + index * UNIT_FIELDS
            history = cast_like(layout.state_type, addresses[index - first_unit])
            weights = args.weights + index * (depth + 2) * LANES
            y = fma(load(history), load(weights), load(weights + (depth + 1) * LANES))
            for tap in range(1, depth + 1):
                x = load(history + tap * LANES) if tap < depth else _load_channels(args.x, token, unit)
                store(history + (tap - 1) * LANES, x)
                y = fma(load(history + (tap - 1) * LANES), load(weights + tap * LANES), y)
            store(get_row(args.out, token) + unit[FIRST_CHANNEL], silu(y) if args.applies_silu else y)
    return 0


class ScanConstants(NamedTuple):
    layout: StateLayout
    parameters: Pointer  # for each unit, dt_bias, D, and then `num_decays` vectors of A · log₂e
    num_decays: int  # 1 if A is constant along the state
    head_dim: int  # the number of channels that share a dt
    min_delta: float
    max_delta: float


class ScanArgs(NamedTuple):
    constants: ScanConstants
    x: MatrixView
    dt: MatrixView
    B: MatrixView
    C: MatrixView
    z: MatrixView
    out: MatrixView


@jit_inline
def _load_dt(args: ScanArgs, token: int, unit: Pointer, buffer: Pointer) -> Vec:
    """Return the dt of each channel of `unit`. It may overwrite the vector at `buffer`."""
    head_dim = args.constants.head_dim
    if head_dim == 1:
        return _load_channels(args.dt, token, unit)
    dt = get_row(args.dt, token)
    if head_dim % LANES == 0:
        return splat(dt[unit[FIRST_CHANNEL] // head_dim])
    for lane in range(unit[NUM_CHANNELS]):
        buffer[lane] = dt[(unit[FIRST_CHANNEL] + lane) // head_dim]
    return load_first(buffer, unit[NUM_CHANNELS])


@jit_inline
def _update_state(h: Pointer, n: int, decay: Vec, delta_x: Vec, B: Pointer, C: Pointer, y: Vec) -> Vec:
    """Update element `n` of the state `h`, and return `y` plus its contribution."""
    store(h + n * LANES, fma(decay, load(h + n * LANES), delta_x * splat(B[n])))
    return fma(load(h + n * LANES), splat(C[n]), y)


def scan(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    constants = args.constants
    layout = constants.layout
    if task == COUNT_TASKS:
        return _count_tasks(layout, batch)
    addresses = as_longs(scratch + _UNIT_ADDRESSES)
    deltas = scratch + _DELTAS
    parameter_stride = (constants.num_decays + 2) * LANES
    first_token, stop_token, first_unit, stop_unit = _begin_task(layout, batch, task, addresses)
    for token in range(first_token, stop_token):
        # Δ is a long dependency chain, so a separate loop lets the processor overlap the chains of the units.
        for index in range(first_unit, stop_unit):
            buffer = deltas + (index - first_unit) * LANES
            dt = _load_dt(args, token, layout.units + index * UNIT_FIELDS, buffer)
            delta = softplus(dt + load(constants.parameters + index * parameter_stride))
            delta = minimum(maximum(delta, splat(constants.min_delta)), splat(constants.max_delta))
            store(buffer, fma(dt, splat(0), delta))  # NaN for a non-finite dt, which softplus and the clamp would hide
        for index in range(first_unit, stop_unit):
            unit = layout.units + index * UNIT_FIELDS
            h = cast_like(layout.state_type, addresses[index - first_unit])
            D = constants.parameters + (index * parameter_stride + LANES)
            A = D + LANES
            B = get_row(args.B, token) + unit[GROUP_COLUMN]
            C = get_row(args.C, token) + unit[GROUP_COLUMN]
            x = _load_channels(args.x, token, unit)
            delta = load(deltas + (index - first_unit) * LANES)
            delta_x = delta * x
            y = load(D) * x
            if constants.num_decays == 1:
                decay = exp2(delta * load(A))
                y1 = y2 = y3 = splat(0)
                for n in range(layout.depth):  # rotating four accumulators hides the latency of the additions
                    y, y1, y2, y3 = y1, y2, y3, _update_state(h, n, decay, delta_x, B, C, y)
                y = (y + y1) + (y2 + y3)
            else:
                for n in range(layout.depth):
                    y = _update_state(h, n, exp2(delta * load(A + n * LANES)), delta_x, B, C, y)
            gate = silu(_load_channels(args.z, token, unit))
            store_first(get_row(args.out, token) + unit[FIRST_CHANNEL], y * gate, unit[NUM_CHANNELS])
    return 0
