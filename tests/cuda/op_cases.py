"""Single operations with random weights. The fields of an `OpCase` are arguments of `run_ops`."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from cache.strategies import CacheStrategy, LatentKV, LatentWindow, PagedKV, RecurrentState
from llama.backends.op_specs import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    NormSpec,
)
from llama.backends.reference.backend import ReferenceOps
from llama.config import AttentionConfig, RoutingConfig
from tests.cuda.op_runner import UNUSED_STRATEGY, make_cache_ref, make_tensor
from tests.utils.checkpoint import VOCAB
from tests.utils.kv_transform import make_kv_transform


class OpCase(NamedTuple):
    build_forward: Any
    embedding: torch.Tensor
    strategy: CacheStrategy


def cast_inputs(x, ops, dtype):
    """Round the float32 embeddings as a projection would. The reference back end computes in float32."""
    return x.to(dtype).float() if isinstance(ops, ReferenceOps) else x.to(dtype)


def make_norm(width, seed=0):
    return NormSpec(weight=1 + make_tensor(seed + 1, width, scale=0.3)[0], eps=1e-3)


def make_frequencies(size, theta=100.0):
    return theta ** -torch.linspace(0, 1, size // 2, dtype=torch.float64)


def make_delta_rule_case(num_key_heads, num_value_heads, key_dim, value_dim, dtype=torch.float32):
    strategy = RecurrentState(
        num_layers=1,
        block_size=16,
        dtype="float32",
        num_channels=num_value_heads * value_dim,
        state_size=key_dim,
        num_groups=num_value_heads,
    )
    spec = DeltaRuleSpec(
        cache=make_cache_ref(strategy),
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        A=-torch.logspace(-3, 0, num_value_heads),
        dt_bias=make_tensor(num_value_heads),
    )
    a_start = 2 * num_key_heads * key_dim + num_value_heads * value_dim
    b_start = a_start + num_value_heads

    def build_forward(ops, move):
        op = ops.prepare_delta_rule(move(spec))

        def forward(x):
            x = cast_inputs(x, ops, dtype)
            return ops.apply_delta_rule(x[:, :a_start], x[:, a_start:b_start], x[:, b_start:], op)

        return forward

    return OpCase(build_forward, make_tensor(VOCAB, b_start + num_value_heads), strategy)


def make_short_convolution_case(width):
    strategy = RecurrentState(
        num_layers=1,
        block_size=16,
        dtype="float32",
        num_channels=0,
        state_size=0,
        num_conv_channels=width,
        conv_state_size=2,
    )
    spec = ConvolutionSpec(
        cache=make_cache_ref(strategy), weight=make_tensor(width, 3), bias=make_tensor(width), applies_silu=False
    )

    def build_forward(ops, move):
        op = ops.prepare_convolution(move(spec))
        return lambda x: ops.convolve(x, op)

    return OpCase(build_forward, make_tensor(VOCAB, width), strategy)


def make_shared_kv_case(num_heads, num_kv_heads, head_dim, dtype=torch.float32, kv_dtype="float32"):
    """A layer with three norms stores its keys and values, and two with other rotations read them."""
    strategy = PagedKV(num_layers=1, block_size=16, dtype=kv_dtype, num_kv_heads=num_kv_heads, head_dim=head_dim)
    config = AttentionConfig(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, scale=2 * head_dim**-0.5, rope=None
    )
    spec = AttentionSpec(
        config=config,
        cache=make_cache_ref(strategy),
        dtype=dtype,
        inv_freq=make_frequencies(head_dim),
        q_norm=make_norm(head_dim),
        k_norm=make_norm(head_dim, 1),
        v_norm=make_norm(head_dim, 2),
        kv_transform=make_kv_transform(strategy),
    )
    shared = replace(spec, reads_shared_kv=True, k_norm=None, v_norm=None)
    shared_specs = [replace(shared, inv_freq=make_frequencies(head_dim, 7.0)), replace(shared, inv_freq=None)]

    def build_forward(ops, move):
        op, *shared_ops = (ops.prepare_attention(move(each)) for each in (spec, *shared_specs))

        def forward(x):
            x = cast_inputs(x, ops, dtype)
            y = ops.attend(x, op)
            for shared_op in shared_ops:
                y = ops.add(y, ops.attend(x[:, -num_heads * head_dim :], shared_op))
            return y

        return forward

    return OpCase(build_forward, make_tensor(VOCAB, (num_heads + 2 * num_kv_heads) * head_dim), strategy)


def make_latent_case(num_heads, nope_dim, rope_dim, rank, dtype=torch.float32, **window):
    strategy = (LatentWindow if window else LatentKV)(
        num_layers=1,
        block_size=16,
        dtype=str(dtype).removeprefix("torch."),
        num_kv_heads=1,
        head_dim=rank + rope_dim,
        **window,
    )
    projections = make_tensor(2, num_heads, nope_dim, rank, scale=rank**-0.5).to(dtype)
    spec = LatentAttentionSpec(
        cache=make_cache_ref(strategy),
        scale=2 * (nope_dim + rope_dim) ** -0.5,
        key_projection=projections[0],
        value_projection=projections[1, :, : nope_dim // 2],
        latent_norm=make_norm(rank),
        inv_freq=make_frequencies(rope_dim),
        rope_scale=1.1,
    )
    q_size = num_heads * (nope_dim + rope_dim)

    def build_forward(ops, move):
        op = ops.prepare_latent_attention(move(spec))

        def forward(x):
            x = cast_inputs(x, ops, dtype)
            return ops.attend_latent(x[:, :q_size], x[:, q_size:], op)

        return forward

    return OpCase(build_forward, make_tensor(VOCAB, q_size + rank + rope_dim), strategy)


def make_experts_spec(routing, width, intermediate_size, gate="silu_and_mul", dtype=torch.float32):
    num_experts = routing.num_experts
    num_up_rows = intermediate_size if gate == "relu2" else 2 * intermediate_size
    return ExpertsSpec(
        routing=routing,
        up=make_tensor(num_experts, num_up_rows, width, scale=width**-0.5).to(dtype),
        down=make_tensor(num_experts, width, intermediate_size, scale=intermediate_size**-0.5).to(dtype),
        gate=gate,
        expert_scales=torch.linspace(0.5, 2, num_experts),
        selection_bias=make_tensor(num_experts, scale=0.2) if routing.scoring == "sigmoid" else None,
    )


def make_experts_case(spec):
    """A row of the embedding has the input, and then the router's logits."""
    width = spec.up.shape[2]

    def build_forward(ops, move):
        op = ops.prepare_experts(move(spec))
        return lambda x: ops.mix_experts(x[:, :width], x[:, width:], op)

    return OpCase(build_forward, make_tensor(VOCAB, width + spec.routing.num_experts), UNUSED_STRATEGY)


def make_qwen3_experts_case():
    routing = RoutingConfig(num_experts=128, top_k=8)
    return make_experts_case(make_experts_spec(routing, 512, 768, dtype=torch.bfloat16))


#: The head and expert sizes of Qwen3.5, Gemma 4, DeepSeek and Qwen3-30B-A3B, with fewer heads and a narrower model.
PUBLISHED_SHAPES = {
    "delta_rule": lambda: make_delta_rule_case(2, 6, 128, 128, torch.bfloat16),
    "head_dim_256": lambda: make_shared_kv_case(12, 2, 256, torch.bfloat16, "bfloat16"),
    "head_dim_512": lambda: make_shared_kv_case(16, 2, 512, torch.bfloat16, "bfloat16"),
    "int4_kv": lambda: make_shared_kv_case(8, 2, 128, torch.bfloat16, "int4"),
    "latent": lambda: make_latent_case(32, 128, 64, 512, torch.bfloat16),
    "experts": make_qwen3_experts_case,
}
