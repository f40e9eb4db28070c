"""`stateserve compare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from llama.options import ModelOptions
from server.cli import options
from server.cli.loadtest import MAX_TOKENS
from server.cli.options import DEFAULTS
from server.cli.parsing import (
    create_token_count_parser,
    parse_cache_options,
    parse_layer_selection,
    parse_number_list,
    parse_token_counts,
)
from server.options import ServerOptions


def run_compare(
    model: options.Model = DEFAULTS.model,
    output_directory: Annotated[
        Path, Option("--out", help="The directory for report.html, report.json and report.png.")
    ] = Path("results"),
    tokens: Annotated[
        str | None, Option(help="Sequence lengths to measure bytes at.", metavar="N,...", show_default="100 to 2,000")
    ] = None,
    clients: Annotated[str, Option(help="The concurrencies to load each server with.", metavar="N,...")] = "1,2,4,8,16",
    prompt_tokens: Annotated[
        int | None,
        Option(help="Prompt tokens per request.", parser=create_token_count_parser(1), metavar="N", show_default="256"),
    ] = None,
    output_tokens: Annotated[
        int | None,
        Option(help="Output tokens per request.", parser=create_token_count_parser(2), metavar="N", show_default="96"),
    ] = None,
    num_passkey_depths: Annotated[
        int, Option("--passkeys", help="Passkeys at each of three lengths; 0 skips the test.", min=0, max=100)
    ] = 5,
    cache: options.ExtraStrategy = DEFAULTS.cache,
    cache_options: options.CacheOptions = None,
    cache_budget: options.CacheBudget = None,
    block_size: options.BlockSize = DEFAULTS.block_size,
    window: options.Window = 256,
    sinks: options.Sinks = DEFAULTS.sinks,
    full_attention_layers: options.FullAttentionLayers = None,
    kv_heads: options.KVHeads = None,
    ssm: options.SSMKind = DEFAULTS.ssm,
    state_size: options.StateSize = DEFAULTS.state_size,
    weights: options.Weights = DEFAULTS.weights,
    random_weights: options.RandomWeights = False,
    tokenizer: options.Tokenizer = None,
    device: options.Device = DEFAULTS.device,
    backend: options.Backend = DEFAULTS.backend,
) -> None:
    """Serve a model under each cache strategy in turn, with one budget and one load, and recommend one.

    By default the budget is what the most expensive strategy needs for the longest sequence.
    """
    model_options = ModelOptions(
        model=model,
        cache=cache,
        cache_options=parse_cache_options(cache_options),
        cache_budget=cache_budget,
        block_size=block_size,
        window=window,
        sinks=sinks,
        full_attention_layers=parse_layer_selection(full_attention_layers),
        kv_heads=kv_heads,
        ssm=ssm,
        state_size=state_size,
        weights=weights,
        random_weights=random_weights,
        device=device,
        backend=backend,
    )
    lengths = sorted(parse_token_counts("--tokens", tokens, 1, MAX_TOKENS)) if tokens else None
    concurrencies = sorted(parse_number_list("--clients", clients, int, 1, ServerOptions.max_queue))

    from server.tools.compare.comparison import compare_strategies
    from server.tools.compare.plan import MeasurementOptions
    from server.tools.compare.report import present_report
    from server.tools.reporting.files import create_output_directory

    create_output_directory(output_directory)
    measurement_options = MeasurementOptions(
        lengths=lengths,
        concurrencies=concurrencies,
        num_prompt_tokens=prompt_tokens,
        num_output_tokens=output_tokens,
        num_passkey_depths=num_passkey_depths,
    )
    present_report(compare_strategies(model_options, measurement_options, tokenizer), output_directory)
