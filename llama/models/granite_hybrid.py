"""Granite 4.0: each layer is attention or Mamba-2, followed by an MLP and optionally experts beside it."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import BlockConfig, MLPConfig, ModelConfig, SSMConfig
from llama.models import granite, granite_moe, llama, mamba, mamba2

DEFAULTS = granite_moe.DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    rope = llama.parse_rope(reader) if reader.values.get("position_embedding_type") == "rope" else None
    attention = granite.parse_attention(reader, rope)

    attention_block = BlockConfig(name="self_attn", body=attention, input_norm="input_layernorm")
    mamba_block = BlockConfig(name="mamba", body=_parse_ssm(reader), input_norm="input_layernorm")
    mlp_block = _parse_mlp_block(reader)
    mixer_blocks = {
        "attention": attention_block,
        "full_attention": attention_block,
        "mamba": mamba_block,
        "linear_attention": mamba_block,
    }
    key = "layer_types" if reader.values.get("layer_types") else "layers_block_type"
    layer_types = reader.get_layer_types(key, mixer_blocks, ["mamba"] * reader.get_num_layers())
    config = granite.build_model_config(reader, [(mixer_blocks[layer_type], mlp_block) for layer_type in layer_types])
    return replace(config, module_names=granite_moe.MODULE_NAMES)


def _parse_mlp_block(reader: ConfigReader) -> BlockConfig:
    mlp = MLPConfig(intermediate_size=reader.get_int("shared_intermediate_size"), has_merged_gate_up=True)
    if reader.get_optional_int("num_local_experts"):
        return granite_moe.parse_moe_block(reader, shared_expert=mlp)
    renames = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}
    return BlockConfig(name="shared_mlp", body=mlp, input_norm="post_attention_layernorm", renames=renames)


def _parse_ssm(reader: ConfigReader) -> SSMConfig:
    mamba.check_activation(reader)
    ssm = SSMConfig(
        kind="mamba2",
        num_channels=reader.get_int("mamba_expand") * reader.get_int("hidden_size"),
        state_size=reader.get_int("mamba_d_state"),
        conv_kernel=reader.get_int("mamba_d_conv", minimum=2, maximum=mamba.MAX_CONV_KERNEL),
        num_heads=reader.get_int("mamba_n_heads"),
        num_groups=reader.get_int("mamba_n_groups"),
        bias=reader.get_bool("mamba_proj_bias"),
        conv_bias=reader.get_bool("mamba_conv_bias"),
        dt_limits=mamba2.parse_dt_limits(reader),
    )
    mamba2.check_heads(ssm)
    return ssm
