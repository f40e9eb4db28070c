"""Qwen3.5 MoE: Qwen3.5's mixers, followed by a mixture of experts with a gated shared expert."""

from llama.checkpoint.config_reader import ConfigReader
from llama.config import MLPConfig, ModelConfig, MoEConfig
from llama.models import experts, qwen3_5

DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    moe = MoEConfig(
        routing=experts.parse_routing(reader, "num_experts"),
        intermediate_size=reader.get_int("moe_intermediate_size"),
        shared_expert=MLPConfig(intermediate_size=reader.get_int("shared_expert_intermediate_size")),
        has_shared_expert_gate=True,
    )
    return qwen3_5.build_model_config(reader, moe)
