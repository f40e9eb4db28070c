"""Speculative decoding saves steps, and changes no output."""

import random
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.engine import ngram_proposer
from server.engine.ngram_proposer import MAX_MATCH_LENGTH, NgramProposer
from tests.utils.engine import create_engine, iter_checked_steps, make_prompt, make_request, requires_cpu, run_requests

MODELS = {
    "gqa": ("gqa", {}),
    "small blocks": ("odd", {"block_size": 4}),
    "large blocks": ("gqa", {"block_size": 256}),
    "int8 kv": ("qwen3", {"kv_dtype": "int8"}),
    "window": ("gqa", {"cache": "window", "window": 270, "sinks": 4}),
    "trained window": ("qwen2-mixed", {}),
}
TWO_TOKEN_BIAS = {5: 100.0, 6: 100.0}  # the completion then has many n-gram matches, and is still unpredictable


def create_speculative_engine(directory, token_budget=8, **options):
    """The draft lengths are the same on every processor."""
    engine = create_engine(directory, **options)
    limits = replace(engine.scheduler.limits, speculative_token_budget=token_budget, draft_length_reduction=0)
    engine.scheduler.limits = limits
    return engine


def summarize_output(output):
    return msgspec.to_builtins((output.token_ids, output.logprobs, output.finish))


def propose_by_brute_force(token_ids, max_tokens, num_searched):
    first = max(0, len(token_ids) - num_searched)
    matches = [
        (length, end)
        for length in range(1, MAX_MATCH_LENGTH + 1)
        for end in range(first + length, len(token_ids))
        if token_ids[end - length : end] == token_ids[-length:]
    ]
    length, end = max(matches, default=(0, 0))
    extended = list(token_ids)
    for index in range(min(max_tokens, length)):
        extended.append(extended[end + index])
    return tuple(extended[len(token_ids) :])


@given(st.lists(st.lists(st.sampled_from([0, 7, 0xD800, 200_000]), min_size=1), min_size=1), st.integers(1, 6))
def test_draft_continues_the_latest_longest_match(chunks, max_tokens):
    token_ids = []
    proposer = NgramProposer(token_ids)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngram_proposer, "MAX_SEARCHED_TOKENS", 20)
        for chunk in chunks:
            token_ids += chunk
            assert proposer.propose(max_tokens) == propose_by_brute_force(token_ids, max_tokens, 20)
            shortened = propose_by_brute_force(token_ids, MAX_MATCH_LENGTH, 20)[:-1][:max_tokens]
            assert proposer.propose(max_tokens, length_reduction=1) == shortened


@requires_cpu
@pytest.mark.parametrize("num_clients", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_output_is_bit_identical_with_drafts(checkpoint, model, num_clients):
    name, options = MODELS[model]
    sampling = {"logprobs": 2, "temperature": 1, "logit_bias": TWO_TOKEN_BIAS}

    def run_workload(token_budget):
        engine = create_speculative_engine(checkpoint(name), token_budget, **options)
        outputs = []
        for length in (1, 240, 500):  # the completions cross the attention kernel's chunks, as does the window's start
            requests = [make_request(make_prompt(length), 60, seed=seed, **sampling) for seed in range(num_clients)]
            outputs += run_requests(engine, *requests)
        # The next turn reads the blocks that held draft tokens.
        outputs += run_requests(engine, make_request(make_prompt(500) + outputs[-1].token_ids))
        summaries = [(summarize_output(output), output.scheduled.num_cached_tokens) for output in outputs]
        return summaries, engine.get_stats()

    expected, baseline_stats = run_workload(0)
    actual, stats = run_workload(8)
    assert actual == expected
    assert stats.cache_usage == baseline_stats.cache_usage
    assert baseline_stats.num_draft_tokens == 0
    assert 20 < stats.num_accepted_tokens < stats.num_draft_tokens - 20


@requires_cpu
def test_completion_finishes_at_the_right_token_within_a_draft(checkpoint):
    engine = create_speculative_engine(checkpoint("gqa"))
    baseline_engine = create_engine(checkpoint("gqa"), drafts=False)
    for seed in range(60):
        prompt = random.Random(seed).choices([5, 5, 6], k=seed + 1)
        stop_token_ids = [6] if seed % 2 else []
        request = make_request(
            prompt, seed % 9, stop_token_ids=stop_token_ids, temperature=1, seed=seed, logit_bias={5: 100.0, 6: 99.0}
        )
        expected = summarize_output(*run_requests(baseline_engine, request))
        assert summarize_output(*run_requests(engine, request)) == expected
    assert engine.get_stats().num_accepted_tokens > 10


@requires_cpu
def test_each_accepted_token_saves_a_step(checkpoint):
    engine = create_speculative_engine(checkpoint("gqa"))
    engine.submit(make_request(make_prompt(5), 100, logit_bias={5: 100.0}))
    num_steps = len(list(iter_checked_steps(engine, {})))
    stats = engine.get_stats()
    assert num_steps + stats.num_accepted_tokens == 100
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 50


@requires_cpu
@pytest.mark.parametrize(
    ("model", "num_clients", "length", "sampling"),
    [
        ("mamba", 1, 5, {}),
        ("hybrid", 1, 5, {}),
        ("gqa", 1, 5, {"presence_penalty": 0.1}),
        ("gqa", 8, 5, {}),
        ("gqa", 3, 1500, {}),
    ],
)
def test_no_drafts_where_they_would_be_wrong_or_expensive(checkpoint, model, num_clients, length, sampling):
    engine = create_speculative_engine(checkpoint(model))
    run_requests(engine, make_request(make_prompt(length), 0))  # caches the prompt, so that all clients start together
    requests = [make_request(make_prompt(length), 30, logit_bias={5: 100.0}, **sampling) for _ in range(num_clients)]
    run_requests(engine, *requests)
    assert engine.get_stats().num_draft_tokens == 0
