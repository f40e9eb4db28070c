"""Starts stateserve and the baselines behind one interface."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import psutil

from benchmarks.cpu.baselines import LLAMA_CPP, LLAMA_CPP_FLASH, OPENVINO, OPENVINO_PROMPT_LOOKUP, SAMPLING_FIELDS
from benchmarks.cpu.checkpoints import RANDOM_MODELS, prepare_checkpoint
from benchmarks.cpu.roofline import Roofline
from benchmarks.cpu.workloads import BenchmarkCase
from llama.options import ModelOptions, WeightsName
from server.tools.compare.server_process import run_server
from server.tools.loadtest.client import Client, RequestRecord
from server.tools.loadtest.metrics_scraper import scrape_metrics

REPOSITORY_ROOT = Path(__file__).parents[2]
BASELINE_PACKAGES = ["llama-cpp-python", "gguf", "openvino-genai", "optimum-intel", "psutil"]
STATESERVE = "stateserve"
STATESERVE_NO_DRAFTS = "stateserve, no drafts"
ROOFLINE = "roofline"
IDLE_POLL_SECONDS = 0.05
QUANTIZED_WEIGHTS: dict[str, WeightsName] = {"8-bit": "int8", "4-bit": "int4"}


class Runner(Protocol):
    def prepare(self, prefix: list[int], num_clients: int, max_length: int) -> None:
        """Set up a workload, untimed. All clients share `prefix`, and each adds at most `max_length` tokens."""

    def run(self, prompts: list[list[int]], output_length: int, arrival_times: list[float]) -> list[float]:
        """Complete each of `prompts`, and return the end times. All times are seconds from the start of the call."""


class StateserveRunner:
    def __init__(self, url: str, api_key: str) -> None:
        self._client = Client(url, api_key)
        self.weights_bytes = asyncio.run(scrape_metrics(self._client)).sum_samples("weights_bytes")

    def prepare(self, prefix: list[int], num_clients: int, max_length: int) -> None:
        self._prefix = prefix

    def run(self, prompts: list[list[int]], output_length: int, arrival_times: list[float]) -> list[float]:
        async def send_requests() -> list[float]:
            start_time = time.perf_counter()
            requests = [
                self._send_request(prompt, output_length, start_time + arrival_time)
                for prompt, arrival_time in zip(prompts, arrival_times, strict=True)
            ]
            return [end_time - start_time for end_time in await asyncio.gather(*requests)]

        end_times = asyncio.run(send_requests())
        _wait_for_stable_memory()
        return end_times

    async def _send_request(self, prompt: list[int], output_length: int, arrival_time: float) -> float:
        record = RequestRecord(arrival_time=arrival_time)
        await asyncio.sleep(arrival_time - time.perf_counter())
        body = {"prompt": self._prefix + prompt, "max_tokens": output_length} | SAMPLING_FIELDS
        await self._client.stream_completion(body, record)
        if record.num_output_tokens != output_length:
            raise RuntimeError(record.error or f"stateserve did not generate {output_length} tokens")
        return record.end_time


def _wait_for_stable_memory() -> None:
    """An idle server prefaults cache pages, which must not slow down the next runner."""
    processes = psutil.Process().children(recursive=True)
    previous_mebibytes = None
    while (mebibytes := sum(process.memory_info().rss for process in processes) >> 20) != previous_mebibytes:
        previous_mebibytes = mebibytes
        time.sleep(IDLE_POLL_SECONDS)


class BaselineRunner:
    """Forwards each call to a `benchmarks.cpu.baselines` process."""

    def __init__(self, process: subprocess.Popen[str], log_path: Path) -> None:
        self._process = process
        self._log_path = log_path
        self._read_result()  # the first line says that the model is loaded

    def prepare(self, prefix: list[int], num_clients: int, max_length: int) -> None:
        self._call_method("prepare", prefix, num_clients, max_length)

    def run(self, prompts: list[list[int]], output_length: int, arrival_times: list[float]) -> list[float]:
        return list(self._call_method("run", prompts, output_length, arrival_times))

    def _call_method(self, name: str, *arguments: Any) -> Any:
        print(json.dumps([name, *arguments]), file=self._process.stdin, flush=True)
        return self._read_result()

    def _read_result(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"a baseline failed; see {self._log_path}")
        return json.loads(line)


def install_baselines(directory: Path) -> None:
    """Create the baselines' virtual environment, once. Compiling llama.cpp for this CPU takes some minutes."""
    venv = directory / "venv"
    marker_file = venv / "ready"
    if marker_file.exists():
        return
    pip = venv / "bin" / "pip"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([pip, "install", "torch==2.13.0", *BASELINE_PACKAGES], check=True)
    subprocess.run([pip, "uninstall", "-y", "torchvision"], check=True)  # unused, and tied to CUDA builds
    subprocess.run([venv / "bin" / "opt_in_out", "--opt_out"], check=True)  # disables OpenVINO's telemetry
    marker_file.touch()


def build_model_options(case: BenchmarkCase, directory: Path) -> ModelOptions:
    return ModelOptions(
        model=str(prepare_checkpoint(case.model, case.weight_precision == "float32", directory)),
        device="cpu",
        weights=QUANTIZED_WEIGHTS.get(case.weight_precision, "auto"),
        kv_dtype="int8" if case.kv_precision == "8-bit" else "auto",
        drafts=case.model not in RANDOM_MODELS,  # random weights can repeat one token, which drafts always predict
    )


@contextmanager
def start_runners(case: BenchmarkCase, options: ModelOptions, directory: Path) -> Iterator[dict[str, Runner]]:
    """Yield the runners that support `case`, by name."""
    baseline_names = [LLAMA_CPP]
    if "mamba" not in case.model:
        baseline_names.append(LLAMA_CPP_FLASH)
    if case.includes_openvino and case.model not in RANDOM_MODELS:
        baseline_names += [OPENVINO, OPENVINO_PROMPT_LOOKUP]
    with ExitStack() as stack:
        stateserve = StateserveRunner(*stack.enter_context(run_server(options, tokenizer=None)))
        runners: dict[str, Runner] = {STATESERVE: stateserve}
        if options.drafts:
            url, api_key = stack.enter_context(run_server(replace(options, drafts=False), tokenizer=None))
            runners[STATESERVE_NO_DRAFTS] = StateserveRunner(url, api_key)
        for name in baseline_names:
            runners[name] = stack.enter_context(_start_baseline(name, case, options.model, directory))
        runners[ROOFLINE] = Roofline(options, stateserve.weights_bytes)
        yield runners


@contextmanager
def _start_baseline(name: str, case: BenchmarkCase, checkpoint: str, directory: Path) -> Iterator[BaselineRunner]:
    converted_path = directory / f"{case.model_name}-{case.weight_precision}-converted"
    log_path = directory / "baselines.log"
    command = [str(directory / "venv" / "bin" / "python"), "-m", "benchmarks.cpu.baselines"]
    command += [name, checkpoint, str(converted_path), case.weight_precision, case.kv_precision]
    with (
        log_path.open("a") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, cwd=REPOSITORY_ROOT
        ) as process,
    ):
        yield BaselineRunner(process, log_path)
