"""A mixture of experts. The routing stays on the device, so every launch has a size that depends only on the bucket."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.cuda.batch_metadata import GraphInputs, HeaderField
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.formats import PackedWeight, WeightFormat
from llama.backends.cuda.kernels.experts import (
    RouterConstants,
    combine_experts_kernel,
    expert_gemm_kernel,
    expert_gemv_kernel,
    group_by_expert_kernel,
    route_kernel,
)
from llama.backends.cuda.kernels.linear import GemmConstants, GemmTileConfig
from llama.backends.cuda.ops.elementwise import apply_elementwise
from llama.backends.cuda.ops.linear import MIN_TILE_INPUTS, choose_gemv_tile, interleave_halves, iter_smaller_gemm_tiles
from llama.backends.op_specs import ExpertsSpec

#: With at least this many experts for each assignment, few assignments share an expert, and grouping gains nothing.
MIN_EXPERTS_PER_GEMV = 4
GROUPING_TILE_SIZE = 2048
COMBINE_TILE_SIZE = 512


class ExpertProjection(NamedTuple):
    weight: PackedWeight  # the experts' rows, concatenated
    constants: GemmConstants  # for one expert
    assignments_per_input: int  # consecutive assignments that read the same row of x


class CudaExperts(PreparedOp[ExpertsSpec]):
    def __init__(self, device: CudaDevice, spec: ExpertsSpec, weight_format: WeightFormat) -> None:
        def pack_projection(weight: Tensor, constants: GemmConstants, assignments_per_input: int) -> ExpertProjection:
            if constants.outputs_per_column == 2:
                weight = interleave_halves(weight, 1)
            packed = weight_format.pack(weight.flatten(0, 1).contiguous())
            return ExpertProjection(weight=packed, constants=constants, assignments_per_input=assignments_per_input)

        routing = spec.routing
        _, width, intermediate_size = spec.down.shape
        up = GemmConstants(out_features=spec.up.shape[1], in_features=width, x_stride=width, gate=spec.gate)
        down = GemmConstants(out_features=width, in_features=intermediate_size, x_stride=intermediate_size)
        self._up = pack_projection(spec.up, up, routing.top_k)
        self._down = pack_projection(spec.down, down, 1)
        self._router_weights = (spec.selection_bias, spec.expert_scales)
        self.weights = (*self._up.weight, *self._down.weight, *self._router_weights)
        self._device = device
        self._dtype = spec.up.dtype
        self._num_experts = routing.num_experts
        group_size = routing.num_experts // routing.num_groups
        self._router = RouterConstants(
            top_k=routing.top_k,
            uses_softmax=routing.scoring == "softmax",
            normalizes=routing.normalizes,
            num_groups=routing.num_groups,
            padded_num_groups=next_power_of_2(routing.num_groups),
            group_size=group_size,
            padded_group_size=next_power_of_2(group_size),
            top_groups=routing.top_groups,
            num_group_scores=routing.num_group_scores,
        )

    def run(self, x: Tensor, router_logits: Tensor, inputs: GraphInputs) -> Tensor:
        num_rows, width = x.shape
        experts, weights = self._route_rows(router_logits[:num_rows], inputs)
        if num_rows == 1 or experts.numel() * MIN_EXPERTS_PER_GEMV <= self._num_experts:
            project = partial(self._run_gemv, experts)
        else:
            project = partial(self._run_gemm, *self._group_by_expert(experts))
            if x.dtype != self._dtype:
                x = apply_elementwise(self._device, "identity", x, out_dtype=self._dtype)
        for projection in (self._up, self._down):
            projected = x.new_empty(experts.numel(), projection.constants.output_width, dtype=self._dtype)
            project(projected, x, projection._replace(constants=replace(projection.constants, x_stride=x.stride(0))))
            x = projected
        out = x.new_empty(num_rows, width)
        grid = (num_rows, ceil_div(width, COMBINE_TILE_SIZE))
        self._device.launch(combine_experts_kernel, grid, out, x, weights, self._router.top_k, width, COMBINE_TILE_SIZE)
        return out

    def _route_rows(self, router_logits: Tensor, inputs: GraphInputs) -> tuple[Tensor, Tensor]:
        """Return the experts and the weights of the assignments, each [num_rows, top_k]."""
        num_rows = len(router_logits)
        experts = router_logits.new_empty(num_rows, self._router.top_k, dtype=torch.int32)
        weights = torch.empty_like(experts, dtype=torch.float32)
        # Logit rows can't be told from tokens in a bucket that has equally many. The tokens' count then bounds both.
        are_logit_rows = num_rows < inputs.bucket.num_tokens
        num_rows_field = HeaderField.NUM_LOGIT_ROWS if are_logit_rows else HeaderField.NUM_TOKENS
        args = (experts, weights, router_logits, *self._router_weights, inputs.header)
        constants = (num_rows_field.value, router_logits.stride(0), self._router)
        self._device.launch(route_kernel, (num_rows,), *args, *constants, num_warps=1)
        return experts, weights

    def _group_by_expert(self, experts: Tensor) -> tuple[Tensor, Tensor]:
        """Return each expert's assignments [num_experts, num_rows], and their counts [num_experts]."""
        num_rows, top_k = experts.shape
        grouped = experts.new_empty(self._num_experts, num_rows)
        counts = experts.new_empty(self._num_experts)
        args = (grouped, counts, experts, num_rows, top_k, GROUPING_TILE_SIZE)
        self._device.launch(group_by_expert_kernel, (self._num_experts,), *args, num_warps=8)
        return grouped, counts

    def _run_gemv(self, experts: Tensor, out: Tensor, x: Tensor, projection: ExpertProjection) -> None:
        constants = projection.constants
        selected_rows = projection.weight.values[: self._router.top_k * constants.out_features]
        tile = choose_gemv_tile(self._device, selected_rows, is_gated=constants.outputs_per_column == 2)
        grid = (ceil_div(constants.out_features, tile.num_outputs), len(out))
        args = (out, x, *projection.weight, experts, projection.assignments_per_input, constants, tile)
        self._device.launch(expert_gemv_kernel, grid, *args, num_warps=tile.num_warps)

    def _run_gemm(self, grouped: Tensor, counts: Tensor, out: Tensor, x: Tensor, projection: ExpertProjection) -> None:
        num_experts, num_rows = grouped.shape
        constants = projection.constants

        def launch_gemm(tile: GemmTileConfig) -> None:
            max_row_tiles = min(len(out), len(out) // tile.num_rows + num_experts)
            grid = (ceil_div(constants.out_features, tile.num_outputs), max_row_tiles)
            args = (out, x, *projection.weight, grouped, counts, num_rows, len(out))
            sizes = (num_experts, next_power_of_2(num_experts), projection.assignments_per_input, constants, tile)
            self._device.launch(
                expert_gemm_kernel, grid, *args, *sizes, num_warps=tile.num_warps, num_stages=tile.num_stages
            )

        preferred = choose_expert_tile(len(out) / num_experts, x)
        self._device.launch_first_fit(launch_gemm, iter_smaller_gemm_tiles(preferred))


def choose_expert_tile(mean_assignments: float, x: Tensor) -> GemmTileConfig:
    """An expert's weights are read once for each tile of its rows, so a tile is larger than `mean_assignments`."""
    if x.dtype == torch.float32:
        tile = GemmTileConfig(num_rows=16, num_outputs=64, num_inputs=32, num_stages=2)
    elif mean_assignments <= 8:
        tile = GemmTileConfig(num_rows=16, num_outputs=64, num_inputs=128, num_stages=3)
    elif mean_assignments <= 48:
        tile = GemmTileConfig(num_rows=64, num_outputs=128, num_inputs=64, num_stages=3)
    else:
        tile = GemmTileConfig(num_rows=128, num_outputs=128, num_inputs=64, num_warps=8, num_stages=3)
    return replace(tile, num_inputs=min(tile.num_inputs, max(MIN_TILE_INPUTS, next_power_of_2(x.shape[1]))))
