"""Measures what each chat route, and the request log, cost over a plain streamed completion of the same tokens.

python -m benchmarks.routes
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from contextlib import redirect_stderr
from typing import Any

import aiohttp
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llama.options import DEFAULT_MODEL, ModelOptions
from server.api.request_log import RequestLogMiddleware
from server.log_config import configure_logging
from server.tools.compare.server_process import run_server

BASELINE_PATH = "/v1/completions"
NUM_OUTPUT_TOKENS = 96
NUM_LOGGED_REQUESTS = 2000
MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse."}]
SAMPLING = {"max_tokens": NUM_OUTPUT_TOKENS, "temperature": 0.8, "ignore_eos": True, "stream": True}


async def time_round(session: aiohttp.ClientSession, path: str, body: dict[str, Any], num_clients: int) -> float:
    """Return the seconds until `num_clients` concurrent streams have ended."""

    async def read_stream(seed: int) -> None:
        async with session.post(path, json=body | SAMPLING | {"seed": seed}) as response:
            await response.read()

    start_time = time.perf_counter()
    await asyncio.gather(*map(read_stream, range(num_clients)))
    return time.perf_counter() - start_time


async def time_middleware() -> float:
    """Return the seconds that the request log adds to a stream with one event for each token, logged to a file."""

    async def stream_response(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": []})
        for _ in range(NUM_OUTPUT_TOKENS):
            await send({"type": "http.response.body", "body": b"", "more_body": True})

    async def discard_message(message: Message) -> None:
        pass

    async def time_app(app: ASGIApp) -> float:
        start_time = time.perf_counter()
        for _ in range(NUM_LOGGED_REQUESTS):
            await app({"method": "POST", "path": BASELINE_PATH, "headers": []}, asyncio.Queue().get, discard_message)
        return (time.perf_counter() - start_time) / NUM_LOGGED_REQUESTS

    configure_logging(log_format="json")
    with tempfile.TemporaryFile("w") as log_file, redirect_stderr(log_file):
        return await time_app(RequestLogMiddleware(stream_response, [BASELINE_PATH])) - await time_app(stream_response)


async def print_costs(url: str, api_key: str, rounds_by_clients: dict[int, int]) -> None:
    logging_seconds = await time_middleware()
    print(f"the request log: {logging_seconds * 1e6:.0f} µs for each request")
    async with aiohttp.ClientSession(url, headers={"x-api-key": api_key}, raise_for_status=True) as session:
        async with session.post("/tokenize", json={"messages": MESSAGES}) as response:
            token_ids = (await response.json())["tokens"]
        bodies = {
            BASELINE_PATH: {"prompt": token_ids},
            "/v1/chat/completions": {"messages": MESSAGES},
            "/v1/responses": {"input": MESSAGES},
            "/v1/messages": {"messages": MESSAGES},
        }
        paths = list(bodies)
        for num_clients, num_rounds in rounds_by_clients.items():
            await time_round(session, BASELINE_PATH, bodies[BASELINE_PATH], num_clients)  # warm-up
            seconds: dict[str, list[float]] = {path: [] for path in paths}
            for _ in range(num_rounds):
                paths.append(paths.pop(0))  # so that no route always runs first
                for path in paths:
                    seconds[path].append(await time_round(session, path, bodies[path], num_clients))
            baseline_seconds = statistics.median(seconds.pop(BASELINE_PATH))
            costs = {path: statistics.median(each) / baseline_seconds - 1 for path, each in sorted(seconds.items())}
            costs["logging"] = num_clients * logging_seconds / baseline_seconds
            summary = ", ".join(f"{name} {cost:+.2%}" for name, cost in costs.items())
            print(f"{num_clients} clients, baseline {baseline_seconds * 1000:.0f} ms: {summary}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=9, help="for 16 clients; 1 client runs three times as many")
    arguments = parser.parse_args()
    with run_server(ModelOptions(model=arguments.model, drafts=False), None) as (url, api_key):
        asyncio.run(print_costs(url, api_key, {1: 3 * arguments.rounds, 16: arguments.rounds}))


if __name__ == "__main__":
    main()
