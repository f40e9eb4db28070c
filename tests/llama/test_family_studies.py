"""The studies on latent attention, and on layers with partial rotation, head norms or per-layer embeddings."""

import pytest
import torch

from llama.models import read_config
from llama.options import ModelOptions
from server.tools.study.harness import ActivationRecorder, create_attention_model
from server.tools.study.memory import study_memory
from tests.utils.checkpoint import build_hf_model
from tests.utils.engine import make_prompt


def test_memory_study_has_a_column_for_latent_attention(checkpoint):
    (row,) = study_memory(str(checkpoint("deepseek-v3")), ModelOptions(), [10]).rows
    assert row["latent"] == 10 * 3 * (32 + 8) * 2


@pytest.mark.parametrize(("name", "mixer_index"), [("gemma4", 2), ("phi3", 1), ("lfm2", 1)])
def test_recorded_attention_matches_transformers(checkpoint, name, mixer_index):
    token_ids = make_prompt(30)
    oracle = build_hf_model(name)
    attention = oracle.model.layers[mixer_index].self_attn
    expected = []
    projection = attention.out_proj if name == "lfm2" else attention.o_proj
    projection.register_forward_pre_hook(lambda module, inputs: expected.append(inputs[0][0]))
    oracle(torch.tensor([token_ids]), use_cache=False)

    recorder = ActivationRecorder(read_config(checkpoint(name)), mixer_index, token_ids, checkpoint(name))
    spec = recorder.attention_spec
    options = ModelOptions(device="cpu", kv_dtype="float32")
    model = create_attention_model(spec.config, recorder.inputs, options, template=spec)
    model.allocate_memory()
    torch.testing.assert_close(model.compute_outputs(), expected[0], atol=2e-2, rtol=0)
