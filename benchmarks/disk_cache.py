"""Times the disk cache through HTTP: a restored prompt, the cost of writing, and a start with many blocks.

python -m benchmarks.disk_cache DIRECTORY [--model MODEL]
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cache.tiers.disk_store import DiskStore
from llama.options import DEFAULT_MODEL
from tests.utils.server import Server, serve, wait_until

NUM_ROUNDS = 3
NUM_PROMPT_TOKENS = 4096
NUM_STORED_BLOCKS = 100_000
NUM_CLIENTS = 8
FLAGS = ("--cache-budget", "1GiB")


def make_prompt(num_tokens: int) -> list[int]:
    return random.choices(range(100, 30_000), k=num_tokens)


def drop_page_cache(directory: Path) -> None:
    os.sync()
    for path in directory.glob("*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_first_token(server: Server, prompt: list[int]) -> tuple[float, int]:
    """Return the seconds, and the cached tokens."""
    start = time.perf_counter()
    response = server.generate(prompt, max_tokens=1)
    return time.perf_counter() - start, response["usage"]["cached_tokens"]


def measure_restore(model: str, directory: Path) -> None:
    """Each start restores the prompt that the previous one computed, and is then killed."""
    cold_seconds = []
    restored_seconds = []
    prompt = None
    for round_index in range(NUM_ROUNDS + 1):
        with serve(model, *FLAGS, "--disk-cache", directory) as server:
            drop_page_cache(directory)
            time.sleep(1)
            if prompt:
                seconds, num_cached = time_first_token(server, prompt)
                assert num_cached >= NUM_PROMPT_TOKENS - 16
                restored_seconds.append(seconds)
            if round_index < NUM_ROUNDS:
                prompt = make_prompt(NUM_PROMPT_TOKENS)
                cold_seconds.append(time_first_token(server, prompt)[0])
                time.sleep(1)
    cold = statistics.median(cold_seconds)
    restored = statistics.median(restored_seconds)
    print(f"First token: cold {cold:.2f} s, restored {restored:.3f} s, {cold / restored:.0f}× sooner")


def time_missing_requests(server: Server) -> float:
    def send_request(_: int) -> None:
        server.generate(make_prompt(256), max_tokens=16, ignore_eos=True)

    start = time.perf_counter()
    with ThreadPoolExecutor(NUM_CLIENTS // 2) as clients:
        list(clients.map(send_request, range(NUM_CLIENTS)))
    return time.perf_counter() - start


def measure_write_cost(model: str, directory: Path) -> None:
    with serve(model, *FLAGS) as plain, serve(model, *FLAGS, "--disk-cache", directory) as tiered:
        ratios = []
        for round_index in range(3 * NUM_ROUNDS):
            seconds = {}
            for server in (plain, tiered) if round_index % 2 else (tiered, plain):
                time.sleep(0.3)
                seconds[server] = time_missing_requests(server)
            ratios.append(seconds[plain] / seconds[tiered])
    print(f"Throughput with every request missing: {statistics.median(ratios):.3f} of that without the tier")


def measure_start(model: str, directory: Path) -> None:
    """The blocks are empty files, since a start and a scrape read none."""
    store = DiskStore(directory, None)
    for index in range(NUM_STORED_BLOCKS + 1):
        if index in (0, NUM_STORED_BLOCKS):
            start = time.perf_counter()
            with serve(model, *FLAGS, "--disk-cache", directory) as server:
                ready_time = time.perf_counter()
                server.client.get("/metrics")
                scrape_seconds = time.perf_counter() - ready_time
                if index:
                    wait_until(lambda: server.scrape()["cache_tier_bytes", "disk"])
            print(f"{index:,} blocks: start {ready_time - start:.1f} s, scrape {1000 * scrape_seconds:.0f} ms")
        path = Path(store.get_path(b"", str(index).encode()))
        path.parent.mkdir(exist_ok=True)
        path.touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="a directory on the disk to measure")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    for measure in (measure_restore, measure_write_cost, measure_start):
        with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            measure(arguments.model, Path(directory))


if __name__ == "__main__":
    main()
