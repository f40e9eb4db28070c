"""Granite 3 MoE: Granite's attention, followed by a mixture of experts."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import BlockConfig, MLPConfig, ModelConfig, ModuleNames, MoEConfig
from llama.models import experts, granite, llama

DEFAULTS = llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
MODULE_NAMES = ModuleNames(
    aliases=(  # from the published names to transformers' own
        (r"block_sparse_moe\.input_linear\.weight", "block_sparse_moe.experts.gate_up_proj"),
        (r"block_sparse_moe\.output_linear\.weight", "block_sparse_moe.experts.down_proj"),
        (r"router\.layer\.", "router."),
    )
)
_RENAMES = {
    "gate": "block_sparse_moe.router",
    "experts": "block_sparse_moe.experts",
    "shared_expert.gate_up_proj": "shared_mlp.input_linear",
    "shared_expert.down_proj": "shared_mlp.output_linear",
}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS)
    attention = granite.parse_attention(reader, llama.parse_rope(reader))
    layer = (BlockConfig(name="self_attn", body=attention, input_norm="input_layernorm"), parse_moe_block(reader))
    return replace(granite.build_model_config(reader, [layer] * reader.get_num_layers()), module_names=MODULE_NAMES)


def parse_moe_block(reader: ConfigReader, shared_expert: MLPConfig | None = None) -> BlockConfig:
    experts.check_activation(reader)
    moe = MoEConfig(
        routing=experts.parse_routing(reader, "num_local_experts"),
        intermediate_size=reader.get_int("intermediate_size"),
        shared_expert=shared_expert,
    )
    return BlockConfig(name="", body=moe, input_norm="post_attention_layernorm", renames=_RENAMES)
