"""On the CPU back end, a request's tokens and log-probabilities don't depend on what else the engine does."""

from dataclasses import replace
from functools import partial

import msgspec
import pytest
import torch

from tests.utils.checkpoint import save_checkpoint
from tests.utils.engine import (
    create_engine,
    make_prompt,
    make_request,
    requires_cpu,
    run_requests,
    run_with_preemptions,
)

pytestmark = requires_cpu

CASES = {
    "gqa": ("gqa", {}),
    "odd": ("odd", {"block_size": 4}),
    "mha": ("gqa", {"cache": "mha", "kv_dtype": "bfloat16"}),
    "int8 kv": ("qwen3", {"kv_dtype": "int8"}),
    "int4 kv": ("qwen3", {"kv_dtype": "int4"}),
    "int8 weights": ("gqa", {"weights": "int8"}),
    "window": ("gqa", {"cache": "window", "window": 270, "sinks": 4}),
    "trained window": ("qwen2-mixed", {}),
    "mamba": ("mamba", {}),
    "16-bit state": ("mamba2-odd", {"state_dtype": "bfloat16"}),
    "hybrid": ("hybrid", {}),
    "s4": ("gqa", {"cache": "ssm", "ssm": "s4", "random_weights": True}),
    "large bfloat16": ("large", {}),
}
PREFIX = make_prompt(530, seed=9)


@pytest.fixture(scope="module", params=CASES)
def create_case_engine(request, checkpoint, tmp_path_factory):
    name, options = CASES[request.param]
    if name != "large":
        return partial(create_engine, checkpoint(name), **options)
    # These matrices are large enough for compressed weights and 16-bit inputs, where the host supports them.
    shape = {"hidden_size": 384, "intermediate_size": 512}
    return partial(create_engine, save_checkpoint("gqa", tmp_path_factory.mktemp(name), torch.bfloat16, **shape))


@pytest.fixture(scope="module")
def expected(create_case_engine):
    """Each request's log-probabilities when it runs alone."""
    engine = create_case_engine(prefix_cache=False)
    return get_logprobs([run_requests(engine, request)[0] for request in make_requests()])


def make_requests():
    prompts = [PREFIX + make_prompt(3 + 7 * seed, seed) for seed in range(4)]
    prompts += [make_prompt(length, length) for length in (1, 16, 47, 250)]
    return [make_request(prompt, 70, logprobs=2, temperature=0.9, seed=seed) for seed, prompt in enumerate(prompts)]


def get_logprobs(outputs):
    return [msgspec.to_builtins(output.logprobs) for output in outputs]


def set_chunk_size(engine, num_tokens):
    engine.scheduler.limits = replace(
        engine.scheduler.limits,
        max_num_batched_tokens=num_tokens,
        max_prefill_tokens=num_tokens,
        speculative_token_budget=0,
    )


def test_output_is_identical_in_a_batch_and_after_a_prefix_hit(create_case_engine, expected):
    engine = create_case_engine()
    assert get_logprobs(run_requests(engine, *make_requests())) == expected
    repeated = run_requests(engine, *make_requests())
    assert get_logprobs(repeated) == expected
    assert all(output.scheduled.num_cached_tokens >= 528 for output in repeated[:4])


@pytest.mark.parametrize("chunk_size", [7, 61])
def test_output_is_identical_with_any_prefill_chunk_size(create_case_engine, expected, chunk_size):
    engine = create_case_engine(prefix_cache=False)
    set_chunk_size(engine, chunk_size)
    assert get_logprobs(run_requests(engine, *make_requests())) == expected


def test_output_is_identical_with_every_tile_height(create_case_engine, expected):
    engine = create_case_engine(prefix_cache=False)
    for chunk_size in range(1, 26):
        set_chunk_size(engine, chunk_size)
        assert get_logprobs(run_requests(engine, make_requests()[6])) == [expected[6]], chunk_size


def test_output_is_identical_after_preemption(create_case_engine, expected):
    engine = create_case_engine()
    outputs = run_with_preemptions(engine, make_requests(), interval=23)
    assert engine.get_stats().num_preemptions >= 3
    assert get_logprobs(outputs) == expected


def test_output_is_identical_with_the_smallest_budget(create_case_engine, expected):
    layout = create_case_engine().cache_manager.layout
    engine = create_case_engine(cache_budget=layout.count_peak_pages(len(PREFIX) + 24 + 69) * layout.page_bytes)
    assert get_logprobs(run_requests(engine, *make_requests())) == expected
