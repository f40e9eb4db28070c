"""No request blocks or starves another, and the queue limit counts only sequences that must wait."""

import pytest

from server.engine.waiting_queue import MAX_BYPASSES
from tests.engine.test_scheduler import create_engine_with_budget
from tests.utils.checkpoint import save_checkpoint
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests, run_step

FEW_STEPS = 4


@pytest.fixture(scope="module")
def long_context_checkpoint(tmp_path_factory):
    return save_checkpoint("gqa", tmp_path_factory.mktemp("long-context"), max_position_embeddings=32_768)


def count_steps_to_first_token(engine, results, new_request, max_steps=2000):
    engine.submit(new_request)
    for num_steps in range(1, max_steps):
        run_step(engine, results)
        if new_request.id in results and results[new_request.id].token_ids:
            return num_steps
    raise AssertionError(f"no token after {max_steps} steps")


def run_steps(engine, results, num_steps):
    for _ in range(num_steps):
        run_step(engine, results)


@pytest.mark.parametrize("has_stream", [False, True])
@pytest.mark.parametrize("long_lengths", [[6000], [6000] * 5, [500] * 60], ids=["one", "five", "sixty"])
def test_short_request_starts_within_a_few_steps_of_long_prompts(long_context_checkpoint, long_lengths, has_stream):
    engine = create_engine(long_context_checkpoint, cache_budget=32 << 20)
    results = {}
    if has_stream:
        count_steps_to_first_token(engine, results, make_request(make_prompt(5), 2000))
    for seed, length in enumerate(long_lengths, 1):
        engine.submit(make_request(make_prompt(length, seed), 1))
    for seed in range(100, 103):
        run_steps(engine, results, 2)
        assert count_steps_to_first_token(engine, results, make_request(make_prompt(30, seed), 2)) <= FEW_STEPS


def test_cached_chat_turn_ranks_as_a_short_prompt(long_context_checkpoint):
    engine = create_engine(long_context_checkpoint, cache_budget=32 << 20)
    results = {}
    run_requests(engine, make_request(make_prompt(4000), 1))
    engine.submit(make_request(make_prompt(6000, 1), 1))
    run_step(engine, results)
    assert (
        count_steps_to_first_token(engine, results, make_request(make_prompt(4000) + make_prompt(20, 2), 1))
        <= FEW_STEPS
    )


@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_long_prompts_finish_under_an_endless_stream_of_short_ones(long_context_checkpoint, prompt_logprobs):
    engine = create_engine(long_context_checkpoint, cache_budget=32 << 20)
    results = {}
    long_requests = [make_request(make_prompt(700, seed), 1, prompt_logprobs=prompt_logprobs) for seed in range(2)]
    for long_request in long_requests:
        engine.submit(long_request)
    for step_index in range(100):
        for seed in range(8):
            engine.submit(make_request(make_prompt(40, 10 + 8 * step_index + seed), 1, prompt_logprobs=prompt_logprobs))
        run_step(engine, results)
    assert all(results[long_request.id].finish for long_request in long_requests)


def test_small_request_bypasses_one_that_does_not_fit_a_bounded_number_of_times(checkpoint):
    engine = create_engine_with_budget(checkpoint, "gqa", 1, 2000)
    results = {}
    occupant = make_request(make_prompt(600), 1000)
    count_steps_to_first_token(engine, results, occupant)
    large = make_request(make_prompt(1800, 1), 1)
    engine.submit(large)
    for seed in range(MAX_BYPASSES):
        assert count_steps_to_first_token(engine, results, make_request(make_prompt(20, 10 + seed), 1)) <= FEW_STEPS
    assert large.id not in results

    blocked = make_request(make_prompt(20, 2), 1)
    engine.submit(blocked)
    run_steps(engine, results, 20)
    assert blocked.id not in results
    engine.abort(occupant.id)
    run_steps(engine, results, 10)
    assert results[large.id].scheduled.time <= results[blocked.id].scheduled.time


def test_queue_limit_counts_only_sequences_that_must_wait(checkpoint):
    engine = create_engine_with_budget(checkpoint, "mamba", 5, 100)
    accepted = [engine.submit(make_request(make_prompt(10, seed), 90), max_queue=4) for seed in range(11)]
    assert accepted == [True] * 9 + [False] * 2
    run_step(engine, {})
    assert (engine.get_stats().num_running, engine.get_stats().num_waiting) == (5, 4)


def test_empty_queue_accepts_a_request_larger_than_the_limit(checkpoint):
    engine = create_engine_with_budget(checkpoint, "mamba", 2, 100)
    assert engine.submit(*(make_request(make_prompt(10), 2) for _ in range(16)), max_queue=4)
    assert not engine.submit(make_request(make_prompt(10), 2), max_queue=4)
