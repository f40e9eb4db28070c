"""The operations of the CPU back end. They compute nothing themselves: each adds kernels to a `KernelGraph`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llama.backends.base import PreparedOp
from llama.backends.cpu.attention_dispatch import (
    AttentionMetadata,
    PackedAttention,
    add_attention,
    add_attention_metadata,
)
from llama.backends.cpu.codegen.pointers import Address
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LOG2_E
from llama.backends.cpu.experts_dispatch import PackedExperts, add_experts, pack_experts
from llama.backends.cpu.formats.kv import KVFormat, choose_default_kv_dtype, choose_kv_format
from llama.backends.cpu.gemm_dispatch import PackedLinear, add_embedding, add_gemm, pack_linear
from llama.backends.cpu.graph import CpuActivations, KernelGraph
from llama.backends.cpu.kernels import delta_rule, elementwise, ssm
from llama.backends.cpu.kernels.gather import GatherArgs, gather_logit_rows
from llama.backends.cpu.kernels.kv_transform import pack_kv_transform
from llama.backends.cpu.kernels.non_finite import CheckRowsArgs, check_rows
from llama.backends.cpu.kernels.rms_norm import RMSNormArgs, RMSNormKernelArgs, pack_rms_norm, rms_norm
from llama.backends.cpu.kernels.state_layout import StateLayout
from llama.backends.cpu.latent_dispatch import PackedLatentAttention, add_latent_attention, pack_latent_attention
from llama.backends.non_finite_tokens import NonFiniteTokens
from llama.backends.op_specs import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LinearSpec,
    NormSpec,
    ScanSpec,
)
from llama.config import Activation, ModelConfig
from llama.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class PackedNorm(PreparedOp[NormSpec]):
    args: RMSNormArgs


@dataclass(frozen=True, kw_only=True)
class PackedConvolution(PreparedOp[ConvolutionSpec]):
    layout: StateLayout
    weights: Address
    applies_silu: bool


@dataclass(frozen=True, kw_only=True)
class PackedScan(PreparedOp[ScanSpec]):
    constants: ssm.ScanConstants


@dataclass(frozen=True, kw_only=True)
class PackedDeltaRule(PreparedOp[DeltaRuleSpec]):
    constants: delta_rule.DeltaRuleConstants


class CpuOps:
    """Implements `OpsProtocol`. A kernel is compiled when an operation first adds it."""

    def __init__(
        self, config: ModelConfig, options: ModelOptions, graph: KernelGraph, non_finite_tokens: NonFiniteTokens
    ) -> None:
        self.device = torch.device("cpu")
        self.default_kv_dtype = choose_default_kv_dtype(config, options.block_size)
        self._config = config
        self._options = options
        self._graph = graph
        self._non_finite_tokens = non_finite_tokens
        self._attention_metadata: dict[int, AttentionMetadata] = {}  # by strategy index
        self._kv_formats: dict[tuple[int, int], KVFormat] = {}  # by strategy index and layer index

    @property
    def weights_bytes(self) -> int:
        return self._graph.weights.num_bytes

    def prepare_linear(self, spec: LinearSpec) -> PackedLinear:
        return pack_linear(self._graph.weights, self._non_finite_tokens.mask_rows(spec), self._config, self._options)

    def prepare_norm(self, spec: NormSpec) -> PackedNorm:
        return PackedNorm(args=pack_rms_norm(self._graph.weights, spec))

    def prepare_attention(self, spec: AttentionSpec) -> PackedAttention:
        cache_key = (spec.cache.strategy_index, spec.cache.layer_index)
        if not spec.reads_shared_kv:  # a shared cache has the format of the layer that writes it
            self._kv_formats[cache_key] = choose_kv_format(spec)
        return PackedAttention(
            spec=spec,
            kv_format=self._kv_formats[cache_key],
            q_norm=pack_rms_norm(self._graph.weights, spec.q_norm),
            k_norm=pack_rms_norm(self._graph.weights, spec.k_norm),
            v_norm=pack_rms_norm(self._graph.weights, spec.v_norm),
            transform=pack_kv_transform(self._graph.weights, spec.kv_transform),
        )

    def prepare_latent_attention(self, spec: LatentAttentionSpec) -> PackedLatentAttention:
        return pack_latent_attention(self._graph.weights, spec, self.prepare_linear)

    def prepare_convolution(self, spec: ConvolutionSpec) -> PackedConvolution:
        parameters = torch.column_stack([spec.weight, spec.bias])
        layout, weights = ssm.pack_state_units(self._graph.weights, spec.cache, "conv", parameters)
        return PackedConvolution(layout=layout, weights=weights, applies_silu=spec.applies_silu)

    def prepare_scan(self, spec: ScanSpec) -> PackedScan:
        config = spec.config
        head_dim = config.num_channels // len(spec.D)
        parameters = torch.column_stack([spec.dt_bias, spec.D, spec.A * LOG2_E]).repeat_interleave(head_dim, 0)
        layout, address = ssm.pack_state_units(self._graph.weights, spec.cache, "ssm", parameters, config.num_groups)
        constants = ssm.ScanConstants(
            layout=layout,
            parameters=address,
            num_decays=parameters.shape[1] - 2,
            head_dim=head_dim,
            min_delta=float(config.dt_limits[0]),
            max_delta=float(config.dt_limits[1]),
        )
        return PackedScan(constants=constants)

    def prepare_experts(self, spec: ExpertsSpec) -> PackedExperts:
        return pack_experts(self._graph.weights, spec, self._config, self._options)

    def prepare_delta_rule(self, spec: DeltaRuleSpec) -> PackedDeltaRule:
        return PackedDeltaRule(constants=delta_rule.pack_delta_rule(self._graph.weights, spec))

    def prepare_constant(self, values: Tensor) -> CpuActivations:
        row = self._graph.weights.allocate(len(values)).copy_(values)
        return CpuActivations(values=row.expand(self._graph.max_num_rows, -1))

    def embed(self, tokens: PackedLinear, positions: PackedLinear | None, scale: float) -> CpuActivations:
        out = self._graph.allocate_activations(tokens.in_features)
        add_embedding(self._graph, tokens, positions, scale, out)
        return out

    def linear(self, x: CpuActivations, op: PackedLinear, residual: CpuActivations | None = None) -> CpuActivations:
        out = residual or self._allocate_output(op.out_features, x)
        add_gemm(self._graph, op, x, out, accumulates=residual is not None)
        return out

    def rms_norm(self, x: CpuActivations, op: PackedNorm) -> CpuActivations:
        out = self._allocate_output(x.width, x)
        args = RMSNormKernelArgs(
            norm=op.args, x=x.view, out=out.view, width=x.width, is_logit_rows=int(out.is_logit_rows)
        )
        self._graph.add_kernel(rms_norm, args)
        return out

    def activation(self, x: CpuActivations, function: Activation) -> CpuActivations:
        out = self._allocate_output(x.width, x)
        args = elementwise.ActivationArgs(
            function=elementwise.ACTIVATION_CODES[function],
            x=x.view,
            out=out.view,
            width=x.width,
            is_logit_rows=int(out.is_logit_rows),
        )
        self._graph.add_kernel(elementwise.apply_activation, args)
        return out

    def multiply(self, x: CpuActivations, y: CpuActivations) -> CpuActivations:
        return self._add_binary_kernel(elementwise.scale_rows if y.width == 1 else elementwise.multiply, x, y)

    def add(self, x: CpuActivations, y: CpuActivations) -> CpuActivations:
        return self._add_binary_kernel(elementwise.add, x, y)

    def attend(self, qkv: CpuActivations, op: PackedAttention) -> CpuActivations:
        return add_attention(self._graph, op, self._get_attention_metadata(op.spec), qkv)

    def attend_latent(self, q: CpuActivations, kv: CpuActivations, op: PackedLatentAttention) -> CpuActivations:
        return add_latent_attention(self._graph, op, self._get_attention_metadata(op.spec), q, kv)

    def convolve(self, x: CpuActivations, op: PackedConvolution) -> CpuActivations:
        out = self._graph.allocate_activations(x.width)
        args = ssm.Conv1dArgs(
            layout=op.layout, weights=op.weights, applies_silu=int(op.applies_silu), x=x.view, out=out.view
        )
        self._graph.add_kernel(ssm.convolve, args, ssm.SCRATCH_LAYOUT)
        return out

    def scan(
        self,
        x: CpuActivations,
        dt: CpuActivations,
        B: CpuActivations,
        C: CpuActivations,
        z: CpuActivations,
        op: PackedScan,
    ) -> CpuActivations:
        out = self._graph.allocate_activations(x.width)
        args = ssm.ScanArgs(constants=op.constants, x=x.view, dt=dt.view, B=B.view, C=C.view, z=z.view, out=out.view)
        self._graph.add_kernel(ssm.scan, args, ssm.SCRATCH_LAYOUT)
        return out

    def mix_experts(self, x: CpuActivations, router_logits: CpuActivations, op: PackedExperts) -> CpuActivations:
        out = self._allocate_output(x.width, x, router_logits)
        add_experts(self._graph, op, x, router_logits, out)
        return out

    def apply_delta_rule(
        self, qkv: CpuActivations, a: CpuActivations, b: CpuActivations, op: PackedDeltaRule
    ) -> CpuActivations:
        key_dim = op.constants.layout.depth
        key_width = op.constants.num_key_heads * key_dim
        out = self._graph.allocate_activations(qkv.width - 2 * key_width)
        scratch_layout = ScratchLayout()
        args = delta_rule.DeltaRuleArgs(
            constants=op.constants,
            q=qkv.view,
            k=qkv[:, key_width:].view,
            v=qkv[:, 2 * key_width :].view,
            a=a.view,
            b=b.view,
            out=out.view,
            offsets=delta_rule.reserve_delta_rule_scratch(scratch_layout, key_dim),
        )
        self._graph.add_kernel(delta_rule.apply_delta_rule, args, scratch_layout)
        return out

    def gather_logit_rows(self, x: CpuActivations) -> CpuActivations:
        if not x.has_stale_rows:  # the other rows are dropped here, so no logits would reveal a non-finite value
            self._graph.add_kernel(check_rows, CheckRowsArgs(x=x.view, width=x.width))
        out = self._graph.allocate_activations(x.width, is_logit_rows=True)
        self._graph.add_kernel(gather_logit_rows, GatherArgs(x=x.view, out=out.view, width=x.width))
        return out

    def compute_logits(self, x: CpuActivations, op: PackedLinear, soft_cap: float | None = None) -> CpuActivations:
        logits = self.linear(x, op)
        if soft_cap is not None:
            args = elementwise.SoftCapArgs(logits=logits.view, width=logits.width, soft_cap=float(soft_cap))
            self._graph.add_kernel(elementwise.cap_logits, args)
        return logits

    def _get_attention_metadata(self, spec: AttentionSpec | LatentAttentionSpec) -> AttentionMetadata:
        """The first layer of a strategy adds the kernels that compute it."""
        strategy_index = spec.cache.strategy_index
        if strategy_index not in self._attention_metadata:
            self._attention_metadata[strategy_index] = add_attention_metadata(self._graph, spec)
        return self._attention_metadata[strategy_index]

    def _allocate_output(self, width: int, *inputs: CpuActivations) -> CpuActivations:
        """Allocate the result of an operation that maps each row of `inputs` to one row."""
        out = self._graph.allocate_activations(width, is_logit_rows=any(x.is_logit_rows for x in inputs))
        return replace(out, has_stale_rows=any(x.has_stale_rows for x in inputs))

    def _add_binary_kernel(self, kernel: Callable[..., int], x: CpuActivations, y: CpuActivations) -> CpuActivations:
        out = self._allocate_output(x.width, x, y)
        args = elementwise.BinaryArgs(
            x=x.view, y=y.view, out=out.view, width=x.width, is_logit_rows=int(out.is_logit_rows)
        )
        self._graph.add_kernel(kernel, args)
        return out
