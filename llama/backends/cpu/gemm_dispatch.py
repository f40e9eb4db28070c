"""Packs a linear layer in the best weight format, and adds its GEMM or its embedding lookup to a graph."""

from dataclasses import dataclass

import torch

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.cpu.allocator import BumpAllocator, get_element_type
from llama.backends.cpu.codegen.microkernel import PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Address
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.formats.base import WeightFormat
from llama.backends.cpu.formats.packed_weights import PackedWeights
from llama.backends.cpu.formats.registry import find_formats
from llama.backends.cpu.formats.weight_packing import interleave_gate_halves, pack_bias, stack_matrices
from llama.backends.cpu.graph import CpuActivations, KernelGraph
from llama.backends.cpu.kernels.embedding import EmbeddingArgs, embed, reserve_embedding_scratch
from llama.backends.cpu.kernels.gemm import gemm, plan_gemm
from llama.backends.cpu.kernels.gemm_amx import gemm_amx, plan_gemm_amx
from llama.backends.cpu.kernels.gemm_common import GATE_CODES, NO_ROW_GROUPS, GemmArgs, GemmBlocking, RowGroups
from llama.backends.cpu.kernels.rms_norm import RMSNormArgs, pack_rms_norm
from llama.backends.op_specs import LinearSpec
from llama.backends.quantized_weights import Int4Weight, dequantize, map_rows
from llama.config import ModelConfig
from llama.options import ModelOptions

MAX_TASK_BYTES = 240 << 10  # of weights
MIN_TASKS_PER_THREAD = 3


@dataclass(frozen=True, kw_only=True)
class PackedLinear(PreparedOp[LinearSpec]):
    weight_format: WeightFormat
    weights: PackedWeights
    norm: RMSNormArgs
    bias: Address
    gate: int
    scale: float
    out_features: int  # after the gate
    panels_per_matrix: int

    @property
    def in_features(self) -> int:
        return self.weights.num_inputs


def pack_linear(allocator: BumpAllocator, spec: LinearSpec, config: ModelConfig, options: ModelOptions) -> PackedLinear:
    """Copy `spec` into `allocator`, in the first applicable format that accepts the values of its weight.

    For a grouped GEMM, the weight is [num_matrices, out_features, in_features], and there is no bias.
    """
    is_gated = spec.gate is not None
    norm = pack_rms_norm(allocator, spec.norm)
    bias = pack_bias(allocator, spec.bias, is_gated)
    weight = dequantize(spec.weight, torch.float32) if spec.precision == "exact" else spec.weight
    if len(weight.shape) == 3:
        weight = map_rows(weight, lambda matrices: stack_matrices(matrices, is_gated))
    elif is_gated:
        weight = map_rows(weight, interleave_gate_halves)
    num_outputs = spec.weight.shape[-2]
    formats = find_formats(
        "int4" if isinstance(weight, Int4Weight) else get_element_type(weight.dtype),
        options,
        is_recurrent=config.ssm is not None,
        precision=spec.precision,
        has_token_rows=num_outputs == config.vocab_size,
        num_weights=weight.shape.numel(),
    )
    for weight_format in formats:
        if isinstance(weight, Int4Weight):
            weights = weight_format.try_pack_quantized(allocator, weight)
        else:
            weights = weight_format.try_pack_weights(allocator, weight)
        if weights is not None:
            return PackedLinear(
                weight_format=weight_format,
                weights=weights,
                norm=norm,
                bias=bias,
                gate=GATE_CODES[spec.gate],
                scale=float(spec.scale),
                out_features=num_outputs // 2 if is_gated else num_outputs,
                panels_per_matrix=ceil_div(num_outputs, PANEL_WIDTH),
            )
    raise ValueError(f"No weight format accepts a {spec.dtype} matrix of shape {tuple(spec.weight.shape)}")


def _plan_blocking(graph: KernelGraph, op: PackedLinear, layout: ScratchLayout) -> GemmBlocking:
    if op.weight_format.activations.uses_amx:
        return plan_gemm_amx(op.weight_format, op.weights, graph.max_num_rows, layout)
    return plan_gemm(op.weight_format, op.weights, op.out_features, layout)


def count_block_rows(graph: KernelGraph, op: PackedLinear) -> int:
    """Return the maximum number of rows in one of the `RowGroups.blocks` of `op`."""
    return _plan_blocking(graph, op, ScratchLayout()).block_rows


def add_gemm(
    graph: KernelGraph,
    op: PackedLinear,
    x: CpuActivations,
    out: CpuActivations,
    accumulates: bool,
    groups: RowGroups = NO_ROW_GROUPS,
) -> None:
    """Add the kernel that writes `op` of `x` to `out`, or adds it to `out` if `accumulates` is set.

    If `op` has several matrices, `groups` gives the rows of each.
    """
    weights = op.weights
    activations = op.weight_format.activations
    layout = ScratchLayout()
    panel_bytes = weights.num_groups * weights.num_streams * weights.group_stride
    max_panels = min(MAX_TASK_BYTES // panel_bytes, op.panels_per_matrix // (MIN_TASKS_PER_THREAD * graph.num_threads))
    args = GemmArgs(
        weights=weights,
        panels_per_matrix=op.panels_per_matrix,
        groups=groups,
        norm=op.norm,
        bias=op.bias,
        gate=op.gate,
        scale=op.scale,
        x_type=Address(0, activations.dtype),
        is_split=int(activations.is_split),
        blocking=_plan_blocking(graph, op, layout),
        panels_per_task=max(1, max_panels),
        num_threads=graph.num_threads,
        is_logit_rows=int(x.is_logit_rows),
        x=x.view,
        out=out.view,
        accumulates=int(accumulates),
    )
    graph.add_kernel(gemm_amx if activations.uses_amx else gemm, args, layout)


def add_embedding(
    graph: KernelGraph, tokens: PackedLinear, positions: PackedLinear | None, scale: float, out: CpuActivations
) -> None:
    """Add the kernels that write each token's row of `tokens` times `scale`, plus its position's row of `positions`."""
    layout = ScratchLayout()
    offsets = reserve_embedding_scratch(layout)
    args = EmbeddingArgs(weights=tokens.weights, is_positional=0, scale=float(scale), out=out.view, offsets=offsets)
    graph.add_kernel(embed, args, layout)
    if positions is not None:
        graph.add_kernel(embed, args._replace(weights=positions.weights, is_positional=1, scale=1.0), layout)
