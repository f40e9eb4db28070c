"""Gemma 3: windowed and full attention with their own rotary bases, and a norm before and after each block."""

import math
from collections.abc import Sequence
from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import AttentionConfig, BlockConfig, LayerConfig, MLPConfig, ModelConfig
from llama.models import llama, multimodal
from llama.models.unsupported import find_unsupported_value

#: The published multimodal configs leave out even sizes, where those equal the defaults.
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}
IMPLEMENTED_KEYS = ("rope_parameters",)  # which has an object for each layer type
_SUPPORTED_VALUES = {"attn_logit_softcapping": (), "use_bidirectional_attention": (False,)}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    layers = {
        layer_type: build_layer(_parse_attention(reader, layer_type), parse_mlp(reader))
        for layer_type in ("full_attention", "sliding_attention")
    }
    default_types = llama.list_periodic_types(reader, reader.get_int("sliding_window_pattern", 6), "sliding_attention")
    layer_types = reader.get_layer_types("layer_types", layers, default_types)
    return replace(
        build_model_config(reader, [layers[layer_type] for layer_type in layer_types]),
        norm_offset=1.0,
        unsupported_reason=find_unsupported_value(reader.values, _SUPPORTED_VALUES),
    )


def parse_mlp(reader: ConfigReader) -> MLPConfig:
    return MLPConfig(
        intermediate_size=reader.get_int("intermediate_size"),
        activation=llama.parse_activation(reader, "hidden_activation"),
    )


def build_layer(attention: AttentionConfig, mlp: MLPConfig) -> LayerConfig:
    return (
        BlockConfig(
            name="self_attn", body=attention, input_norm="input_layernorm", output_norm="post_attention_layernorm"
        ),
        BlockConfig(
            name="mlp", body=mlp, input_norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm"
        ),
    )


def build_model_config(reader: ConfigReader, layers: Sequence[LayerConfig]) -> ModelConfig:
    has_soft_cap = reader.values.get("final_logit_softcapping") is not None
    return replace(
        llama.build_model_config(reader, layers),
        module_names=multimodal.MODULE_NAMES,
        embedding_scale=math.sqrt(reader.get_int("hidden_size")),
        logit_soft_cap=reader.get_float("final_logit_softcapping") if has_soft_cap else None,
    )


def _parse_attention(reader: ConfigReader, layer_type: str) -> AttentionConfig:
    parameters = reader.get_section("rope_parameters").get_section(layer_type).values
    window = None
    if layer_type == "full_attention":
        theta = reader.get_float("rope_theta", 1e6)
        parameters = parameters | reader.get_section("rope_scaling").values
    else:
        theta = reader.get_float("rope_local_base_freq", 1e4)
        window = reader.get_optional_int("sliding_window")
    rope = llama.parse_rope(
        ConfigReader(reader.values | {"rope_scaling": None, "rope_parameters": parameters, "rope_theta": theta})
    )
    scale = reader.get_float("query_pre_attn_scalar", 256) ** -0.5
    return replace(llama.parse_attention(reader, rope), scale=scale, qk_norm=True, window=window)
