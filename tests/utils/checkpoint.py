"""Tiny random checkpoints, saved by transformers, which is then their oracle."""

import copy

import torch
import transformers as hf

VOCAB = 211
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_ODD = _LLAMA | {"hidden_size": 42, "intermediate_size": 75, "num_attention_heads": 3, "num_key_value_heads": 1}
_MAMBA2 = {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 16}
_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
_GRANITE = _LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 80,
    "mamba_n_heads": 8,
    "mamba_d_state": 8,
    "mamba_chunk_size": 32,
    **_MULTIPLIERS,
    "tie_word_embeddings": True,
}


def _make_rope_settings(kind, **scaling):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **scaling}}


_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
_QWEN3_5 = _LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN3_5_ODD = _QWEN3_5 | {
    "hidden_size": 42,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
    "attention_bias": True,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 21,
    "linear_conv_kernel_dim": 3,
}
_GEMMA = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 16,
    "sliding_window": 20,
}
_GEMMA3 = _GEMMA | {
    "query_pre_attn_scalar": 12,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 4.0, "vocab_size_per_layer_input": VOCAB}
_GEMMA4_SHARED = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
}
_GEMMA4_MOE = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
_DEEPSEEK = (
    _LLAMA
    | _EXPERTS
    | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
    }
)
_DEEPSEEK_ROPE = _make_rope_settings(
    "yarn", factor=16.0, original_max_position_embeddings=128, mscale=1.0, mscale_all_dim=0.7
)
_NEMOTRON = {key: value for key, value in _LLAMA.items() if key != "num_hidden_layers"} | {
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 32,
}
_NEMOTRON_MOE = (
    _NEMOTRON
    | _EXPERTS
    | {
        "hybrid_override_pattern": "ME*E",
        "moe_shared_expert_intermediate_size": 48,
        "moe_latent_size": 32,
        "routed_scaling_factor": 1.5,
    }
)
_PHI3 = _LLAMA | {"pad_token_id": 0, "original_max_position_embeddings": 512}
_LONGROPE = _make_rope_settings(
    "longrope", partial_rotary_factor=0.75, short_factor=[1, 1.1, 1.2, 1.4, 1.7, 2], long_factor=[1, 2, 3, 5, 8, 13]
)

CONFIGS = {
    "gqa": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "mha": ("llama", _LLAMA | {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "odd": ("llama", _ODD | {"head_dim": 22}),
    "wide-heads": ("llama", _LLAMA | {"head_dim": 80}),
    "linear": ("llama", _LLAMA | _make_rope_settings("linear", factor=4.0)),
    "llama3": (
        "llama",
        _LLAMA
        | _make_rope_settings(
            "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
        ),
    ),
    "yarn": ("llama", _LLAMA | _make_rope_settings("yarn", factor=16.0, original_max_position_embeddings=128)),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 20}),
    "ministral": (
        "ministral",
        _LLAMA | {"head_dim": 16, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen2": ("qwen2", _LLAMA | {"sliding_window": 20, "use_sliding_window": False}),
    "qwen2-mixed": (
        "qwen2",
        _LLAMA | {"num_hidden_layers": 3, "sliding_window": 20, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 24}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2}),
    "mamba-odd": (
        "mamba",
        {"hidden_size": 21, "num_hidden_layers": 2, "state_size": 5, "conv_kernel": 3, "use_bias": True},
    ),
    "mamba2": ("mamba2", _MAMBA2 | {"chunk_size": 32}),
    "mamba2-odd": (
        "mamba2",
        _MAMBA2 | {"hidden_size": 24, "num_heads": 8, "head_dim": 6, "n_groups": 2, "state_size": 7, "chunk_size": 32},
    ),
    "hybrid": ("granitemoehybrid", _GRANITE),
    "hybrid-rope": ("granitemoehybrid", _GRANITE | {"position_embedding_type": "rope"}),
}
#: One or more variants of each family that has more than a Llama's or a Mamba's blocks and settings.
_FAMILY_CONFIGS = {
    "granite": ("granite", _LLAMA | _MULTIPLIERS),
    "granite-moe": ("granitemoe", _LLAMA | _MULTIPLIERS | {"num_local_experts": 6}),
    "hybrid-moe": ("granitemoehybrid", _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5-odd": (
        "qwen3_5_text",
        _QWEN3_5_ODD | _make_rope_settings("yarn", factor=16.0, original_max_position_embeddings=128),
    ),
    "qwen3_5-moe": (
        "qwen3_5_moe_text",
        _QWEN3_5 | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48},
    ),
    "qwen3-moe": ("qwen3_moe", _LLAMA | _EXPERTS | {"num_hidden_layers": 3, "num_experts": 8, "mlp_only_layers": [1]}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}),
    "lfm2": (
        "lfm2",
        _LLAMA | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 24, "conv_bias": True},
    ),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4": ("gemma4_text", _GEMMA4_SHARED),
    "gemma4-moe": ("gemma4_text", _GEMMA4_MOE),
    "deepseek-v2": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK | _DEEPSEEK_ROPE | {"q_lora_rank": 24, "attention_bias": True}),
    "nemotron": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*-M"}),
    "nemotron-moe": ("nemotron_h", _NEMOTRON_MOE),
    "phi3": ("phi3", _PHI3 | _LONGROPE),
    "smollm3": ("smollm3", _LLAMA | {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "pad_token_id": 0}),
}
CONFIGS |= _FAMILY_CONFIGS
FAMILY_NAMES = list(_FAMILY_CONFIGS)


