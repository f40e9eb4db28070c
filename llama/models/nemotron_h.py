"""Nemotron-H: each layer is one block, which is Mamba-2, attention without positions, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace

from cache.common.errors import UserError
from llama.checkpoint.config_reader import MAX_LAYERS, ConfigReader
from llama.config import (
    AttentionConfig,
    BlockConfig,
    FeedForwardConfig,
    MixerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    SSMConfig,
)
from llama.models import experts, llama, mamba, mamba2
from llama.models.unsupported import find_unsupported_value

DEFAULTS = mamba.SHARED_DEFAULTS | {
    "eos_token_id": 2,
    "max_position_embeddings": 4096,
    "hybrid_override_pattern": "ME*-",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mlp_hidden_act": "relu2",
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
ALIASES = {
    "layer_norm_epsilon": "rms_norm_eps",
    "attention_head_dim": "head_dim",
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
MODULE_NAMES = replace(
    mamba.MODULE_NAMES,
    aliases=((r"^model\.", "backbone."), *mamba.MODULE_NAMES.aliases),
    ignored=(r"mtp\.",),  # multi-token prediction, which only drafts tokens
)
_PATTERN_TYPES = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS).apply_aliases(ALIASES)
    layer_types = _parse_layer_types(reader)
    blocks = {
        layer_type: BlockConfig(
            name="mixer",
            body=_BODY_PARSERS[layer_type](reader),
            input_norm="norm",
            renames={"shared_expert": "shared_experts"},
        )
        for layer_type in dict.fromkeys(layer_types)
    }
    if not any(block.keeps_state for block in blocks.values()):
        raise UserError("layers_block_type or hybrid_override_pattern must include a Mamba or an attention layer")
    return replace(
        llama.build_model_config(reader, [(blocks[layer_type],) for layer_type in layer_types]),
        module_names=MODULE_NAMES,
        unsupported_reason=find_unsupported_value(reader.values, {"sliding_window": ()}),
    )


def _parse_layer_types(reader: ConfigReader) -> list[str]:
    """The list or the pattern gives the number of layers, and `num_hidden_layers` is not read."""
    if reader.values.get("layers_block_type") is not None:
        types = reader.get_typed("layers_block_type", list, "a list")
        types = reader.get_layer_types("layers_block_type", _BODY_PARSERS, types)
    else:
        pattern = reader.get_typed("hybrid_override_pattern", str, "a string")
        if not set(pattern) <= _PATTERN_TYPES.keys():
            raise UserError(f"hybrid_override_pattern may contain only {', '.join(_PATTERN_TYPES)}, not {pattern!r}")
        types = [_PATTERN_TYPES[character] for character in pattern]
    if len(types) > MAX_LAYERS:
        raise UserError(f"the model has {len(types):,} layers, and the limit is {MAX_LAYERS:,}")
    return types


def _parse_attention(reader: ConfigReader) -> AttentionConfig:
    return replace(llama.parse_attention(reader, rope=None), qkv_bias=False, out_bias=False)


def _parse_ssm(reader: ConfigReader) -> SSMConfig:
    mamba.check_activation(reader, "mamba_hidden_act")
    num_heads = reader.get_int("mamba_num_heads")
    ssm = SSMConfig(
        kind="mamba2",
        num_channels=num_heads * reader.get_int("mamba_head_dim"),
        state_size=reader.get_int("ssm_state_size"),
        conv_kernel=reader.get_int("conv_kernel", minimum=2, maximum=mamba.MAX_CONV_KERNEL),
        num_heads=num_heads,
        num_groups=reader.get_int("n_groups"),
        bias=reader.get_bool("use_bias"),
        conv_bias=reader.get_bool("use_conv_bias"),
        dt_limits=mamba2.parse_dt_limits(reader),
    )
    mamba2.check_heads(ssm)
    return ssm


def _parse_mlp(reader: ConfigReader, size_key: str = "intermediate_size") -> MLPConfig:
    return MLPConfig(
        intermediate_size=reader.get_int(size_key),
        activation=llama.parse_activation(reader, "mlp_hidden_act"),
        is_gated=False,
        bias=reader.get_bool("mlp_bias"),
    )


def _parse_moe(reader: ConfigReader) -> MoEConfig:
    reader.get_choice("mlp_hidden_act", ("relu2",), "relu2")
    latent_size = reader.get_optional_int("moe_latent_size")
    if latent_size and reader.get_bool("mlp_bias"):
        raise UserError("mlp_bias is not supported with moe_latent_size")
    return MoEConfig(
        routing=experts.parse_sigmoid_routing(reader),
        intermediate_size=reader.get_int("moe_intermediate_size"),
        gate="relu2",
        routed_scale=reader.get_float("routed_scaling_factor", 1),
        has_selection_bias=True,
        shared_expert=_parse_mlp(reader, "moe_shared_expert_intermediate_size"),
        latent_size=latent_size,
    )


_BODY_PARSERS: dict[str, Callable[[ConfigReader], MixerConfig | FeedForwardConfig]] = {
    "mamba": _parse_ssm,
    "linear_attention": _parse_ssm,
    "attention": _parse_attention,
    "full_attention": _parse_attention,
    "mlp": _parse_mlp,
    "moe": _parse_moe,
}
