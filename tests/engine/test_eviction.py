"""What the prefix cache keeps when its budget is short, for every kind of state, and how it explains a miss."""

import dataclasses

import pytest
from msgspec.structs import replace

from server.engine.core import Engine
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests

BLOCK_SIZE = 16
MODELS = {
    "kv": ("gqa", {}),
    "window": ("gqa", {"cache": "window", "window": 256}),
    "mamba": ("mamba", {}),
    "hybrid": ("hybrid", {}),
}


@pytest.fixture(scope="module")
def start_engine(checkpoint):
    """Returns a function that gives an empty engine, whose budget holds `num_sequences` sequences of `length`."""
    models = {}

    def start(name, num_sequences, length, **options):
        if name not in models:
            shape, model_options = MODELS[name]
            models[name] = create_engine(
                checkpoint(shape), random_weights=True, max_context=32_768, cache_budget=64 << 20, **model_options
            ).model
        layout = models[name].cache_config.layout
        budget_bytes = int(num_sequences * layout.count_peak_pages(length)) * layout.page_bytes
        assert budget_bytes <= models[name].budget_bytes
        return Engine(dataclasses.replace(models[name], budget_bytes=budget_bytes), **options)

    return start


def send(engine, prompt, max_tokens=1, **fields):
    [output] = run_requests(engine, replace(make_request(prompt, max_tokens), **fields))
    return output


def count_cached(engine, prompt, **fields):
    return send(engine, prompt, **fields).scheduled.num_cached_tokens


def run_round_robin_chats(engine, num_completion_tokens, echoes_completion):
    """Return the cached tokens of 24 chats of 4 turns, whose prompts have 1,000 tokens and then 140 more each."""
    histories = [make_prompt(1000, seed) for seed in range(24)]
    num_cached = 0
    for turn in range(4):
        for index, history in enumerate(histories):
            output = send(engine, list(history), num_completion_tokens)
            num_cached += output.scheduled.num_cached_tokens
            completion = output.token_ids if echoes_completion else []
            history += completion + make_prompt(140 - len(completion), seed=100 * (turn + 1) + index)
    return num_cached


