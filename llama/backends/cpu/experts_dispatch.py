"""Packs a mixture of experts as two grouped GEMMs, and adds its kernels to a graph."""

from dataclasses import dataclass, replace

import torch

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.cpu.allocator import BumpAllocator, get_data_address
from llama.backends.cpu.codegen.microkernel import PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Address
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES
from llama.backends.cpu.gemm_dispatch import PackedLinear, add_gemm, count_block_rows, pack_linear
from llama.backends.cpu.graph import CpuActivations, KernelGraph
from llama.backends.cpu.kernels import elementwise, experts
from llama.backends.cpu.kernels.gemm_common import BLOCK_WORDS, NO_GATE, NO_ROW_GROUPS, RowGroups
from llama.backends.op_specs import ExpertsSpec, LinearSpec
from llama.config import ModelConfig
from llama.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class PackedExperts(PreparedOp[ExpertsSpec]):
    router: experts.RouterConstants
    top_k: int
    up: PackedLinear  # if it has no gate, relu2 follows it
    down: PackedLinear


def pack_experts(
    allocator: BumpAllocator, spec: ExpertsSpec, config: ModelConfig, options: ModelOptions
) -> PackedExperts:
    routing = spec.routing
    selection_bias = torch.zeros(routing.num_experts) if spec.selection_bias is None else spec.selection_bias
    router = experts.RouterConstants(
        num_experts=routing.num_experts,
        uses_softmax=int(routing.scoring == "softmax"),
        normalizes=int(routing.normalizes),
        num_groups=routing.num_groups,
        top_groups=routing.top_groups,
        num_group_scores=routing.num_group_scores,
        selection_bias=allocator.copy_tensor(selection_bias),
        expert_scales=allocator.copy_tensor(spec.expert_scales),
    )
    up = LinearSpec(weight=spec.up, gate=None if spec.gate == "relu2" else spec.gate)
    return PackedExperts(
        router=router,
        top_k=routing.top_k,
        up=pack_linear(allocator, up, config, options),
        down=pack_linear(allocator, LinearSpec(weight=spec.down), config, options),
    )


def add_experts(
    graph: KernelGraph, op: PackedExperts, x: CpuActivations, router_logits: CpuActivations, out: CpuActivations
) -> None:
    """Add the kernels that write `op` of `x` to `out`."""
    assignments = _add_routing(graph, op, router_logits)
    groups = _add_grouping(graph, op, assignments)
    hidden = _allocate_assignment_rows(graph, op.up.out_features, op.top_k)
    add_gemm(graph, op.up, x, hidden, accumulates=False, groups=groups)
    if op.up.gate == NO_GATE:
        _add_relu2(graph, hidden, assignments)
    outputs = _allocate_assignment_rows(graph, out.width, op.top_k)
    groups = groups._replace(input_rows=NO_ROW_GROUPS.input_rows)
    add_gemm(graph, op.down, hidden, outputs, accumulates=False, groups=groups)
    args = experts.CombineArgs(assignments=assignments, expert_outputs=outputs.view, out=out.view, width=out.width)
    graph.add_kernel(experts.combine_experts, args)


def _add_routing(graph: KernelGraph, op: PackedExperts, router_logits: CpuActivations) -> experts.Assignments:
    max_assignments = graph.max_num_rows * op.top_k
    assignments = experts.Assignments(
        top_k=op.top_k,
        is_logit_rows=int(router_logits.is_logit_rows),
        experts=_allocate_indices(graph, max_assignments),
        weights=get_data_address(graph.workspace.allocate(max_assignments)),
        rows=_allocate_indices(graph, max_assignments),
    )
    layout = ScratchLayout()
    offsets = experts.RouterScratchOffsets._make(
        layout.reserve(op.router.num_experts) for _ in experts.RouterScratchOffsets._fields
    )
    args = experts.RouteArgs(router=op.router, logits=router_logits.view, assignments=assignments, offsets=offsets)
    graph.add_kernel(experts.route_tokens, args, layout)
    return assignments


def _add_grouping(graph: KernelGraph, op: PackedExperts, assignments: experts.Assignments) -> RowGroups:
    num_experts = op.router.num_experts
    max_assignments = graph.max_num_rows * op.top_k
    block_rows = min(count_block_rows(graph, op.up), count_block_rows(graph, op.down))
    groups = RowGroups(
        num_blocks=_allocate_indices(graph, 1),
        blocks=_allocate_indices(graph, (num_experts + max_assignments // block_rows) * BLOCK_WORDS),
        input_rows=_allocate_indices(graph, max_assignments),
    )
    layout = ScratchLayout()
    layout.reserve(num_experts, "int32")
    args = experts.GroupArgs(assignments=assignments, groups=groups, num_experts=num_experts, block_rows=block_rows)
    graph.add_kernel(experts.group_assignments, args, layout)
    return groups


def _add_relu2(graph: KernelGraph, hidden: CpuActivations, assignments: experts.Assignments) -> None:
    """Apply relu2 in place. The kernel has a task for each token, so it takes `top_k` consecutive rows as one."""
    view = hidden.view._replace(stride=assignments.top_k * hidden.view.stride)
    args = elementwise.ActivationArgs(
        function=elementwise.RELU2, x=view, out=view, width=view.stride, is_logit_rows=assignments.is_logit_rows
    )
    graph.add_kernel(elementwise.apply_activation, args)


def _allocate_indices(graph: KernelGraph, count: int) -> Address:
    return get_data_address(graph.workspace.allocate(count, torch.int32))


def _allocate_assignment_rows(graph: KernelGraph, width: int, top_k: int) -> CpuActivations:
    """Allocate a matrix with `top_k` rows for each token, from the buffers that the layers share."""
    stride = ceil_div(width, PANEL_WIDTH) * PANEL_WIDTH + LANES
    buffer = graph.allocate_activations(top_k * stride)
    return replace(buffer, values=buffer.values.as_strided((graph.max_num_rows * top_k, width), (stride, 1)))
