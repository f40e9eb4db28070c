"""Qwen2: a Llama with biases on q, k and v, whose later layers may have a sliding window."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import AttentionConfig, LayerConfig, ModelConfig
from llama.models import llama, mistral

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "eos_token_id": None,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    attention = replace(llama.parse_attention(reader, llama.parse_rope(reader)), qkv_bias=True, out_bias=False)
    return llama.build_model_config(reader, parse_layers(reader, attention))


def parse_layers(reader: ConfigReader, attention: AttentionConfig) -> list[LayerConfig]:
    num_full_layers = reader.get_int("max_window_layers", default=0, minimum=0)
    return mistral.parse_windowed_layers(reader, attention, parse_window(reader), num_full_layers)


def parse_window(reader: ConfigReader) -> int | None:
    window = reader.get_optional_int("sliding_window")
    return window if reader.get_bool("use_sliding_window") else None
