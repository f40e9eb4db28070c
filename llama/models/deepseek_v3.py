"""DeepSeek V3: V2's layers, with a sigmoid router that a learned bias balances."""

from dataclasses import replace

from llama.checkpoint.config_reader import MAX_LAYERS, ConfigReader
from llama.config import ModelConfig, ModuleNames
from llama.models import deepseek_v2, experts
from llama.models.unsupported import find_unsupported_value

DEFAULTS = deepseek_v2.DEFAULTS | {
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_interleave": True,
    "num_nextn_predict_layers": 1,
}
ALIASES = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}
#: transformers ignores these keys, and the code that is published with the checkpoints does not.
_SUPPORTED_VALUES = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}


def parse_config(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults(DEFAULTS).apply_aliases(ALIASES)
    attention = replace(deepseek_v2.parse_attention(reader), has_interleaved_rope=reader.get_bool("rope_interleave"))
    moe = replace(deepseek_v2.parse_moe(reader, experts.parse_sigmoid_routing(reader)), has_selection_bias=True)
    config = deepseek_v2.build_model_config(reader, attention, moe)
    # The layers of multi-token prediction follow the model's own, and only draft tokens.
    num_draft_layers = reader.get_int("num_nextn_predict_layers", default=0, minimum=0, maximum=MAX_LAYERS)
    ignored = tuple(rf"model\.layers\.{len(config.layers) + index}\." for index in range(num_draft_layers))
    return replace(
        config,
        module_names=ModuleNames(ignored=ignored),
        unsupported_reason=find_unsupported_value(reader.values, _SUPPORTED_VALUES),
    )
