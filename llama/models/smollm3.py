"""SmolLM3: a Llama in which some layers have no rotary positions."""

from dataclasses import replace

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig
from llama.models import llama, qwen2

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "eos_token_id": 128001,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    attention = llama.parse_attention(reader, llama.parse_rope(reader))
    mlp = llama.parse_mlp(reader, bias=reader.get_bool("mlp_bias"))
    rope_flags = _parse_rope_flags(reader)
    windows = {"full_attention": None, "sliding_attention": reader.get_optional_int("sliding_window")}
    has_window = qwen2.parse_window(reader) is not None
    default_types = ["sliding_attention" if has_window and not flag else "full_attention" for flag in rope_flags]
    layers = [
        llama.build_layer(replace(attention, rope=attention.rope if flag else None, window=windows[layer_type]), mlp)
        for flag, layer_type in zip(
            rope_flags, reader.get_layer_types("layer_types", windows, default_types), strict=True
        )
    ]
    return llama.build_model_config(reader, layers)


def _parse_rope_flags(reader: ConfigReader) -> list[int]:
    """Return `no_rope_layers`, which despite its name is nonzero for each layer that has rotary positions."""
    num_layers = reader.get_num_layers()
    interval = reader.get_int("no_rope_layer_interval", 4)
    flags = reader.get_int_list("no_rope_layers", [(index + 1) % interval for index in range(num_layers)])
    if len(flags) < num_layers:
        raise UserError(f"no_rope_layers must have an element for each of the {num_layers} layers")
    return flags[:num_layers]
