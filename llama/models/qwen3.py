"""Qwen3: Qwen2's layers, with a norm on each query and key head in place of the fixed biases."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig
from llama.models import llama, qwen2

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    attention = replace(llama.parse_attention(reader, llama.parse_rope(reader)), qk_norm=True)
    return llama.build_model_config(reader, qwen2.parse_layers(reader, attention))
