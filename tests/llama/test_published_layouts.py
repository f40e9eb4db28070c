"""Multimodal checkpoints, the layouts of experts, and the spellings of published configs, against transformers."""

import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load, save_file

from cache.common.errors import UserError
from llama.cache_config import build_cache_config
from llama.checkpoint.weights import CheckpointWeights
from llama.models import parse_config, read_config
from llama.options import ModelOptions
from tests.llama.parity import assert_matches_transformers
from tests.utils.checkpoint import CONFIGS, VOCAB, build_hf_model, get_settings, randomize_weights
from tests.utils.engine import make_prompt

QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
QWEN_VL_VISION = QWEN_VISION | {"deepstack_visual_indexes": [0]}
GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
QWEN_VL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [4, 2, 2]}}
SU_ROPE = {"type": "su", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
MULTIMODAL_CASES = {
    "qwen3_5": ("qwen3_5", {}, QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5-moe", {}, QWEN_VISION),
    "qwen3_vl": ("gqa", QWEN_VL_ROPE | {"head_dim": 16}, QWEN_VL_VISION),
    "qwen3_vl_moe": ("qwen3-moe", QWEN_VL_ROPE, QWEN_VL_VISION),
    "gemma3": ("gemma3", {}, GEMMA_VISION | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4", {}, GEMMA_VISION | {"num_key_value_heads": 2, "position_embedding_size": 8}),
}


def read_tensors(directory):
    return load((directory / "model.safetensors").read_bytes())


def copy_with_tensors(source, destination, tensors):
    shutil.copy(source / "config.json", destination)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, destination / "model.safetensors")
    return destination


def load_weights(directory):
    weights = CheckpointWeights(read_config(directory), torch.device("cpu"), directory)
    weights.check_unused_tensors()
    return {name: weights[name] for name in weights.specs}


def assert_loads_same_weights(directory, expected_directory):
    torch.testing.assert_close(load_weights(directory), load_weights(expected_directory), atol=0, rtol=0)


@pytest.mark.parametrize("model_type", MULTIMODAL_CASES)
def test_multimodal_checkpoint_serves_its_text_model(tmp_path, model_type):
    name, overrides, vision_config = MULTIMODAL_CASES[model_type]
    text_config = get_settings(name, **overrides)
    config = hf.AutoConfig.for_model(model_type, text_config=text_config, vision_config=dict(vision_config))
    torch.manual_seed(0)
    randomize_weights(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    assert any("vis" in name for name in read_tensors(tmp_path))
    assert_matches_transformers(tmp_path, make_prompt(40), backend="reference")


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "granite-moe", "deepseek-v3", "nemotron-moe"])
def test_fused_experts_in_a_pickle_equal_the_published_layout(checkpoint, tmp_path, name):
    """`save_pretrained` writes the published names, and `state_dict` has transformers' own."""
    tensors = build_hf_model(name).state_dict()
    assert tensors.keys() != read_tensors(checkpoint(name)).keys()
    shutil.copy(checkpoint(name) / "config.json", tmp_path)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_loads_same_weights(tmp_path, checkpoint(name))


@pytest.mark.parametrize("intermediate_size", [32, 40, 64], ids=["square up", "no square", "square down"])
def test_transposed_experts_are_loaded(tmp_path_factory, tmp_path, intermediate_size):
    source = tmp_path_factory.mktemp("source")
    model = build_hf_model("qwen3-moe", moe_intermediate_size=intermediate_size)
    model.save_pretrained(source)
    tensors = {name: tensor.mT if tensor.ndim == 3 else tensor for name, tensor in model.state_dict().items()}
    assert_loads_same_weights(copy_with_tensors(source, tmp_path, tensors), source)


@pytest.mark.parametrize(
    ("name", "tensor_name"),
    [
        ("qwen3_5", "mtp.fc.weight"),
        ("nemotron", "mtp.layers.0.norm.weight"),
        ("deepseek-v3", "model.layers.3.eh_proj.weight"),
        ("gemma4", "model.layers.5.self_attn.k_proj.weight"),
    ],
)
def test_tensor_that_text_generation_does_not_use_is_ignored(checkpoint, tmp_path, name, tensor_name):
    tensors = read_tensors(checkpoint(name)) | {tensor_name: torch.ones(2)}
    assert_loads_same_weights(copy_with_tensors(checkpoint(name), tmp_path, tensors), checkpoint(name))


@pytest.mark.parametrize(
    ("tensor_name", "shape", "message"),
    [
        ("block_sparse_moe.experts.3.w3.weight", None, r"experts\.3\.up_proj\.weight, which is missing"),
        ("block_sparse_moe.experts.2.w2.weight", (64, 5), r"experts\.2\.w2\.weight in .* has the shape \(64, 5\)"),
        ("block_sparse_moe.experts.4.w1.weight", (96, 64), r"stores the tensor \S*experts\.4\.w1\.weight"),
        ("block_sparse_moe.experts.0.w1.weight_scale", (1,), r"stores the tensor \S*w1\.weight_scale"),
        ("mlp.gate.weight", (4, 64), "is another name for"),
    ],
)
def test_wrong_expert_tensor_is_rejected_by_name(checkpoint, tmp_path, tensor_name, shape, message):
    tensors = read_tensors(checkpoint("mixtral"))
    if shape:
        tensors[f"model.layers.1.{tensor_name}"] = torch.ones(shape)
    else:
        del tensors[f"model.layers.1.{tensor_name}"]
    with pytest.raises(UserError, match=message):
        load_weights(copy_with_tensors(checkpoint("mixtral"), tmp_path, tensors))


def parse_settings(name, **changes):
    return parse_config(get_settings(name, **changes) | {"model_type": CONFIGS[name][0]})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "gemma3",
            {
                "layer_types": None,
                "sliding_window_pattern": 2,
                "rope_parameters": None,
                "rope_theta": 7e5,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        ("gemma4-moe", {"layer_types": None, "num_hidden_layers": 12}),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 2}),
        ("lfm2", {"block_ff_dim": 200, "tie_embedding": False, "block_ffn_dim_multiplier": 1.5}),
        ("nemotron", {"mamba_d_conv": 3, "mamba_n_groups": 4}),
        ("phi3", {"rope_scaling": SU_ROPE | {"original_max_position_embeddings": 512}}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 20}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_earlier_spelling_parses_as_transformers_converts_it(tmp_path, name, changes):
    config = parse_settings(name, **changes)
    hf.AutoConfig.for_model(CONFIGS[name][0], **get_settings(name, **changes)).save_pretrained(tmp_path)
    assert config == read_config(tmp_path) != parse_settings(name)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "linear_num_key_heads", 3),
        ("qwen3_5", "partial_rotary_factor", 0.1),
        ("qwen3-moe", "num_experts_per_tok", 9),
        ("mixtral", "hidden_act", "gelu"),
        ("lfm2", "full_attn_idxs", "1"),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "num_kv_shared_layers", 1),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 4),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 4}}),
        ("gemma4", "vocab_size_per_layer_input", VOCAB - 1),
        ("deepseek-v2", "norm_topk_prob", True),
        ("deepseek-v3", "scoring_func", "softmax"),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("deepseek-v3", "n_group", 5),
        ("deepseek-v3", "qk_rope_head_dim", 7),
        ("nemotron", "hybrid_override_pattern", "MX"),
        ("nemotron", "hybrid_override_pattern", "--"),
        ("nemotron-moe", "mlp_hidden_act", "silu"),
        ("smollm3", "no_rope_layers", [1]),
    ],
    ids=str,
)
def test_unsupported_setting_is_rejected_by_name(name, key, value):
    with pytest.raises(UserError, match=key):
        build_cache_config(parse_settings(name, **{key: value}), ModelOptions())


def test_unsupported_quantization_has_a_shape_but_is_not_served():
    config = parse_settings("deepseek-v3", quantization_config={"quant_method": "bitsandbytes"})
    assert config.layers == parse_settings("deepseek-v3").layers
    with pytest.raises(UserError, match="quant_method 'bitsandbytes' is not supported"):
        build_cache_config(config, ModelOptions())
