"""LFM2: most layers are a gated short convolution, and the others are attention."""

from dataclasses import replace

from cache.common.math import ceil_div
from llama.checkpoint.config_reader import ConfigReader
from llama.config import BlockConfig, MLPConfig, ModelConfig, ModuleNames, ShortConvConfig
from llama.models import llama, mamba

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
ALIASES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size", "norm_eps": "rms_norm_eps"}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS).apply_aliases(ALIASES)
    attention = llama.parse_attention(reader, llama.parse_rope(reader))
    convolution = ShortConvConfig(
        num_conv_channels=reader.get_int("hidden_size"),
        conv_kernel=reader.get_int("conv_L_cache", minimum=2, maximum=mamba.MAX_CONV_KERNEL),
        bias=reader.get_bool("conv_bias"),
    )
    mixer_blocks = {
        "conv": BlockConfig(name="conv", body=convolution, input_norm="operator_norm"),
        "full_attention": BlockConfig(
            name="self_attn",
            body=replace(attention, qk_norm=True, qkv_bias=False, out_bias=False),
            input_norm="operator_norm",
            renames={"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"},
        ),
    }
    mlp_block = BlockConfig(
        name="feed_forward",
        body=MLPConfig(intermediate_size=_parse_intermediate_size(reader)),
        input_norm="ffn_norm",
        renames={"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    )
    indices = list(range(reader.get_num_layers()))
    attention_indices = reader.get_int_list("full_attn_idxs", indices)
    default_types = ["full_attention" if index in attention_indices else "conv" for index in indices]
    layer_types = reader.get_layer_types("layer_types", mixer_blocks, default_types)
    config = llama.build_model_config(reader, [(mixer_blocks[layer_type], mlp_block) for layer_type in layer_types])
    return replace(config, module_names=ModuleNames(final_norm="model.embedding_norm"))


def _parse_intermediate_size(reader: ConfigReader) -> int:
    size = reader.get_int("intermediate_size")
    if not reader.get_bool("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if reader.values["block_ffn_dim_multiplier"] is None:
        return size
    multiple = reader.get_int("block_multiple_of")
    return multiple * ceil_div(int(reader.get_float("block_ffn_dim_multiplier") * size), multiple)
