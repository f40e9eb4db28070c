"""Loading checkpoints in the forms in which they are published, and rejecting broken ones."""

import json
import os
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load, save_file

from cache.common.errors import UserError
from llama.cache_config import build_cache_config
from llama.checkpoint.download import fetch_checkpoint
from llama.models import count_parameters, parse_config, read_config
from llama.options import ModelOptions
from tests.llama.parity import assert_matches_transformers
from tests.utils.checkpoint import CONFIGS, build_hf_model
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests


@pytest.fixture
def edit_checkpoint(checkpoint, tmp_path):
    """A function that copies a checkpoint and changes keys of its config.json. The value `...` removes a key."""

    def copy_with_changes(name, **changes):
        shutil.copytree(checkpoint(name), tmp_path, dirs_exist_ok=True)
        config = json.loads((tmp_path / "config.json").read_text()) | changes
        (tmp_path / "config.json").write_text(
            json.dumps({key: value for key, value in config.items() if value is not ...})
        )
        return tmp_path

    return copy_with_changes


@pytest.mark.parametrize("name", CONFIGS)
def test_parameters_are_counted_from_the_config(checkpoint, name):
    stored = load((checkpoint(name) / "model.safetensors").read_bytes())
    assert count_parameters(read_config(checkpoint(name))) == sum(tensor.numel() for tensor in stored.values())


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in CONFIGS.values()}))
def test_config_defaults_match_transformers(model_type):
    sizes = {"vocab_size": 99, "hidden_size": 4096, "num_hidden_layers": 30, "num_attention_heads": 64}
    sizes |= {"intermediate_size": 8}
    if model_type == "deepseek_v2":  # which has no default for it
        sizes["num_experts_per_tok"] = 6
    full = hf.AutoConfig.for_model(model_type, **sizes).to_dict()
    assert parse_config({"model_type": model_type} | sizes) == parse_config(full)


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_rope_scaling_is_parsed_in_every_spelling(checkpoint, edit_checkpoint, section, key):
    directory = edit_checkpoint(
        "linear", **{"rope_parameters": ..., "rope_theta": 5000, section: {key: "linear", "factor": 4}}
    )
    assert read_config(directory) == read_config(checkpoint("linear"))


def test_eos_tokens_come_from_both_configs(edit_checkpoint):
    directory = edit_checkpoint("gqa")
    (directory / "generation_config.json").write_text('{"eos_token_id": [9, 11]}')
    assert read_config(directory).eos_token_ids == (9, 11, 2)


@pytest.mark.parametrize(("generation_ids", "expected"), [([9, 11], (9, 11)), (0, (0,)), (None, (2,)), ([], (2,))])
def test_default_eos_token_applies_only_if_no_config_names_one(edit_checkpoint, generation_ids, expected):
    directory = edit_checkpoint("gqa", eos_token_id=...)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": generation_ids}))
    assert read_config(directory).eos_token_ids == expected


def test_invalid_eos_token_error_names_its_file(edit_checkpoint):
    directory = edit_checkpoint("gqa")
    (directory / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(UserError, match=r"generation_config\.json: eos_token_id"):
        read_config(directory)


def add_tensors(directory, tensors):
    file = directory / "model.safetensors"
    save_file(load(file.read_bytes()) | tensors, file, {"format": "pt"})
    return directory


@pytest.mark.parametrize("name", ["gqa", "mamba", "hybrid"])
def test_stored_head_overrides_tied_embedding(edit_checkpoint, name):
    head = build_hf_model(name).lm_head.weight.flip(0)
    assert_matches_transformers(
        add_tensors(edit_checkpoint(name), {"lm_head.weight": head}), make_prompt(20), backend="reference"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stored_head_equal_to_embedding_is_not_loaded(checkpoint, tmp_path, dtype):
    tied = checkpoint("gqa", torch.bfloat16)
    shutil.copytree(tied, tmp_path, dirs_exist_ok=True)
    add_tensors(tmp_path, {"lm_head.weight": build_hf_model("gqa").lm_head.weight.bfloat16().to(dtype)})
    assert create_engine(tmp_path).model.ops.weights_bytes == create_engine(tied).model.ops.weights_bytes


def test_mistral_layer_types_match_transformers(edit_checkpoint):
    directory = edit_checkpoint("ministral", model_type="mistral", architectures=["MistralForCausalLM"])
    assert_matches_transformers(directory, make_prompt(60), backend="reference")


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5000}}},
        {"sliding_window": 20},
        {"layer_types": ["sliding_attention", "full_attention"]},
        {"attention_chunk_size": 16},
        {"kv_sharing_modes": [None, "reuse"]},
        {"num_kv_shared_layers": 1},
        {"transformers_weights": "other.safetensors"},
    ],
    ids=lambda changes: min(changes),
)
def test_unsupported_key_is_rejected_by_name_unless_weights_are_random(edit_checkpoint, changes):
    directory = edit_checkpoint("gqa", **changes)
    with pytest.raises(UserError, match=rf"config\.json: {min(changes)}"):
        build_cache_config(read_config(directory), ModelOptions())
    (output,) = run_requests(
        create_engine(directory, random_weights=True, backend="reference"), make_request(make_prompt(5), 2)
    )
    assert len(output.token_ids) == 2


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": True, "dual_chunk_attention_config": None, "architectures": ["LLaMAForCausalLM"]},
        {"sliding_window": 2048, "architectures": None},
        {"sliding_window": 20, "layer_types": ["full_attention"] * 2},
    ],
)
def test_keys_without_effect_are_accepted(checkpoint, edit_checkpoint, changes):
    assert read_config(edit_checkpoint("gqa", **changes)) == read_config(checkpoint("gqa"))


