"""Llama, and the parsers of its parts, which the families derived from it share."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cache.common.errors import UserError
from llama.checkpoint.config_reader import MAX_SIZE, ConfigReader
from llama.config import (
    Activation,
    AttentionConfig,
    BlockConfig,
    FeedForwardConfig,
    KVMixerConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    RopeConfig,
)

DEFAULTS: dict[str, Any] = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2}

_ACTIVATIONS: dict[str, Activation] = {  # by transformers' names
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
    "sigmoid": "sigmoid",
}
_REQUIRED_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": (),
    "proportional": (),
}
ROPE_KINDS = ("default", "linear", "llama3", "yarn")  # those that every family with rotary positions accepts
_OPTIONAL_YARN_KEYS = ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow")
_LONGROPE_FACTOR_KEYS = ("short_factor", "long_factor")


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    attention = parse_attention(reader, parse_rope(reader))
    mlp = parse_mlp(reader, bias=reader.get_bool("mlp_bias"))
    config = build_model_config(reader, [build_layer(attention, mlp)] * reader.get_num_layers())
    return replace(config, unsupported_reason=_find_unsupported_window(reader.values, config))


def build_layer(attention: KVMixerConfig, mlp: FeedForwardConfig) -> LayerConfig:
    return (
        BlockConfig(name="self_attn", body=attention, input_norm="input_layernorm"),
        BlockConfig(name="mlp", body=mlp, input_norm="post_attention_layernorm"),
    )


def build_model_config(reader: ConfigReader, layers: Sequence[LayerConfig]) -> ModelConfig:
    return ModelConfig(
        layers=tuple(layers),
        norm_eps=reader.get_float("rms_norm_eps"),
        trained_context=_parse_trained_context(reader, layers),
        **reader.get_common_fields(),
    )


def list_periodic_types(reader: ConfigReader, period: int, other_type: str) -> list[str]:
    """Return layer types of which every `period`-th is full attention, and the others are `other_type`."""
    return [other_type if (index + 1) % period else "full_attention" for index in range(reader.get_num_layers())]


def parse_mlp(reader: ConfigReader, bias: bool = False) -> MLPConfig:
    return MLPConfig(
        intermediate_size=reader.get_int("intermediate_size"),
        activation=parse_activation(reader),
        bias=bias,
    )


def parse_activation(reader: ConfigReader, key: str = "hidden_act") -> Activation:
    return _ACTIVATIONS[reader.get_choice(key, _ACTIVATIONS, "silu")]


def parse_attention(reader: ConfigReader, rope: RopeConfig | None) -> AttentionConfig:
    num_heads = reader.get_int("num_attention_heads")
    num_kv_heads = reader.get_int("num_key_value_heads", num_heads)
    head_dim = reader.get_int("head_dim", reader.get_int("hidden_size") // num_heads)
    if num_heads % num_kv_heads:
        raise UserError(f"num_key_value_heads ({num_kv_heads}) must divide num_attention_heads ({num_heads})")
    if rope:
        check_rotary_size(rope, head_dim)
    bias = reader.get_bool("attention_bias")
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=1 / math.sqrt(head_dim),
        rope=rope,
        qkv_bias=bias,
        out_bias=bias,
    )


def check_rotary_size(rope: RopeConfig, head_dim: int, key: str = "head_dim") -> None:
    if head_dim % 2:
        raise UserError(f"rotary positions need an even {key}, not {head_dim}")
    rotary_dim = int(head_dim * rope.fraction)
    if rope.kind != "proportional" and (rotary_dim % 2 or not rotary_dim):
        raise UserError(f"partial_rotary_factor must select an even number of elements, not {rotary_dim}")
    for name in _LONGROPE_FACTOR_KEYS:
        if name in rope.scaling and len(rope.scaling[name]) != rotary_dim // 2:
            raise UserError(f"{name} must have {rotary_dim // 2} elements, not {len(rope.scaling[name])}")


def get_rope_section(reader: ConfigReader) -> ConfigReader:
    return reader.get_section("rope_scaling" if reader.values.get("rope_scaling") else "rope_parameters")


def parse_rope(reader: ConfigReader, kinds: Sequence[str] = ROPE_KINDS, allows_partial: bool = False) -> RopeConfig:
    rope = get_rope_section(reader)
    kind = rope.get_typed("rope_type", str, "a string", rope.values.get("type") or "default")
    if kind not in kinds:
        raise UserError(f"rotary type {kind!r} is not supported; these are: {', '.join(kinds)}")
    fraction = rope.get_float("partial_rotary_factor", reader.get_float("partial_rotary_factor", 1))
    if fraction > 1 or (fraction < 1 and not allows_partial and kind != "proportional"):
        raise UserError(f"partial_rotary_factor {fraction} is not supported")
    context = reader.get_int("max_position_embeddings")
    original_key = "original_max_position_embeddings"
    original_context = reader.get_int(original_key, rope.get_int(original_key, context))
    scaling: dict[str, Any] = {key: rope.get_float(key) for key in _REQUIRED_ROPE_KEYS[kind]}
    if kind in ("llama3", "yarn", "longrope"):
        scaling[original_key] = original_context
    if kind in ("yarn", "longrope"):
        scaling |= {key: rope.get_float(key) for key in _OPTIONAL_YARN_KEYS if rope.values.get(key)}
        scaling["factor"] = rope.get_float("factor", context / original_context)
    if kind == "yarn":
        scaling["truncate"] = rope.get_bool("truncate", default=True)
    if kind == "longrope":
        scaling |= {key: _parse_factors(rope, key) for key in _LONGROPE_FACTOR_KEYS}
    if kind == "proportional":
        scaling["factor"] = rope.get_float("factor", 1)
    theta = rope.get_float("rope_theta", reader.get_float("rope_theta", 10000.0))
    return RopeConfig(kind=kind, theta=theta, scaling=scaling, fraction=fraction)


def _parse_factors(rope: ConfigReader, key: str) -> list[float]:
    return [ConfigReader({key: factor}).get_float(key) for factor in rope.get_typed(key, list, "a list of numbers")]


def _parse_trained_context(reader: ConfigReader, layers: Sequence[LayerConfig]) -> int:
    context = reader.get_int("max_position_embeddings")
    # YaRN checkpoints often leave max_position_embeddings at the length before scaling.
    for block in itertools.chain.from_iterable(layers):
        rope = block.body.rope if isinstance(block.body, KVMixerConfig) else None
        if rope and rope.kind == "yarn":
            scaled_context = int(rope.scaling["factor"] * rope.scaling["original_max_position_embeddings"])
            context = max(context, min(MAX_SIZE, scaled_context))
    return context


def _find_unsupported_window(values: dict[str, Any], config: ModelConfig) -> str | None:
    # transformers applies a Llama config's window in the KV cache but not in the mask, so no output is the right one.
    advice = 'is not supported for model_type "llama"; remove the key, or set model_type to "mistral"'
    if layer_types := values.get("layer_types"):
        is_full_attention = layer_types == ["full_attention"] * len(config.layers)
        return None if is_full_attention else f"layer_types other than full_attention {advice}"
    window = values.get("sliding_window") if values.get("use_sliding_window", True) else None
    if isinstance(window, int) and 0 < window < (config.trained_context or 0):
        return f"sliding_window {window} {advice}"
    return None
