"""Config keys that change a model's output and are not implemented.

They leave the shape unchanged, so `plan` and `--random-weights` accept them. A family's parser rejects keys
that would change the shape.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from llama.config import ModelConfig

_CAUSAL_LM_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_UNSUPPORTED_KEYS = (
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "kv_sharing_modes",
    "num_kv_shared_layers",
    "per_layer_config",
)


def find_unsupported_setting(values: dict[str, Any], config: ModelConfig) -> str | None:
    """Return an error message that names the first unsupported key in `values`, from which `config` was parsed."""
    architectures = values.get("architectures") or []
    names = architectures if isinstance(architectures, list) else [architectures]
    if names and not any(str(name).endswith(_CAUSAL_LM_SUFFIXES) for name in names):
        return f"architectures is {architectures!r}, and only causal language models (*ForCausalLM) are supported"
    for key in _UNSUPPORTED_KEYS:
        if values.get(key):
            return f"{key} is not supported"
    if values.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
        return f"transformers_weights {values['transformers_weights']!r} is not supported; use model.safetensors"
    return _find_unsupported_attention(values) if config.kv_mixers else None


def _find_unsupported_attention(values: dict[str, Any]) -> str | None:
    if values.get("is_causal") not in (None, True):
        return f"is_causal is {values['is_causal']!r}, and only causal attention is supported"
    for key in ("rope_scaling", "rope_parameters"):
        parameters = values.get(key)
        if isinstance(parameters, dict) and any(isinstance(value, dict) for value in parameters.values()):
            return f"{key} with separate parameters for each layer type is not supported"
    return None


def find_unsupported_value(values: dict[str, Any], supported_values: Mapping[str, Sequence[Any]]) -> str | None:
    """Return an error message for the first key of `supported_values` that is neither null nor one of its values."""
    for key, choices in supported_values.items():
        if values.get(key) not in (None, *choices):
            return f"{key} {values[key]!r} is not supported"
    return None
