"""The options that several commands share. `ModelOptions` has their defaults."""

from typing import Annotated, Any

import typer

from cache.strategies.registry import BUILTIN_STRATEGIES
from llama.options import BackendName, DeviceName, KVDtype, ModelOptions, SSMName, StateDtype, WeightsName
from server.cli.environment import PREFIX
from server.cli.parsing import create_token_count_parser, parse_size_option

DEFAULTS = ModelOptions()
BUILTIN_STRATEGY_NAMES = ", ".join(BUILTIN_STRATEGIES)


def declare_option(flag: str, help: str, panel: str, **settings: Any) -> Any:
    """Declare an option that is also an environment variable: --block-size is STATESERVE_BLOCK_SIZE."""
    variable = PREFIX + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, help=help, envvar=variable, rich_help_panel=panel, show_envvar=False, **settings)


def declare_cache_option(flag: str, help: str, **settings: Any) -> Any:
    return declare_option(flag, help, "Cache", **settings)


def declare_model_option(flag: str, help: str, **settings: Any) -> Any:
    return declare_option(flag, help, "Model", **settings)


def declare_size_option(flag: str, help: str) -> Any:
    return declare_cache_option(flag, help, parser=parse_size_option, metavar="SIZE")


Model = Annotated[str, typer.Argument(help="A hub name or a directory.", envvar="STATESERVE_MODEL", show_envvar=False)]

ExtraStrategy = Annotated[
    str,
    declare_cache_option(
        "--cache", f"A plug-in strategy to add to {BUILTIN_STRATEGY_NAMES}.", metavar="NAME", show_default=False
    ),
]
CacheOptions = Annotated[
    list[str] | None,
    declare_cache_option("--cache-option", "An option of the --cache strategy. Repeatable.", metavar="KEY=VALUE"),
]
CacheBudget = Annotated[
    int | None, declare_size_option("--cache-budget", "Memory for all sequences, like 512MiB or 2GB.")
]
BlockSize = Annotated[int, declare_cache_option("--block-size", "Tokens per block.")]
KVCacheDtype = Annotated[KVDtype, declare_cache_option("--kv-dtype", "Data type of keys and values; auto is 16-bit.")]
SSMStateDtype = Annotated[StateDtype, declare_cache_option("--state-dtype", "Data type of the SSM state.")]
Window = Annotated[
    int,
    declare_cache_option(
        "--window", "Recent tokens that --cache window keeps.", parser=create_token_count_parser(), metavar="N"
    ),
]
Sinks = Annotated[int, declare_cache_option("--sinks", "Initial tokens (attention sinks) that --cache window keeps.")]
FullAttentionLayers = Annotated[
    str | None,
    declare_cache_option(
        "--full-attention-layers",
        "Layers that --cache window leaves unbounded: the N best at retrieval, or a list like 3,9,20.",
        metavar="N|LIST",
    ),
]
KVHeads = Annotated[int | None, declare_cache_option("--kv-heads", "Mean-pool keys and values into this many heads.")]
SSMKind = Annotated[SSMName, declare_cache_option("--ssm", "The mixer that replaces attention under --cache ssm.")]
StateSize = Annotated[int, declare_cache_option("--state-size", "That mixer's state size per channel.")]

Weights = Annotated[WeightsName, declare_model_option("--weights", "auto keeps the checkpoint's precision.")]
RandomWeights = Annotated[
    bool, declare_model_option("--random-weights", "Use only the config's shape, for load tests.")
]
Tokenizer = Annotated[str | None, declare_model_option("--tokenizer", "A hub name or a directory, if not the model's.")]
Device = Annotated[DeviceName, declare_model_option("--device", "auto selects a GPU if there is one.")]
Backend = Annotated[BackendName, declare_model_option("--backend", "reference is plain torch: slow, for verification.")]
Threads = Annotated[int | None, declare_model_option("--threads", "CPU threads; by default, the usable cores.", min=1)]
