"""Measures one running server: its cache gauges at each length, its performance under load, and its retrieval."""

from collections.abc import Callable, Sequence
from typing import Any

from cache.common.errors import UserError
from server.tools.compare.plan import MeasurementPlan
from server.tools.compare.retrieval import PasskeySample, measure_retrieval
from server.tools.compare.variants import CacheVariant
from server.tools.loadtest.client import Client, iter_events
from server.tools.loadtest.metrics_scraper import MetricsSnapshot, scrape_metrics
from server.tools.loadtest.prompts import Prompt
from server.tools.loadtest.runner import ScenarioRun
from server.tools.loadtest.summary import LatencySLO, summarize_run
from server.tools.loadtest.workload import Workload

MAX_EXACT_LENGTH_ATTEMPTS = 10  # after these, a snapshot at any length is accepted
MAX_ATTEMPTS = 100


async def measure_server(
    client: Client,
    variant: CacheVariant,
    plan: MeasurementPlan,
    passkey_samples: Sequence[PasskeySample],
    on_stage: Callable[[str], None],
) -> dict[str, Any]:
    """Return the measured part of the variant's report row. `on_stage` gets a description of each measurement."""
    model_entry = await client.describe_model(None)
    workload = Workload(
        prompt_format="ids",
        seed=0,
        vocab_size=model_entry["vocab_size"],
        request_fields={"model": model_entry["id"], "ignore_eos": True},
    )
    # Each prompt extends the previous one, so the prefix cache leaves little to compute.
    prompt = workload.make_random_prompt(plan.scenarios[0], "lengths", plan.lengths[-1])
    points = []
    for length in plan.lengths:
        on_stage(f"bytes at {length:,} tokens")
        point = await _measure_cache_bytes(client, prompt[:length], plan.max_length - length)
        # A strategy that frees blocks can hold fewer at this length than it needed at a shorter one.
        peak_bytes = max(point["measured_bytes"], variant.compute_peak_bytes(length))
        capacity = {"peak_bytes": peak_bytes, "sequences_that_fit": point["budget_bytes"] // peak_bytes}
        points.append({"length": length} | point | capacity)
    summaries = []
    for scenario in plan.scenarios:
        on_stage(scenario.load_label)
        run = ScenarioRun(client, workload, scenario)
        await run.execute()
        summary = summarize_run(run, LatencySLO())
        if summary["errors"]:
            raise UserError(f"a request failed: {next(iter(summary['errors']))}")
        summaries.append(summary)
    has_random_weights = model_entry["random_weights"]
    retrieval = None
    if passkey_samples and not has_random_weights:
        retrieval = await measure_retrieval(client, passkey_samples, on_stage)
    return {"random_weights": has_random_weights, "memory": points, "load": summaries, "retrieval": retrieval}


async def _measure_cache_bytes(client: Client, prompt: Prompt, max_tokens: int) -> dict[str, int]:
    """Read the gauges while the server holds one sequence, as close to the length of `prompt` as possible.

    Decoding continues during the scrape, so an attempt can find a longer sequence, or none. The result's "tokens" is
    the length that was measured.
    """
    snapshots: dict[int, MetricsSnapshot] = {}  # by the number of cached tokens
    length = len(prompt)
    for attempt in range(MAX_ATTEMPTS):
        prompt_length = length
        if length + 1 in snapshots and attempt % 2:  # where steps overlap, the next one has started by the scrape
            prompt_length = max(1, length - 1)
        snapshot = await _scrape_after_first_token(client, prompt[:prompt_length], max_tokens)
        if num_tokens := snapshot.sum_samples("cache_tokens"):
            snapshots[num_tokens] = snapshot
        if length in snapshots or (snapshots and attempt >= MAX_EXACT_LENGTH_ATTEMPTS):
            break
    else:
        raise UserError(f"responses of {max_tokens} tokens end before the gauges can be read; lower --tokens")
    closest_length = min(snapshots, key=lambda num_tokens: abs(num_tokens - length))
    snapshot = snapshots[closest_length]
    return {
        "tokens": closest_length,
        "measured_bytes": snapshot.sum_samples("cache_bytes", state="active"),
        "formula_bytes": snapshot.sum_samples("cache_formula_bytes"),
        "padding_bytes": snapshot.sum_samples("cache_padding_bytes"),
        "budget_bytes": snapshot.sum_samples("cache_budget_bytes"),
    }


async def _scrape_after_first_token(client: Client, prompt: Prompt, max_tokens: int) -> MetricsSnapshot:
    while (await scrape_metrics(client)).sum_samples("num_requests_running"):
        pass  # the previous request's disconnect has not reached the engine yet
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    async with client.request("/generate", body) as response:
        events = iter_events(response)
        await anext(events, None)
        return await scrape_metrics(client)
