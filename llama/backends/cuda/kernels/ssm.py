"""Convolutions and scans that update the cached state in place. A unit of state is [elements][16 channels].

Each kernel serves both decode and prefill, with a tile of one token or of several.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cache.strategies.recurrent_state import UNIT_CHANNELS
from llama.backends.cuda.kernels.common import (
    INFINITY,
    LOG2_E,
    apply_activation,
    launch_dependents,
    load_cache_pointer,
    load_item,
    wait_for_dependencies,
)

_UNIT_CHANNELS = constexpr(UNIT_CHANNELS)


@dataclass(frozen=True, kw_only=True)
class StateLayout:
    """A state's shape and `ComponentLayout`. Offsets and sizes are in elements of `storage_dtype`."""

    num_channels: int
    size: int  # of one channel: the SSM's state size, or the convolution's kernel size minus one
    padded_size: int
    first_page: int
    slots_per_page: int
    first_page_offset: int
    page_size: int
    storage_dtype: tl.dtype


@dataclass(frozen=True, kw_only=True)
class ScanConstants:
    channels_per_group: int  # which share B and C
    channels_per_head: int  # which share Δ and D
    has_scalar_decay: bool  # whether A has one value for each head
    min_delta: float
    max_delta: float
    x_stride: int
    dt_stride: int
    b_stride: int
    c_stride: int
    z_stride: int


@triton.jit
def _locate_state(
    worklist: tensor, block_table: tensor, first_slot: tensor, channel: tensor, mask: tensor, STATE: constexpr
) -> tensor:
    """Return pointers to each channel's first element. Its other elements follow at a stride of `_UNIT_CHANNELS`."""
    slot = first_slot + channel // _UNIT_CHANNELS
    page_index = slot // STATE.slots_per_page
    page = tl.load(block_table + STATE.first_page + page_index, mask, 0).to(tl.int64)
    offset = slot % STATE.slots_per_page * (STATE.size * _UNIT_CHANNELS)
    offset += (page_index == 0).to(tl.int32) * STATE.first_page_offset
    cache = load_cache_pointer(worklist, STATE.storage_dtype)
    return cache + page * STATE.page_size + offset + channel % _UNIT_CHANNELS


