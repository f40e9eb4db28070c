"""Simulates a trace for each combination of a strategy, tier sizes and a budget, and builds the report."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cache.common.errors import UserError
from llama.cache_config import BLOCK_SIZES, CacheConfig
from llama.memory_budget import check_min_budget
from llama.options import ModelOptions
from llama.planning.footprint import estimate_footprint
from server.tools.progress import create_progress
from server.tools.simulate.engine import SimulatedEngine
from server.tools.simulate.latency import LatencyModel, Roofline
from server.tools.simulate.latency_profile import LatencyProfile
from server.tools.simulate.simulation import Simulation
from server.tools.simulate.sizes import SizeFormat
from server.tools.simulate.tiers import TierOptions
from server.tools.slo import LatencySLO, RateSearch
from server.tools.traces.trace import Trace

MAX_RUNS = 256
#: Time and memory grow with a trace's blocks. The default block size aims at the first count.
PREFERRED_TRACE_BLOCKS = 1_000_000
MAX_TRACE_BLOCKS = 10_000_000
MAX_SEARCH_REQUESTS = 1000  # each trial of the rate search simulates the trace's first requests


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The peak rates for the roofline."""

    bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    strategies: Sequence[str]
    budgets: Sequence[int | None]  # None is unlimited
    tiers: Sequence[TierOptions]
    timing: Hardware | LatencyProfile
    slo: LatencySLO
    find_max_rate: bool


def choose_block_size(trace: Trace) -> int:
    """Return the smallest size, from the server's default on, at which `trace` has at most `PREFERRED_TRACE_BLOCKS`."""
    num_tokens = sum(trace.list_total_lengths())
    min_size = max(ModelOptions.block_size, num_tokens / PREFERRED_TRACE_BLOCKS)
    return next((size for size in BLOCK_SIZES if size >= min_size), BLOCK_SIZES[-1])


def run_sweep(directory: Path, options: ModelOptions, trace: Trace, sweep: SweepOptions) -> dict[str, Any]:
    """Return the content of `simulate --json`. `directory` has the config of `options.model`."""
    points = list(itertools.product(sweep.strategies, sweep.tiers, sweep.budgets))
    if len(points) > MAX_RUNS:
        raise UserError(f"a simulation has at most {MAX_RUNS} runs, and these lists combine to {len(points):,}")
    search_trace = replace(trace, requests=trace.requests[:MAX_SEARCH_REQUESTS])
    if sweep.find_max_rate:
        search_trace.require_rate()
    models = {name: _SimulatedModel(directory, options, name, trace, sweep) for name in sweep.strategies}
    num_blocks = sum(trace.list_total_lengths()) // options.block_size
    if num_blocks > MAX_TRACE_BLOCKS:
        raise UserError(
            f"a simulation has at most {MAX_TRACE_BLOCKS:,} blocks, and this trace has {num_blocks:,} at a "
            f"--block-size of {options.block_size}; take its first requests with --requests"
        )

    size_format = SizeFormat(sweep.budgets)
    runs = []
    for number, (strategy, tiers, budget_bytes) in enumerate(points, 1):
        model = models[strategy]
        create_engine = partial(
            SimulatedEngine, model.cache_config, budget_bytes, model.latency_model, options.prefix_cache, tiers
        )
        title = f"{number}/{len(points)}  {model.cache_config.name}, {size_format.format_size(budget_bytes)}"
        run = {
            "strategy": model.cache_config.name,
            "cache_budget_bytes": budget_bytes,
            "host_cache_budget_bytes": tiers.host_budget_bytes,
            "disk_cache_budget_bytes": tiers.disk_budget_bytes,
        }
        run |= _run_simulation(trace, create_engine(), title)
        if sweep.find_max_rate:
            run |= _find_max_rate(search_trace, create_engine, sweep.slo, title)
        runs.append(run)

    first_model = models[sweep.strategies[0]]
    return {
        "model": options.model,
        "trace": trace.summarize(),
        "block_size": options.block_size,
        "latency_model": "roofline" if isinstance(sweep.timing, Hardware) else "profile",
        "targets": asdict(sweep.slo),
        "notes": [first_model.latency_model.describe(), *_list_notes(options, trace, sweep, first_model)],
        "runs": runs,
    }


