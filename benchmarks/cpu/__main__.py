"""`python -m benchmarks.cpu DIRECTORY` prints a Markdown table for each benchmark case."""

import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from benchmarks.cpu.baselines import LLAMA_CPP, LLAMA_CPP_FLASH, OPENVINO_PROMPT_LOOKUP
from benchmarks.cpu.profiler import ROW_LABELS, Profiler
from benchmarks.cpu.runners import (
    ROOFLINE,
    STATESERVE,
    STATESERVE_NO_DRAFTS,
    Runner,
    build_model_options,
    install_baselines,
    start_runners,
)
from benchmarks.cpu.workloads import SUITES, BenchmarkCase, Workload, sample_text_tokens

COOLDOWN_SECONDS = 0.25  # a thread pool keeps spinning after its work


def _measure_throughputs(
    runners: dict[str, Runner], workload: Workload, checkpoint: Path, num_rounds: int, min_seconds: float
) -> dict[str, float]:
    """Return tokens/s by row label. The runners alternate within each round, so that noise affects them equally."""
    runners = dict(runners)
    if not workload.benefits_from_drafts:
        runners.pop(STATESERVE_NO_DRAFTS, None)
        runners.pop(OPENVINO_PROMPT_LOOKUP, None)
    num_clients = workload.num_clients
    prefix = sample_text_tokens(checkpoint, workload.prefix_length)
    for runner in runners.values():
        runner.prepare(prefix, num_clients, workload.prompt_length + workload.output_length)
        runner.run(
            [sample_text_tokens(checkpoint, 1)] * num_clients, output_length=2, arrival_times=[0.0] * num_clients
        )

    durations: dict[str, list[float]] = defaultdict(list)
    deadline = time.monotonic() + min_seconds
    while len(durations[STATESERVE]) < num_rounds * workload.round_multiplier or time.monotonic() < deadline:
        prompts = [sample_text_tokens(checkpoint, workload.prompt_length) for _ in range(num_clients)]
        arrival_times = workload.sample_arrival_times()
        for name, runner in runners.items():
            time.sleep(COOLDOWN_SECONDS)
            end_times = runner.run(prompts, workload.output_length, arrival_times)
            durations[name].append(workload.compute_duration(arrival_times, end_times))
        if LLAMA_CPP in runners and LLAMA_CPP_FLASH in runners:  # only the faster in the first round continues
            del runners[max(LLAMA_CPP, LLAMA_CPP_FLASH, key=lambda name: durations[name])]
    return {_get_row_label(name): workload.num_counted_tokens / statistics.median(durations[name]) for name in runners}


def _get_row_label(runner_name: str) -> str:
    return LLAMA_CPP if runner_name == LLAMA_CPP_FLASH else runner_name


def _format_throughput(throughput: float | None) -> str:
    if throughput is None:
        return ""
    return f"{throughput:,.1f}" if throughput < 100 else f"{throughput:,.0f}"


def _benchmark_case(case: BenchmarkCase, directory: Path, num_rounds: int) -> list[list[str]]:
    install_baselines(directory)
    options = build_model_options(case, directory)
    with start_runners(case, options, directory) as runners:
        columns = [
            _measure_throughputs(runners, workload, Path(options.model), num_rounds, case.min_workload_seconds)
            for workload in case.workloads.values()
        ]
    labels = dict.fromkeys(map(_get_row_label, runners))
    rows = [[label, *(_format_throughput(column.get(label)) for column in columns)] for label in labels]
    ratio_row = ["ratio"]
    for column in columns:
        best_baseline = max(column[label] for label in column.keys() - {STATESERVE, STATESERVE_NO_DRAFTS, ROOFLINE})
        ratio_row.append(f"**{column[STATESERVE] / best_baseline:.2f}**")
    return [*rows, ratio_row]


def _profile_case(case: BenchmarkCase, directory: Path, num_rounds: int) -> list[list[str]]:
    profiler = Profiler(build_model_options(case, directory))
    columns = [profiler.measure(each, num_rounds * each.round_multiplier) for each in case.workloads.values()]
    return [[label, *(f"{value:.0%}" for value in values)] for label, *values in zip(ROW_LABELS, *columns, strict=True)]


def main(
    directory: Annotated[Path, typer.Argument(help="Where the baselines and their converted models are stored.")],
    suite: Literal["headline", "wider", "int4", "families"] = "headline",
    rounds: Annotated[int, typer.Option(min=1, help="The minimum number of rounds for each workload.")] = 5,
    only: Annotated[str, typer.Option(help="Run only the cases whose title contains this text.")] = "",
    profile: Annotated[bool, typer.Option(help="Profile the engine instead of running the baselines.")] = False,
) -> None:
    run_case = _profile_case if profile else _benchmark_case
    for case in SUITES[suite]:
        if only in case.title:
            rows = [[case.title, *case.workloads], ["---"] * (1 + len(case.workloads))]
            rows += run_case(case, directory.resolve(), rounds)
            print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
