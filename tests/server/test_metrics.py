"""GET /metrics and /arena."""

import shutil
import subprocess
from contextlib import closing
from importlib.metadata import version

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.utils.engine import make_prompt, requires_cpu

DRAFT_COUNTERS = ("spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total")
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # of `tiny_server`: layers, K and V, KV heads, head_dim, float32


def test_gauges_count_a_prompt_shared_by_two_samples(tiny_server):
    body = {"prompt": make_prompt(64, seed=8), "n": 2, "max_tokens": 30_000, "ignore_eos": True}
    with closing(tiny_server.events("/v1/completions", **body)) as events:
        next(event for event in events if event["choices"][0]["index"] == 1)
        scrape = tiny_server.scrape()
        arena = tiny_server.client.get("/arena", params={"cells": 8192}).json()
    formula = scrape["cache_tokens"] * TOKEN_BYTES
    assert scrape["num_requests_running"] == 2 and scrape["cache_tokens"] >= 128
    assert scrape["cache_formula_bytes", "kv"] == scrape["cache_projected_bytes", "gqa"] == formula
    assert scrape["cache_projected_bytes", "mha"] == 2 * formula
    assert scrape["cache_projected_bytes", "ssm"] == 2 * (2 * 64 * 16 * 4)
    assert scrape["cache_shared_bytes", "kv"] == arena["cells"].count(3) * arena["page_bytes"] >= 48 * TOKEN_BYTES
    assert scrape["kv_cache_usage_perc"] == scrape.held("active") / (64 << 20)
    assert scrape["cache_budget_bytes"] == arena["pages"] * arena["page_bytes"] == 64 << 20
    assert 0 < scrape["weights_bytes"] < scrape["resident_memory_bytes", "engine"]


def test_counters_match_usage(tiny_server):
    before = tiny_server.scrape()
    for _ in range(2):
        tiny_server.generate(make_prompt(40, seed=9), max_tokens=5, ignore_eos=True)
    after = tiny_server.scrape()
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        ("request_success_total", "length"): 2,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "prefill_tokens_total": 48,
        "finished_cache_tokens_total": 88,
        ("finished_projected_bytes_total", "gqa"): 88 * TOKEN_BYTES,
        "request_cache_bytes_sum": 96 * TOKEN_BYTES,
        "request_prefill_time_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 10,
    }
    assert {name: after[name] - before[name] for name in expected} == expected


def test_every_sample_has_the_model_name(tiny_server):
    families = text_string_to_metric_families(tiny_server.client.get("/metrics").text)
    assert {sample.labels.get("model_name") for family in families for sample in family.samples} == {"tiny"}


def test_version_route_matches_build_info(tiny_server):
    assert tiny_server.client.get("/version").json() == {"version": version("stateserve")}
    (series,) = (key for key in tiny_server.scrape() if key[0] == "build_info")
    assert {version("stateserve"), "gqa"} <= set(series)


def test_every_miss_reason_is_exported(tiny_server):
    reasons = {key[1] for key in tiny_server.scrape() if key[0] == "prefix_cache_miss_tokens_total"}
    assert reasons == {"new_prefix", "evicted", "no_snapshot", "disabled"}


@requires_cpu
def test_drafts_are_counted(tiny_server):
    before = tiny_server.scrape()
    tiny_server.generate([5, 5, 6, 7], max_tokens=30, logit_bias={"5": 100})  # an early draft token is 6
    after = tiny_server.scrape()
    num_drafted, num_accepted = (after[name] - before[name] for name in DRAFT_COUNTERS)
    assert 10 < num_accepted < min(num_drafted, 30)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool comes with Prometheus")
def test_metrics_pass_promtool(tiny_server):
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=tiny_server.client.get("/metrics").content, capture_output=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
