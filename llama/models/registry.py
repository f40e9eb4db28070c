"""Selects a checkpoint's family by its `model_type`, and parses its config."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.checkpoint.download import read_json
from llama.checkpoint.gguf_names import is_gguf
from llama.checkpoint.quantization_config import parse_quantization_config
from llama.config import ModelConfig, MoEConfig, ParallelMoEConfig
from llama.models import (
    deepseek_v2,
    deepseek_v3,
    gemma3,
    gemma4,
    granite,
    granite_hybrid,
    granite_moe,
    learned_position,
    lfm2,
    llama,
    mamba,
    mamba2,
    mistral,
    mixtral,
    multimodal,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)
from llama.models.unsupported import find_unsupported_setting

#: The parser of each `model_type`. It gives an absent key the default that transformers gives it.
MODEL_FAMILIES: dict[str, Callable[[ConfigReader], ModelConfig]] = {
    "llama": llama.parse_config,
    "mistral": mistral.parse_config,
    "ministral": mistral.parse_config,
    "qwen2": qwen2.parse_config,
    "qwen3": qwen3.parse_config,
    "mamba": mamba.parse_config,
    "mamba2": mamba2.parse_config,
    "granite": granite.parse_config,
    "granitemoe": granite_moe.parse_config,
    "granitemoehybrid": granite_hybrid.parse_config,
    "deepseek_v2": deepseek_v2.parse_config,
    "deepseek_v3": deepseek_v3.parse_config,
    "gemma3_text": gemma3.parse_config,
    "gemma4_text": gemma4.parse_config,
    "lfm2": lfm2.parse_config,
    "mixtral": mixtral.parse_config,
    "nemotron_h": nemotron_h.parse_config,
    "phi3": phi3.parse_config,
    "qwen3_moe": qwen3_moe.parse_config,
    "qwen3_5_text": qwen3_5.parse_config,
    "qwen3_5_moe_text": qwen3_5_moe.parse_config,
    "qwen3_vl_text": qwen3_vl.parse_config,
    "qwen3_vl_moe_text": qwen3_vl.parse_moe_config,
    "smollm3": smollm3.parse_config,
}
#: The keys that a family implements, among those that `find_unsupported_setting` rejects in other families.
_IMPLEMENTED_KEYS = {"gemma3_text": gemma3.IMPLEMENTED_KEYS, "gemma4_text": gemma4.IMPLEMENTED_KEYS}


def parse_config(values: dict[str, Any]) -> ModelConfig:
    """Parse the contents of a config.json, or its text model if it is multimodal.

    Raises `UserError` for an invalid or unsupported shape.
    """
    reader = ConfigReader(values)
    if learned_position.matches_config(reader):
        config = learned_position.parse_config(reader)
        return _add_quantization(replace(config, unsupported_reason=find_unsupported_setting(values, config)), reader)
    model_type = values.get("model_type")
    if isinstance(model_type, str) and f"{model_type}_text" in MODEL_FAMILIES:
        model_type += "_text"
        reader = multimodal.get_text_config(reader)
    if not isinstance(model_type, str) or model_type not in MODEL_FAMILIES:
        names = sorted(name.removesuffix("_text") for name in MODEL_FAMILIES)
        raise UserError(f"model_type {model_type!r} is not supported; these are: {', '.join(names)}")
    config = MODEL_FAMILIES[model_type](reader)
    implemented_keys = _IMPLEMENTED_KEYS.get(model_type, ())
    other_values = {key: value for key, value in reader.values.items() if key not in implemented_keys}
    reason = find_unsupported_setting(other_values, config) or config.unsupported_reason
    return _add_quantization(replace(config, unsupported_reason=reason), reader)


def _add_quantization(config: ModelConfig, reader: ConfigReader) -> ModelConfig:
    """An unsupported quantization leaves the shape unchanged, so it is an `unsupported_reason` and not an error."""
    if not reader.values.get("quantization_config"):
        return config
    try:
        return replace(config, quantization=parse_quantization_config(reader.get_section("quantization_config")))
    except UserError as error:
        return replace(config, unsupported_reason=f"this quantized checkpoint's quantization_config: {error}")


def read_config(path: Path) -> ModelConfig:
    """Read a config file, a GGUF file, or the config.json and generation_config.json in a checkpoint's directory."""
    if is_gguf(path):
        return _read_gguf_config(path)
    file = path / "config.json" if path.is_dir() else path
    values = read_json(file)
    generation_eos_ids = _read_eos_token_ids(path / "generation_config.json")
    if generation_eos_ids:
        values.setdefault("eos_token_id", None)  # suppresses the family's default
    with _prefix_errors(file):
        config = parse_config(values)
    eos_ids = dict.fromkeys(generation_eos_ids + config.eos_token_ids)
    reason = config.unsupported_reason
    return replace(
        config,
        eos_token_ids=tuple(token_id for token_id in eos_ids if 0 <= token_id < config.vocab_size),
        unsupported_reason=f"{file}: {reason}" if reason else None,
    )


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in config.list_tensors().values())


def count_active_parameters(config: ModelConfig) -> int:
    """Return `count_parameters` without the experts that a token doesn't select, and without per-layer embeddings."""
    num_parameters = count_parameters(config)
    for _, block in config.iter_blocks():
        moe = block.body.experts if isinstance(block.body, ParallelMoEConfig) else block.body
        if isinstance(moe, MoEConfig):
            expert_size = sum(
                math.prod(spec.shape[1:]) for spec in moe.list_expert_tensors(config.hidden_size).values()
            )
            num_parameters -= (moe.routing.num_experts - moe.routing.top_k) * expert_size
    if embedding := config.per_layer_embedding:
        num_parameters -= embedding.vocab_size * embedding.num_layers * embedding.width
    return num_parameters


def _read_gguf_config(path: Path) -> ModelConfig:
    # These imports are lazy, since other checkpoints don't need the gguf package.
    from llama.checkpoint.gguf_file import read_gguf
    from llama.models.gguf_config import parse_gguf_config

    file = read_gguf(path)
    with _prefix_errors(path):
        return parse_gguf_config(file)


def _read_eos_token_ids(file: Path) -> tuple[int, ...]:
    values = read_json(file) if file.exists() else {}
    with _prefix_errors(file):
        return ConfigReader(values).get_eos_token_ids()


@contextmanager
def _prefix_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
