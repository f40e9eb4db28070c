"""Mamba-2: Mamba's layers, with an SSM whose channels form heads."""

import math
from dataclasses import replace

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig, SSMConfig
from llama.models import mamba

DEFAULTS = mamba.SHARED_DEFAULTS | {"state_size": 128, "eos_token_id": 2, "num_heads": 128, "n_groups": 8}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    ssm = replace(
        mamba.parse_ssm(reader),
        kind="mamba2",
        num_heads=reader.get_int("num_heads"),
        num_groups=reader.get_int("n_groups"),
        dt_limits=parse_dt_limits(reader),
    )
    check_heads(ssm)
    return mamba.build_model_config(reader, ssm)


def parse_dt_limits(reader: ConfigReader) -> tuple[float, float]:
    limits = reader.get_typed("time_step_limit", (list, tuple), "two numbers", (0.0, math.inf))
    if len(limits) != 2 or not all(isinstance(limit, int | float) for limit in limits):
        raise UserError(f"time_step_limit must be two numbers, not {limits!r}")
    return limits[0], limits[1]


def check_heads(ssm: SSMConfig) -> None:
    if ssm.num_channels % ssm.num_heads or ssm.num_heads % ssm.num_groups:
        raise UserError(
            f"the number of groups ({ssm.num_groups}) must divide the number of heads ({ssm.num_heads}), "
            f"which must divide the number of channels ({ssm.num_channels})"
        )
