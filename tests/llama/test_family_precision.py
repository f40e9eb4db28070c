"""Each family in the lower precisions, against transformers in float32, and its batch invariance on the CPU."""

import statistics

import pytest
import torch

from server.tools.study.quality import compute_kl_divergence, compute_log_distributions
from tests.utils.checkpoint import FAMILY_NAMES, build_hf_model, compute_hf_logprobs
from tests.utils.engine import (
    create_engine,
    make_prompt,
    make_request,
    requires_cpu,
    run_requests,
    run_with_preemptions,
)

pytestmark = requires_cpu

TOKENS = make_prompt(100)
DEFAULT_KL_BOUND = 1e-4
INT8_KL_BOUND = 5e-2  # a tiny random model is far more sensitive than a trained one


def measure_divergence(directory, expected, **options):
    """Return the mean over the tokens, or with experts the median: rounding makes a few tokens select other ones."""
    model = create_engine(directory, **options).model
    actual = compute_log_distributions(model, TOKENS)
    divergences = list(map(compute_kl_divergence, expected.split(1), actual.split(1)))
    has_experts = any(".experts." in name for name in model.cache_config.model_config.list_tensors())
    return statistics.median(divergences) if has_experts else statistics.mean(divergences)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_divergence_of_bfloat16_checkpoint_is_bounded(checkpoint, name):
    directory = checkpoint(name, torch.bfloat16)
    expected = compute_hf_logprobs(directory, TOKENS[:-1])
    for backend in ("auto", "reference"):
        assert measure_divergence(directory, expected, backend=backend) <= DEFAULT_KL_BOUND
    assert measure_divergence(directory, expected, weights="int8") <= INT8_KL_BOUND
    if not name.startswith("deepseek"):
        assert measure_divergence(directory, expected, kv_dtype="int8") <= INT8_KL_BOUND


def test_residual_stream_may_exceed_the_range_of_float16(tmp_path):
    """As it does in trained Gemma 3 models, here from a float16 checkpoint."""
    model = build_hf_model("gemma3", torch.float16)
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight[:8] = 60_000
    model.half().save_pretrained(tmp_path)
    assert measure_divergence(tmp_path, compute_hf_logprobs(tmp_path, TOKENS[:-1])) <= DEFAULT_KL_BOUND


def make_requests():
    prompts = [TOKENS + make_prompt(3 + 7 * seed, seed + 1) for seed in range(3)] + [make_prompt(1)]
    return [make_request(prompt, 30, logprobs=2, temperature=0.9, seed=seed) for seed, prompt in enumerate(prompts)]


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_output_is_identical_in_a_batch_after_preemption_and_after_a_hit(checkpoint, name):
    engine = create_engine(checkpoint(name), prefix_cache=False)
    expected = [run_requests(engine, request)[0].logprobs for request in make_requests()]

    engine = create_engine(checkpoint(name))
    outputs = run_with_preemptions(engine, make_requests(), interval=11)
    assert engine.get_stats().num_preemptions >= 2
    assert [output.logprobs for output in outputs] == expected

    repeated = run_requests(engine, *make_requests())
    assert [output.logprobs for output in repeated] == expected
    assert all(output.scheduled.num_cached_tokens >= 96 for output in repeated[:3])
