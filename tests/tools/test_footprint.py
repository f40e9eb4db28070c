"""The state and the weights of models that can't be served. transformers is the oracle for their shapes."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel, Step3p7TextModel

from cache.capacity import compute_formula_bytes, compute_formula_bytes_by_kind
from cache.common.errors import UserError
from llama.options import ModelOptions
from llama.planning.footprint import estimate_footprint
from tests.tools.configs import LLAMA_8B

WINDOW = 8
COMMON = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "head_dim": 8,
}
INDEXER = {"index_n_heads": 2, "index_head_dim": 20, "index_topk": 4}
SHAPES = {
    "deepseek_v32": EXPERTS | LATENT | INDEXER,
    "gemma2": {"sliding_window": WINDOW},
    "glm4_moe": EXPERTS,
    "glm_moe_dsa": EXPERTS | LATENT | INDEXER | {"index_topk_freq": 2},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 4},
    "kimi_linear": LATENT
    | {
        "linear_attn_config": {
            "kda_layers": [1, 2, 4],
            "full_attn_layers": [3],
            "num_heads": 2,
            "head_dim": 16,
            "short_conv_kernel_size": 4,
        },
        "num_experts": 4,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
    },
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "num_local_experts": 4,
        "intermediate_size_mlp": 256,
        "interleave_moe_layer_step": 2,
    },
    "mimo_v2_flash": {
        "head_dim": 24,
        "v_head_dim": 16,
        "sliding_window": WINDOW,
        "sliding_window_size": WINDOW,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"],
        "n_routed_experts": 4,
    },
    "minimax_m2": {"num_local_experts": 4},
    "minimax_m3_vl_text": {
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
        "dense_intermediate_size": 256,
        "moe_layer_freq": [0, 1, 1, 1],
        "rotary_dim": 8,
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 0, 1, 1],
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 20,
            "sparse_block_size": 4,
            "sparse_topk_blocks": 2,
        },
    },
    "qwen3_next": {
        "num_experts": 4,
        "shared_expert_intermediate_size": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "step3p5": {
        "sliding_window": WINDOW,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"],
        "num_experts": 4,
        "n_routed_experts": 4,
        "num_local_experts": 4,
        "share_expert_dim": 64,
    },
}


def estimate(directory, values, **options):
    (directory / "config.json").write_text(json.dumps(values))
    return estimate_footprint(directory, ModelOptions(**options))


def count_cache_elements(model, num_tokens):
    with torch.no_grad():
        cache = model(torch.arange(num_tokens)[None], use_cache=True).past_key_values
    return sum(count_elements(vars(layer)) for layer in cache.layers)


def count_elements(value):
    if isinstance(value, dict):
        return sum(map(count_elements, value.values()))
    return value.numel() if torch.is_tensor(value) and value.ndim > 2 else 0


@pytest.mark.parametrize("model_type", SHAPES)
def test_state_and_parameters_match_transformers(tmp_path, model_type):
    values = COMMON | SHAPES[model_type] | {"model_type": model_type}
    footprint = estimate(tmp_path, values, kv_dtype="float32")
    config = AutoConfig.for_model(**values)
    model = (Step3p7TextModel(config) if model_type == "step3p5" else AutoModel.from_config(config)).eval()
    assert footprint.num_parameters == pytest.approx(model.num_parameters(), rel=0.02)
    assert model_type in footprint.unsupported_reason

    # Only growth is compared, because transformers keeps one more input of a convolution, and one less of a window.
    strategies = footprint.cache_config.layout.strategies
    lengths = (2, 3, 20, 21)
    sizes = {length: compute_formula_bytes(strategies, length) // 4 for length in lengths}
    expected = {length: count_cache_elements(model, length) for length in lengths}
    assert sizes[3] - sizes[2] == expected[3] - expected[2]
    assert sizes[21] - sizes[20] == expected[21] - expected[20]
    windowed_token_size = (sizes[3] - sizes[2]) - (sizes[21] - sizes[20])
    assert sizes[20] - sizes[2] == expected[20] - expected[2] + windowed_token_size


def test_kimi_delta_attention_has_the_state_of_gated_delta_net(tmp_path):
    values = {"model_type": "kimi_k3", "text_config": COMMON | SHAPES["kimi_linear"] | {"model_type": "kimi_linear"}}
    sizes = compute_formula_bytes_by_kind(estimate(tmp_path, values).cache_config.layout.strategies, [10])
    assert sizes == {"kv": 10 * (24 + 8) * 2, "ssm": 3 * 2 * 16 * 16 * 4, "conv": 3 * (3 * 2 * 16) * 3 * 4}


def test_nemotron_nas_layers_have_their_own_kv_heads(tmp_path):
    attentions = [{"n_heads_in_group": 1}, {"no_op": True}, {"n_heads_in_group": 4}, {"n_heads_in_group": 2}]
    block_configs = [{"attention": attention, "ffn": {"ffn_mult": 1.5}} for attention in attentions]
    footprint = estimate(tmp_path, COMMON | {"model_type": "nemotron-nas", "block_configs": block_configs})
    assert compute_formula_bytes(footprint.cache_config.layout.strategies, 1) == (4 + 1 + 2) * 2 * 16 * 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "deepseek_v4"}, "'deepseek_v4' has no formula"),
        ({}, "model_type is missing"),
        ({"model_type": "wrapper", "text_config": {"model_type": "novel"}}, "'novel' has no formula"),
        (SHAPES["gpt_oss"] | {"model_type": "gpt_oss", "layer_types": ["novel"] * 4}, "layer_types must give"),
        ({"model_type": "llama", "num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_state_without_a_formula_is_rejected(tmp_path, values, message):
    with pytest.raises(UserError, match=message):
        estimate(tmp_path, COMMON | values)


MLP_SIZE = 3 * 4096 * 14_336  # of one layer of LLAMA_8B
ATTENTION_SIZE = 2 * 4096 * (4096 + 1024)
LINEAR_SIZE = 32 * (MLP_SIZE + ATTENTION_SIZE)
INT4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32}}


@pytest.mark.parametrize(
    ("quantization", "num_quantized", "num_bits"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate"]}, LINEAR_SIZE, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, LINEAR_SIZE, 4 + 20 / 128),
        ({"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.*.self_attn*"]}, 32 * MLP_SIZE, 4.5),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.1.*"]}, LINEAR_SIZE // 32 * 31, 4.5),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"0": INT4_GROUP},
                "ignore": ["re:.*mlp.*", "re:(.*)*x"],
            },
            32 * ATTENTION_SIZE,
            4.5,
        ),
        ({"quantized_layers": {"model.layers.3.mlp.up_proj": {"quant_algo": "FP8"}}}, MLP_SIZE // 3, 8),
        ({"quant_method": "novel"}, 0, 16),
    ],
)
def test_quantized_weights_have_their_stored_size(tmp_path, quantization, num_quantized, num_bits):
    footprint = estimate(tmp_path, LLAMA_8B | {"quantization_config": quantization})
    assert footprint.weights_bytes == (16 * (8_030_261_248 - num_quantized) + num_bits * num_quantized) / 8


@pytest.mark.parametrize(("method", "is_served"), [("fp8", True), ("mxfp4", False)])
def test_footprint_says_whether_a_quantization_is_served(tmp_path, method, is_served):
    footprint = estimate(tmp_path, LLAMA_8B | {"quantization_config": {"quant_method": method}})
    assert (footprint.unsupported_reason is None) == is_served


def test_quantization_is_read_from_the_modelopt_file(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    footprint = estimate(tmp_path, LLAMA_8B)
    assert (footprint.weights_bytes, footprint.weights_format) == (2 * 8_030_261_248 - LINEAR_SIZE, "fp8")
    assert "quantized" in footprint.unsupported_reason
