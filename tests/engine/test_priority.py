"""The request fields `priority` and `min_tokens`."""

import pytest
from msgspec.structs import replace

from server.engine import waiting_queue
from tests.utils.engine import create_engine, iter_checked_steps, make_prompt, make_request, run_requests, run_step


@pytest.fixture(scope="module")
def engine(checkpoint):
    """Its budget holds one sequence of 100 tokens."""
    return create_engine(checkpoint("gqa"), cache_budget=32 << 10)


def make_prioritized_request(priority, num_prompt_tokens=90, max_tokens=8):
    return replace(make_request(make_prompt(num_prompt_tokens, priority), max_tokens), priority=priority)


def list_finish_order(engine, results):
    order = []
    for _ in iter_checked_steps(engine, results):
        order += [request_id for request_id, output in results.items() if output.finish and request_id not in order]
    return order


def test_lower_priority_value_is_admitted_first(engine):
    requests = [make_prioritized_request(priority) for priority in (3, 1, 4, 2)]
    for request in requests:
        engine.submit(request)
    assert list_finish_order(engine, {}) == [requests[index].id for index in (1, 3, 0, 2)]


def test_sequence_is_bypassed_a_bounded_number_of_times(engine, monkeypatch):
    monkeypatch.setattr(waiting_queue, "MAX_PRIORITY_BYPASSES", 2)
    requests = [make_prioritized_request(priority) for priority in (9, 1, 2, 3)]
    for request in requests:
        engine.submit(request)
    assert list_finish_order(engine, {}).index(requests[0].id) == 2


def test_higher_priority_value_is_preempted_first(engine):
    older = make_prioritized_request(5, 10, 100)
    newer = make_prioritized_request(1, 10, 100)
    results = {}
    engine.submit(older)
    run_step(engine, results)
    engine.submit(newer)
    assert list_finish_order(engine, results) == [newer.id, older.id]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 0}, {"repetition_penalty": 1.1}])
@pytest.mark.parametrize("min_tokens", [0, 1, 13])
def test_stop_token_is_suppressed_for_min_tokens(engine, min_tokens, sampling):
    request = make_request([9] * 20, 40, stop_token_ids=[5], logit_bias={5: 100, 9: 50}, **sampling)
    [output] = run_requests(engine, replace(request, min_tokens=min_tokens))
    assert output.token_ids == [9] * min_tokens + [5]
