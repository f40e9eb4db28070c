import pytest

from tests.utils.engine import create_engine, iter_checked_steps, make_prompt, make_request, run_requests, run_step

MODELS = {
    "gqa": ("gqa", {}),
    "window": ("gqa", {"cache": "window", "window": 40, "sinks": 4}),
    "mamba": ("mamba", {}),
    "hybrid": ("hybrid", {}),
}


def create_engine_with_budget(checkpoint, model, sequences, tokens, **overrides):
    """The budget holds exactly `sequences` sequences of `tokens` tokens."""
    name, options = MODELS[model]
    layout = create_engine(checkpoint(name), **options).cache_manager.layout
    budget = sequences * layout.count_peak_pages(tokens) * layout.page_bytes
    assert layout.compute_max_sequences(budget, tokens) == sequences
    return create_engine(checkpoint(name), **options | overrides, cache_budget=budget)


def run_and_record_stats(engine, batch):
    """Return the outputs, and the engine statistics after each step."""
    results = {}
    for request in batch:
        engine.submit(request)
    history = [engine.get_stats() for _ in iter_checked_steps(engine, results)]
    assert not any(history[-1].cache_usage.active_bytes.values())
    return [results[request.id] for request in batch], history


@pytest.mark.parametrize("model", MODELS)
def test_planned_number_of_sequences_runs_without_preemption(checkpoint, model):
    engine = create_engine_with_budget(checkpoint, model, 5, 200)
    _, history = run_and_record_stats(engine, [make_request(make_prompt(100, seed), 101) for seed in range(5)])
    assert max(stats.num_running for stats in history) == 5 and history[-1].num_preemptions == 0

    outputs, history = run_and_record_stats(
        engine, [make_request(make_prompt(100, seed), 101) for seed in range(10, 16)]
    )
    assert any(stats.num_waiting and stats.num_running for stats in history[20:])
    assert all(len(output.token_ids) == 101 for output in outputs)


@pytest.mark.parametrize("model", MODELS)
def test_preempted_sequences_finish_with_the_same_output(checkpoint, model):
    def make_batch():
        return [make_request(make_prompt(10, seed), 140) for seed in range(8)]

    outputs, history = run_and_record_stats(create_engine_with_budget(checkpoint, model, 1, 170), make_batch())
    baseline_outputs = run_requests(create_engine_with_budget(checkpoint, model, 16, 170), *make_batch())
    assert [output.token_ids for output in outputs] == [output.token_ids for output in baseline_outputs]
    assert history[-1].num_preemptions < 24


def test_reused_recurrent_state_starts_from_zero(checkpoint):
    engine = create_engine_with_budget(checkpoint, "mamba", 1, 10)
    first, _, last = (run_requests(engine, make_request(tokens))[0] for tokens in ([5], make_prompt(300), [5]))
    assert first.logprobs == last.logprobs


@pytest.mark.parametrize("model", ["gqa", "mamba", "hybrid"])
def test_prefix_of_concurrent_requests_is_computed_once(checkpoint, model):
    engine = create_engine_with_budget(checkpoint, model, 16, 200)
    outputs, history = run_and_record_stats(
        engine, [make_request(make_prompt(100) + make_prompt(20, seed), 4) for seed in range(1, 5)]
    )
    assert [output.scheduled.num_cached_tokens for output in outputs] == [0, 96, 96, 96]
    assert (model == "mamba") != any(stats.cache_usage.shared_bytes["kv"] for stats in history)


@pytest.mark.parametrize("model", MODELS)
def test_second_chat_turn_hits_the_prefix_cache(checkpoint, model):
    engine = create_engine_with_budget(checkpoint, model, 16, 200)
    (first,) = run_requests(engine, make_request(make_prompt(40), 45))
    (second,) = run_requests(engine, make_request(make_prompt(40) + first.token_ids + make_prompt(9, 1)))
    (rewritten,) = run_requests(engine, make_request(make_prompt(40) + make_prompt(30, 2)))
    assert (second.scheduled.num_cached_tokens, rewritten.scheduled.num_cached_tokens) == (80, 32)


@pytest.mark.parametrize("model", ["mamba", "hybrid"])
def test_system_prompt_has_a_snapshot_by_the_third_request(checkpoint, model):
    engine = create_engine_with_budget(checkpoint, model, 16, 200)
    hits = [
        run_requests(engine, make_request(make_prompt(100) + make_prompt(50, seed)))[0].scheduled.num_cached_tokens
        for seed in (1, 2, 3)
    ]
    assert hits == [0, 0, 96]


