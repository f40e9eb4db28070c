"""Phi-3 and Phi-4: a Llama with merged projections, and optionally partial rotary positions and LongRoPE."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig, RopeConfig
from llama.models import llama

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    window = reader.get_optional_int("sliding_window")
    if window and window >= reader.get_int("max_position_embeddings"):
        window = None
    attention = replace(
        llama.parse_attention(reader, _parse_rope(reader)),
        qkv_bias=False,
        out_bias=False,
        has_merged_qkv=True,
        window=window,
    )
    mlp = replace(llama.parse_mlp(reader), has_merged_gate_up=True)
    return llama.build_model_config(reader, [llama.build_layer(attention, mlp)] * reader.get_num_layers())


def _parse_rope(reader: ConfigReader) -> RopeConfig:
    parameters = llama.get_rope_section(reader).values
    if parameters.get("rope_type", parameters.get("type")) in ("su", "yarn"):  # earlier names for LongRoPE
        reader = ConfigReader(reader.values | {"rope_scaling": parameters | {"rope_type": "longrope"}})
    return llama.parse_rope(reader, kinds=("default", "longrope"), allows_partial=True)
