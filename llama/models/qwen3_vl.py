"""The text models of Qwen3-VL. For text, their three-axis rotary positions equal Qwen3's ordinary ones."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig
from llama.models import multimodal, qwen3, qwen3_moe

DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 500000.0}
MOE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": True,
}
#: Qwen3's settings that these models don't have.
_FIXED_VALUES = {"use_sliding_window": False, "norm_topk_prob": True}


def parse_config(reader: ConfigReader) -> ModelConfig:
    config = qwen3.parse_config(ConfigReader(DEFAULTS | reader.values | _FIXED_VALUES))
    return replace(config, module_names=multimodal.MODULE_NAMES)


def parse_moe_config(reader: ConfigReader) -> ModelConfig:
    config = qwen3_moe.parse_config(ConfigReader(MOE_DEFAULTS | reader.values | _FIXED_VALUES))
    return replace(config, module_names=multimodal.MODULE_NAMES)
