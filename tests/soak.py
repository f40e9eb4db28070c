"""A bounded soak on loopback: mixed requests on a budget that forces preemption, some disconnected and some invalid.

python -m tests.soak [--requests 10000] [--clients 200] [--kills 0]

With --kills, the disk cache is on, and the server is killed under load that many times before the last run.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from tests.server.models import save_sentencepiece
from tests.utils.server import Scrape, serve

MODELS = ("gqa", "hybrid")
BUDGET = "256KiB"  # a few requests' worth
DISK_BUDGET_BYTES = 8 << 20
NUM_DISTINCT_REQUESTS = 300  # each of them first runs on its own, for the expected output
MAX_GROWTH_MIB = 16  # that resident memory may still gain from the third quarter of the run to the last

WORDS = ["the", "giraffe", "in", "a", "tree", "🦒", "ate", "leaves", "and", "slept"]
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 4}
VARIANTS = [
    {},
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": ["e", "zz"]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
INVALID_FIELDS = [{"top_k": 0.5}, {"stop_token_ids": [-1]}, {"max_tokens": 10**6}, {"typo": 1}, {"stop": "\ud83e"}]


def make_request(seed):
    rng = random.Random(seed)
    shared = random.Random(seed % 5).choices(WORDS, k=10 * (seed % 5))
    text = " ".join(shared + rng.choices(WORDS, k=rng.randint(1, 20)))
    path, fields = rng.choice(
        [
            ("/generate", {"prompt": text, "logprobs": 1}),
            ("/v1/completions", {"prompt": text, "n": 2}),
            ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 0}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
        ]
    )
    length = {"max_tokens": 500, "ignore_eos": True} if seed % 8 == 0 else {"max_tokens": rng.randint(1, 64)}
    return path, {"seed": seed} | length | fields | rng.choice(VARIANTS)


async def fetch_choices(client, path, body):
    """Return each choice's text, log-probabilities and finish reason, whether streamed or not."""
    response = (await client.post(path, json=body)).raise_for_status()
    events = [response.text]
    if body.get("stream"):
        *events, done, _ = (event.removeprefix("data: ") for event in response.text.split("\n\n"))
        assert done == "[DONE]"
    choices = {}
    for event in map(json.loads, events):
        assert "error" not in event, event
        for choice in event.get("choices", [event]):
            text, scores, _ = choices.get(choice.get("index"), ("", [], None))
            text += choice["text"] if "text" in choice else choice.get("delta", choice.get("message"))["content"]
            logprobs = choice["logprobs"] or []
            scores += logprobs["token_logprobs"] if isinstance(logprobs, dict) else logprobs
            choices[choice.get("index")] = (text, scores, choice.get("finish_reason"))
    return choices


async def send_and_disconnect(url, path, body, delay):
    content = json.dumps(body).encode()
    _, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
    )
    await asyncio.sleep(delay)
    writer.close()


async def run_load(server, expected_choices, num_requests, num_clients, num_requests_before_kill=None):
    """`expected_choices` is filled if it is empty."""
    url = server.url
    counts = Counter()
    resident_mib = []
    last_latency = 0.05
    cases = [make_request(seed) for seed in range(min(NUM_DISTINCT_REQUESTS, num_requests // 4))]
    numbers = iter(range(num_requests))

    def connect():
        return httpx.AsyncClient(base_url=url, timeout=300, trust_env=False, verify=False)  # plain HTTP

    async def run_client():
        nonlocal last_latency
        async with connect() as client:
            for number in numbers:
                rng = random.Random(-number)
                index = rng.randrange(len(cases))
                selector = rng.random()
                path, body = cases[index]
                body = body | {"stream": rng.random() < 0.5}
                if selector < 0.1:
                    response = await client.post(path, content=json.dumps(body | rng.choice(INVALID_FIELDS)))
                    assert response.status_code == 400, response.text
                    counts["invalid"] += 1
                elif (
                    selector < 0.3
                ):  # at any point of a request's lifetime, which lasts about as long as the previous one's
                    await send_and_disconnect(client.base_url, path, body, rng.random() * last_latency)
                    counts["disconnected"] += 1
                else:
                    start = time.monotonic()
                    assert await fetch_choices(client, path, body) == expected_choices[index], body
                    last_latency = time.monotonic() - start
                    counts["completed"] += 1

    async with connect() as client:
        if not expected_choices:
            expected_choices += [await fetch_choices(client, *case) for case in cases]
        load = asyncio.gather(*(run_client() for _ in range(num_clients)))
        while not load.done():
            scrape = Scrape((await client.get("/metrics")).text)
            scrape.check_identities()
            resident_mib.append(sum(scrape["resident_memory_bytes", name] for name in ("front", "engine")) / 2**20)
            if num_requests_before_kill and counts.total() >= num_requests_before_kill:
                for process in (*psutil.Process(server.process.pid).children(), server.process):
                    process.kill()
                load.cancel()
                with contextlib.suppress(asyncio.CancelledError, httpx.TransportError, ConnectionError):
                    await load
                return counts, resident_mib
            await asyncio.sleep(0.05)
        await load
    return counts, resident_mib


def run_soak(directory, num_requests, num_clients, num_kills=0):
    flags = ["--cache-budget", BUDGET]
    if num_kills:
        flags += ["--disk-cache", directory / "cache", "--disk-cache-budget", DISK_BUDGET_BYTES]
    expected_choices = []
    for _ in range(num_kills):
        with serve(directory, *flags) as server:
            asyncio.run(run_load(server, expected_choices, num_requests, num_clients, num_requests // (2 * num_kills)))
            assert "Traceback" not in server.log and "disk cache failed" not in server.log, server.log
    with serve(directory, *flags) as server:
        counts, resident_mib = asyncio.run(run_load(server, expected_choices, num_requests, num_clients))
        last = server.wait_until_idle()
        assert "Traceback" not in server.log, server.log
    quarters = [
        resident_mib[len(resident_mib) * index // 4 : len(resident_mib) * (index + 1) // 4] for index in range(4)
    ]
    levels = [round(statistics.median(quarter), 1) for quarter in quarters]
    assert last["num_preemptions_total"] > 0
    assert levels[3] - levels[2] < MAX_GROWTH_MIB, levels
    totals = {"aborted": last["request_success_total", "abort"], "preemptions": last["num_preemptions_total"]}
    if num_kills:
        totals["disk_hit_tokens"] = last["cache_tier_hit_tokens_total", "disk"]
        assert totals["disk_hit_tokens"] > 0
        assert sum(file.stat().st_size for file in (directory / "cache").rglob("*")) <= DISK_BUDGET_BYTES
    return {**counts, **totals, "scrapes": len(resident_mib), "resident_mib_by_quarter": levels}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as directory:
            model_directory = save_sentencepiece(Path(directory), name)
            print(name, run_soak(model_directory, arguments.requests, arguments.clients, arguments.kills), flush=True)


if __name__ == "__main__":
    main()
