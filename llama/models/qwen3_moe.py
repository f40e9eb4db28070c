"""Qwen3 MoE: Qwen3's attention, followed in most layers by a mixture of experts."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig, MoEConfig
from llama.models import experts, llama, qwen2

DEFAULTS = qwen2.DEFAULTS | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS).apply_aliases({"num_local_experts": "num_experts"})
    attention = replace(
        llama.parse_attention(reader, llama.parse_rope(reader)), qk_norm=True, window=qwen2.parse_window(reader)
    )
    dense_indices = reader.get_int_list("mlp_only_layers", [])
    sparse_step = reader.get_int("decoder_sparse_step", 1)
    moe = _parse_moe(reader) if reader.get_optional_int("num_experts") else None
    layers = []
    for index in range(reader.get_num_layers()):
        is_sparse = index not in dense_indices and (index + 1) % sparse_step == 0
        layers.append(llama.build_layer(attention, moe if moe and is_sparse else llama.parse_mlp(reader)))
    return llama.build_model_config(reader, layers)


def _parse_moe(reader: ConfigReader) -> MoEConfig:
    experts.check_activation(reader)
    return MoEConfig(
        routing=replace(experts.parse_routing(reader, "num_experts"), normalizes=reader.get_bool("norm_topk_prob")),
        intermediate_size=reader.get_int("moe_intermediate_size"),
    )
