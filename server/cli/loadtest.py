"""`stateserve loadtest`."""

import itertools
import json
import math
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from cache.common.errors import UserError
from server.cli import trace_options
from server.cli.parsing import parse_number_list, parse_token_counts
from server.tools.slo import LatencySLO

if TYPE_CHECKING:
    from server.tools.loadtest.sweep import Sweep

MAX_CLIENTS = 10_000
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 4_194_304
INTERRUPTED_EXIT_CODE = 130
INITIAL_SEARCH_RATE = "1"

_TRACE_FLAGS = ("--time-scale", "--length-scale", "--time-unit")
_SYNTHETIC_LOAD_FLAGS = (
    "--clients",
    "--rate",
    "--prompts",
    "--prompt-tokens",
    "--output-tokens",
    "--prefix-tokens",
    "--turns",
)


def _declare_option(panel: str, help: str, *flags: str, **settings: Any) -> Any:
    return Option(*flags, help=help, rich_help_panel=panel, **settings)


def _declare_list_option(panel: str, help: str, metavar: str = "N,...", **settings: Any) -> Any:
    return _declare_option(panel, help, metavar=metavar, **settings)


def run_loadtest(
    context: typer.Context,
    url: Annotated[str, Argument(help="The server, such as http://127.0.0.1:8000.")],
    model: Annotated[str | None, Option(help="The model's name. By default, the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="LOADTEST_API_KEY", help="Sent as a Bearer token.")] = None,
    clients: Annotated[
        str | None, _declare_list_option("Load", "Concurrent closed-loop clients.", show_default="1,4,16")
    ] = None,
    rate: Annotated[
        str | None, _declare_list_option("Load", "Poisson arrivals per second, instead of --clients.", "X,...")
    ] = None,
    requests: Annotated[
        int | None,
        _declare_option(
            "Load", "Requests or chats per run. By default 2 per client or 20 s of arrivals, or the whole trace.", min=1
        ),
    ] = None,
    find_max_rate: Annotated[
        bool,
        _declare_option("Load", "Search for the highest rate that meets the targets at p95.", "--find-max-rate"),
    ] = False,
    timeout: Annotated[float, _declare_option("Load", "Seconds without data before a request fails.", min=0.001)] = 300,
    seed: Annotated[
        int | None, _declare_option("Load", "Seeds prompts, arrivals and sampling. Random by default.")
    ] = None,
    trace_path: Annotated[Path | None, _declare_option("Trace", trace_options.TRACE_HELP, "--trace")] = None,
    time_scale: trace_options.TimeScale = 1.0,
    length_scale: trace_options.LengthScale = 1.0,
    time_unit: trace_options.TimeUnit = "auto",
    prompt_tokens: Annotated[
        str | None, _declare_list_option("Requests", "New prompt tokens per turn.", show_default="128")
    ] = None,
    output_tokens: Annotated[str, _declare_list_option("Requests", "Output tokens per response.")] = "64",
    prefix_tokens: Annotated[str, _declare_list_option("Requests", "Length of a prefix shared by all requests.")] = "0",
    turns: Annotated[
        int, _declare_option("Requests", "Turns per chat, each sent with its history.", min=1, max=1000)
    ] = 1,
    prompts: Annotated[
        Path | None, _declare_option("Requests", "A prompt file: text (one per line), .csv or .jsonl.")
    ] = None,
    column: Annotated[str, _declare_option("Requests", "The CSV column or JSON field of the prompts.")] = "prompt",
    send: Annotated[
        Literal["ids", "text", "chat"] | None,
        _declare_option("Requests", "By default chat for several turns, token ids to stateserve, and otherwise text."),
    ] = None,
    ignore_eos: Annotated[bool, _declare_option("Requests", "Request exactly --output-tokens tokens.")] = True,
    extra: Annotated[str, _declare_option("Requests", "Additional fields for every request.", metavar="JSON")] = "{}",
    first_token_target: trace_options.FirstTokenTarget = LatencySLO.first_token,
    between_tokens_target: trace_options.BetweenTokensTarget = LatencySLO.between_tokens,
    output_directory: Annotated[
        Path | None, _declare_option("Results", "A directory for loadtest.json, summary.csv and requests.csv.", "--out")
    ] = None,
    as_json: trace_options.AsJson = False,
) -> None:
    """Measure any OpenAI-compatible server's throughput and latency. Lists such as --clients 1,4,16 are swept."""
    from server.tools.loadtest.client import Client
    from server.tools.loadtest.prompts import read_prompts
    from server.tools.loadtest.replay import create_trace_scenario
    from server.tools.loadtest.sweep import Sweep
    from server.tools.loadtest.workload import Scenario, compute_default_conversations
    from server.tools.reporting.files import create_output_directory

    _check_conflicts(context)
    if not math.isfinite(timeout):
        raise UserError("--timeout must be a finite number of seconds")
    trace = None
    scenarios: list[Scenario]
    if trace_path:
        trace = trace_options.load_trace(trace_path, requests, time_unit, time_scale, length_scale)
        if find_max_rate:
            trace.require_rate()
        scenarios = [create_trace_scenario(trace)]
    else:
        if find_max_rate:
            rate = rate or INITIAL_SEARCH_RATE
        sweep_points = itertools.product(
            parse_token_counts("--prefix-tokens", prefix_tokens, 0, MAX_TOKENS),
            [None] if prompts else parse_token_counts("--prompt-tokens", prompt_tokens or "128", 1, MAX_TOKENS),
            parse_token_counts("--output-tokens", output_tokens, 1, MAX_TOKENS),
            [None] if rate else parse_number_list("--clients", clients or "1,4,16", int, 1, MAX_CLIENTS),
            parse_number_list("--rate", rate, float, 0.001, MAX_CLIENTS) if rate else [None],
        )
        scenarios = [
            Scenario(
                clients=num_clients,
                rate=arrival_rate,
                conversations=requests or compute_default_conversations(num_clients, arrival_rate),
                prompt_tokens=num_prompt_tokens,
                output_tokens=num_output_tokens,
                prefix_tokens=num_prefix_tokens,
                turns=turns,
            )
            for num_prefix_tokens, num_prompt_tokens, num_output_tokens, num_clients, arrival_rate in sweep_points
        ]
    if find_max_rate and len(scenarios) > 1:
        raise UserError("--find-max-rate searches for one workload; give --rate and each length one value")
    if sum(scenario.conversations for scenario in scenarios) * turns > MAX_REQUESTS:
        raise UserError(f"a load test sends at most {MAX_REQUESTS:,} requests; lower --requests or sweep less")
    for scenario in scenarios:
        if scenario.clients and scenario.conversations < scenario.clients:
            raise UserError(f"--requests {requests} can't keep {scenario.load_label} busy; raise it or lower --clients")
    sweep = Sweep(
        client=Client(url, api_key, timeout),
        scenarios=scenarios,
        seed=secrets.randbelow(1_000_000) if seed is None else seed,
        trace=trace,
        find_max_rate=find_max_rate,
        num_trial_conversations=requests,
        model=model,
        prompt_format=send,
        user_prompts=read_prompts(prompts, column.strip()) if prompts else (),
        request_fields=({"ignore_eos": True} if ignore_eos else {}) | _parse_request_fields(extra),
        slo=trace_options.create_slo(first_token_target, between_tokens_target),
    )
    if output_directory:
        create_output_directory(output_directory)
    _execute_and_report(sweep, as_json, output_directory)


def _check_conflicts(context: typer.Context) -> None:
    given_flags = {
        param.opts[0] for param in context.command.params if context.params[param.name or ""] != param.default
    }
    if {"--clients", "--rate"} <= given_flags:
        raise UserError("--clients and --rate are two kinds of load; give one")
    if {"--prompts", "--prompt-tokens"} <= given_flags:
        raise UserError("--prompts are sent as they are; leave out --prompt-tokens")
    if {"--find-max-rate", "--clients"} <= given_flags:
        raise UserError("--find-max-rate varies the rate of arrivals; leave out --clients")
    for flag in sorted(given_flags):
        if flag in _SYNTHETIC_LOAD_FLAGS and "--trace" in given_flags:
            raise UserError(f"--trace has its own arrivals and lengths; leave out {flag}")
        if flag in _TRACE_FLAGS and "--trace" not in given_flags:
            raise UserError(f"{flag} needs --trace")


def _execute_and_report(sweep: "Sweep", as_json: bool, output_directory: Path | None) -> None:
    """The runs that finished before an interrupt or an error are still reported."""
    import asyncio

    from server.tools.loadtest import output

    failure: Exception | None = None
    try:
        asyncio.run(sweep.execute())
    except KeyboardInterrupt:
        failure = typer.Exit(INTERRUPTED_EXIT_CODE)
    except UserError as error:
        failure = error
    report = sweep.build_report()
    if sweep.runs:
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            output.print_report(report, sweep.runs)
        output.print_errors(report)
        if output_directory:
            output.write_report(report, sweep.runs, output_directory)
    if failure:
        raise failure
    if sweep.find_max_rate:  # requests are expected to fail at rates above the highest
        if report["max_rate"] is None:
            raise UserError(f"no rate that was tried has {sweep.slo.describe()} at p95, with no failed request")
    elif num_failed := sum(result["failed"] for result in report["results"]):
        raise UserError(f"{num_failed:,} of {sum(len(run.records) for run in sweep.runs):,} requests failed")


def _parse_request_fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise UserError(f"""--extra takes a JSON object, such as '{{"temperature": 0}}', not {text[:80]!r}""")
    return fields
