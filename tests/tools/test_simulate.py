"""`stateserve simulate`, against closed forms and against single steps of the same engine."""

import json
import shutil
from dataclasses import replace

import pytest

from cache.common.errors import UserError
from cache.testing import check_identities
from llama.backends.cuda.device import CudaDevice
from llama.cache_config import build_cache_config
from llama.models import read_config
from llama.options import ModelOptions
from server.cli import app
from server.tools.simulate.engine import SimulatedEngine
from server.tools.simulate.latency import GPU_BATCH_LIMITS, Roofline, StepWork
from server.tools.simulate.simulation import MAX_ENGINE_QUEUE, Simulation
from server.tools.simulate.tiers import TierOptions
from server.tools.slo import LatencySLO, RateSearch
from server.tools.traces.reader import read_trace
from server.tools.traces.trace import Trace, TraceRequest
from tests.utils.traces import write_chat_trace

#: A step takes 1 ms to read the weights, and then the time for its state.
ROOFLINE = Roofline(
    bytes_per_second=1.25e9, flops_per_second=1e18, weights_bytes=10**6, num_parameters=1, num_active_parameters=1
)
KV_TOKEN_BYTES = 2 * 2 * 2 * 16 * 2  # of the "gqa" checkpoint


@pytest.fixture
def create_engine(checkpoint):
    def create(name="gqa", budget_bytes=None, latency_model=ROOFLINE, **options):
        cache_config = build_cache_config(read_config(checkpoint(name)), ModelOptions())
        return SimulatedEngine(cache_config, budget_bytes, latency_model, **options)

    return create


@pytest.fixture
def run_simulate(checkpoint, tmp_path, capsys):
    """The trace is trace.jsonl in `tmp_path`."""

    def run(options, model=None):
        arguments = [str(model or checkpoint("gqa")), "--trace", str(tmp_path / "trace.jsonl"), *options.split()]
        app(["simulate", *arguments], standalone_mode=False)
        return capsys.readouterr()

    return run


def test_unlimited_budget_hits_every_repeated_block(run_simulate, tmp_path):
    rows = write_chat_trace(tmp_path / "trace.jsonl", 60, interval_ms=1000)
    seen_ids = set()
    expected_tokens = 0
    for row in rows:
        expected_tokens += 512 * len(seen_ids.intersection(row["hash_ids"]))
        seen_ids.update(row["hash_ids"])
    report = json.loads(run_simulate("--cache-budget unlimited,3MiB,1MiB --block-size 128 --json").out)
    unlimited, small, tiny = report["runs"]
    assert (unlimited["cache_budget_bytes"], unlimited["cached_tokens"]) == (None, expected_tokens)
    assert unlimited["prompt_tokens"] == sum(row["input_length"] for row in rows)
    assert 0 < small["cached_tokens"] < expected_tokens
    assert small["peak_active_bytes"] < small["peak_used_bytes"] == small["cache_budget_bytes"] == 3 << 20
    max_length = (1 << 20) // KV_TOKEN_BYTES + 1
    assert tiny["rejected"] == sum(row["input_length"] + row["output_length"] > max_length for row in rows) > 0


@pytest.mark.parametrize("name", ["gqa", "hybrid", "mistral"])
def test_large_tier_restores_the_hits_that_a_small_budget_loses(run_simulate, checkpoint, tmp_path, name):
    write_chat_trace(tmp_path / "trace.jsonl", 30, interval_ms=1000)
    options = "--length-scale 0.0625 --json --cache-budget"
    (unlimited,) = json.loads(run_simulate(f"{options} unlimited", checkpoint(name)).out)["runs"]
    options += f" {2 * unlimited['peak_active_bytes']} --host-cache-budget 0,64MiB --disk-cache-budget 0,64MiB"
    no_tier, disk, host, both = json.loads(run_simulate(options, checkpoint(name)).out)["runs"]
    assert no_tier["cached_tokens"] < disk["cached_tokens"] == host["cached_tokens"] == both["cached_tokens"]
    if name == "gqa":  # of a window or a recurrent state, a tier gets only what the resume points require
        assert disk["cached_tokens"] == unlimited["cached_tokens"]
    assert disk["tier_hit_tokens"]["disk"] == both["tier_hit_tokens"]["host"] > both["tier_hit_tokens"]["disk"] == 0