@pytest.mark.parametrize(
    ("name", "changes", "tensor_name"),
    [
        ("mha", {"attention_bias": False}, "self_attn.k_proj.bias"),
        ("mha", {"mlp_bias": False}, "mlp.down_proj.bias"),
        ("qwen3", {"model_type": "llama"}, "self_attn.k_norm.weight"),
        ("mamba", {"use_conv_bias": False}, "conv1d.bias"),
        ("gqa", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight"),
    ],
)
def test_unused_tensor_is_rejected_by_name(edit_checkpoint, name, changes, tensor_name):
    with pytest.raises(UserError, match=rf"stores the tensor \S*{tensor_name}"):
        create_engine(edit_checkpoint(name, **changes), backend="reference")


def test_tensors_without_effect_are_accepted(edit_checkpoint):
    tensors = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.0.self_attn.o_proj.bias": torch.zeros(64),
        "v_head.summary.weight": torch.ones(1, 64),
    }
    assert_matches_transformers(add_tensors(edit_checkpoint("gqa"), tensors), make_prompt(9), backend="reference")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_windows_encoding_is_read(checkpoint, edit_checkpoint, encoding):
    file = edit_checkpoint("mamba2") / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert read_config(file.parent) == read_config(checkpoint("mamba2"))


@pytest.mark.parametrize("alias", ["backbone.embedding.weight", "lm_head.weight"])
def test_tied_embedding_is_loaded_under_an_alias(checkpoint, edit_checkpoint, alias):
    file = edit_checkpoint("mamba") / "model.safetensors"
    tensors = load(file.read_bytes())
    tensors[alias] = tensors.pop("backbone.embeddings.weight")
    save_file(tensors, file)
    original, renamed = (
        run_requests(create_engine(directory), make_request(make_prompt(9)))[0]
        for directory in (checkpoint("mamba"), file.parent)
    )
    assert renamed.logprobs == original.logprobs


def test_shards_are_loaded_and_a_missing_one_is_named(checkpoint, tmp_path):
    build_hf_model("gqa").save_pretrained(tmp_path, max_shard_size="60KB")
    unsharded, sharded = (
        run_requests(create_engine(directory), make_request(make_prompt(9)))[0].logprobs
        for directory in (checkpoint("gqa"), tmp_path)
    )
    assert sharded == unsharded
    last_shard = max(tmp_path.glob("model-*"))
    last_shard.unlink()
    with pytest.raises(UserError, match=last_shard.name):
        create_engine(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"tie_word_embeddings": False}, "lm_head.weight, which is missing"),
        ({"intermediate_size": 100}, r"gate_proj.weight .* has the shape \(96, 64\)"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"vocab_size": ...}, "vocab_size is missing"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be from 1"),
        ({"hidden_size": 1 << 30}, "the weights need"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
    ids=str,
)
def test_invalid_config_is_rejected_with_its_cause(edit_checkpoint, changes, message):
    with pytest.raises(UserError, match=message):
        create_engine(edit_checkpoint("gqa", **changes))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_truncated_file_is_named_in_the_error(edit_checkpoint, file):
    path = edit_checkpoint("gqa") / file
    os.truncate(path, path.stat().st_size - 50)
    with pytest.raises(UserError, match=file):
        create_engine(path.parent)


def test_pickled_checkpoint_runs_no_code(edit_checkpoint):
    directory = edit_checkpoint("gqa")

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(directory / "ran"),)

    (directory / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, directory / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin"):
        create_engine(directory)
    assert not (directory / "ran").exists()


def test_missing_directory_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        fetch_checkpoint(str(tmp_path / "nothing"))
