"""The convolution and the scan of a state-space layer."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from cache.common.math import ceil_div
from cache.strategies import StateKind
from cache.strategies.recurrent_state import UNIT_CHANNELS
from llama.backends.base import PreparedOp
from llama.backends.cuda.batch_metadata import DecodeWorklist, GraphInputs, PrefillWorklist, Worklist
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.kernels.common import to_triton_dtype
from llama.backends.cuda.kernels.ssm import ScanConstants, StateLayout, conv1d_kernel, scan_kernel
from llama.backends.op_specs import ConvolutionSpec, LayerCacheRef, ScanSpec

MIN_CONV_TILE_TOKENS = 16
MAX_PROGRAMS_PER_SM = 32  # the programs loop over any further items of their worklist


class ScanTileConfig(NamedTuple):
    num_tokens: int
    num_channels: int
    num_warps: int
    uses_tensor_cores: bool = False


class RecurrentOp:
    """An operation that updates one kind of recurrent state. It launches its kernel for decode, then for prefill."""

    def __init__(
        self, device: CudaDevice, cache: LayerCacheRef, kind: StateKind, num_channels: int, prefill_tile_tokens: int
    ) -> None:
        self._device = device
        self._num_channels = num_channels
        self._component_layout = layout = cache.block_layout.components[kind]
        self._storage_dtype: torch.dtype = getattr(torch, cache.block_layout.strategy.dtype)
        self._first_slot = layout.first_slot + cache.layer_index * layout.component.num_units
        self.worklists: tuple[Worklist, ...] = (
            DecodeWorklist(strategy_index=cache.strategy_index),
            PrefillWorklist(strategy_index=cache.strategy_index, tile_tokens=prefill_tile_tokens),
        )

    def _build_state_layout(self, page_bytes: int) -> StateLayout:
        layout = self._component_layout
        element_bytes = self._storage_dtype.itemsize
        size = layout.component.unit_bytes // UNIT_CHANNELS // element_bytes
        return StateLayout(
            num_channels=self._num_channels,
            size=size,
            padded_size=next_power_of_2(size),
            first_page=layout.first_page,
            slots_per_page=layout.slots_per_page,
            first_page_offset=layout.first_page_offset // element_bytes,
            page_size=page_bytes // element_bytes,
            storage_dtype=to_triton_dtype(self._storage_dtype),
        )

    def _list_active_worklists(self, inputs: GraphInputs) -> list[Worklist]:
        return [worklist for worklist in self.worklists if worklist in inputs.worklists]

    def _compute_grid(self, num_channel_tiles: int, max_items: int) -> tuple[int, int]:
        max_programs = MAX_PROGRAMS_PER_SM * self._device.num_sms
        return num_channel_tiles, min(max_items, ceil_div(max_programs, num_channel_tiles))


class CudaConvolution(RecurrentOp, PreparedOp[ConvolutionSpec]):
    def __init__(self, device: CudaDevice, spec: ConvolutionSpec) -> None:
        num_channels, kernel_size = spec.weight.shape
        tile_tokens = max(MIN_CONV_TILE_TOKENS, next_power_of_2(kernel_size))
        super().__init__(device, spec.cache, "conv", num_channels, tile_tokens)
        self.weights = (spec.weight.T.contiguous(), spec.bias)
        self._activation = "silu" if spec.applies_silu else "identity"

    def run(self, x: Tensor, inputs: GraphInputs, page_bytes: int) -> Tensor:
        out = x.new_empty(x.shape)
        state_layout = self._build_state_layout(page_bytes)
        for worklist in self._list_active_worklists(inputs):
            tile_tokens = 1
            tile_channels = 256
            if isinstance(worklist, PrefillWorklist):
                tile_tokens = worklist.tile_tokens
                tile_channels = 128
            grid = self._compute_grid(ceil_div(self._num_channels, tile_channels), worklist.get_capacity(inputs.bucket))
            args = (out, x, *self.weights, inputs.worklists[worklist], self._first_slot)
            constants = (state_layout, x.stride(0), self._activation, tile_tokens, tile_channels)
            self._device.launch(conv1d_kernel, grid, *args, *constants)
        return out


class CudaScan(RecurrentOp, PreparedOp[ScanSpec]):
    def __init__(self, device: CudaDevice, spec: ScanSpec) -> None:
        # A scan is sequential, so one item covers all of a sequence's tokens.
        super().__init__(device, spec.cache, "ssm", spec.config.num_channels, device.limits.max_num_batched_tokens)
        self._config = spec.config
        self.weights = (spec.A.view(len(spec.D), -1).T.contiguous(), spec.D, spec.dt_bias)

    def run(
        self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor, inputs: GraphInputs, page_bytes: int
    ) -> Tensor:
        config = self._config
        out = x.new_empty(x.shape)
        state_layout = self._build_state_layout(page_bytes)
        decays_per_head, num_heads = self.weights[0].shape
        constants = ScanConstants(
            channels_per_group=config.num_channels // config.num_groups,
            channels_per_head=config.num_channels // num_heads,
            has_scalar_decay=decays_per_head == 1,
            min_delta=float(config.dt_limits[0]),
            max_delta=float(config.dt_limits[1]),
            x_stride=x.stride(0),
            dt_stride=dt.stride(0),
            b_stride=B.stride(0),
            c_stride=C.stride(0),
            z_stride=z.stride(0),
        )

        def launch_scan(worklist: Worklist, tile: ScanTileConfig) -> None:
            precision = choose_matmul_precision(x.dtype) if tile.uses_tensor_cores else None
            num_channel_tiles = config.num_groups * ceil_div(constants.channels_per_group, tile.num_channels)
            grid = self._compute_grid(num_channel_tiles, worklist.get_capacity(inputs.bucket))
            args = (out, x, dt, B, C, z, *self.weights, inputs.worklists[worklist], self._first_slot)
            sizes = (state_layout, constants, tile.num_tokens, tile.num_channels, precision)
            self._device.launch(scan_kernel, grid, *args, *sizes, num_warps=tile.num_warps)

        for worklist in self._list_active_worklists(inputs):
            is_prefill = isinstance(worklist, PrefillWorklist)
            preferred = choose_scan_tile(state_layout.padded_size, constants, is_prefill, x.itemsize)
            self._device.launch_first_fit(partial(launch_scan, worklist), iter_smaller_scan_tiles(preferred))
        return out


def choose_matmul_precision(input_dtype: torch.dtype) -> str:
    """Return Triton's `input_precision` for float32 operands that were computed from `input_dtype`."""
    return "tf32x3" if input_dtype == torch.float32 else "tf32"


