"""`python -m benchmarks.gpu [--out DIR] [PART...]` runs the GPU's tests and benchmarks. It needs a free 80 GB GPU.

tests       the back-end, engine and server tests, on the GPU
speed       output tokens/s through HTTP, with transformers as the baseline
strategies  at Llama-3.1-8B's shape: the active gauge at 65,536 tokens, and a cache full of 8,192-token sequences
bandwidth   one client's share of the memory bandwidth's limit, at the shapes of Qwen3.5-27B and Qwen3-30B-A3B
host-cache  at Llama-3.1-8B's shape: the first token of a 32,000-token prompt, cold and from host memory
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch
import triton
import triton.testing

from benchmarks import gpu_loads
from benchmarks.gpu_shapes import write_config
from cache.common.errors import UserError
from llama.backends.cuda.device import CudaDevice
from llama.cache_config import build_cache_config
from llama.device import choose_device
from llama.models import count_active_parameters, read_config
from llama.options import ModelOptions
from llama.system_resources import count_usable_cores
from server.engine.scheduler import MAX_SCORED_TOKENS
from tests.utils.server import Server, serve

ROOT = Path(__file__).parents[1]
PARTS = ("tests", "speed", "strategies", "bandwidth", "host-cache")
TEST_PATHS = [
    "tests/cuda",
    "tests/llama/test_hf_parity.py",
    "tests/llama/test_model_families.py",
    "tests/llama/test_strategies.py",
    "tests/engine",
    "tests/server",
]
LLAMA_1B = "Llama-3.2-1B"
LLAMA_8B = "Llama-3.1-8B"
MAMBA = "Mamba-1.4b"


class BenchmarkCase(NamedTuple):
    """The field names are keys in gpu.json."""

    shape: str
    weights: str
    clients: int
    goal: int  # in output tokens/s, on an H100


SPEED_CASES = [
    BenchmarkCase(shape=LLAMA_1B, weights="auto", clients=1, goal=1050),
    BenchmarkCase(shape=LLAMA_8B, weights="auto", clients=1, goal=195),
    BenchmarkCase(shape=MAMBA, weights="auto", clients=1, goal=800),
    BenchmarkCase(shape=LLAMA_8B, weights="auto", clients=256, goal=14_500),
    BenchmarkCase(shape=LLAMA_1B, weights="int8", clients=1, goal=1400),
    BenchmarkCase(shape=LLAMA_8B, weights="int8", clients=1, goal=320),
]
#: By strategy, at 65,536 tokens: half of the formulas' values for 131,072 tokens, and the SSM's constant size.
EXPECTED_GAUGE_MB: dict[str, float | None] = {"mha": 34_359.7, "gqa": 8_589.9, "window": None, "ssm": 4.2}
#: By shape, the share of the bandwidth's limit that one client must reach.
BANDWIDTH_GOALS = {"Qwen3.5-27B": 0.7, "Qwen3-30B-A3B": 0.5}
HOST_CACHE_TOKENS = 32_000
HOST_CACHE_SPEEDUP_GOAL = 10
MIN_RESTORED_SHARE = 0.99  # of the prompts' tokens; with less, the GPU's own cache would have served them


def serve_random_weights(directory: Path, *arguments: str) -> AbstractContextManager[Server]:
    environment = {"STATESERVE_DEVICE": "auto", "STATESERVE_CACHE_BUDGET": ""}
    return serve(
        directory, "--random-weights", "--served-model-name", gpu_loads.MODEL_NAME, *arguments, env=environment
    )


def run_tests(scratch_directory: Path) -> dict[str, Any]:
    """Run `TEST_PATHS`, with their slow tests. A run in which every test is skipped does not pass."""
    report = scratch_directory / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not hub", "-n", str(count_usable_cores())]
    command += [f"--junitxml={report}", "-o", "junit_family=legacy", *TEST_PATHS]
    environment = os.environ | {"STATESERVE_DEVICE": "cuda", "OMP_NUM_THREADS": "1"}
    exit_code = subprocess.call(command, cwd=ROOT, env=environment)
    suite = next(ElementTree.parse(report).iter("testsuite"))
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    return counts | {
        "passed": exit_code == 0 and counts["tests"] > counts["skipped"],
        "divergence": [element.attrib["value"] for element in suite.iter("property")],
    }


class BaselineRunner:
    """Runs transformers in one process for each shape. The processes start compiling at once."""

    def __init__(self, scratch_directory: Path, stack: ExitStack) -> None:
        self._client_counts = defaultdict(list)
        for case in SPEED_CASES:
            if case.weights == "auto":
                self._client_counts[case.shape].append(case.clients)
        self._processes = {}
        for shape, client_counts in self._client_counts.items():
            directory = write_config(shape, scratch_directory)
            command = [sys.executable, "-m", "benchmarks.gpu_transformers", str(directory), *map(str, client_counts)]
            process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.callback(process.kill)
            self._processes[shape] = process

    def measure_rates(self) -> dict[tuple[str, int], float]:
        """Return output tokens/s by shape and number of clients."""
        for shape, process in self._processes.items():
            if not process.stdout or process.stdout.readline() != "warm\n":
                raise SystemExit(f"transformers failed for the shape {shape}")
        return {
            (shape, num_clients): rate
            for shape, process in self._processes.items()
            for num_clients, rate in zip(
                self._client_counts[shape], json.loads(process.communicate("\n")[0]), strict=True
            )
        }


def run_speed_cases(scratch_directory: Path, baseline_rates: dict[tuple[str, int], float]) -> list[dict[str, Any]]:
    """The servers start in parallel, and only one has requests at a time."""
    results = []
    # The servers share the GPU, so each gets only the budget for its largest case.
    max_clients = {
        (case.shape, case.weights): case.clients for case in sorted(SPEED_CASES, key=lambda case: case.clients)
    }
    with ExitStack() as stack, ThreadPoolExecutor(len(max_clients)) as pool:
        contexts = []
        for (shape, weights), num_clients in max_clients.items():
            flags = ("--weights", weights, "--cache-budget", f"{512 + 36 * num_clients}MiB")
            contexts.append(serve_random_weights(write_config(shape, scratch_directory), *flags))
        servers = dict(zip(max_clients, pool.map(stack.enter_context, contexts), strict=True))
        for case in SPEED_CASES:
            rate = gpu_loads.measure_output_rate(servers[case.shape, case.weights], case.clients)
            baseline_rate = baseline_rates[case.shape, case.clients] if case.weights == "auto" else None
            result = case._asdict() | {"rate": rate, "of_goal": rate / case.goal, "transformers": baseline_rate}
            results.append(print_result(result))
    return results


def run_strategy(scratch_directory: Path, strategy: str) -> dict[str, Any]:
    """Measure a server with the default budget, which fills the GPU."""
    directory = write_config(LLAMA_8B, scratch_directory)
    start_time = time.perf_counter()
    options = ModelOptions(cache=strategy, random_weights=True, state_dtype="bfloat16")
    layout = build_cache_config(read_config(directory), options).layout
    with serve_random_weights(directory, "--cache", strategy, "--state-dtype", "bfloat16") as server:
        result: dict[str, Any] = {"cache": strategy, "start_seconds": time.perf_counter() - start_time}
        idle_scrape = server.scrape()
        result |= {name: int(idle_scrape[name]) for name in ("cache_budget_bytes", "workspace_bytes")}
        result |= gpu_loads.measure_long_context(server)
        capacity = layout.compute_max_sequences(result["cache_budget_bytes"], gpu_loads.SEQUENCE_TOKENS)
        # A window needs more blocks during prefill than afterwards, so the space of a few sequences stays free.
        headroom = 8 if strategy == "window" else 0
        num_running = min(capacity - headroom, CudaDevice.limits.max_num_logit_rows - MAX_SCORED_TOKENS)
        num_unique_tokens = {"window": 1056, "ssm": 16}.get(strategy, gpu_loads.SEQUENCE_PROMPT_TOKENS)
        rate = gpu_loads.measure_full_cache_rate(server, num_running, num_unique_tokens)
        result |= {"held": capacity, "running": num_running, "rate": rate}
        # Nothing is allocated after the start, so no request can run out of memory.
        reserved_key = ("device_memory_bytes", "reserved")
        is_memory_constant = server.scrape()[reserved_key] == idle_scrape[reserved_key]
        is_gauge_expected = EXPECTED_GAUGE_MB[strategy] in (None, round(result["gauge_bytes"] / 1e6, 1))
        return print_result(result | {"passed": is_gauge_expected and is_memory_constant})


def measure_memory_bandwidth() -> float:
    """Return the bytes that a large copy on the GPU reads and writes in a second."""
    source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    milliseconds = triton.testing.do_bench(lambda: destination.copy_(source), return_mode="median")
    return 2 * source.nbytes / (milliseconds / 1000)


def run_bandwidth_case(scratch_directory: Path, shape: str, bytes_per_second: float) -> dict[str, Any]:
    """The limit is the rate at which the GPU can read the weights that one token uses."""
    directory = write_config(shape, scratch_directory)
    config = read_config(directory)
    num_embedding_parameters = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    token_bytes = (count_active_parameters(config) - num_embedding_parameters) * getattr(torch, config.dtype).itemsize
    with serve_random_weights(directory, "--cache-budget", "2GiB") as server:
        rate = gpu_loads.measure_output_rate(server, 1)
    limit = bytes_per_second / token_bytes
    result = {"shape": shape, "token_bytes": token_bytes, "rate": rate, "limit": limit, "of_limit": rate / limit}
    return print_result(result | {"passed": rate / limit >= BANDWIDTH_GOALS[shape]})


def run_host_cache(scratch_directory: Path) -> dict[str, Any]:
    directory = write_config(LLAMA_8B, scratch_directory)
    layout = build_cache_config(read_config(directory), ModelOptions(random_weights=True)).layout
    prompt_bytes = layout.count_peak_pages(HOST_CACHE_TOKENS + 1) * layout.page_bytes
    flags = ("--cache-budget", str(prompt_bytes), "--host-cache-budget", str(4 * prompt_bytes))
    with serve_random_weights(directory, *flags) as server:
        result = gpu_loads.measure_tier_latency(server, "host", HOST_CACHE_TOKENS)
    speedup = result["cold_seconds"] / result["restored_seconds"]
    has_passed = speedup >= HOST_CACHE_SPEEDUP_GOAL and result["restored_share"] >= MIN_RESTORED_SHARE
    return print_result(result | {"speedup": speedup, "passed": has_passed})


def print_result(result: dict[str, Any]) -> dict[str, Any]:
    """Print `result` on one line, and return it."""
    fields = (
        f"{name} {value:,.2f}" if isinstance(value, float) else f"{name} {value}" for name, value in result.items()
    )
    print(" | ".join(fields), flush=True)
    return result


def main() -> None:
    start_time = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help="by default, all parts")
    parser.add_argument("--out", type=Path, help="the directory for gpu.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    try:
        choose_device("cuda")
    except UserError as error:
        parser.error(str(error))
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    results: dict[str, Any] = {"machine": print_result(machine)}
    with ExitStack() as stack:
        scratch_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        baseline = BaselineRunner(scratch_directory, stack) if "speed" in arguments.parts else None
        if "tests" in arguments.parts:
            results["tests"] = print_result(run_tests(scratch_directory))
        if baseline:
            results["speed"] = run_speed_cases(scratch_directory, baseline.measure_rates())
        if "strategies" in arguments.parts:
            results["strategies"] = [run_strategy(scratch_directory, strategy) for strategy in EXPECTED_GAUGE_MB]
        if "host-cache" in arguments.parts:
            results["host_cache"] = run_host_cache(scratch_directory)
        if "bandwidth" in arguments.parts:
            bandwidth = measure_memory_bandwidth()
            results["bandwidth"] = [
                run_bandwidth_case(scratch_directory, shape, bandwidth) for shape in BANDWIDTH_GOALS
            ]
    checks = [results[part] for part in ("tests", "host_cache") if part in results]
    checks += [*results.get("strategies", []), *results.get("bandwidth", [])]
    has_passed = all(check["passed"] for check in checks)
    results |= print_result({"passed": has_passed, "seconds": time.perf_counter() - start_time})
    if arguments.out:
        (arguments.out / "gpu.json").write_text(json.dumps(results, indent=1))
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
