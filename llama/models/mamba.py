"""Mamba: each layer is one selective SSM, with no MLP."""

from dataclasses import replace
from typing import Any

from cache.common.math import ceil_div
from llama.checkpoint.config_reader import ConfigReader
from llama.config import BlockConfig, ModelConfig, ModuleNames, SSMConfig

MAX_CONV_KERNEL = 16
SHARED_DEFAULTS: dict[str, Any] = {"layer_norm_epsilon": 1e-5, "expand": 2, "conv_kernel": 4, "use_conv_bias": True}
DEFAULTS = SHARED_DEFAULTS | {"state_size": 16, "eos_token_id": 0, "tie_word_embeddings": True}

MODULE_NAMES = ModuleNames(
    embedding="backbone.embeddings",
    aliases=((r"^backbone\.embedding\.", "backbone.embeddings."),),  # as Mamba's authors spell it
    layers="backbone.layers",
    final_norm="backbone.norm_f",
)


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    ssm = parse_ssm(reader)
    if reader.values.get("time_step_rank", "auto") == "auto":
        dt_rank = ceil_div(reader.get_int("hidden_size"), 16)
    else:
        dt_rank = reader.get_int("time_step_rank")
    num_channels = reader.get_int("intermediate_size", ssm.num_channels)
    return build_model_config(reader, replace(ssm, num_channels=num_channels, dt_rank=dt_rank))


def parse_ssm(reader: ConfigReader) -> SSMConfig:
    """Return the fields that Mamba and Mamba-2 share."""
    check_activation(reader)
    return SSMConfig(
        kind="mamba",
        num_channels=max(1, int(reader.get_float("expand") * reader.get_int("hidden_size"))),
        state_size=reader.get_int("state_size"),
        conv_kernel=reader.get_int("conv_kernel", minimum=2, maximum=MAX_CONV_KERNEL),
        bias=reader.get_bool("use_bias"),
        conv_bias=reader.get_bool("use_conv_bias"),
    )


def check_activation(reader: ConfigReader, key: str = "hidden_act") -> None:
    """Raise `UserError` unless `key` is SiLU, the only activation that the convolution operation can apply."""
    reader.get_choice(key, ("silu", "swish"), "silu")


def build_model_config(reader: ConfigReader, ssm: SSMConfig) -> ModelConfig:
    layer = (BlockConfig(name="mixer", body=ssm, input_norm="norm"),)
    return ModelConfig(
        layers=(layer,) * reader.get_num_layers(),
        module_names=MODULE_NAMES,
        norm_eps=reader.get_float("layer_norm_epsilon"),
        trained_context=None,
        **reader.get_common_fields(),
    )
