"""`stateserve profile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cache.common.errors import UserError
from llama.options import ModelOptions
from server.cli import options
from server.cli.options import DEFAULTS, declare_cache_option
from server.cli.parsing import parse_cache_options, parse_layer_selection

MAX_SECONDS = 3600


def run_profile(
    model: options.Model = DEFAULTS.model,
    output_path: Annotated[Path, Option("--out", help="The file for the profile.")] = Path("profile.json"),
    seconds: Annotated[
        int, Option(help="The time to measure for, beside loading. Slow models need more.", min=1, max=MAX_SECONDS)
    ] = 40,
    cache: Annotated[str, declare_cache_option("--cache", "The cache strategy.", metavar="NAME")] = DEFAULTS.cache,
    cache_options: options.CacheOptions = None,
    cache_budget: options.CacheBudget = None,
    block_size: options.BlockSize = DEFAULTS.block_size,
    kv_dtype: options.KVCacheDtype = DEFAULTS.kv_dtype,
    state_dtype: options.SSMStateDtype = DEFAULTS.state_dtype,
    window: options.Window = DEFAULTS.window,
    sinks: options.Sinks = DEFAULTS.sinks,
    full_attention_layers: options.FullAttentionLayers = None,
    kv_heads: options.KVHeads = None,
    weights: options.Weights = DEFAULTS.weights,
    random_weights: options.RandomWeights = False,
    device: options.Device = DEFAULTS.device,
    threads: options.Threads = None,
    backend: options.Backend = DEFAULTS.backend,
) -> None:
    """Time a model's steps and its server on this machine, for `simulate --latency-profile`."""
    import msgspec

    from server.tools.profile.profiler import print_profile, profile_model
    from server.tools.reporting.files import create_output_directory, write_json

    model_options = ModelOptions(
        model=model,
        cache=cache,
        cache_options=parse_cache_options(cache_options),
        cache_budget=cache_budget,
        block_size=block_size,
        kv_dtype=kv_dtype,
        state_dtype=state_dtype,
        window=window,
        sinks=sinks,
        full_attention_layers=parse_layer_selection(full_attention_layers),
        kv_heads=kv_heads,
        weights=weights,
        random_weights=random_weights,
        device=device,
        threads=threads,
        backend=backend,
    )
    if output_path.is_dir():
        raise UserError(f"--out names the profile's file, and {output_path} is a directory")
    create_output_directory(output_path.parent)
    profile = profile_model(model_options, seconds)
    write_json(output_path, msgspec.to_builtins(profile))
    print_profile(profile)
