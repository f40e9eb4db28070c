"""Gemma 4: Gemma 3's layers with wider global heads, and optionally shared KV, per-layer embeddings and experts."""

from dataclasses import replace
from typing import Any

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import (
    AttentionConfig,
    BlockConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    ParallelMoEConfig,
    PerLayerEmbeddingConfig,
    PerLayerGateConfig,
)
from llama.config.model import KV_MODULES
from llama.models import experts, gemma3, llama
from llama.models.unsupported import find_unsupported_value

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
IMPLEMENTED_KEYS = (*gemma3.IMPLEMENTED_KEYS, "num_kv_shared_layers", "per_layer_config")
_DEFAULT_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")
_SUPPORTED_VALUES = {"use_bidirectional_attention": ("vision",)}  # which leaves text causal


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    default_types = llama.list_periodic_types(reader, 6, "sliding_attention")
    # As in transformers, the last layer has full attention whatever the config says.
    layer_types = [*reader.get_layer_types("layer_types", _DEFAULT_ROPE, default_types)[:-1], "full_attention"]
    overrides = _parse_layer_overrides(reader, layer_types)
    attentions = [
        _parse_attention(ConfigReader(reader.values | overrides.get(index, {})), layer_type)
        for index, layer_type in enumerate(layer_types)
    ]
    sources = _find_kv_sources(reader, layer_types, attentions)
    layers = [_parse_layer(reader, attention, sources.get(index)) for index, attention in enumerate(attentions)]
    config = gemma3.build_model_config(reader, layers)
    # Published checkpoints store the unused key and value modules of the layers that share KV.
    unused = [rf"model\.layers\.{index}\.self_attn\.({'|'.join(KV_MODULES)})\." for index in sources]
    return replace(
        config,
        module_names=replace(config.module_names, ignored=(*config.module_names.ignored, *unused)),
        per_layer_embedding=_parse_per_layer_embedding(reader),
        unsupported_reason=find_unsupported_value(reader.values, _SUPPORTED_VALUES),
    )


def _parse_layer_overrides(reader: ConfigReader, layer_types: list[str]) -> dict[int, dict[str, Any]]:
    """Return the keys that differ from the model's, by layer index."""
    if "per_layer_config" not in reader.values:
        values = {"head_dim": reader.get_int("global_head_dim", 512)}
        if reader.get_bool("attention_k_eq_v") and reader.values.get("num_global_key_value_heads"):
            values["num_key_value_heads"] = reader.get_int("num_global_key_value_heads")
        return {index: values for index, layer_type in enumerate(layer_types) if layer_type == "full_attention"}
    section = reader.get_section("per_layer_config")
    overrides = {}
    for index in section.values:
        values = section.get_section(index).values
        if not str(index).isdecimal() or not values.keys() <= set(_PER_LAYER_KEYS):
            raise UserError(
                f"per_layer_config may give a layer's index only {' and '.join(_PER_LAYER_KEYS)}, not "
                f"{index!r}: {values!r}"
            )
        overrides[int(index)] = values
    return overrides


def _parse_attention(reader: ConfigReader, layer_type: str) -> AttentionConfig:
    all_parameters = ConfigReader(reader.get_typed("rope_parameters", dict, "an object", _DEFAULT_ROPE))
    parameters = all_parameters.get_typed(layer_type, dict, "an object")
    rope = llama.parse_rope(
        ConfigReader(reader.values | {"rope_scaling": None, "rope_parameters": parameters}),
        kinds=(*llama.ROPE_KINDS, "proportional"),
    )
    is_windowed = layer_type == "sliding_attention"
    return replace(
        llama.parse_attention(reader, rope),
        scale=1.0,
        qk_norm=True,
        v_norm=True,
        window=reader.get_int("sliding_window") if is_windowed else None,
        has_v_proj=is_windowed or not reader.get_bool("attention_k_eq_v"),
    )


def _find_kv_sources(reader: ConfigReader, layer_types: list[str], attentions: list[AttentionConfig]) -> dict[int, int]:
    """Map the index of each layer that shares KV to that of the last layer of its type that has its own."""
    num_layers = len(layer_types)
    num_shared = reader.get_int("num_kv_shared_layers", default=0, minimum=0, maximum=num_layers - 1)
    last_indices = {layer_type: index for index, layer_type in enumerate(layer_types[: num_layers - num_shared])}
    sources = {}
    for index in range(num_layers - num_shared, num_layers):
        source = last_indices.get(layer_types[index])
        if source is None or attentions[source] != attentions[index]:
            raise UserError(f"num_kv_shared_layers ({num_shared}) leaves layer {index} no earlier layer of its shape")
        sources[index] = source
    return sources


def _parse_layer(reader: ConfigReader, attention: AttentionConfig, kv_source_layer: int | None) -> LayerConfig:
    mlp = gemma3.parse_mlp(reader)
    if kv_source_layer is not None and reader.get_bool("use_double_wide_mlp"):
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    attention_block, mlp_block = gemma3.build_layer(attention, mlp)
    if reader.get_bool("enable_moe_block"):
        renames = {
            "mlp_output_norm": "post_feedforward_layernorm_1",
            "experts_input_norm": "pre_feedforward_layernorm_2",
            "experts_output_norm": "post_feedforward_layernorm_2",
        }
        mlp_block = replace(mlp_block, name="", body=_parse_parallel_moe(reader, mlp), renames=renames)
    blocks = [replace(attention_block, kv_source_layer=kv_source_layer), mlp_block]
    if width := reader.get_optional_int("hidden_size_per_layer_input"):
        blocks.append(
            BlockConfig(
                name="",
                body=PerLayerGateConfig(width=width, activation=mlp.activation),
                output_norm="post_per_layer_input_norm",
                renames={"gate_proj": "per_layer_input_gate", "down_proj": "per_layer_projection"},
            )
        )
    return (*blocks[:-1], replace(blocks[-1], output_scale="layer_scalar"))


def _parse_parallel_moe(reader: ConfigReader, mlp: MLPConfig) -> ParallelMoEConfig:
    reader.get_choice("hidden_activation", ("gelu_pytorch_tanh", "gelu_new"), "gelu_pytorch_tanh")
    moe = MoEConfig(
        routing=experts.parse_routing(reader, "num_experts", "top_k_experts"),
        intermediate_size=reader.get_int("moe_intermediate_size"),
        gate="gelu_tanh_and_mul",
    )
    return ParallelMoEConfig(mlp=mlp, experts=moe)


def _parse_per_layer_embedding(reader: ConfigReader) -> PerLayerEmbeddingConfig | None:
    width = reader.get_optional_int("hidden_size_per_layer_input")
    if not width:
        return None
    return PerLayerEmbeddingConfig(
        vocab_size=reader.get_int("vocab_size_per_layer_input", minimum=reader.get_int("vocab_size")),
        num_layers=reader.get_num_layers(),
        width=width,
    )
