"""Gated DeltaNet, a linear attention whose state is updated by the delta rule."""

from dataclasses import replace

from llama.backends.base import Activations
from llama.backends.op_specs import DeltaRuleSpec, LayerCacheRef, NormSpec
from llama.config import DeltaNetConfig
from llama.layers.builder import BlockBuilder, concatenate_linears


class DeltaNet:
    def __init__(self, builder: BlockBuilder, config: DeltaNetConfig, cache: LayerCacheRef) -> None:
        self.ops = builder.ops
        self.config = config
        in_proj = concatenate_linears(*(builder.read_linear(f"in_proj_{part}") for part in ("qkv", "z", "a", "b")))
        self.in_proj = self.ops.prepare_linear(replace(in_proj, norm=builder.read_input_norm()))
        self.convolution = self.ops.prepare_convolution(builder.read_convolution("conv1d", cache))
        delta_rule = DeltaRuleSpec(
            cache=cache,
            num_key_heads=config.num_key_heads,
            num_value_heads=config.num_value_heads,
            key_dim=config.key_dim,
            value_dim=config.value_dim,
            A=-builder.read_tensor("A_log").float().exp(),
            dt_bias=builder.read_tensor("dt_bias"),
        )
        self.delta_rule = self.ops.prepare_delta_rule(delta_rule)
        head_norm = NormSpec(
            weight=builder.read_tensor("norm.weight").repeat(config.num_value_heads),
            eps=builder.reader.config.norm_eps,
            num_groups=config.num_value_heads,
        )
        self.head_norm = self.ops.prepare_norm(head_norm)
        self.out_proj = self.ops.prepare_linear(builder.read_output_projection("out_proj"))

    def forward(self, x: Activations) -> Activations:
        ops = self.ops
        z_start = self.config.num_conv_channels
        a_start = z_start + self.config.num_channels
        b_start = a_start + self.config.num_value_heads
        projected = ops.linear(x, self.in_proj)
        qkv = ops.convolve(projected[:, :z_start], self.convolution)
        y = ops.apply_delta_rule(qkv, projected[:, a_start:b_start], projected[:, b_start:], self.delta_rule)
        return ops.multiply(ops.rms_norm(y, self.head_norm), ops.activation(projected[:, z_start:a_start], "silu"))
