"""`stateserve simulate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from cache.common.errors import UserError
from llama.options import ModelOptions
from server.cli import options, trace_options
from server.cli.options import DEFAULTS, declare_cache_option
from server.cli.parsing import (
    MAX_LIST_LENGTH,
    create_token_count_parser,
    parse_cache_options,
    parse_layer_selection,
    parse_size_option,
)
from server.tools.slo import LatencySLO

#: An NVIDIA H100 SXM's memory bandwidth, and its dense 16-bit rate.
DEFAULT_BANDWIDTH_GB = 3350.0
DEFAULT_TFLOPS = 989.0
MIN_HARDWARE_RATE = 0.001
MAX_HARDWARE_RATE = 1e9


def run_simulate(
    model: options.Model = DEFAULTS.model,
    *,
    trace_path: Annotated[Path, Option("--trace", help=trace_options.TRACE_HELP, rich_help_panel="Trace")],
    requests: Annotated[
        int | None, Option(help="Use only the trace's first requests.", min=1, rich_help_panel="Trace")
    ] = None,
    time_scale: trace_options.TimeScale = 1.0,
    length_scale: trace_options.LengthScale = 1.0,
    time_unit: trace_options.TimeUnit = "auto",
    cache_budget: Annotated[
        str, declare_cache_option("--cache-budget", "Budgets, like 20GB,40GB,unlimited.", metavar="SIZE,...")
    ] = "unlimited",
    host_cache_budget: Annotated[
        str, declare_cache_option("--host-cache-budget", "Sizes of the host tier; 0 is none.", metavar="SIZE,...")
    ] = "0",
    disk_cache_budget: Annotated[
        str, declare_cache_option("--disk-cache-budget", "Sizes of the disk tier; 0 is none.", metavar="SIZE,...")
    ] = "0",
    cache: Annotated[
        str,
        declare_cache_option(
            "--cache", "Strategies, like auto,window. --cache-option configures the last.", metavar="NAME,..."
        ),
    ] = DEFAULTS.cache,
    cache_options: options.CacheOptions = None,
    block_size: Annotated[
        int | None,
        declare_cache_option("--block-size", "Tokens per block.", show_default="16, or up to 256 for a large trace"),
    ] = None,
    max_context: Annotated[
        int | None,
        declare_cache_option(
            "--max-context", "Reject longer requests.", parser=create_token_count_parser(), metavar="N"
        ),
    ] = None,
    no_prefix_cache: Annotated[bool, declare_cache_option("--no-prefix-cache", "Reuse no state.")] = False,
    kv_dtype: options.KVCacheDtype = DEFAULTS.kv_dtype,
    state_dtype: options.SSMStateDtype = DEFAULTS.state_dtype,
    window: options.Window = DEFAULTS.window,
    sinks: options.Sinks = DEFAULTS.sinks,
    full_attention_layers: options.FullAttentionLayers = None,
    kv_heads: options.KVHeads = None,
    state_size: options.StateSize = DEFAULTS.state_size,
    weights: options.Weights = DEFAULTS.weights,
    latency_profile: Annotated[
        Path | None, Option(help="A file from `stateserve profile`.", rich_help_panel="Step times")
    ] = None,
    memory_bandwidth: Annotated[
        float | None,
        Option(
            help="The roofline's peak, in GB/s.",
            show_default=f"{DEFAULT_BANDWIDTH_GB:g}, an H100",
            rich_help_panel="Step times",
        ),
    ] = None,
    tflops: Annotated[
        float | None,
        Option(
            help="The roofline's peak, in dense 16-bit TFLOP/s.",
            show_default=f"{DEFAULT_TFLOPS:g}, an H100",
            rich_help_panel="Step times",
        ),
    ] = None,
    host_bandwidth: Annotated[
        float, Option(help="Of copies between the device and host memory, in GB/s.", rich_help_panel="Step times")
    ] = 50,
    disk_bandwidth: Annotated[float, Option(help="Of reads from the disk, in GB/s.", rich_help_panel="Step times")] = 6,
    find_max_rate: Annotated[
        bool | None,
        Option(
            help="Search for the highest rate that meets the targets at p95.",
            show_default="with --latency-profile",
            rich_help_panel="Results",
        ),
    ] = None,
    first_token_target: trace_options.FirstTokenTarget = LatencySLO.first_token,
    between_tokens_target: trace_options.BetweenTokensTarget = LatencySLO.between_tokens,
    output_directory: Annotated[
        Path | None, Option("--out", help="A directory for report.html and report.json.", rich_help_panel="Results")
    ] = None,
    as_json: trace_options.AsJson = False,
) -> None:
    """Run a trace through the real scheduler and cache manager, for each budget and strategy. Needs no weights."""
    budgets = [
        None if text.lower() == "unlimited" else _parse_size("--cache-budget", text)
        for text in _split_list(cache_budget)
    ]
    host_budgets = [_parse_size("--host-cache-budget", text) for text in _split_list(host_cache_budget)]
    disk_budgets = [_parse_size("--disk-cache-budget", text) for text in _split_list(disk_cache_budget)]
    slo = trace_options.create_slo(first_token_target, between_tokens_target)
    if latency_profile and (memory_bandwidth, tflops) != (None, None):
        raise UserError("--memory-bandwidth and --tflops describe the roofline, which --latency-profile replaces")
    for flag, value in (
        ("--memory-bandwidth", memory_bandwidth),
        ("--tflops", tflops),
        ("--host-bandwidth", host_bandwidth),
        ("--disk-bandwidth", disk_bandwidth),
    ):
        if value is not None and not MIN_HARDWARE_RATE <= value <= MAX_HARDWARE_RATE:
            raise UserError(f"{flag} must be from {MIN_HARDWARE_RATE:g} to {MAX_HARDWARE_RATE:,.0f}, not {value:g}")
    trace = trace_options.load_trace(trace_path, requests, time_unit, time_scale, length_scale)

    from llama.checkpoint.download import fetch_checkpoint
    from server.tools.reporting.files import create_output_directory
    from server.tools.simulate import report, sweep
    from server.tools.simulate.latency_profile import read_profile
    from server.tools.simulate.tiers import TierOptions

    model_options = ModelOptions(
        model=model,
        cache_options=parse_cache_options(cache_options),
        block_size=sweep.choose_block_size(trace) if block_size is None else block_size,
        max_context=max_context,
        prefix_cache=not no_prefix_cache,
        kv_dtype=kv_dtype,
        state_dtype=state_dtype,
        window=window,
        sinks=sinks,
        full_attention_layers=parse_layer_selection(full_attention_layers),
        kv_heads=kv_heads,
        state_size=state_size,
        weights=weights,
    )
    hardware = sweep.Hardware(
        bytes_per_second=(memory_bandwidth or DEFAULT_BANDWIDTH_GB) * 1e9,
        flops_per_second=(tflops or DEFAULT_TFLOPS) * 1e12,
    )
    sweep_options = sweep.SweepOptions(
        strategies=_split_list(cache),
        budgets=budgets,
        tiers=[
            TierOptions(
                host_budget_bytes=host_bytes,
                disk_budget_bytes=disk_bytes,
                host_bytes_per_second=host_bandwidth * 1e9,
                disk_bytes_per_second=disk_bandwidth * 1e9,
            )
            for host_bytes in host_budgets
            for disk_bytes in disk_budgets
        ],
        timing=read_profile(latency_profile) if latency_profile else hardware,
        slo=slo,
        find_max_rate=bool(latency_profile and trace.rate) if find_max_rate is None else find_max_rate,
    )
    if output_directory:
        create_output_directory(output_directory)
    results = sweep.run_sweep(fetch_checkpoint(model), model_options, trace, sweep_options)
    if as_json:
        print(json.dumps(results, indent=2))
        report.print_warnings(results)
    else:
        report.print_report(results)
    if output_directory:
        report.write_report(results, output_directory)


def _split_list(text: str) -> list[str]:
    """Return the distinct comma-separated items of `text`, in order."""
    items = list(dict.fromkeys(item.strip() for item in text.split(",")))
    if len(items) > MAX_LIST_LENGTH:
        raise UserError(f"a list has at most {MAX_LIST_LENGTH} items, and {text[:40]!r}... has {len(items):,}")
    return items


def _parse_size(flag: str, text: str) -> int:
    try:
        return parse_size_option(text)
    except BadParameter as error:
        raise UserError(f"{flag}: {error.message}") from None
