"""Adds the kernels of attention layers to a graph."""

import math
from dataclasses import dataclass, replace

import torch

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.batch import get_table_column
from llama.backends.cpu.allocator import get_data_address
from llama.backends.cpu.codegen.pointers import Address
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, LOG2_E
from llama.backends.cpu.formats.kv import KVFormat
from llama.backends.cpu.graph import CpuActivations, KernelGraph
from llama.backends.cpu.kernels.attention import (
    AttentionArgs,
    attend,
    count_tile_words,
    merge_partials,
    reserve_attention_scratch,
)
from llama.backends.cpu.kernels.attention_plan import (
    COUNT_FIELDS,
    ITEM_FIELDS,
    SPLIT_FIELDS,
    AttentionPlan,
    PlanArgs,
    plan_attention,
)
from llama.backends.cpu.kernels.batch_metadata import MatrixView
from llama.backends.cpu.kernels.kv_layout import AttentionShape, KVLayerLayout
from llama.backends.cpu.kernels.kv_store import StoreKVArgs, reserve_store_kv_scratch, store_kv
from llama.backends.cpu.kernels.kv_transform import KVTransformArgs
from llama.backends.cpu.kernels.latent import reserve_latent_values
from llama.backends.cpu.kernels.non_finite import FLOAT32_MAX
from llama.backends.cpu.kernels.rms_norm import RMSNormArgs
from llama.backends.cpu.kernels.rope import RopeArgs, compute_rope_angles
from llama.backends.cpu.kernels.softmax import compute_state_size
from llama.backends.op_specs import AttentionSpec, LatentAttentionSpec, LayerCacheRef

PARTIALS_BYTES = 16 << 20
MAX_NUM_PARTIALS = 1 << 13


@dataclass(frozen=True, kw_only=True)
class PackedAttention(PreparedOp[AttentionSpec]):
    spec: AttentionSpec
    kv_format: KVFormat
    q_norm: RMSNormArgs
    k_norm: RMSNormArgs
    v_norm: RMSNormArgs
    transform: KVTransformArgs


@dataclass(frozen=True, kw_only=True)
class AttentionMetadata:
    """The buffers that all layers of one strategy share. The plan and the angles are computed once in a step."""

    plan: AttentionPlan
    partials: Address
    angles: CpuActivations | None  # None if there is no rotary embedding
    sink_angles: CpuActivations | None  # None also if there are no sinks


