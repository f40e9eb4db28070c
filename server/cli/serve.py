"""`stateserve serve`."""

from typing import Annotated, Any

from llama.options import ModelOptions
from server.cli import options
from server.cli.options import (
    BUILTIN_STRATEGY_NAMES,
    DEFAULTS,
    declare_cache_option,
    declare_model_option,
    declare_option,
    declare_size_option,
)
from server.cli.parsing import create_token_count_parser, parse_cache_options, parse_layer_selection
from server.log_config import configure_logging
from server.options import GenerationConfigName, LogFormat, LogLevel, ServerOptions, parse_origin


def _declare_server_option(flag: str, help: str, **settings: Any) -> Any:
    return declare_option(flag, help, "Server", **settings)


Strategy = Annotated[
    str,
    declare_cache_option(
        "--cache", f"The cache strategy: auto (as trained), {BUILTIN_STRATEGY_NAMES} or a plug-in.", metavar="NAME"
    ),
]
MaxContext = Annotated[
    int | None,
    declare_cache_option(
        "--max-context", "Maximum prompt plus completion tokens.", parser=create_token_count_parser(), metavar="N"
    ),
]
NoPrefixCache = Annotated[bool, declare_cache_option("--no-prefix-cache", "Never reuse an earlier prompt's blocks.")]
HostCacheBudget = Annotated[
    int | None, declare_size_option("--host-cache-budget", "On a GPU, pinned host memory for evicted state.")
]
DiskCache = Annotated[
    str | None,
    declare_cache_option("--disk-cache", "Keep reusable state here, also across restarts.", metavar="DIRECTORY"),
]
DiskCacheBudget = Annotated[
    int | None,
    declare_size_option("--disk-cache-budget", "Its size limit; by default 16GiB, at most half of the free space."),
]

Revision = Annotated[str | None, declare_model_option("--revision", "A branch, tag or commit of the hub repository.")]
ChatTemplate = Annotated[
    str | None,
    declare_model_option("--chat-template", "A Jinja chat template, if not the tokenizer's.", metavar="FILE"),
]
Drafts = Annotated[
    bool,
    declare_model_option("--drafts", "Use speculative decoding with --api-key, --allow-host or a non-loopback --host."),
]
NoDrafts = Annotated[bool, declare_model_option("--no-drafts", "Disable speculative decoding; output is unchanged.")]
ServedName = Annotated[
    str | None, declare_model_option("--served-model-name", "The name that clients use, if not MODEL.")
]
GenerationConfig = Annotated[
    GenerationConfigName,
    declare_model_option("--generation-config", "auto takes sampling defaults from generation_config.json."),
]

Host = Annotated[str, _declare_server_option("--host", "The address to listen on.")]
Port = Annotated[int, _declare_server_option("--port", "0 selects any free port.", min=0, max=65535)]
APIKeys = Annotated[list[str] | None, _declare_server_option("--api-key", "Require this bearer token. Repeatable.")]
NoAPIKey = Annotated[bool, _declare_server_option("--no-api-key", "Listen beyond loopback with no key.")]
MetricsKey = Annotated[
    str | None, _declare_server_option("--metrics-key", "A key for GET /metrics only.", metavar="KEY")
]
AllowedHosts = Annotated[
    list[str] | None, _declare_server_option("--allow-host", "Another host name of this server. Repeatable.")
]
AllowedOrigins = Annotated[
    list[str] | None,
    _declare_server_option("--allow-origin", "Allow pages of this origin (CORS). Repeatable.", metavar="ORIGIN"),
]
LogLevelOption = Annotated[
    LogLevel, _declare_server_option("--log-level", "warning logs only failed requests; debug adds probes.")
]
LogFormatOption = Annotated[LogFormat, _declare_server_option("--log-format", "json writes one object on each line.")]
MaxQueue = Annotated[int, _declare_server_option("--max-queue", "Queue length at which new requests get a 429.", min=1)]
DrainTimeout = Annotated[
    int, _declare_server_option("--drain-timeout", "Seconds for responses to finish after SIGTERM.", min=0)
]
StallTimeout = Annotated[
    int, _declare_server_option("--stall-timeout", "Exit after this many seconds without progress.", min=2)
]

