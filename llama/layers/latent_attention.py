"""Multi-head latent attention (MLA)."""

from dataclasses import replace

import torch

from llama.backends.base import Activations
from llama.backends.op_specs import LatentAttentionSpec, LayerCacheRef, LinearSpec, NormSpec
from llama.config import LatentAttentionConfig
from llama.layers.builder import BlockBuilder, concatenate_linears, select_head_outputs
from llama.layers.rotary_embedding import compute_rope_parameters

LATENT_NORM_EPS = 1e-6  # the config's epsilon applies only to the other norms


class LatentAttention:
    """One projection produces the latent, the rotary key, and the queries or their own latent."""

    def __init__(self, builder: BlockBuilder, config: LatentAttentionConfig, cache: LayerCacheRef) -> None:
        self.ops = builder.ops
        self.kv_size = config.head_dim
        kv = _deinterleave_rope(builder.read_linear("kv_a_proj_with_mqa"), config.rank, config)
        q = builder.read_linear("q_b_proj" if config.query_rank else "q_proj")
        q = _deinterleave_rope(q, config.nope_dim, config)
        self.q_b_proj = None
        if config.query_rank:
            self.q_b_proj = self.ops.prepare_linear(replace(q, norm=_read_latent_norm(builder, "q_a_layernorm")))
            q = builder.read_linear("q_a_proj")
        self.in_proj = self.ops.prepare_linear(replace(concatenate_linears(kv, q), norm=builder.read_input_norm()))

        heads = builder.read_tensor("kv_b_proj.weight").unflatten(0, (config.num_heads, -1))
        inv_freq, rope_scale = compute_rope_parameters(config.rope, config.rope_dim)
        spec = LatentAttentionSpec(
            cache=cache,
            scale=config.scale,
            key_projection=heads[:, : config.nope_dim].contiguous(),
            value_projection=heads[:, config.nope_dim :].contiguous(),
            latent_norm=_read_latent_norm(builder, "kv_a_layernorm"),
            inv_freq=inv_freq,
            rope_scale=rope_scale,
            only_logit_rows=builder.only_logit_rows,
        )
        self.attention = self.ops.prepare_latent_attention(spec)
        self.out_proj = self.ops.prepare_linear(builder.read_output_projection("o_proj"))

    def forward(self, x: Activations) -> Activations:
        kv_q = self.ops.linear(x, self.in_proj)
        q = kv_q[:, self.kv_size :]
        if self.q_b_proj is not None:
            q = self.ops.linear(q, self.q_b_proj)
        return self.ops.attend_latent(q, kv_q[:, : self.kv_size], self.attention)


def _read_latent_norm(builder: BlockBuilder, name: str) -> NormSpec:
    return replace(builder.read_norm(name), eps=LATENT_NORM_EPS)


def _deinterleave_rope(spec: LinearSpec, rope_start: int, config: LatentAttentionConfig) -> LinearSpec:
    """Reorder the outputs of each head from `rope_start` on, so that the pairs are (i, i + rope_dim / 2)."""
    if not config.has_interleaved_rope:
        return spec
    indices = torch.arange(rope_start + config.rope_dim)
    order = torch.cat([indices[:rope_start], indices[rope_start::2], indices[rope_start + 1 :: 2]])
    return select_head_outputs(spec, len(order), order)
