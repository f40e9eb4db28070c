"""A request whose hidden states are not finite fails alone, and leaves nothing in the prefix cache."""

import pytest
import torch

from tests.utils.checkpoint import build_hf_model
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests

NAN_TOKEN = 1  # `make_prompt` never uses it
MODELS = {
    "kv": ("mha", {}),
    "int8-kv": ("mha", {"kv_dtype": "int8"}),
    "window": ("mha", {"cache": "window", "window": 40}),
    "hybrid": ("hybrid", {}),
}


def save_with_nan_embedding(name, directory):
    model = build_hf_model(name, tie_word_embeddings=False)
    model.get_input_embeddings().weight[NAN_TOKEN] = torch.nan
    model.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("nan_position", [3, 600, 1199])
def test_nan_in_the_prompt_fails_only_that_request(tmp_path, model, nan_position):
    name, options = MODELS[model]
    engine = create_engine(save_with_nan_embedding(name, tmp_path), **options)
    tokens = make_prompt(1200)
    tokens[nan_position] = NAN_TOKEN
    for output in run_requests(
        engine, make_request(tokens), make_request(tokens), make_request(tokens[: nan_position + 1])
    ):
        assert (output.finish.reason, output.finish.is_model_fault, output.token_ids) == ("error", True, [])
    (failed,) = run_requests(engine, make_request([7, *tokens]))
    assert "NaN" in failed.finish.error
    usage = engine.get_stats().cache_usage
    assert usage.free_bytes == usage.budget_bytes

    _, healthy = run_requests(
        engine, make_request(tokens), make_request(tokens[:nan_position], logit_bias={NAN_TOKEN: -100.0})
    )
    assert healthy.finish.reason == "length"