Replicas = Annotated[
    int | None, declare_option("--replicas", "Engines to run on Ray Serve, at one address.", "Replicas", min=1)
]
MaxReplicas = Annotated[
    int | None, declare_option("--max-replicas", "Autoscale up to this many replicas.", "Replicas", min=1)
]
RayAddress = Annotated[
    str | None, declare_option("--ray-address", "Join this Ray cluster, not a local one.", "Replicas")
]


def run_serve(
    model: options.Model = DEFAULTS.model,
    cache: Strategy = DEFAULTS.cache,
    cache_options: options.CacheOptions = None,
    cache_budget: options.CacheBudget = None,
    host_cache_budget: HostCacheBudget = None,
    disk_cache: DiskCache = None,
    disk_cache_budget: DiskCacheBudget = None,
    block_size: options.BlockSize = DEFAULTS.block_size,
    max_context: MaxContext = None,
    no_prefix_cache: NoPrefixCache = False,
    kv_dtype: options.KVCacheDtype = DEFAULTS.kv_dtype,
    state_dtype: options.SSMStateDtype = DEFAULTS.state_dtype,
    window: options.Window = DEFAULTS.window,
    sinks: options.Sinks = DEFAULTS.sinks,
    full_attention_layers: options.FullAttentionLayers = None,
    kv_heads: options.KVHeads = None,
    ssm: options.SSMKind = DEFAULTS.ssm,
    state_size: options.StateSize = DEFAULTS.state_size,
    revision: Revision = None,
    weights: options.Weights = DEFAULTS.weights,
    random_weights: options.RandomWeights = False,
    force_drafts: Drafts = False,
    no_drafts: NoDrafts = False,
    tokenizer: options.Tokenizer = None,
    chat_template: ChatTemplate = None,
    served_model_name: ServedName = None,
    generation_config: GenerationConfig = ServerOptions.generation_config,
    device: options.Device = DEFAULTS.device,
    backend: options.Backend = DEFAULTS.backend,
    threads: options.Threads = None,
    host: Host = ServerOptions.host,
    port: Port = ServerOptions.port,
    api_keys: APIKeys = None,
    no_api_key: NoAPIKey = False,
    metrics_key: MetricsKey = None,
    allowed_hosts: AllowedHosts = None,
    allowed_origins: AllowedOrigins = None,
    log_level: LogLevelOption = ServerOptions.log_level,
    log_format: LogFormatOption = ServerOptions.log_format,
    max_queue: MaxQueue = ServerOptions.max_queue,
    drain_timeout: DrainTimeout = ServerOptions.drain_timeout,
    stall_timeout: StallTimeout = ServerOptions.stall_timeout,
    replicas: Replicas = None,
    max_replicas: MaxReplicas = None,
    ray_address: RayAddress = None,
) -> None:
    """Serve a model over HTTP.

    Every option is also an environment variable: --cache-budget is STATESERVE_CACHE_BUDGET.
    """
    configure_logging(log_level, log_format)
    model_options = ModelOptions(
        model=model,
        revision=revision,
        cache=cache,
        cache_options=parse_cache_options(cache_options),
        cache_budget=cache_budget,
        host_cache_budget=host_cache_budget,
        disk_cache=disk_cache,
        disk_cache_budget=disk_cache_budget,
        block_size=block_size,
        max_context=max_context,
        prefix_cache=not no_prefix_cache,
        drafts=not no_drafts,
        kv_dtype=kv_dtype,
        state_dtype=state_dtype,
        window=window,
        sinks=sinks,
        full_attention_layers=parse_layer_selection(full_attention_layers),
        kv_heads=kv_heads,
        ssm=ssm,
        state_size=state_size,
        weights=weights,
        random_weights=random_weights,
        device=device,
        threads=threads,
        backend=backend,
    )
    server_options = ServerOptions(
        tokenizer=tokenizer,
        chat_template=chat_template,
        served_model_name=served_model_name,
        generation_config=generation_config,
        host=host,
        port=port,
        api_keys=tuple(api_keys or ()),
        no_api_key=no_api_key,
        metrics_key=metrics_key,
        allowed_hosts=tuple(allowed_hosts or ()),
        allowed_origins=tuple(map(parse_origin, allowed_origins or ())),
        log_level=log_level,
        log_format=log_format,
        force_drafts=force_drafts,
        max_queue=max_queue,
        drain_timeout=drain_timeout,
        stall_timeout=stall_timeout,
        replicas=replicas,
        max_replicas=max_replicas,
        ray_address=ray_address,
    )

    from server.launcher import launch_server

    launch_server(model_options, server_options)