def test_disk_read_delays_only_its_own_request(create_engine):
    """The second request evicts the first one's prompt, which the third loads while the fourth is computed."""
    document = TraceRequest(0, 65, 1, ("document",), (65,))
    requests = [document, TraceRequest(1, 112, 1), document._replace(arrival_seconds=2), TraceRequest(2.01, 5, 1)]
    tiers = TierOptions(
        disk_budget_bytes=1 << 20, host_bytes_per_second=1e18, disk_bytes_per_second=64 * KV_TOKEN_BYTES / 0.08
    )
    engine = create_engine(budget_bytes=112 * KV_TOKEN_BYTES, tier_options=tiers)
    simulation = Simulation(Trace(name="", requests=requests), engine)
    simulation.run()
    assert simulation.requests[2].num_cached_tokens == 64
    assert simulation.requests[2].first_token_seconds == pytest.approx(0.081, abs=0.001)
    assert simulation.requests[3].first_token_seconds < 0.02


def test_requests_beyond_the_context_are_rejected_only_with_max_context(run_simulate, tmp_path):
    rows = write_chat_trace(tmp_path / "trace.jsonl", 10, interval_ms=1000)
    num_too_long = sum(row["input_length"] + row["output_length"] > 2048 for row in rows)
    report = json.loads(run_simulate("--json").out)
    assert report["runs"][0]["rejected"] == 0
    assert any(f"context of 2,048 tokens: {num_too_long}." in note for note in report["notes"])
    assert json.loads(run_simulate("--max-context 2k --json").out)["runs"][0]["rejected"] == num_too_long


def test_latency_of_one_request_matches_the_closed_form(create_engine):
    trace = Trace(name="", requests=[TraceRequest(5.0, 100, 101)])
    result = Simulation(trace, create_engine(latency_model=replace(ROOFLINE, request_seconds=0.25))).run()
    assert result["first_token"]["p50"] == pytest.approx(0.25 + (1e6 + 100 * KV_TOKEN_BYTES) / 1e9)
    assert result["between_tokens"]["p50"] == pytest.approx((1e6 + 150.5 * KV_TOKEN_BYTES) / 1e9)


@pytest.mark.parametrize(
    ("name", "budget_bytes"),
    [
        ("gqa", None),
        ("gqa", 150_000),
        ("mistral", 40_000),
        ("ministral", 100_000),
        ("hybrid", 150_000),
        ("mamba", 60_000),
    ],
)
def test_skipping_decode_steps_changes_no_result(create_engine, tmp_path, name, budget_bytes):
    write_chat_trace(tmp_path / "trace.jsonl", 40, interval_ms=25)
    trace = read_trace(tmp_path / "trace.jsonl").scale_lengths(1 / 16)
    outcomes = []
    step_counts = []
    for skip_decode_steps in (False, True):
        engine = create_engine(name, budget_bytes)
        step_counts.append(0)

        def step_and_check(engine=engine, step=engine.step):
            step_counts[-1] += 1
            check_identities(engine.get_stats().cache_usage, engine.cache_manager.layout.strategies)
            step()

        engine.step = step_and_check
        simulation = Simulation(trace, engine, skip_decode_steps)
        result = simulation.run()
        outcome = [result["preemptions"], result["peak_active_bytes"]]
        for request in simulation.requests.values():
            outcome += [request.num_cached_tokens, request.first_token_time, request.finish_time]
        outcomes.append(outcome)
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-9)
    assert step_counts[1] < 0.9 * step_counts[0]


def test_overload_is_reported_and_the_engine_queue_stays_bounded(create_engine):
    engine = create_engine(budget_bytes=20_000, latency_model=replace(ROOFLINE, weights_bytes=10**8))
    queue_lengths = []
    trace = Trace(name="", requests=[TraceRequest(index / 100, 30, 2) for index in range(300)])
    result = Simulation(trace, engine).run(lambda: queue_lengths.append(len(engine.scheduler.waiting)))
    assert result["overloaded"] and result["succeeded"] == 300
    assert max(queue_lengths) <= MAX_ENGINE_QUEUE < result["peak_waiting"]
    assert not Simulation(trace.scale_time(100), create_engine()).run()["overloaded"]