def iter_smaller_scan_tiles(tile: ScanTileConfig) -> Iterator[ScanTileConfig]:
    """Yield `tile`, then tiles of half as many tokens each, which use less shared memory."""
    min_tokens = 16 if tile.uses_tensor_cores else 1  # the smallest operand of a tensor core
    while tile.num_tokens >= min_tokens:
        yield tile
        tile = tile._replace(num_tokens=tile.num_tokens // 2)


def choose_scan_tile(state_size: int, constants: ScanConstants, is_prefill: bool, input_bytes: int) -> ScanTileConfig:
    """`state_size` is a power of two, and `input_bytes` is the size of one element of x."""
    if not is_prefill:
        num_channels = max(UNIT_CHANNELS, 512 // state_size)
        return ScanTileConfig(
            num_tokens=1, num_channels=num_channels, num_warps=min(8, num_channels * state_size // 512)
        )
    if constants.has_scalar_decay and constants.channels_per_head % 16 == 0 and 16 <= state_size <= 128:
        return ScanTileConfig(
            num_tokens=128 // input_bytes,
            num_channels=math.gcd(32, constants.channels_per_head),
            num_warps=8,
            uses_tensor_cores=True,
        )
    if state_size <= 32:
        return ScanTileConfig(num_tokens=16, num_channels=max(4, 128 // state_size), num_warps=1)
    return ScanTileConfig(num_tokens=8, num_channels=4, num_warps=max(1, state_size // 128))
