"""Adds the kernels of latent attention layers to a graph. Each head's two projections are ordinary GEMMs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from llama.backends.base import PreparedOp
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.attention_dispatch import (
    AttentionMetadata,
    add_attention_kernels,
    compute_max_magnitude,
    get_optional_view,
    locate_layer,
)
from llama.backends.cpu.codegen.microkernel import PANEL_WIDTH
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, LOG2_E
from llama.backends.cpu.formats.kv import KV_FORMATS, KVFormat
from llama.backends.cpu.gemm_dispatch import PackedLinear, add_gemm
from llama.backends.cpu.graph import CpuActivations, KernelGraph
from llama.backends.cpu.kernels.kv_transform import KVTransformArgs
from llama.backends.cpu.kernels.latent import StoreLatentArgs, store_latent
from llama.backends.cpu.kernels.rms_norm import RMSNormArgs, pack_rms_norm
from llama.backends.op_specs import LatentAttentionSpec, LinearSpec


@dataclass(frozen=True, kw_only=True)
class PackedLatentAttention(PreparedOp[LatentAttentionSpec]):
    spec: LatentAttentionSpec  # its projections are on the meta device
    kv_format: KVFormat
    latent_norm: RMSNormArgs
    key_projections: tuple[PackedLinear, ...]  # by head, with the scale of the scores
    value_projections: tuple[PackedLinear, ...]


def pack_latent_attention(
    allocator: BumpAllocator, spec: LatentAttentionSpec, prepare_linear: Callable[[LinearSpec], PackedLinear]
) -> PackedLatentAttention:
    kv_format = KV_FORMATS[spec.strategy.dtype]
    assert not kv_format.is_quantized
    key_specs = [LinearSpec(weight=weight.T.contiguous(), scale=spec.scale * LOG2_E) for weight in spec.key_projection]
    return PackedLatentAttention(
        spec=replace(
            spec, key_projection=spec.key_projection.to("meta"), value_projection=spec.value_projection.to("meta")
        ),
        kv_format=kv_format,
        latent_norm=pack_rms_norm(allocator, spec.latent_norm),
        key_projections=tuple(map(prepare_linear, key_specs)),
        value_projections=tuple(prepare_linear(LinearSpec(weight=weight)) for weight in spec.value_projection),
    )


def add_latent_attention(
    graph: KernelGraph, op: PackedLatentAttention, metadata: AttentionMetadata, q: CpuActivations, kv: CpuActivations
) -> CpuActivations:
    spec = op.spec
    shape = metadata.plan.shape
    layer = locate_layer(spec.cache, op.kv_format, shape)
    queries = _add_head_projections(graph, op.key_projections, q, shape.head_dim)
    sink_queries = graph.allocate_activations(queries.width) if shape.num_sinks else queries

    max_magnitude = compute_max_magnitude(shape)
    layout = ScratchLayout()
    args = StoreLatentArgs(
        shape=shape,
        layer=layer,
        q=q.view,
        nope_dim=spec.key_projection.shape[1],
        kv=kv.view,
        latent_norm=op.latent_norm,
        q_scale=spec.scale * LOG2_E,
        angles=get_optional_view(metadata.angles),
        sink_angles=get_optional_view(metadata.sink_angles),
        queries=queries.view,
        sink_queries=sink_queries.view,
        max_query_magnitude=max_magnitude,
        max_kv_magnitude=min(max_magnitude, op.kv_format.max_magnitude),
        key_offset=layout.reserve(shape.head_dim + LANES),
        encoded_offset=layout.reserve(shape.head_dim),
    )
    graph.add_kernel(store_latent, args, layout)
    latents = add_attention_kernels(graph, spec, metadata, layer, KVTransformArgs(), queries, sink_queries)
    out = _add_head_projections(graph, op.value_projections, latents, spec.value_projection.shape[1])
    return replace(out, has_stale_rows=latents.has_stale_rows)


def _add_head_projections(
    graph: KernelGraph, projections: Sequence[PackedLinear], x: CpuActivations, out_stride: int
) -> CpuActivations:
    """Apply each head's projection to the first columns of its part of `x`. The results are `out_stride` apart.

    A GEMM writes whole panels. If those overlap the next head's columns, the heads must run in ascending order.
    """
    in_stride = x.width // len(projections)
    width = len(projections) * out_stride
    out = graph.allocate_activations(width + PANEL_WIDTH)
    has_overlap = projections[0].weights.num_panels * PANEL_WIDTH > out_stride
    with nullcontext() if has_overlap else graph.group_kernels():
        for head, projection in enumerate(projections):
            add_gemm(graph, projection, x[:, head * in_stride :], out[:, head * out_stride :], accumulates=False)
    return out[:, :width]