def test_roofline_reads_only_the_selected_experts():
    roofline = replace(ROOFLINE, num_parameters=8, num_active_parameters=1)
    one, many = (roofline.predict_step_seconds(StepWork(count, 1, 1, 0, 0)) for count in (1, 1000))
    assert (one, many) == pytest.approx((1e-3 / 8, 1e-3))


def test_roofline_has_the_batch_limits_of_the_cuda_back_end():
    assert replace(CudaDevice.limits, overlaps_steps=False) == GPU_BATCH_LIMITS


@pytest.mark.parametrize("capacity", [0.3, 1, 37])
def test_rate_search_ends_just_below_the_capacity(capacity):
    search = RateSearch(1, LatencySLO(first_token=1))
    while rate := search.next_rate:
        result = {"first_token": {"p95": rate / capacity}, "between_tokens": {"p95": None}}
        search.record_trial(result, has_failures=False, is_rate_independent=False)
    assert capacity / 1.05 <= search.summarize()["max_rate"] <= capacity


def test_max_rate_is_the_capacity_for_evenly_spaced_prompts(run_simulate, tmp_path):
    """Each prompt fills a step, which takes 0.1 s for the weights."""
    rows = [{"timestamp": 1000 * index, "input_length": 2048, "output_length": 1} for index in range(100)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--memory-bandwidth 0.01 --block-size 256 --find-max-rate --json --first-token-target"
    (run,) = json.loads(run_simulate(f"{options} 0.3").out)["runs"]
    assert run["max_rate"] == pytest.approx(1 / run["first_token"]["p50"], rel=0.06)
    (run,) = json.loads(run_simulate(f"{options} 0.001").out)["runs"]
    assert run["max_rate"] is None and len(run["rate_trials"]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cache-budget 1GB,lots", "--cache-budget: 'lots' is not a size"),
        ("--cache-budget 1", "too small"),
        ("--disk-cache-budget 1000TB", "are limited to"),
        ("--length-scale 4000 --block-size 1", "at most 10,000,000 blocks"),
        ("--cache auto,nothing", "nothing"),
        ("--tflops nan", "--tflops must be"),
        ("--tflops 1 --latency-profile a.json", "--latency-profile replaces"),
        ("--latency-profile missing.json", "can't read missing.json"),
        ("--time-scale 0 --find-max-rate", "arrive together"),
    ],
)
def test_invalid_options_are_rejected(run_simulate, tmp_path, options, message):
    write_chat_trace(tmp_path / "trace.jsonl", 2, interval_ms=1000)
    with pytest.raises(UserError, match=message):
        run_simulate(options)


def test_report_page_shows_the_curve_and_every_run(run_simulate, checkpoint, tmp_path, page):
    model = tmp_path / "<img src=x onerror=window.injected=1>[red]"
    model.mkdir()
    shutil.copy(checkpoint("gqa") / "config.json", model)
    write_chat_trace(tmp_path / "trace.jsonl", 30, interval_ms=100)
    options = "--cache auto,window --cache-option sinks=0 --cache-budget 2MB,8MB,unlimited"
    options += " --block-size 256 --memory-bandwidth 0.5"
    output = run_simulate(f"{options} --out {tmp_path / 'out'}", model)
    runs = json.loads((tmp_path / "out" / "report.json").read_text())["runs"]
    hit_rates = [f"{run['hit_rate']:.1%}" for run in runs]
    assert len(runs) == 6 and all(hit_rate in output.out for hit_rate in hit_rates)
    assert "Overloaded" in output.err

    page.goto((tmp_path / "out" / "report.html").as_uri())
    assert str(model) in page.inner_text("h1") and not page.query_selector("img")
    assert page.locator("#cache td:nth-child(3)").all_inner_texts() == hit_rates
    assert "Overloaded" in page.inner_text(".warning")
    curve_labels = page.locator("svg").first.locator("text").all_text_contents()
    assert {"2 MB", "8 MB", "unlimited", "gqa", "window"} <= set(curve_labels)
    assert len(page.requested) == 1
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
