"""Measurements of a running server, all through HTTP. Every scrape checks the two accounting identities."""

import asyncio
import json
import multiprocessing
import random
import secrets
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from benchmarks.gpu_shapes import OUTPUT_TOKENS, PROMPT_TOKENS
from cache.common.math import ceil_div
from server.tools.loadtest.client import Client
from server.tools.loadtest.runner import ScenarioRun
from server.tools.loadtest.workload import Scenario, Workload
from tests.utils.server import Server, wait_until

MODEL_NAME = "random"
REQUESTS_PER_CLIENT = 4
MAX_CLIENTS_PER_PROCESS = 64  # with 256, the load test's own Python code is slower than the server
LONG_CONTEXT_TOKENS = 65_536
SEQUENCE_TOKENS = 8192
SEQUENCE_OUTPUT_TOKENS = 640  # so that the first sequence still decodes for a while after the last prefill
SEQUENCE_PROMPT_TOKENS = SEQUENCE_TOKENS - SEQUENCE_OUTPUT_TOKENS
DECODE_SECONDS = 1.5
OFFLOAD_POLL_SECONDS = 0.5


def _make_token_ids(num_tokens: int) -> list[int]:
    return random.choices(range(1000, 30000), k=num_tokens)


def _run_clients(url: str, num_clients: int) -> tuple[float, float, int]:
    """Return the start time, the end time, and the number of output tokens."""
    scenario = Scenario(
        clients=num_clients,
        conversations=REQUESTS_PER_CLIENT * num_clients,
        prompt_tokens=PROMPT_TOKENS,
        output_tokens=OUTPUT_TOKENS,
    )
    request_fields = {"model": MODEL_NAME, "ignore_eos": True}
    workload = Workload(prompt_format="ids", seed=secrets.randbits(31), request_fields=request_fields)
    run = ScenarioRun(Client(url), workload, scenario)
    asyncio.run(run.execute())
    for record in run.records:
        assert record.num_output_tokens == OUTPUT_TOKENS, record.error
    return run.start_time, max(record.end_time for record in run.records), len(run.records) * OUTPUT_TOKENS


def measure_output_rate(server: Server, num_clients: int) -> float:
    """Return the median output tokens/s of three runs. As in `stateserve loadtest`, the time includes prefill."""
    num_processes = ceil_div(num_clients, MAX_CLIENTS_PER_PROCESS)
    client_counts = [num_clients // num_processes] * num_processes
    rates = []
    with ProcessPoolExecutor(num_processes, multiprocessing.get_context("fork")) as pool:
        for _ in range(3):
            results = pool.map(_run_clients, [server.url] * num_processes, client_counts)
            start_times, end_times, token_counts = zip(*results, strict=True)
            rates.append(sum(token_counts) / (max(end_times) - min(start_times)))
    server.wait_until_idle()
    return statistics.median(rates)


def measure_long_context(server: Server, num_tokens: int = LONG_CONTEXT_TOKENS) -> dict[str, float]:
    """Return the active gauge while decoding a sequence whose last block ends at `num_tokens`, and its tokens/s."""
    num_output_tokens = 16
    prompt = _make_token_ids(num_tokens - num_output_tokens + 1)
    gauge_bytes = 0
    with ThreadPoolExecutor() as pool:
        response = pool.submit(server.generate, prompt, max_tokens=num_output_tokens, ignore_eos=True)
        while not response.done():
            scrape = server.scrape()
            if scrape["cache_tokens"] >= len(prompt):
                active_bytes = sum(scrape["cache_bytes", kind, "active"] for kind in scrape.state_kinds)
                gauge_bytes = max(gauge_bytes, int(active_bytes))
    timing = response.result()["timing"]
    server.wait_until_idle()
    return {
        "gauge_bytes": gauge_bytes,
        "prefill_rate": len(prompt) / timing["first_token_seconds"],
        "decode_rate": (num_output_tokens - 1) / (timing["total_seconds"] - timing["first_token_seconds"]),
    }


def measure_tier_latency(server: Server, tier: str, num_tokens: int) -> dict[str, float]:
    """Return the median seconds to the first token of a prompt: cold, and with its state in `tier`.

    The server's cache must hold only one such prompt, so that each evicts the previous one, and `tier` all three.
    """

    def measure_first_token(prompt: list[int]) -> float:
        return server.generate(prompt, max_tokens=1)["timing"]["first_token_seconds"]

    def has_offloading_ended() -> bool:
        used_bytes = server.scrape()["cache_tier_bytes", tier]
        time.sleep(OFFLOAD_POLL_SECONDS)
        return server.scrape()["cache_tier_bytes", tier] == used_bytes

    prompts = [_make_token_ids(num_tokens) for _ in range(3)]
    cold_seconds = []
    for prompt in prompts:
        cold_seconds.append(measure_first_token(prompt))
        wait_until(has_offloading_ended)
    restored_seconds = list(map(measure_first_token, prompts))
    num_hit_tokens = server.wait_until_idle()["cache_tier_hit_tokens_total", tier]
    return {
        "cold_seconds": statistics.median(cold_seconds),
        "restored_seconds": statistics.median(restored_seconds),
        "restored_share": num_hit_tokens / (len(prompts) * num_tokens),
    }


def measure_full_cache_rate(server: Server, num_sequences: int, num_unique_tokens: int) -> float:
    """Return the output tokens/s while `num_sequences` long sequences all decode.

    Their prompts share a prefix, and differ in the last `num_unique_tokens` tokens.
    """
    prefix = _make_token_ids(SEQUENCE_PROMPT_TOKENS - num_unique_tokens)
    server.generate([*prefix, 1], max_tokens=1)
    idle_scrape = server.wait_until_idle()
    with ExitStack() as connections:
        for _ in range(num_sequences):  # no response is read: closing the connections aborts the requests
            prompt = prefix + _make_token_ids(num_unique_tokens)
            body = {"prompt": prompt, "max_tokens": SEQUENCE_OUTPUT_TOKENS, "ignore_eos": True}
            connection = connections.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))
            connection.request("POST", "/generate", json.dumps(body), {"Content-Type": "application/json"})
        first_token_metric = "time_to_first_token_seconds_count"
        wait_until(lambda: server.scrape()[first_token_metric] == idle_scrape[first_token_metric] + num_sequences)
        first_scrape = server.scrape()
        start_time = time.perf_counter()
        time.sleep(DECODE_SECONDS)
        last_scrape = server.scrape()
        elapsed_seconds = time.perf_counter() - start_time
    for scrape in (first_scrape, last_scrape):
        assert scrape["num_requests_running"] == num_sequences, "the sequences did not all run at once"
    assert last_scrape["num_preemptions_total"] == idle_scrape["num_preemptions_total"]
    server.wait_until_idle()
    return (last_scrape["generation_tokens_total"] - first_scrape["generation_tokens_total"]) / elapsed_seconds