@triton.jit
def load_state(
    worklist: tensor,
    index: tensor,
    first_slot: tensor,
    group: tensor,
    group_channel: tensor,
    GROUP_CHANNELS: constexpr,
    STATE: constexpr,
) -> tl.tuple:
    """Return (pointers, mask, float32 values), each [padded_size, channels], for the item's state in one group.

    `group_channel` [1, channels] counts within the group of `GROUP_CHANNELS`. The values are zero at position 0.
    """
    _first_token, _num_tokens, first_position, block_table, _part_index, _num_parts = load_item(worklist, index)
    group_slot = first_slot + group * ((GROUP_CHANNELS + _UNIT_CHANNELS - 1) // _UNIT_CHANNELS)
    channel_mask = group_channel < GROUP_CHANNELS
    state_index = tl.arange(0, STATE.padded_size)[:, None]
    channel_state = _locate_state(worklist, block_table, group_slot, group_channel, channel_mask, STATE)
    pointers = channel_state + state_index * _UNIT_CHANNELS
    mask = channel_mask & (state_index < STATE.size)
    return pointers, mask, tl.load(pointers, tl.where(first_position > 0, mask, False), 0).to(tl.float32)


@triton.jit
def compute_pairwise_decay(cumulative: tensor) -> tensor:
    """Return the decay from token j to token i at [i, j], and 0 for j > i, given the cumulative base-2 log decays."""
    token = tl.arange(0, cumulative.shape[0])
    return tl.exp2(tl.where(token[:, None] >= token[None, :], cumulative[:, None] - cumulative[None, :], -INFINITY))


@triton.jit
def _load_rounded(pointers: tensor, mask: tensor, STATE: constexpr) -> tensor:
    return tl.load(pointers, mask, 0).to(tl.float32).to(STATE.storage_dtype)


@triton.jit(do_not_specialize=["first_slot"])
def conv1d_kernel(
    out: tensor,
    x: tensor,
    weight: tensor,
    bias: tensor,
    worklist: tensor,
    first_slot: tensor,
    STATE: constexpr,
    X_STRIDE: constexpr,
    ACTIVATION: constexpr,
    TILE_TOKENS: constexpr,
    TILE_CHANNELS: constexpr,
    USE_PDL: constexpr,
) -> None:
    """weight: [kernel_size, num_channels]. Only a sequence's first tile reads the state, and that tile updates it."""
    launch_dependents(USE_PDL)
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    channel_mask = channel < STATE.num_channels
    tap = tl.arange(0, STATE.padded_size)[:, None]
    for index in range(tl.program_id(1), tl.load(worklist), tl.num_programs(1)):
        first_token, num_tokens, first_position, block_table, tile_index, _num_tiles = load_item(worklist, index)
        state = _locate_state(worklist, block_table, first_slot, channel, channel_mask, STATE)
        writes_state = tl.where(tile_index == 0, channel_mask, False)
        reads_state = tl.where(first_position > 0, writes_state, False)
        offset = tile_index * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
        inputs = x + first_token * X_STRIDE + channel
        y = tl.zeros([TILE_TOKENS, TILE_CHANNELS], tl.float32) + tl.load(bias + channel, channel_mask).to(tl.float32)
        for j in tl.static_range(constexpr(STATE.size)):
            cached = tl.load(state + (offset + j) * _UNIT_CHANNELS, reads_state & (offset + j < STATE.size), 0)
            y += cached.to(tl.float32) * tl.load(weight + j * STATE.num_channels + channel, channel_mask).to(tl.float32)
        shifted = tl.load(state + (tap + num_tokens) * _UNIT_CHANNELS, reads_state & (tap + num_tokens < STATE.size), 0)
        last_weight = tl.load(weight + STATE.size * STATE.num_channels + channel, channel_mask).to(tl.float32)
        wait_for_dependencies(USE_PDL)

        mask = channel_mask & (offset < num_tokens)
        source_offset = num_tokens - STATE.size + tap
        state_mask = writes_state & (tap < STATE.size)
        appended = _load_rounded(inputs + source_offset * X_STRIDE, state_mask & (source_offset >= 0), STATE)
        y += _load_rounded(inputs + offset * X_STRIDE, mask, STATE).to(tl.float32) * last_weight
        for lag in tl.static_range(1, min(TILE_TOKENS, STATE.size + 1)):
            lagged = _load_rounded(inputs + (offset - lag) * X_STRIDE, mask & (offset >= lag), STATE)
            lag_weight = tl.load(weight + (STATE.size - lag) * STATE.num_channels + channel, channel_mask)
            y += lagged.to(tl.float32) * lag_weight.to(tl.float32)
        tl.store(out + (first_token + offset) * STATE.num_channels + channel, apply_activation(y, ACTIVATION), mask)
        tl.debug_barrier()  # every thread has read the old state
        tl.store(state + tap * _UNIT_CHANNELS, tl.where(source_offset >= 0, appended, shifted), state_mask)
    wait_for_dependencies(USE_PDL)


@triton.jit
def _select_token(values: tensor, is_selected: tensor) -> tensor:
    """Return one token of a tile. This is free: a thread has all its tokens, and the compiler removes adding −0."""
    return tl.sum(tl.where(is_selected, values, tl.full([], -(2**31), tl.int32).to(tl.float32, bitcast=True)), 0)


@triton.jit
def _scan_sequentially(h: tensor, decay: tensor, delta_x: tensor, b: tensor, c: tensor) -> tl.tuple:
    """Return C·h for each token of a tile, and the last h. h: [state_size, channels]; delta_x: [tokens, channels]."""
    states = delta_x[:, None, :] * b[:, :, None]
    token = tl.arange(0, b.shape[0])[:, None, None]
    for i in tl.static_range(b.shape[0]):
        h = _select_token(decay, token == i) * h + _select_token(states, token == i)
        states = tl.where(token == i, h[None], states)
    return tl.sum(states * c[:, :, None], 1), h


@triton.jit
def _scan_with_matmuls(
    h: tensor, log_decay: tensor, delta_x: tensor, b: tensor, c: tensor, PRECISION: constexpr
) -> tl.tuple:
    """Compute `_scan_sequentially` in Mamba-2's dual form. `log_decay` [tokens] applies to all channels of the tile."""
    cumulative = tl.cumsum(log_decay, 0)
    y = tl.dot(c, h, input_precision=PRECISION) * tl.exp2(cumulative)[:, None]
    scores = tl.dot(c, tl.trans(b), input_precision=PRECISION) * compute_pairwise_decay(cumulative)
    y = tl.dot(scores, delta_x, y, input_precision=PRECISION)
    total = tl.min(cumulative)
    decayed_inputs = delta_x * tl.exp2(total - cumulative)[:, None]
    return y, tl.dot(tl.trans(b), decayed_inputs, h * tl.exp2(total), input_precision=PRECISION)


@triton.jit(do_not_specialize=["first_slot"])
def scan_kernel(
    out: tensor,
    x: tensor,
    dt: tensor,
    B: tensor,
    C: tensor,
    z: tensor,
    A: tensor,
    D: tensor,
    dt_bias: tensor,
    worklist: tensor,
    first_slot: tensor,
    STATE: constexpr,
    SCAN: constexpr,
    TILE_TOKENS: constexpr,
    TILE_CHANNELS: constexpr,
    PRECISION: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A: [state_size or 1, num_heads]. The state stays in float32 registers from a step's first token to its last.

    Unless `PRECISION` is None, the tile's channels share a head, and the scan runs on tensor cores.
    """
    launch_dependents(USE_PDL)
    tiles_per_group: constexpr = (SCAN.channels_per_group + TILE_CHANNELS - 1) // TILE_CHANNELS
    group = tl.program_id(0) // tiles_per_group
    group_channel = tl.program_id(0) % tiles_per_group * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    channel = group * SCAN.channels_per_group + group_channel
    channel_mask = group_channel < SCAN.channels_per_group
    head = channel // SCAN.channels_per_head
    state_index = tl.arange(0, STATE.padded_size)
    offset = tl.arange(0, TILE_TOKENS)
    if SCAN.has_scalar_decay:
        decay_rate = tl.load(A + head, channel_mask, 0) * LOG2_E
    else:
        decay_mask = channel_mask & (state_index < STATE.size)[:, None]
        decay_rate = tl.load(A + state_index[:, None] * STATE.num_channels + head, decay_mask, 0) * LOG2_E
    skip_weight = tl.load(D + head, channel_mask, 0).to(tl.float32)
    delta_bias = tl.load(dt_bias + head, channel_mask, 0).to(tl.float32)

    for index in range(tl.program_id(1), tl.load(worklist), tl.num_programs(1)):
        first_token, num_tokens, _first_position, _block_table, _part_index, _num_parts = load_item(worklist, index)
        state, state_mask, h = load_state(
            worklist, index, first_slot, group, group_channel, SCAN.channels_per_group, STATE
        )
        wait_for_dependencies(USE_PDL)
        for start in tl.range(
            0, num_tokens, TILE_TOKENS, num_stages=1 if TILE_TOKENS == 1 else 3 if PRECISION is None else 2
        ):
            token = (first_token + start + offset)[:, None]
            token_mask = (start + offset < num_tokens)[:, None]
            mask = token_mask & channel_mask
            b_offset = token * SCAN.b_stride + group * STATE.size + state_index
            c_offset = token * SCAN.c_stride + group * STATE.size + state_index
            bc_mask = token_mask & (state_index < STATE.size)
            inputs = tl.load(x + token * SCAN.x_stride + channel, mask, 0).to(tl.float32)
            delta = tl.load(dt + token * SCAN.dt_stride + head, mask, 0).to(tl.float32) + delta_bias
            gate = tl.load(z + token * SCAN.z_stride + channel, mask, 0).to(tl.float32)
            b = tl.load(B + b_offset, bc_mask, 0).to(tl.float32)
            c = tl.load(C + c_offset, bc_mask, 0).to(tl.float32)
            delta = tl.clamp(apply_activation(delta, "softplus"), SCAN.min_delta, SCAN.max_delta, tl.PropagateNan.ALL)
            delta = tl.where(mask, delta, 0)  # so that padding doesn't change h

            if PRECISION is None:
                y, h = _scan_sequentially(h, tl.exp2(delta[:, None, :] * decay_rate[None]), delta * inputs, b, c)
            else:
                y, h = _scan_with_matmuls(h, tl.min(delta * decay_rate, 1), delta * inputs, b, c, PRECISION)
            y = (y + skip_weight * inputs) * apply_activation(gate, "silu")
            tl.store(out + token * STATE.num_channels + channel, y, mask)
        tl.debug_barrier()  # every thread has read the old state
        tl.store(state, h, state_mask)
    wait_for_dependencies(USE_PDL)
