"""DeepSeek V2: latent attention, followed after the first layers by routed and shared experts."""

import math
from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import LatentAttentionConfig, MLPConfig, ModelConfig, MoEConfig, RoutingConfig
from llama.models import experts, llama
from llama.models.unsupported import find_unsupported_value

DEFAULTS = llama.DEFAULTS | {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 1407,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
}
#: transformers ignores these keys, and the code that is published with the checkpoints does not.
_SUPPORTED_VALUES = {"scoring_func": ("softmax",), "norm_topk_prob": (False,), "moe_layer_freq": (1,)}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS).apply_aliases({"num_experts": "n_routed_experts"})
    routing = replace(experts.parse_routing(reader, "n_routed_experts"), normalizes=False)
    if reader.get_choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") != "greedy":
        routing = experts.parse_groups(reader, routing)
    bias = reader.get_bool("mlp_bias")
    config = build_model_config(reader, parse_attention(reader), parse_moe(reader, routing, bias), bias)
    return replace(config, unsupported_reason=find_unsupported_value(reader.values, _SUPPORTED_VALUES))


def parse_attention(reader: ConfigReader) -> LatentAttentionConfig:
    rope = llama.parse_rope(reader)
    nope_dim = reader.get_int("qk_nope_head_dim")
    rope_dim = reader.get_int("qk_rope_head_dim")
    llama.check_rotary_size(rope, rope_dim, "qk_rope_head_dim")
    scale = 1 / math.sqrt(nope_dim + rope_dim)
    section = llama.get_rope_section(reader)
    if rope.kind != "default" and section.values.get("mscale_all_dim"):
        scale *= (1 + 0.1 * section.get_float("mscale_all_dim") * math.log(max(1, rope.scaling["factor"]))) ** 2
    return LatentAttentionConfig(
        num_heads=reader.get_int("num_attention_heads"),
        rank=reader.get_int("kv_lora_rank"),
        query_rank=reader.get_optional_int("q_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=reader.get_int("v_head_dim"),
        scale=scale,
        rope=rope,
        bias=reader.get_bool("attention_bias"),
    )


def parse_moe(reader: ConfigReader, routing: RoutingConfig, bias: bool = False) -> MoEConfig:
    experts.check_activation(reader)
    size = reader.get_int("moe_intermediate_size")
    num_shared = reader.get_optional_int("n_shared_experts")
    return MoEConfig(
        routing=routing,
        intermediate_size=size,
        routed_scale=reader.get_float("routed_scaling_factor", 1),
        shared_expert=MLPConfig(intermediate_size=num_shared * size, bias=bias) if num_shared else None,
    )


def build_model_config(
    reader: ConfigReader, attention: LatentAttentionConfig, moe: MoEConfig, mlp_bias: bool = False
) -> ModelConfig:
    dense_layer = llama.build_layer(attention, llama.parse_mlp(reader, mlp_bias))
    attention_block, moe_block = llama.build_layer(attention, moe)
    sparse_layer = (attention_block, replace(moe_block, renames={"shared_expert": "shared_experts"}))
    num_dense = reader.get_int("first_k_dense_replace", default=0, minimum=0)
    layers = [dense_layer if index < num_dense else sparse_layer for index in range(reader.get_num_layers())]
    return llama.build_model_config(reader, layers)