class _SimulatedModel:
    """A model's cache and step times under one strategy."""

    def __init__(
        self, directory: Path, options: ModelOptions, strategy: str, trace: Trace, sweep: SweepOptions
    ) -> None:
        if strategy != sweep.strategies[-1]:
            options = replace(options, cache_options={})
        footprint = estimate_footprint(directory, replace(options, cache=strategy, random_weights=True))
        cache_config = footprint.cache_config
        num_parameters = footprint.num_parameters
        self.unsupported_reason = footprint.unsupported_reason
        self.num_too_long = 0  # for the model's context, if that is not applied
        self.max_context = cache_config.max_context
        if options.max_context is None:
            lengths = trace.list_total_lengths()
            self.num_too_long = sum(length > self.max_context for length in lengths)
            cache_config = replace(cache_config, max_context=max(lengths))
        self.cache_config: CacheConfig = cache_config
        for budget_bytes in sweep.budgets:
            if budget_bytes is not None:
                check_min_budget(budget_bytes, cache_config.layout)
        for tiers in sweep.tiers:
            tiers.check_budgets(cache_config.layout.page_bytes)

        self.latency_model: LatencyModel
        if isinstance(sweep.timing, Hardware):
            self.latency_model = Roofline(
                bytes_per_second=sweep.timing.bytes_per_second,
                flops_per_second=sweep.timing.flops_per_second,
                weights_bytes=footprint.weights_bytes,
                num_parameters=num_parameters,
                num_active_parameters=footprint.num_active_parameters,
            )
        elif sweep.timing.num_parameters == num_parameters:
            self.latency_model = sweep.timing
        else:
            raise UserError(
                f"--latency-profile is of {sweep.timing.model!r}, with {sweep.timing.num_parameters:,} parameters, "
                f"but this model has {num_parameters:,}"
            )


def _run_simulation(trace: Trace, engine: SimulatedEngine, title: str) -> dict[str, Any]:
    with create_progress(title, len(trace.requests)) as advance:
        return Simulation(trace, engine).run(on_request_end=advance)


def _find_max_rate(
    trace: Trace, create_engine: Callable[[], SimulatedEngine], slo: LatencySLO, title: str
) -> dict[str, Any]:
    """Requests that are too long for the budget are rejected at every rate, so they don't fail a trial."""
    search = RateSearch(trace.require_rate(), slo)
    while rate := search.next_rate:
        result = _run_simulation(trace.scale_to_rate(rate), create_engine(), f"{title}, {rate:.3g}/s")
        is_idle = result["peak_running"] <= 1 and not result["peak_waiting"]
        search.record_trial(result, has_failures=not result["succeeded"], is_rate_independent=is_idle)
    return search.summarize()


def _list_notes(options: ModelOptions, trace: Trace, sweep: SweepOptions, model: _SimulatedModel) -> list[str]:
    notes = []
    if model.unsupported_reason:
        notes.append(
            f"The server can't run this checkpoint ({model.unsupported_reason}). Its state is simulated anyway."
        )
    if options.block_size != ModelOptions.block_size:
        notes.append(
            f"Blocks have {options.block_size} tokens, and a server's default is {ModelOptions.block_size}. "
            "--block-size sets it; larger blocks are faster to simulate."
        )
    if tiers := next((each for each in sweep.tiers if each.host_budget_bytes or each.disk_budget_bytes), None):
        notes.append(
            f"Copies to and from a tier run at {tiers.host_bytes_per_second / 1e9:,g} GB/s (--host-bandwidth) between "
            f"steps. A disk reads {tiers.disk_bytes_per_second / 1e9:,g} GB/s (--disk-bandwidth) beside them."
        )
    if model.num_too_long:
        notes.append(
            f"Requests longer than the model's context of {model.max_context:,} tokens: {model.num_too_long:,}. They "
            f"are simulated too; --max-context {model.max_context} rejects them, as a server would."
        )
    if any(request.prompt is not None and not isinstance(request.prompt[0], int) for request in trace.requests):
        notes.append("The lengths of text prompts are estimated, at 4 bytes a token.")
    if not any(request.span_ids or request.prompt for request in trace.requests):
        notes.append("The trace states no shared prefixes, so no request can hit the prefix cache.")
    if sweep.find_max_rate:
        num_requests = min(MAX_SEARCH_REQUESTS, len(trace.requests))
        notes.append(
            f"The max rate is the highest, in requests a second, at which the trace's first {num_requests:,} requests "
            f"have {sweep.slo.describe()} at p95."
        )
    return notes
