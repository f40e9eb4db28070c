"""Granite: a Llama with constant multipliers on the embedding, the scores, each block's output and the logits."""

from collections.abc import Sequence
from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import AttentionConfig, LayerConfig, ModelConfig, RopeConfig
from llama.models import llama


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(llama.DEFAULTS)
    attention = parse_attention(reader, llama.parse_rope(reader))
    layer = llama.build_layer(attention, llama.parse_mlp(reader, bias=reader.get_bool("mlp_bias")))
    return build_model_config(reader, [layer] * reader.get_num_layers())


def parse_attention(reader: ConfigReader, rope: RopeConfig | None) -> AttentionConfig:
    return replace(llama.parse_attention(reader, rope), scale=reader.get_float("attention_multiplier", 1))


def build_model_config(reader: ConfigReader, layers: Sequence[LayerConfig]) -> ModelConfig:
    return replace(
        llama.build_model_config(reader, layers),
        embedding_scale=reader.get_float("embedding_multiplier", 1),
        residual_scale=reader.get_float("residual_multiplier", 1),
        logit_scale=1 / reader.get_float("logits_scaling", 1),
    )
