"""Fitting and reading latency profiles, and the simulation against a live server."""

import json
import random

import msgspec
import pytest

from cache.common.errors import UserError
from llama.cache_config import build_cache_config
from llama.models import read_config
from llama.options import ModelOptions
from server.cli import app
from server.tools.profile.fitting import fit_step_times
from server.tools.profile.overhead import BURSTS, Latencies, fit_overhead
from server.tools.profile.steps import TimedStep
from server.tools.simulate.engine import SimulatedEngine
from server.tools.simulate.latency import GPU_BATCH_LIMITS, StepWork
from server.tools.simulate.latency_profile import Curve, LatencyProfile, ServerOverhead, StepTimes, read_profile
from server.tools.simulate.simulation import Simulation
from tests.utils.server import serve
from tests.utils.traces import write_chat_trace

PROFILE = LatencyProfile(
    model="tiny",
    num_parameters=1,
    device="cpu",
    limits=GPU_BATCH_LIMITS,
    step=StepTimes(
        tokens=Curve(counts=[1, 64], seconds=[0.005, 0.02]),
        logit_rows=Curve(counts=[0, 1], seconds=[0, 0]),
        seconds_per_state_byte=0,
        seconds_per_attention_flop=0,
    ),
    median_step_error=0,
)


def run_json_command(capsys, *arguments):
    capsys.readouterr()
    app([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(capsys.readouterr().out)


def test_fit_recovers_a_roofline_from_noisy_steps():
    rng = random.Random(0)

    def draw_work():
        num_decoding = rng.randint(1, 30)
        num_prefill = rng.choice([0, rng.randint(2, 60), rng.randint(2, 500)])
        flops = num_prefill * rng.randint(0, 10**8)
        return StepWork(num_decoding + num_prefill, num_decoding, num_decoding, rng.randint(0, 10**8), flops)

    def compute_seconds(work):
        weights_seconds = max(0.008, 0.001 * work.num_tokens) + 0.0002 * work.num_logit_rows
        return weights_seconds + 5e-11 * work.state_bytes + 4e-12 * work.prefill_attention_flops

    steps = []
    for index in range(1000):
        work = draw_work()
        noise = 20 if index % 100 == 0 else rng.uniform(0.8, 1.2)
        steps.append(TimedStep(work, noise * compute_seconds(work)))
    step_times = fit_step_times(steps)
    for work in (draw_work() for _ in range(100)):
        assert step_times.predict_seconds(work) == pytest.approx(compute_seconds(work), rel=0.08)


def test_curve_continues_with_its_mean_slope():
    curve = Curve(counts=[0, 1, 10], seconds=[0, 4, 5])
    assert list(map(curve.evaluate, (0, 1, 10, 20))) == [0, 4, 5, 10]


def test_overhead_fit_recovers_the_simulated_overhead(checkpoint):
    cache_config = build_cache_config(read_config(checkpoint("gqa")), ModelOptions())
    expected = ServerOverhead(request_seconds=0.003, output_seconds=0.001, output_seconds_per_stream=0.0004)
    profile = msgspec.structs.replace(PROFILE, server=expected)
    measured = {}
    for burst in BURSTS:
        result = Simulation(burst.build_trace(), SimulatedEngine(cache_config, None, profile)).run()
        measured[burst] = Latencies(result["first_token"]["p50"], result["between_tokens"]["p50"])
    actual = fit_overhead(measured, PROFILE, cache_config)
    assert msgspec.structs.astuple(actual) == pytest.approx(msgspec.structs.astuple(expected), rel=0.2)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('"format":1', '"format":2', "has format 2"),
        ('"counts":[1,64]', '"counts":[64,1]', "ascending"),
        ("0.005", "-1", "not a latency profile"),
        ("0.005", "0", "must be positive"),
        ("2048", "0", "limits must be"),
        ("{", "", "not a latency profile"),
    ],
)
def test_invalid_profile_error_names_the_cause(tmp_path, original, replacement, message):
    path = tmp_path / "profile.json"
    path.write_text(msgspec.json.encode(PROFILE).decode().replace(original, replacement))
    with pytest.raises(UserError, match=message):
        read_profile(path)


def test_profile_of_another_model_is_rejected(checkpoint, tmp_path, capsys):
    (tmp_path / "profile.json").write_bytes(msgspec.json.encode(PROFILE))
    write_chat_trace(tmp_path / "trace.jsonl", 2, interval_ms=1)
    flags = ["--trace", tmp_path / "trace.jsonl", "--latency-profile", tmp_path / "profile.json"]
    with pytest.raises(UserError, match="is of 'tiny'"):
        run_json_command(capsys, "simulate", checkpoint("gqa"), *flags)


@pytest.mark.slow
def test_simulation_with_a_profile_has_the_cached_tokens_of_a_live_hybrid(checkpoint, tmp_path, capsys):
    model = checkpoint("hybrid")
    profile_path = tmp_path / "profile.json"
    app(
        ["profile", str(model), "--seconds", "1", "--cache-budget", "64MiB", "--out", str(profile_path)],
        standalone_mode=False,
    )
    write_chat_trace(tmp_path / "trace.jsonl", 60, interval_ms=50)
    flags = ["--trace", tmp_path / "trace.jsonl", "--length-scale", 1 / 32]
    profile_flags = ["--latency-profile", profile_path, "--first-token-target", 100, "--between-tokens-target", 100]
    (simulated,) = run_json_command(capsys, "simulate", model, *flags, *profile_flags)["runs"]
    with serve(model, "--no-drafts") as server:
        (measured,) = run_json_command(capsys, "loadtest", server.url, *flags)["results"]
    assert simulated["prompt_tokens"] == measured["prompt_tokens"]
    assert simulated["cached_tokens"] == pytest.approx(measured["cached_tokens"], rel=0.05)
    assert simulated["hit_rate"] > 0.3 and simulated["max_rate"] > 0
