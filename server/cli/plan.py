"""`stateserve plan`."""

import json
import re
from typing import Annotated, Any, Literal

import typer

from cache.common.errors import UserError
from llama.cache_config import MAX_CONTEXT
from llama.config import ModelConfig
from llama.options import ModelOptions
from server.cli import options
from server.cli.options import DEFAULTS
from server.cli.parsing import parse_cache_options, parse_layer_selection, parse_size_option, parse_token_counts

DEFAULT_LENGTHS = [1024, 8192, 131072]
_TOKEN_COUNTS = re.compile(r"\d[\d.]*[km]?(,[\d.]*[km]?)*", re.IGNORECASE)


def _declare_shape_option(flag: str, help: str) -> Any:
    return typer.Option(flag, help=help, min=1, rich_help_panel="A model shape, instead of MODEL")


def run_plan(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help="Hub names, directories or config files.")
    ] = None,
    tokens: Annotated[
        list[str] | None, typer.Option(metavar="N...", help="Sequence lengths, like --tokens 1024 8k or 8k,32k.")
    ] = None,
    memory_bytes: Annotated[
        int | None,
        typer.Option(
            "--memory",
            help="The device's memory, like 80GB, from which the budget is derived.",
            parser=parse_size_option,
            metavar="SIZE",
        ),
    ] = None,
    device_type: Annotated[
        Literal["cuda", "cpu"], typer.Option("--device", help="The device that --memory describes.")
    ] = "cuda",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with exact bytes.")] = False,
    num_layers: Annotated[int | None, _declare_shape_option("--layers", "Number of layers.")] = None,
    hidden_size: Annotated[int | None, _declare_shape_option("--hidden-size", "Width of the residual stream.")] = None,
    num_heads: Annotated[
        int | None, _declare_shape_option("--heads", "Query heads; --kv-heads gives the groups.")
    ] = None,
    head_dim: Annotated[
        int | None, _declare_shape_option("--head-dim", "Width of a head, if not --hidden-size / --heads.")
    ] = None,
    cache: options.ExtraStrategy = DEFAULTS.cache,
    cache_options: options.CacheOptions = None,
    cache_budget: options.CacheBudget = None,
    block_size: options.BlockSize = DEFAULTS.block_size,
    kv_dtype: options.KVCacheDtype = DEFAULTS.kv_dtype,
    state_dtype: options.SSMStateDtype = DEFAULTS.state_dtype,
    window: options.Window = DEFAULTS.window,
    sinks: options.Sinks = DEFAULTS.sinks,
    full_attention_layers: options.FullAttentionLayers = None,
    kv_heads: options.KVHeads = None,
    state_size: options.StateSize = DEFAULTS.state_size,
    weights: options.Weights = DEFAULTS.weights,
) -> None:
    """Predict each strategy's bytes, and how many sequences fit. Reads only the models' configs."""
    from server.tools.plan.build import build_model_plan, build_state_plan
    from server.tools.plan.tables import print_plan, print_plans

    model_options = ModelOptions(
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
        state_size=state_size,
        weights=weights,
    )
    models, lengths = _split_arguments(arguments or [], tokens or [])
    shape = {"--layers": num_layers, "--hidden-size": hidden_size, "--heads": num_heads, "--head-dim": head_dim}
    if models and any(shape.values()):
        raise UserError(f"give a MODEL or a shape ({', '.join(shape)}), not both")
    if memory_bytes is not None and cache_budget is not None:
        raise UserError("--memory derives the budget, so give --memory or --cache-budget, not both")
    if memory_bytes is not None and not models:
        raise UserError("--memory needs a MODEL, for the size of its weights; give a shape a --cache-budget")

    plans = []
    errors = []
    for model in models:
        try:
            plans.append(build_model_plan(model, model_options, lengths, memory_bytes, device_type))
        except UserError as error:
            errors.append(str(error))
    if not models:
        plans.append(build_state_plan(_build_shape_config(shape, kv_heads), model_options, lengths))
    if plans and as_json:
        print(json.dumps({"models": plans} if len(models) > 1 else plans[0], indent=2))
    elif plans and len(models) > 1:
        print_plans(plans, lengths)
    elif plans:
        print_plan(plans[0], lengths)
    if errors:
        raise UserError("\nerror: ".join(dict.fromkeys(errors)))


def _split_arguments(arguments: list[str], token_options: list[str]) -> tuple[list[str], list[int]]:
    """Return the models and the lengths. An option takes one value, so further lengths arrive among `arguments`."""
    length_texts = list(token_options)
    models = []
    for argument in arguments:
        if token_options and _TOKEN_COUNTS.fullmatch(argument):
            length_texts.append(argument)
        else:
            models.append(argument)
    lengths = {
        length for text in length_texts for length in parse_token_counts("--tokens", text.rstrip(","), 1, MAX_CONTEXT)
    }
    return models, sorted(lengths) or DEFAULT_LENGTHS


def _build_shape_config(shape: dict[str, Any], num_kv_heads: int | None) -> ModelConfig:
    """`shape` maps the shape's flags to their values."""
    from llama.models import parse_config

    if missing_flags := [flag for flag, value in shape.items() if value is None and flag != "--head-dim"]:
        raise UserError(f"give a MODEL, or a shape with {', '.join(missing_flags)}")
    hidden_size = shape["--hidden-size"]
    num_heads = shape["--heads"]
    head_dim = shape["--head-dim"]
    if head_dim is None and hidden_size % (2 * num_heads):
        raise UserError(
            f"--hidden-size ({hidden_size}) must be an even multiple of --heads ({num_heads}), or set --head-dim"
        )
    if head_dim and head_dim % 2:
        raise UserError(f"--head-dim must be even, not {head_dim}")
    if num_kv_heads is not None and (num_kv_heads < 1 or num_heads % num_kv_heads):
        raise UserError(f"--kv-heads must divide --heads ({num_heads}), and {num_kv_heads} does not")
    return parse_config(
        {
            "model_type": "llama",
            "vocab_size": 1,
            "intermediate_size": 1,
            "num_hidden_layers": shape["--layers"],
            "hidden_size": hidden_size,
            "num_attention_heads": num_heads,
            "num_key_value_heads": num_kv_heads,
            "head_dim": head_dim,
        }
    )
