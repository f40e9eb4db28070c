"""Translates the metadata of a GGUF file into its family's config.json, and its tensors' names into that family's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gguf import GGMLQuantizationType, TokenType

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.checkpoint.gguf_file import FLOAT_DTYPES, GGUFFile
from llama.config import ModelConfig, ModuleNames, RopeConfig
from llama.models import gemma3, gemma4, llama, qwen2, qwen3

_EMBEDDING = "token_embd.weight"
_ROPE_FACTORS = "rope_freqs.weight"  # divides the frequency of each rotary pair
_GEMMA3_27B_LAYERS = 62
_MIN_UNROTATED_FACTOR = 1e20
_MODEL_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LLAMA_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GEMMA_LAYER_MODULES = _LLAMA_LAYER_MODULES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
#: A file has one id for each kind of stop token, so these are recognized by their text, as llama.cpp does.
_STOP_TOKENS = frozenset(
    {
        *("</s>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|im_end|>"),
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    }
)


def parse_gguf_config(file: GGUFFile) -> ModelConfig:
    """Raises `UserError` for an unsupported architecture, or a missing or invalid key."""
    architecture = file.metadata.get_choice("general.architecture", _PARSERS, "")
    prefix = f"{architecture}."
    keys = ConfigReader({key.removeprefix(prefix): value for key, value in file.metadata.values.items()})
    if keys.get_optional_int("expert_count"):
        raise UserError(f"{prefix}expert_count: mixtures of experts are not supported in GGUF files")
    if _EMBEDDING not in file.tensors:
        raise UserError(f"the tensor {_EMBEDDING} is missing")
    return _PARSERS[architecture](file, keys)


def _parse_llama(file: GGUFFile, keys: ConfigReader) -> ModelConfig:
    biases = {"attention_bias": "blk.0.attn_q.bias" in file.tensors, "mlp_bias": "blk.0.ffn_up.bias" in file.tensors}
    config = llama.parse_config(ConfigReader(_translate_common_keys(file, keys) | biases))
    config = replace(config, module_names=_build_module_names(_LLAMA_LAYER_MODULES), has_interleaved_qk=True)
    if _ROPE_FACTORS not in file.tensors:
        return config
    attention = config.attention
    assert attention and attention.rope
    if attention.rope.kind != "default":
        raise UserError(f"{_ROPE_FACTORS} is not supported together with {attention.rope.kind} rotary scaling")
    # Llama 3's scaling is stored as a factor for each pair, which is LongRoPE with two equal sets.
    factors = _read_rope_factors(file, attention.head_dim)
    scaling = {
        "short_factor": factors,
        "long_factor": factors,
        "attention_factor": 1.0,
        "original_max_position_embeddings": config.trained_context,
    }
    rope = RopeConfig(kind="longrope", theta=attention.rope.theta, scaling=scaling)
    return _ignore_rope_factors(config.replace_mixers({attention: replace(attention, rope=rope)}))


def _parse_qwen2(file: GGUFFile, keys: ConfigReader) -> ModelConfig:
    config = qwen2.parse_config(ConfigReader(_translate_common_keys(file, keys)))
    return replace(config, module_names=_build_module_names(_LLAMA_LAYER_MODULES))


def _parse_qwen3(file: GGUFFile, keys: ConfigReader) -> ModelConfig:
    config = qwen3.parse_config(ConfigReader(_translate_common_keys(file, keys)))
    return replace(config, module_names=_build_module_names(_LLAMA_LAYER_MODULES))


def _parse_gemma3(file: GGUFFile, keys: ConfigReader) -> ModelConfig:
    values = _translate_gemma_keys(file, keys)
    if values["sliding_window"] is None:
        values["sliding_window_pattern"] = 1
    # The file doesn't store the scale of the scores, so llama.cpp derives it from the model's size.
    values["query_pre_attn_scalar"] = values["head_dim"]
    if values["num_hidden_layers"] == _GEMMA3_27B_LAYERS:
        values["query_pre_attn_scalar"] = values["hidden_size"] // values["num_attention_heads"]
    config = gemma3.parse_config(ConfigReader(values))
    # The stored norms already include their offset.
    return replace(config, module_names=_build_module_names(_GEMMA_LAYER_MODULES), norm_offset=0.0)


def _parse_gemma4(file: GGUFFile, keys: ConfigReader) -> ModelConfig:
    num_layers = keys.get_num_layers("block_count")
    mlp_sizes = _get_layer_values(keys, "feed_forward_length", num_layers)
    kv_head_counts = _get_layer_values(keys, "attention.head_count_kv", num_layers)
    first_layer = {"feed_forward_length": mlp_sizes[0], "attention.head_count_kv": kv_head_counts[0]}
    values = _translate_gemma_keys(file, ConfigReader(keys.values | first_layer))
    factors = _read_rope_factors(file, values["head_dim"])
    fraction = sum(factor < _MIN_UNROTATED_FACTOR for factor in factors) / len(factors)
    values["rope_parameters"]["full_attention"] |= {"rope_type": "proportional", "partial_rotary_factor": fraction}
    is_windowed = _get_layer_values(keys, "attention.sliding_window_pattern", num_layers)
    head_dims = [keys.get_int("attention.key_length_swa") if each else values["head_dim"] for each in is_windowed]
    num_shared_layers = keys.get_int("attention.shared_kv_layers", default=0, minimum=0, maximum=num_layers - 1)
    num_kv_layers = num_layers - num_shared_layers
    values |= {
        "per_layer_config": {
            index: {"head_dim": head_dims[index], "num_key_value_heads": kv_head_counts[index]}
            for index in range(num_layers)
        },
        "num_kv_shared_layers": num_shared_layers,
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "attention_k_eq_v": any(f"blk.{index}.attn_v.weight" not in file.tensors for index in range(num_kv_layers)),
        "hidden_size_per_layer_input": keys.get_optional_int("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": values["vocab_size"],
    }
    config = gemma4.parse_config(ConfigReader(values))
    names = replace(_build_module_names(_GEMMA_LAYER_MODULES), ignored=config.module_names.ignored)
    return _ignore_rope_factors(replace(config, module_names=names))


_PARSERS: dict[str, Callable[[GGUFFile, ConfigReader], ModelConfig]] = {
    "llama": _parse_llama,
    "qwen2": _parse_qwen2,
    "qwen3": _parse_qwen3,
    "gemma3": _parse_gemma3,
    "gemma4": _parse_gemma4,
}


def _translate_common_keys(file: GGUFFile, keys: ConfigReader) -> dict[str, Any]:
    """`keys` is the metadata without the architecture's prefix."""
    vocab_size = file.tensors[_EMBEDDING].shape[0]
    hidden_size = keys.get_int("embedding_length")
    num_heads = keys.get_int("attention.head_count")
    head_dim = keys.get_int("attention.key_length", hidden_size // num_heads)
    if (rotary_dim := keys.get_int("rope.dimension_count", head_dim)) != head_dim:
        raise UserError(f"rope.dimension_count is {rotary_dim}, and only that of a whole head is supported: {head_dim}")
    matrix_types = {tensor.ggml_type for tensor in file.tensors.values() if len(tensor.shape) > 1}
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": keys.get_int("feed_forward_length"),
        "num_hidden_layers": keys.get_num_layers("block_count"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.get_int("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.get_int("context_length"),
        "rms_norm_eps": keys.get_float("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _translate_rope_keys(keys),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "dtype": FLOAT_DTYPES.get(matrix_types.pop(), "bfloat16") if len(matrix_types) == 1 else "bfloat16",
        "eos_token_id": [token_id for token_id in _list_stop_token_ids(keys) if token_id < vocab_size],
    }


def _translate_gemma_keys(file: GGUFFile, keys: ConfigReader) -> dict[str, Any]:
    values = _translate_common_keys(file, keys)
    if values["dtype"] == "float16":  # Gemma's activations exceed its range
        values["dtype"] = "bfloat16"
    pattern = keys.values.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        values["layer_types"] = ["sliding_attention" if is_windowed else "full_attention" for is_windowed in pattern]
    return values | {
        "sliding_window": keys.get_optional_int("attention.sliding_window"),
        "sliding_window_pattern": None if isinstance(pattern, list) else pattern,
        "final_logit_softcapping": keys.values.get("final_logit_softcapping") or None,
        "rope_parameters": {
            "full_attention": values["rope_parameters"],
            "sliding_attention": {"rope_theta": keys.get_float("rope.freq_base_swa", 1e4)},
        },
    }


def _translate_rope_keys(keys: ConfigReader) -> dict[str, Any]:
    parameters = {"rope_theta": keys.get_float("rope.freq_base", 1e4)}
    kind = keys.get_choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = keys.values.get("rope.scaling.factor") or keys.values.get("rope.scale_linear")
    if kind == "none" or not factor:
        return parameters
    for key, neutral_value in {"attn_factor": 1, "yarn_ext_factor": 1, "yarn_log_multiplier": 0}.items():
        if keys.values.get(f"rope.scaling.{key}", neutral_value) != neutral_value:
            raise UserError(f"rope.scaling.{key} is not supported")
    yarn = {name: keys.values.get(f"rope.scaling.{key}") for key, name in _YARN_KEYS.items()}
    return parameters | yarn | {"rope_type": kind, "factor": factor}


def _get_layer_values(keys: ConfigReader, key: str, num_layers: int) -> list[int]:
    """Return an integer for each layer, from a key that is either one integer or such a list."""
    if not isinstance(keys.values.get(key), list):
        return [keys.get_int(key)] * num_layers
    values = keys.get_int_list(key, [])
    if len(values) != num_layers:
        raise UserError(f"{key} must have {num_layers} elements, not {len(values)}")
    return values


def _read_rope_factors(file: GGUFFile, head_dim: int) -> list[float]:
    tensor = file.tensors.get(_ROPE_FACTORS)
    if tensor is None or tensor.ggml_type != GGMLQuantizationType.F32 or tensor.shape != (head_dim // 2,):
        raise UserError(f"the tensor {_ROPE_FACTORS} must have {head_dim // 2} elements in F32")
    factors = tensor.read_rows(0, 1).view("float32")[0].tolist()
    return [ConfigReader({_ROPE_FACTORS: factor}).get_float(_ROPE_FACTORS) for factor in factors]


def _list_stop_token_ids(keys: ConfigReader) -> list[int]:
    names = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
    token_ids = [keys.get_int(name, minimum=0, maximum=2**32) for name in names if name in keys.values]
    tokens = keys.get_typed("tokenizer.ggml.tokens", list, "a list", [])
    token_types = keys.get_typed("tokenizer.ggml.token_type", list, "a list", [])
    for token_id, (token, token_type) in enumerate(zip(tokens, token_types, strict=False)):
        # Gemma's vocabulary has </s> as an HTML tag, which is not a control token.
        if token in _STOP_TOKENS and (token != "</s>" or token_type == TokenType.CONTROL):
            token_ids.append(token_id)
    return list(dict.fromkeys(token_ids))


def _build_module_names(layer_modules: dict[str, str]) -> ModuleNames:
    aliases = [(rf"^{stored}\.", f"{name}.") for stored, name in _MODEL_MODULES.items()]
    aliases += [(rf"^blk\.(\d+)\.{stored}\b", rf"model.layers.\1.{name}") for stored, name in layer_modules.items()]
    return ModuleNames(aliases=tuple(aliases))


def _ignore_rope_factors(config: ModelConfig) -> ModelConfig:
    """The config now has the factors, so their tensor is not a weight."""
    names = config.module_names
    return replace(config, module_names=replace(names, ignored=(*names.ignored, _ROPE_FACTORS)))
