"""Compares the predictions of `stateserve simulate` with a live CPU server, for a KV model and a hybrid.

    python -m benchmarks.simulation toolagent_trace.jsonl

It runs the commands as a user does: `profile`, then `simulate`, then `loadtest` several times on one server.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from cache.common.units import parse_size
from llama.options import DEFAULT_MODEL, ModelOptions
from server.tools.compare.server_process import run_server
from server.tools.reporting.tables import MISSING, format_number, print_table

CACHE_BUDGET = "1GiB"
#: Ten Mamba-2 layers and two attention layers, with about 130 million parameters.
HYBRID_CONFIG = {
    "model_type": "granitemoehybrid",
    "vocab_size": 32768,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "num_hidden_layers": 12,
    "layer_types": ["mamba", "mamba", "mamba", "attention", "mamba", "mamba"] * 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 24,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "max_position_embeddings": 32768,
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def run_command(*arguments: object, api_key: str = "") -> str:
    """Return the standard output of a `stateserve` command."""
    command = [sys.executable, "-m", "server.cli", *map(str, arguments)]
    environment = os.environ | {"LOADTEST_API_KEY": api_key}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment).stdout


def compare_model(
    options: ModelOptions, trace_flags: list[object], load: float, num_runs: int, seconds: int, profile_path: Path
) -> dict[str, tuple[float, list[float]]]:
    """Return each figure's predicted value, and its measured value in each run."""
    weights_flags = ["--random-weights"] if options.random_weights else []
    print(run_command("profile", options.model, "--seconds", seconds, "--out", profile_path, *weights_flags))

    def simulate_trace(time_scale: float) -> dict[str, Any]:
        flags = ["--latency-profile", profile_path, "--cache-budget", CACHE_BUDGET, "--time-scale", time_scale]
        return json.loads(run_command("simulate", options.model, *trace_flags, *flags, "--no-find-max-rate", "--json"))

    unscaled = simulate_trace(1)
    time_scale = unscaled["runs"][0]["busy_seconds"] / load / unscaled["trace"]["seconds"]
    predicted = extract_figures(simulate_trace(time_scale)["runs"][0])
    measured = []
    with run_server(options, tokenizer=None) as (url, api_key):
        for _ in range(num_runs):
            output = run_command("loadtest", url, *trace_flags, "--time-scale", time_scale, "--json", api_key=api_key)
            measured.append(extract_figures(json.loads(output)["results"][0]))
    return {name: (value, [figures[name] for figures in measured]) for name, value in predicted.items()}


def extract_figures(result: dict[str, Any]) -> dict[str, float]:
    figures = {"cached tokens": result["cached_tokens"]}
    for name, key in (("TTFT", "first_token"), ("TPOT", "between_tokens")):
        for percentile in ("p50", "p95"):
            figures[f"{name} {percentile}, ms"] = 1000 * result[key][percentile]
    return figures


def run_benchmark(
    trace_path: Annotated[Path, typer.Argument(help="One of Mooncake's traces.")],
    models: Annotated[str, typer.Option(help="kv is SmolLM2-135M, and hybrid has random weights.")] = "kv,hybrid",
    requests: int = 100,
    length_scale: float = 1 / 64,
    load: Annotated[float, typer.Option(help="The engine's busy time over the duration of the arrivals.")] = 0.7,
    runs: int = 3,
    profile_seconds: int = 25,
) -> None:
    trace_flags: list[object] = ["--trace", trace_path, "--requests", requests, "--length-scale", length_scale]
    rows = []
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "config.json").write_text(json.dumps(HYBRID_CONFIG))
        for name in models.split(","):
            options = ModelOptions(
                model={"kv": DEFAULT_MODEL, "hybrid": str(directory)}[name],
                random_weights=name == "hybrid",
                cache_budget=parse_size(CACHE_BUDGET),
                drafts=False,
            )
            figures = compare_model(options, trace_flags, load, runs, profile_seconds, directory / "profile.json")
            for figure, (predicted, measured) in figures.items():
                error = f"{predicted / median(measured) - 1:+.1%}" if median(measured) else MISSING
                measured_text = ", ".join(map(format_number, measured))
                rows.append([name, figure, format_number(predicted), measured_text, error])
    header = ["Model", "Figure", "Simulated", "Measured", "Error"]
    print_table("Simulation against a live server", header, rows, "The error is relative to the median of the runs.")


if __name__ == "__main__":
    typer.run(run_benchmark)
