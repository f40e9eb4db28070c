"""Selects the description of a family that is not served, by its `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig
from llama.models import deepseek_v3, multimodal, qwen2, qwen3_5_moe
from llama.models.registry import MODEL_FAMILIES
from llama.models.state_only import families

STATE_ONLY_FAMILIES: dict[str, Callable[[ConfigReader], ModelConfig]] = {
    "deepseek_v32": families.parse_deepseek_v32,
    "gemma2": families.parse_gemma2,
    "glm4_moe": families.parse_glm4_moe,
    "glm_moe_dsa": families.parse_glm_moe_dsa,
    "gpt_oss": families.parse_gpt_oss,
    "kimi_k2": deepseek_v3.parse_config,
    "kimi_linear": families.parse_kimi_linear,
    "llama4_text": families.parse_llama4,
    "mimo": qwen2.parse_config,
    "mimo_v2_flash": families.parse_mimo_v2,
    "minimax_m2": families.parse_minimax_m2,
    "minimax_m3": families.parse_minimax_m3,
    "minimax_m3_vl_text": families.parse_minimax_m3,
    "nemotron-nas": families.parse_nemotron_nas,
    "qwen3_next": qwen3_5_moe.parse_config,
    "step3p5": families.parse_step3,
    "step3p7": families.parse_step3,
}


def parse_state_only_config(values: dict[str, Any]) -> ModelConfig | None:
    """Describe a model that `parse_config` doesn't know, or return None if `values` is of a family that it does know.

    A multimodal model is described by its `text_config`. Raises `UserError` if the family's state has no formula.
    """
    reader = ConfigReader(values)
    model_type = reader.get_typed("model_type", str, "a string")
    if not MODEL_FAMILIES.keys().isdisjoint((model_type, f"{model_type}_text")):
        return None
    text_type = model_type
    if values.get("text_config"):
        reader = multimodal.get_text_config(reader)
        text_type = reader.values.get("model_type") or f"{model_type}_text"
    parsers = MODEL_FAMILIES | STATE_ONLY_FAMILIES
    if not isinstance(text_type, str) or text_type not in parsers:
        names = ", ".join(sorted(name.removesuffix("_text") for name in parsers))
        raise UserError(f"the state of model_type {text_type!r} has no formula here; these have one: {names}")
    return replace(parsers[text_type](reader), unsupported_reason=f"model_type {model_type!r} is not supported")
