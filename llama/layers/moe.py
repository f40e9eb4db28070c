"""Mixtures of experts."""

from dataclasses import replace

import torch
from torch import Tensor

from llama.backends.base import Activations
from llama.backends.op_specs import ExpertsSpec, LinearSpec, NormSpec
from llama.config import MoEConfig, ParallelMoEConfig
from llama.layers.builder import BlockBuilder, concatenate_linears
from llama.layers.mlp import MLP


class MoE:
    """The router's projection also computes the gate of the shared expert."""

    out_proj = None

    def __init__(self, builder: BlockBuilder, config: MoEConfig) -> None:
        self.ops = builder.ops
        self.config = config
        input_norm = builder.read_input_norm()
        self.input_norm = None if input_norm is None else self.ops.prepare_norm(input_norm)
        router = builder.read_linear("gate")
        if config.has_shared_expert_gate:
            router = concatenate_linears(router, builder.read_linear("shared_expert_gate"))
        self.router = self.ops.prepare_linear(_make_router(router))

        scales = torch.full((config.routing.num_experts,), config.routed_scale, device=self.ops.device)
        self.experts = self.ops.prepare_experts(_read_experts(builder, config, scales * builder.output_scale))
        self.latent_projections = [
            self.ops.prepare_linear(builder.read_linear(name, builder.output_precision))
            for name in ("fc1_latent_proj", "fc2_latent_proj")
            if config.latent_size
        ]
        self.shared_expert = None
        if config.shared_expert:
            self.shared_expert = MLP(builder.select_submodule("shared_expert"), config.shared_expert)

    def forward(self, x: Activations) -> Activations:
        ops = self.ops
        num_experts = self.config.routing.num_experts
        normalized = x if self.input_norm is None else ops.rms_norm(x, self.input_norm)
        logits = ops.linear(normalized, self.router)
        if self.latent_projections:
            to_latent, from_latent = self.latent_projections
            latent = ops.mix_experts(ops.linear(normalized, to_latent), logits[:, :num_experts], self.experts)
            routed = ops.linear(latent, from_latent)
        else:
            routed = ops.mix_experts(normalized, logits[:, :num_experts], self.experts)
        if self.shared_expert is None:
            return routed
        hidden = self.shared_expert.forward(x)
        if self.config.has_shared_expert_gate:
            hidden = ops.multiply(hidden, ops.activation(logits[:, num_experts:], "sigmoid"))
        return ops.linear(hidden, self.shared_expert.out_proj, residual=routed)


class ParallelMoE:
    out_proj = None

    def __init__(self, builder: BlockBuilder, config: ParallelMoEConfig) -> None:
        self.ops = builder.ops
        self.mlp = MLP(builder.select_submodule("mlp"), config.mlp)
        self.mlp_output_norm = self.ops.prepare_norm(builder.read_norm("mlp_output_norm"))
        model_config = builder.reader.config
        router_norm = NormSpec(
            weight=builder.read_tensor("router.scale").float() * model_config.hidden_size**-0.5,
            eps=model_config.norm_eps,
        )
        self.router = self.ops.prepare_linear(
            _make_router(replace(builder.read_linear("router.proj"), norm=router_norm))
        )
        scales = builder.read_tensor("router.per_expert_scale").float()
        self.experts = self.ops.prepare_experts(_read_experts(builder, config.experts, scales))
        self.experts_input_norm = self.ops.prepare_norm(builder.read_norm("experts_input_norm"))
        self.experts_output_norm = self.ops.prepare_norm(builder.read_norm("experts_output_norm"))

    def forward(self, x: Activations) -> Activations:
        ops = self.ops
        dense = ops.linear(self.mlp.forward(x), self.mlp.out_proj)
        routed = ops.mix_experts(ops.rms_norm(x, self.experts_input_norm), ops.linear(x, self.router), self.experts)
        return ops.add(ops.rms_norm(dense, self.mlp_output_norm), ops.rms_norm(routed, self.experts_output_norm))


def _make_router(spec: LinearSpec) -> LinearSpec:
    """Nothing in a router is rounded, since that could change which experts it selects."""
    return replace(spec, precision="exact", has_float32_output=True)


def _read_experts(builder: BlockBuilder, config: MoEConfig, expert_scales: Tensor) -> ExpertsSpec:
    bias = builder.read_tensor("gate.e_score_correction_bias").float() if config.has_selection_bias else None
    return ExpertsSpec(
        routing=config.routing,
        up=builder.read_tensor(config.up_name),
        down=builder.read_tensor("experts.down_proj"),
        gate=config.gate,
        expert_scales=expert_scales,
        selection_bias=bias,
    )
