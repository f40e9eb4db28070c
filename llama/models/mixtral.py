"""Mixtral: Mistral's attention, followed by a mixture of experts."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig, ModuleNames, MoEConfig
from llama.models import experts, llama, mistral

DEFAULTS = mistral.DEFAULTS | {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
MODULE_NAMES = ModuleNames(
    aliases=(  # from the published names to transformers' own
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )
)


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS).apply_aliases({"num_experts": "num_local_experts"})
    experts.check_activation(reader)
    attention = replace(
        llama.parse_attention(reader, llama.parse_rope(reader)),
        qkv_bias=False,
        out_bias=False,
        window=reader.get_optional_int("sliding_window"),
    )
    moe = MoEConfig(
        routing=experts.parse_routing(reader, "num_local_experts"),
        intermediate_size=reader.get_int("intermediate_size"),
    )
    config = llama.build_model_config(reader, [llama.build_layer(attention, moe)] * reader.get_num_layers())
    return replace(config, module_names=MODULE_NAMES)