def add_attention_metadata(graph: KernelGraph, spec: AttentionSpec | LatentAttentionSpec) -> AttentionMetadata:
    """Add the kernels that precede the first layer of the strategy of `spec`."""
    shape = _build_shape(spec)
    plan = _add_plan(graph, shape)
    angles = None
    sink_angles = None
    if spec.inv_freq is not None:
        angles = _add_rope_angles(graph, shape, spec.inv_freq, spec.rope_scale, for_sinks=False)
        if shape.num_sinks:
            sink_angles = _add_rope_angles(graph, shape, spec.inv_freq, spec.rope_scale, for_sinks=True)
    partials = get_data_address(graph.workspace.allocate(PARTIALS_BYTES // 4))
    return AttentionMetadata(plan=plan, partials=partials, angles=angles, sink_angles=sink_angles)


def _build_shape(spec: AttentionSpec | LatentAttentionSpec) -> AttentionShape:
    strategy = spec.strategy
    if isinstance(spec, LatentAttentionSpec):
        num_heads, _, value_dim = spec.key_projection.shape
        value_stride = (ceil_div(value_dim, LANES) + 2) * LANES  # the padding spreads a column over the cache sets
    else:
        num_heads = spec.config.num_heads
        value_dim = value_stride = strategy.head_dim
    return AttentionShape(
        num_heads=num_heads,
        num_kv_heads=strategy.num_kv_heads,
        head_dim=strategy.head_dim,
        value_dim=value_dim,
        value_stride=value_stride,
        num_sinks=strategy.num_sinks,
        block_shift=strategy.block_size.bit_length() - 1,
        num_pinned_blocks=ceil_div(strategy.num_sinks, strategy.block_size),
        pages_per_block=spec.cache.block_layout.num_pages,
        strategy_index=spec.cache.strategy_index,
        table_column=get_table_column(spec.cache.strategy_index),
    )


def _add_plan(graph: KernelGraph, shape: AttentionShape) -> AttentionPlan:
    def allocate_ints(count: int) -> Address:
        return get_data_address(graph.workspace.allocate(count, torch.int32))

    partial_bytes = 4 * shape.num_heads * compute_state_size(shape.value_dim)
    max_num_partials = min(PARTIALS_BYTES // partial_bytes, MAX_NUM_PARTIALS)
    max_num_items = graph.max_num_rows + max_num_partials
    plan = AttentionPlan(
        shape=shape,
        counts=allocate_ints(COUNT_FIELDS),
        items=allocate_ints(max_num_items * ITEM_FIELDS),
        item_tokens=allocate_ints(max_num_items),
        splits=allocate_ints(graph.max_num_rows * SPLIT_FIELDS),
        first_partials=allocate_ints(graph.max_num_rows),
        max_num_partials=max_num_partials,
    )
    layout = ScratchLayout()
    args = PlanArgs(plan=plan, sources_offset=layout.reserve(graph.max_num_rows, "int32"))
    graph.add_kernel(plan_attention, args, layout)
    return plan


def _add_rope_angles(
    graph: KernelGraph, shape: AttentionShape, inv_freq: torch.Tensor, scale: float, for_sinks: bool
) -> CpuActivations:
    out = graph.allocate_activations(2 * len(inv_freq))
    args = RopeArgs(
        shape=shape,
        inv_freq=graph.weights.copy_tensor(inv_freq, torch.float64),
        num_pairs=len(inv_freq),
        scale=float(scale),
        for_sinks=int(for_sinks),
        out=out.view,
    )
    graph.add_kernel(compute_rope_angles, args)
    return out


def add_attention(
    graph: KernelGraph, op: PackedAttention, metadata: AttentionMetadata, qkv: CpuActivations
) -> CpuActivations:
    spec = op.spec
    shape = metadata.plan.shape
    layer = locate_layer(spec.cache, op.kv_format, shape)
    width = shape.num_heads * shape.head_dim
    queries = graph.allocate_activations(width)
    sink_queries = graph.allocate_activations(width) if shape.num_sinks else queries

    max_magnitude = compute_max_magnitude(shape)
    store_layout = ScratchLayout()
    store_args = StoreKVArgs(
        shape=shape,
        layer=layer,
        qkv=qkv.view,
        q_norm=op.q_norm,
        k_norm=op.k_norm,
        v_norm=op.v_norm,
        transform=op.transform,
        reads_shared_kv=int(spec.reads_shared_kv),
        q_scale=spec.config.scale * LOG2_E,
        angles=get_optional_view(metadata.angles),
        sink_angles=get_optional_view(metadata.sink_angles),
        queries=queries.view,
        sink_queries=sink_queries.view,
        max_query_magnitude=max_magnitude,
        max_kv_magnitude=min(max_magnitude, op.kv_format.max_magnitude),
        offsets=reserve_store_kv_scratch(store_layout, shape.head_dim),
    )
    graph.add_kernel(store_kv, store_args, store_layout)
    return add_attention_kernels(graph, spec, metadata, layer, op.transform, queries, sink_queries)


def add_attention_kernels(
    graph: KernelGraph,
    spec: AttentionSpec | LatentAttentionSpec,
    metadata: AttentionMetadata,
    layer: KVLayerLayout,
    transform: KVTransformArgs,
    queries: CpuActivations,
    sink_queries: CpuActivations,
) -> CpuActivations:
    """Attend to the cache with scaled and rotated `queries`, and return [num_tokens, num_heads · value_dim]."""
    shape = metadata.plan.shape
    out = graph.allocate_activations(shape.num_heads * shape.value_dim)
    layout = ScratchLayout()
    is_latent = isinstance(spec, LatentAttentionSpec)
    args = AttentionArgs(
        plan=metadata.plan,
        layer=layer,
        transform=transform,
        queries=queries.view,
        sink_queries=sink_queries.view,
        partials=metadata.partials,
        state_size=compute_state_size(shape.value_dim),
        query_tile_words=count_tile_words(shape.head_dim),
        out=out.view,
        only_logit_rows=int(spec.only_logit_rows),
        offsets=reserve_attention_scratch(layout, shape),
        latent_values=reserve_latent_values(layout, shape, layer.kv_type.element) if is_latent else (),
    )
    graph.add_kernel(attend, args, layout)
    graph.add_kernel(merge_partials, args, layout)
    return replace(out, has_stale_rows=spec.only_logit_rows)


def locate_layer(cache: LayerCacheRef, kv_format: KVFormat, shape: AttentionShape) -> KVLayerLayout:
    component_layout = cache.block_layout.components["kv"]
    page_index, byte_offset = component_layout.locate(cache.layer_index)
    return KVLayerLayout(
        kv_type=kv_format.type_tag,
        page_index=page_index,
        byte_offset=byte_offset,
        head_bytes=component_layout.component.unit_bytes // shape.num_kv_heads,
    )


def compute_max_magnitude(shape: AttentionShape) -> float:
    """Return the largest element of a query or a key with which no dot product can overflow."""
    return math.sqrt(FLOAT32_MAX / (2 * shape.head_dim))


def get_optional_view(x: CpuActivations | None) -> MatrixView:
    return x.view if x else MatrixView(data=Address(0, "float32"), stride=0)
