"""Qwen3.5: most layers are Gated DeltaNet, and the others are attention with an output gate."""

from dataclasses import replace

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import BlockConfig, DeltaNetConfig, FeedForwardConfig, ModelConfig
from llama.models import llama, mamba, multimodal
from llama.models.unsupported import find_unsupported_value

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "eos_token_id": None,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SUPPORTED_VALUES = {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    return build_model_config(reader, llama.parse_mlp(reader))


def build_model_config(reader: ConfigReader, mlp: FeedForwardConfig) -> ModelConfig:
    attention = llama.parse_attention(reader, llama.parse_rope(reader, allows_partial=True))
    attention_block, mlp_block = llama.build_layer(replace(attention, qk_norm=True, has_output_gate=True), mlp)
    delta_block = BlockConfig(name="linear_attn", body=_parse_delta_net(reader), input_norm="input_layernorm")
    layers = {"full_attention": (attention_block, mlp_block), "linear_attention": (delta_block, mlp_block)}
    default_types = llama.list_periodic_types(reader, reader.get_int("full_attention_interval", 4), "linear_attention")
    layer_types = reader.get_layer_types("layer_types", layers, default_types)
    return replace(
        llama.build_model_config(reader, [layers[layer_type] for layer_type in layer_types]),
        module_names=multimodal.MODULE_NAMES,
        norm_offset=1.0,
        unsupported_reason=find_unsupported_value(reader.values, _SUPPORTED_VALUES),
    )


def _parse_delta_net(reader: ConfigReader) -> DeltaNetConfig:
    mamba.check_activation(reader)
    config = DeltaNetConfig(
        num_key_heads=reader.get_int("linear_num_key_heads"),
        num_value_heads=reader.get_int("linear_num_value_heads"),
        key_dim=reader.get_int("linear_key_head_dim"),
        value_dim=reader.get_int("linear_value_head_dim"),
        conv_kernel=reader.get_int("linear_conv_kernel_dim", minimum=2, maximum=mamba.MAX_CONV_KERNEL),
    )
    if config.num_value_heads % config.num_key_heads:
        raise UserError(
            f"linear_num_key_heads ({config.num_key_heads}) must divide linear_num_value_heads "
            f"({config.num_value_heads})"
        )
    return config