def get_settings(name, **overrides):
    """Return a copy of the arguments of the config, since transformers modifies them."""
    return copy.deepcopy({"vocab_size": VOCAB, "eos_token_id": 2} | CONFIGS[name][1] | overrides)


def build_hf_model(name, dtype=torch.float32, **overrides):
    """Return a model whose attention is sharp and whose SSM states decay slowly, so cached state affects the output."""
    config = hf.AutoConfig.for_model(CONFIGS[name][0], **get_settings(name, **overrides))
    torch.manual_seed(0)
    return randomize_weights(hf.AutoModelForCausalLM.from_config(config), dtype)


def randomize_weights(model, dtype=torch.float32):
    """Give every tensor of `model` values that affect its output and that `dtype` represents."""
    model.eval().requires_grad_(False)
    model_type = model.config.get_text_config().model_type
    has_norm_offset = model_type.startswith(("gemma3", "qwen3_5"))
    buffers = [item for item in model.named_buffers() if item[0].endswith(("layer_scalar", "correction_bias"))]
    for key, tensor in [*model.named_parameters(), *buffers]:
        if key.endswith("A_log"):
            tensor.uniform_(-3, 0)
        elif key.endswith(("dt_bias", "dt_proj.bias")):
            tensor.uniform_(-2, 0)
        elif "norm" in key or key.endswith((".D", "scale", "layer_scalar")):
            tensor.uniform_(0.5, 1.5)
            if has_norm_offset and "linear_attn" not in key:
                tensor -= 1
            if model_type == "gemma4_text" and key.endswith(("q_norm.weight", "router.scale")):
                tensor *= 0.3 if "q_norm" in key else 8  # it doesn't scale its scores, and it shrinks its router's
        elif key.endswith("bias"):
            tensor.normal_(0, 0.2)
        else:
            tensor.normal_(0, (1.5 if "q_proj" in key or "k_proj" in key else 1) / tensor.shape[-1] ** 0.5)
        tensor.copy_(tensor.to(dtype))
    return model


def save_checkpoint(name, directory, dtype=torch.float32, **overrides):
    build_hf_model(name, dtype, **overrides).to(dtype).save_pretrained(directory)
    return directory


def compute_hf_logprobs(directory, tokens):
    """Return the log-probabilities [len(tokens), vocab_size] that transformers computes in float32."""
    is_multimodal = hasattr(hf.AutoConfig.from_pretrained(directory), "vision_config")
    model_class = hf.AutoModelForImageTextToText if is_multimodal else hf.AutoModelForCausalLM
    model = model_class.from_pretrained(directory, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