def count_possible_hits(num_echoed_tokens):
    return 24 * sum((999 + 140 * turn + num_echoed_tokens) // BLOCK_SIZE * BLOCK_SIZE for turn in range(3))


@pytest.mark.parametrize("echoes_completion", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_chats_that_fit_the_budget_hit(start_engine, name, echoes_completion):
    engine = start_engine(name, 24 / 0.8, 1460)
    num_cached = run_round_robin_chats(engine, 40, echoes_completion)
    assert num_cached >= 0.95 * count_possible_hits(40 if echoes_completion else 0)


@pytest.mark.parametrize("name", MODELS)
def test_chats_that_need_twice_the_budget_hit_in_part(start_engine, name):
    engine = start_engine(name, 24 / 2, 1428)
    # A running sequence takes more of a bounded budget, for its snapshots or its chunk.
    min_share = 0.45 if name in ("kv", "hybrid") else 0.3
    assert run_round_robin_chats(engine, 8, echoes_completion=True) >= min_share * count_possible_hits(8)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("num_sequences", [6, 8])
def test_popular_document_outlives_one_off_prompts(start_engine, name, num_sequences):
    engine = start_engine(name, num_sequences, 1040)
    document = make_prompt(1000)
    for seed in range(1, 8):
        send(engine, document + make_prompt(30, seed))
    for seed in range(100, 108):
        send(engine, make_prompt(1000, seed))
    assert count_cached(engine, document + make_prompt(30, 9)) == 992


@pytest.mark.parametrize("name", MODELS)
def test_without_any_reuse_the_oldest_prefix_is_evicted(start_engine, name):
    engine = start_engine(name, 8, 300)
    for seed in range(40):
        send(engine, make_prompt(300, seed))
    assert count_cached(engine, make_prompt(300, 37)) > 0
    assert count_cached(engine, make_prompt(300, 0)) == 0


def test_long_prompt_on_a_window_model_leaves_idle_chats(start_engine):
    engine = start_engine("window", 33, 1000)
    chats = [make_prompt(1000, seed) for seed in range(8)]
    for chat in chats:
        send(engine, chat)
    send(engine, make_prompt(30_000, 99))
    assert [count_cached(engine, chat + [5] * 50) for chat in chats] == [992] * 8


@pytest.mark.parametrize("name", MODELS)
def test_next_turn_hits_when_the_template_drops_the_generation_suffix(start_engine, name):
    engine = start_engine(name, 8, 300)
    for length in range(200, 200 + BLOCK_SIZE):
        history = make_prompt(length - 5, seed=length)
        send(engine, history + [3] * 5, max_tokens=20)
        assert count_cached(engine, history + [4] * 40) > length - 2 * BLOCK_SIZE


@pytest.mark.parametrize("name", MODELS)
def test_retention_protects_a_prefix_until_it_expires(start_engine, name):
    now = 0
    engine = start_engine(name, 6, 520, clock=lambda: now)
    retained = make_prompt(500, 1)
    expiring = make_prompt(500, 2)
    send(engine, retained, retention_seconds=3600)
    send(engine, expiring, retention_seconds=300)
    for seed in range(10, 40):
        now += 20
        send(engine, make_prompt(500, seed))
    assert count_cached(engine, retained) >= 480
    assert count_cached(engine, expiring) == 0


def test_retention_of_one_tenant_leaves_capacity_for_the_others(start_engine):
    engine = start_engine("kv", 10, 500)
    document = make_prompt(500)
    hits = []
    for seed in range(1, 30):
        send(engine, make_prompt(500, seed), salt=b"a", tenant=b"a", retention_seconds=3600)
        hits.append(count_cached(engine, document, salt=b"b", tenant=b"b"))
    assert hits[1:] == [496] * 28


@pytest.mark.parametrize("name", MODELS)
def test_miss_reason_explains_the_hit(start_engine, name):
    def get_reason(prompt, **fields):
        return send(engine, prompt, **fields).scheduled.miss_reason

    engine = start_engine(name, 6, 420)
    prompt = make_prompt(400)
    assert get_reason(prompt) == "new_prefix"
    assert get_reason(prompt) is None
    assert get_reason(prompt, prompt_logprobs=0) == "disabled"
    assert get_reason(prompt, salt=b"other", tenant=b"other") == "new_prefix"
    assert get_reason(prompt[:200]) == ("no_snapshot" if name in ("mamba", "hybrid") else None)
    run_requests(engine, *(make_request(make_prompt(400, seed), 60) for seed in range(1, 9)))
    assert get_reason(prompt) == "evicted"

    stats = engine.get_stats()
    num_last_block_tokens = 13 * BLOCK_SIZE + 8
    assert stats.num_prefix_hit_tokens + sum(stats.num_miss_tokens.values()) == (
        stats.num_prefix_query_tokens - num_last_block_tokens
    )
    assert stats.evicted_bytes > 0


def test_miss_reason_without_a_prefix_cache_is_disabled(start_engine):
    engine = start_engine("kv", 2, 100, enable_prefix_caching=False)
    assert send(engine, make_prompt(50)).scheduled.miss_reason == "disabled"


@pytest.mark.parametrize("name", MODELS)
def test_clearing_a_tenant_leaves_the_others(start_engine, name):
    engine = start_engine(name, 8, 200)
    prompt = make_prompt(100)
    scopes = [{"salt": tenant, "tenant": tenant} for tenant in (b"a", b"b")]
    for scope in scopes:
        send(engine, prompt, **scope)
    reusable_bytes = sum(engine.get_stats().cache_usage.reusable_bytes.values())
    engine.cache_manager.clear_tenant(b"a")
    assert sum(engine.get_stats().cache_usage.reusable_bytes.values()) == reusable_bytes // 2
    events = [send(engine, prompt, **scope).scheduled for scope in scopes]
    assert [(event.num_cached_tokens, event.miss_reason) for event in events] == [(0, "new_prefix"), (96, None)]
