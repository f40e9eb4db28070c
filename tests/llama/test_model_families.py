"""Adding a family, and blocks that need the plain operations, against transformers."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from cache.common.errors import UserError
from llama.config import BlockConfig
from llama.models import count_parameters, llama, parse_config, read_config
from llama.models.registry import MODEL_FAMILIES
from tests.llama.parity import assert_matches_transformers, parametrize_backends
from tests.utils.checkpoint import CONFIGS, VOCAB, build_hf_model, save_checkpoint
from tests.utils.engine import make_prompt


def parse_exaone4_config(reader):
    """EXAONE 4 without a sliding window: a Llama with q and k norms, whose other norms follow each block."""
    attention = replace(llama.parse_attention(reader, llama.parse_rope(reader)), qk_norm=True)
    layer = (
        BlockConfig(name="self_attn", body=attention, output_norm="post_attention_layernorm"),
        BlockConfig(name="mlp", body=llama.parse_mlp(reader), output_norm="post_feedforward_layernorm"),
    )
    return llama.build_model_config(reader, [layer] * reader.get_num_layers())


@parametrize_backends
def test_registered_family_with_output_norms_matches_transformers(tmp_path, monkeypatch, backend):
    settings = {"hidden_act": "gelu", "sliding_window": None, "layer_types": ["full_attention"] * 2}
    monkeypatch.setitem(CONFIGS, "exaone4", ("exaone4", CONFIGS["odd"][1] | settings))
    monkeypatch.setitem(MODEL_FAMILIES, "exaone4", parse_exaone4_config)
    save_checkpoint("exaone4", tmp_path)
    assert count_parameters(read_config(tmp_path)) == build_hf_model("exaone4").num_parameters()
    assert_matches_transformers(tmp_path, make_prompt(300), backend=backend)


@parametrize_backends
def test_layers_with_two_mixers_or_no_mlp_match_transformers(tmp_path, monkeypatch, backend):
    """A Llama whose MLPs output zeros equals a model of its attention blocks alone, however they form layers."""

    def parse_mixer_only_config(reader):
        config = llama.parse_config(reader)
        blocks = tuple(
            replace(layer[0], name=f"{index}.self_attn", input_norm=f"{index}.input_layernorm")
            for index, layer in enumerate(config.layers)
        )
        return replace(config, layers=(blocks,))

    model = build_hf_model("gqa")
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(tmp_path / "llama")
    tensors = {
        name.replace("model.layers.", "model.layers.0."): tensor
        for name, tensor in model.state_dict().items()
        if ".mlp." not in name and "post_attention" not in name
    }
    model.config.save_pretrained(tmp_path / "mixers")
    torch.save(tensors, tmp_path / "mixers" / "pytorch_model.bin")
    monkeypatch.setitem(MODEL_FAMILIES, "llama", parse_mixer_only_config)
    assert_matches_transformers(tmp_path / "mixers", make_prompt(70), hf_directory=tmp_path / "llama", backend=backend)


@parametrize_backends
@pytest.mark.parametrize("hidden_act", ["swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2", "sigmoid"])
def test_hidden_act_matches_transformers(tmp_path, hidden_act, backend):
    save_checkpoint("mha", tmp_path, hidden_act=hidden_act)
    assert_matches_transformers(tmp_path, make_prompt(70), backend=backend)


@pytest.mark.parametrize(
    ("name", "hidden_act"), [("gqa", "mish"), ("mamba", "gelu"), ("mamba2", "gelu"), ("hybrid", "gelu")]
)
def test_unsupported_hidden_act_is_rejected_by_name(name, hidden_act):
    model_type, settings = CONFIGS[name]
    with pytest.raises(UserError, match=f"hidden_act '{hidden_act}' is not supported"):
        parse_config(settings | {"model_type": model_type, "vocab_size": VOCAB, "hidden_act": hidden_act})


def test_config_modules_do_not_import_torch():
    modules = "llama.models, llama.cache_config, llama.checkpoint.download, server.tools.plan.build"
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
