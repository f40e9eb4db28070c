"""Grouped-query attention."""

from dataclasses import replace

import torch
from torch import Tensor

from cache.common.dtypes import PACKED_KV_BITS
from llama.backends.base import Activations
from llama.backends.op_specs import AttentionSpec, KVTransform, LayerCacheRef, LinearSpec, NormSpec
from llama.config import AttentionConfig
from llama.layers.builder import BlockBuilder, concatenate_linears, map_outputs, select_head_outputs
from llama.layers.equalization import equalize_keys, equalize_values, has_key_outliers
from llama.layers.kv_transform import build_uncalibrated_transform
from llama.layers.rotary_embedding import HeadRotation, compute_head_rotation


class Attention:
    """One projection produces q, then k and v unless they are another layer's, and then the output gate if any."""

    def __init__(
        self,
        builder: BlockBuilder,
        config: AttentionConfig,
        cache: LayerCacheRef,
        kv_transform: KVTransform | None = None,
    ) -> None:
        """`kv_transform` is the calibrated one of the layer that stores the KV, and only a packed dtype uses it."""
        self.ops = builder.ops
        reads_shared_kv = not builder.block.keeps_state
        # Equalization changes what a layer stores, and only these norms keep it from a layer whose KV others read.
        assert not reads_shared_kv or (config.qk_norm and config.v_norm)
        rotation = compute_head_rotation(config.rope, config.head_dim)
        q, *kv = _read_projections(builder, config)
        gates = []
        if config.has_output_gate:
            gates.append(select_head_outputs(q, 2 * config.head_dim, slice(config.head_dim, None)))
            q = select_head_outputs(q, 2 * config.head_dim, slice(config.head_dim))
        q = map_outputs(q, rotation.reorder if config.qk_norm else rotation.reorder_queries)
        if kv:
            kv[0] = map_outputs(kv[0], rotation.reorder)

        qkv = replace(concatenate_linears(q, *kv), norm=builder.read_input_norm())
        out = builder.read_output_projection("o_proj")
        kv_dtype = cache.block_layout.strategy.dtype
        if kv_dtype in ("int16", "int8"):
            qkv, out = equalize_values(equalize_keys(qkv, config), out, config)
        spec = AttentionSpec(
            config=config,
            cache=cache,
            dtype=qkv.dtype,
            inv_freq=rotation.inv_freq,
            rope_scale=rotation.rope_scale,
            reads_shared_kv=reads_shared_kv,
            only_logit_rows=builder.only_logit_rows,
            has_key_outliers=kv_dtype == "int16" and has_key_outliers(qkv, config),
        )
        if kv_dtype in PACKED_KV_BITS:
            kv_transform = kv_transform or build_uncalibrated_transform(config.num_kv_heads, config.head_dim)
            spec = replace(spec, kv_transform=kv_transform.to(self.ops.device))
        self.gate_start = len(qkv.weight) if gates else None
        if gates:
            qkv = replace(concatenate_linears(qkv, *gates), norm=qkv.norm)
        self.qkv_proj = self.ops.prepare_linear(qkv)
        self.attention = self.ops.prepare_attention(_add_head_norms(spec, builder, rotation))
        self.out_proj = self.ops.prepare_linear(out)

    def forward(self, x: Activations) -> Activations:
        projected = self.ops.linear(x, self.qkv_proj)
        if self.gate_start is None:
            return self.ops.attend(projected, self.attention)
        y = self.ops.attend(projected[:, : self.gate_start], self.attention)
        return self.ops.multiply(y, self.ops.activation(projected[:, self.gate_start :], "sigmoid"))


def _read_projections(builder: BlockBuilder, config: AttentionConfig) -> list[LinearSpec]:
    """Return the projections of q, k and v, or only of q if the block reads another's KV."""
    if not builder.block.keeps_state:
        return [builder.read_linear("q_proj")]
    if config.has_merged_qkv:
        merged = builder.read_linear("qkv_proj")
        size = len(merged.weight)
        k_start = config.num_heads * config.head_dim
        v_start = (k_start + size) // 2
        parts = (slice(k_start), slice(k_start, v_start), slice(v_start, size))
        q, k, v = (select_head_outputs(merged, size, part) for part in parts)
    else:
        q = builder.read_linear("q_proj")
        k = builder.read_linear("k_proj")
        v = builder.read_linear("v_proj") if config.has_v_proj else k
    return [q, _pool_kv_heads(k, config), _pool_kv_heads(v, config)]


def _add_head_norms(spec: AttentionSpec, builder: BlockBuilder, rotation: HeadRotation) -> AttentionSpec:
    config = spec.config
    if config.qk_norm:
        q_norm = builder.read_norm("q_norm")
        spec = replace(spec, q_norm=replace(q_norm, weight=rotation.reorder_queries(q_norm.weight)))
    if spec.reads_shared_kv:
        return spec
    if config.qk_norm:
        k_norm = builder.read_norm("k_norm")
        spec = replace(spec, k_norm=replace(k_norm, weight=rotation.reorder(k_norm.weight)))
    if config.v_norm:
        ones = torch.ones(config.head_dim, device=builder.ops.device)
        spec = replace(spec, v_norm=NormSpec(weight=ones, eps=builder.reader.config.norm_eps))
    return spec


def _pool_kv_heads(spec: LinearSpec, config: AttentionConfig) -> LinearSpec:
    """Convert a trained k_proj or v_proj to `config.num_kv_heads` heads.

    Each served head is the mean of the heads that its query heads were trained with, which for MHA is a copy.
    """
    if len(spec.weight) == config.num_kv_heads * config.head_dim:
        return spec

    def pool_tensor(tensor: Tensor) -> Tensor:
        trained_heads = tensor.unflatten(0, (-1, config.head_dim))
        by_query_head = trained_heads.repeat_interleave(config.num_heads // len(trained_heads), 0)
        return by_query_head.unflatten(0, (config.num_kv_heads, -1)).float().mean(1).flatten(0, 1).to(tensor.dtype)

    return map_outputs(spec, pool_tensor)