@pytest.mark.parametrize("model", ["gqa", "mamba"])
def test_other_salts_and_prompt_logprobs_never_hit(checkpoint, model):
    engine = create_engine_with_budget(checkpoint, model, 16, 200)
    variants = [{"salt": b"a"}, {"salt": b"b"}, {"salt": b"a", "prompt_logprobs": 0}, {"salt": b"a"}]
    assert [
        run_requests(engine, make_request(make_prompt(50), **v))[0].scheduled.num_cached_tokens for v in variants
    ] == [0, 0, 0, 48]


def test_recurrent_state_has_the_same_size_at_any_length(checkpoint):
    engine = create_engine(checkpoint("mamba"))
    short, long = (run_requests(engine, make_request(make_prompt(length), 1))[0].finish for length in (10, 100_000))
    assert (short.num_computed_tokens, long.num_computed_tokens) == (10, 100_000)
    assert short.cache_bytes == long.cache_bytes == 2 * 64 * (16 + 3) * 4


def test_window_bounds_the_cache_beyond_the_trained_context(checkpoint):
    engine = create_engine(checkpoint("gqa"), cache="window", window=40, sinks=4)
    (output,), history = run_and_record_stats(engine, [make_request(make_prompt(3000), 50)])
    assert output.finish.num_computed_tokens == 3049
    assert max(stats.cache_usage.active_bytes["kv"] for stats in history) == 5 * engine.cache_manager.layout.page_bytes


def test_hybrid_budget_is_shared_between_kv_and_recurrent_state(checkpoint):
    engine = create_engine_with_budget(checkpoint, "hybrid", 1, 1500)
    assert engine.cache_manager.layout.block_size == 16

    def measure_peak_fraction(kinds, batch):
        history = [stats.cache_usage for stats in run_and_record_stats(engine, batch)[1]]
        return max(sum(usage.active_bytes[kind] for kind in kinds) / usage.budget_bytes for usage in history)

    assert measure_peak_fraction(["kv"], [make_request(make_prompt(1490), 5)]) > 0.8
    assert measure_peak_fraction(["ssm", "conv"], [make_request(make_prompt(4, seed), 5) for seed in range(20)]) > 0.8


def test_decoding_continues_during_chunked_prefill(checkpoint):
    engine = create_engine(checkpoint("gqa"))
    results = {}
    engine.submit(stream := make_request(make_prompt(5), 500))
    for _ in range(3):
        run_step(engine, results)
    engine.submit(long := make_request(make_prompt(2000, 1), 1))
    limits = engine.scheduler.limits
    steps = 0
    before = len(results[stream.id].token_ids)
    while long.id not in results or not results[long.id].finish:
        run_step(engine, results)
        steps += 1
    assert len(results[stream.id].token_ids) - before == steps >= 2000 / limits.max_prefill_tokens


def test_short_requests_overtake_a_long_prompt_without_starving_it(checkpoint):
    engine = create_engine(checkpoint("mamba"))
    results = {}
    engine.submit(long := make_request(make_prompt(8 * engine.scheduler.limits.max_num_batched_tokens), 1))
    short_requests = []
    while long.id not in results or not results[long.id].finish:
        short_requests.append(make_request(make_prompt(12, len(short_requests)), 3))
        engine.submit(short_requests[-1])
        run_step(engine, results)
        assert len(short_requests) < 1000
    assert results[short_requests[0].id].finish


@pytest.mark.parametrize("steps", [0, 1, 12])
def test_abort_releases_the_blocks(checkpoint, steps):
    engine = create_engine(checkpoint("hybrid"))
    results = {}
    engine.submit(aborted_request := make_request(make_prompt(1200), 500))
    for _ in range(steps):
        run_step(engine, results)
    engine.abort(aborted_request.id)
    run_step(engine, results)
    assert results[aborted_request.id].finish.reason == "abort"
    assert not engine.has_work and not any(engine.get_stats().cache_usage.active_bytes.values())


def test_prompt_logprobs_use_a_bounded_number_of_logit_rows(checkpoint):
    engine = create_engine(checkpoint("gqa"))
    sizes = []
    execute = engine.model.executor.execute
    engine.model.executor.execute = lambda batch: sizes.append(len(batch.sampling_params)) or execute(batch)
    (output,) = run_requests(engine, make_request(make_prompt(2048), 0, prompt_logprobs=2))
    assert len(output.prompt_logprobs) == 2047 and output.token_ids == []
    assert max(sizes) == 64
