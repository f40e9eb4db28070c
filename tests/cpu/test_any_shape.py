"""The CPU back end against the reference back end, with random shapes and thread counts."""

import json
import random

import pytest
import torch

from tests.utils.engine import DEVICE, create_engine, make_prompt, make_request, run_requests

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")


def make_random_model(choose):
    """Return a checkpoint's config and the model options."""
    num_kv_heads = choose([1, 2, 3])
    num_groups = choose([1, 2, 3])
    hidden_size = choose([6, 48, 66, 132])
    num_ssm_heads = num_groups * choose([1, 2])
    common = {"vocab_size": choose([211, 256]), "hidden_size": hidden_size, "num_hidden_layers": 2}
    attention = {
        "model_type": choose(["llama", "qwen3"]),
        "num_key_value_heads": num_kv_heads,
        "num_attention_heads": num_kv_heads * choose([1, 2, 7, 53]),
        "head_dim": choose([2, 18, 64, 130]),
        "intermediate_size": choose([1, 17, 256, 4500]),
    }
    window = {"cache": "window", "window": choose([1, 15, 100, 300]), "sinks": choose([0, 1, 33, 260])}
    mamba = {"model_type": choose(["mamba", "mamba2"]), "num_heads": num_ssm_heads, "n_groups": num_groups}
    mamba |= {"state_size": choose([1, 16, 130]), "conv_kernel": choose([2, 4, 9])}
    mixer, options = choose([(attention, {}), (attention, window), (mamba, {})])
    config = common | mixer | {"dtype": choose(["float32", "bfloat16"])}
    return config, options | {"block_size": choose([1, 2, 16, 128])}


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 1e-3), ("auto", 2e-2), ("int8", 3e-2)])
def test_random_shape_matches_reference_with_any_thread_count(tmp_path, seed, kv_dtype, tolerance):
    choose = random.Random(seed).choice
    config, options = make_random_model(choose)
    (tmp_path / "config.json").write_text(json.dumps(config))
    options |= {"random_weights": True, "kv_dtype": kv_dtype, "cache_budget": 48 << 20}
    prompts = [
        make_prompt(280) + make_prompt(choose([1, 40]), 1),
        make_prompt(280) + make_prompt(3, 2),
        make_prompt(choose([1, 33]), 3),
    ]

    def compute_logprobs(**overrides):
        requests = [make_request(prompt, 6, logit_bias={5: 100.0}) for prompt in prompts]
        outputs = run_requests(create_engine(tmp_path, **options, **overrides), *requests)
        return torch.tensor([[token.logprob for token in output.logprobs] for output in outputs])

    single_threaded = compute_logprobs(threads=1)
    assert torch.equal(single_threaded, compute_logprobs(threads=choose([2, 3, 16])))
    torch.testing.assert_close(single_threaded, compute_logprobs(backend="reference"), atol=tolerance, rtol=0)
