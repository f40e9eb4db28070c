"""Mistral and Ministral: a Llama without biases, whose layers may have a sliding window."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import AttentionConfig, LayerConfig, ModelConfig
from llama.models import llama

DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    attention = replace(llama.parse_attention(reader, llama.parse_rope(reader)), qkv_bias=False, out_bias=False)
    window = reader.get_optional_int("sliding_window")
    return llama.build_model_config(reader, parse_windowed_layers(reader, attention, window))


def parse_windowed_layers(
    reader: ConfigReader, attention: AttentionConfig, window: int | None, num_full_layers: int = 0
) -> list[LayerConfig]:
    """Return the layers that `layer_types` lists. Without it, all but the first `num_full_layers` have the `window`."""
    mlp = llama.parse_mlp(reader)
    layers = {
        "full_attention": llama.build_layer(attention, mlp),
        "sliding_attention": llama.build_layer(replace(attention, window=window), mlp),
    }
    default_types = [
        "full_attention" if index < num_full_layers else "sliding_attention" for index in range(reader.get_num_layers())
    ]
    return [layers[layer_type] for layer_type in reader.get_layer_types("layer_types", layers, default_types)]
