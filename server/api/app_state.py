"""The state that the routes share: one engine process, with its tokenizer and metrics."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TypeVar

from prometheus_client import CollectorRegistry, Info, disable_created_metrics
from starlette.requests import Request

from llama.cache_config import build_alternative_configs
from llama.checkpoint.hub import get_snapshot_commit
from llama.options import ModelOptions
from llama.system_resources import check_process_memory_limits
from server.api.engine_metrics import EngineCollector
from server.engine.client import EngineClient
from server.metrics import PREFIX, RequestMetrics
from server.options import ServerOptions
from server.processing.errors import RequestError
from server.processing.sampling_defaults import load_sampling_defaults
from server.processing.served_model import ServedModel, build_tokenizer_info, fetch_model, load_model_tokenizer

VERSION = version("stateserve")
NUM_EXECUTOR_THREADS = 2  # few, because tokenizing a large text takes much memory

T = TypeVar("T")


@dataclass(kw_only=True)
class AppState:
    name: str  # the model's name in requests and responses
    commit: str | None  # of the hub repository; None for a local checkpoint
    options: ServerOptions
    has_random_weights: bool
    model: ServedModel
    engine: EngineClient
    metrics: RequestMetrics
    start_time: int = field(default_factory=lambda: int(time.time()))
    executor: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(NUM_EXECUTOR_THREADS))
    num_preprocessing: int = 0  # requests that have not reached the engine's queue yet

    def check_model_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"the model {name[:200]!r} is not served here; {self.name!r} is"
            raise RequestError(message, status=404, param="model", code="model_not_found")

    async def run_in_executor_if_large(self, function: Callable[[], T], is_large: bool) -> T:
        """Large prompts, grammars and responses are handled in a thread, so that streams and /health continue."""
        if is_large:
            return await asyncio.get_running_loop().run_in_executor(self.executor, function)
        return function()


def get_app_state(request: Request) -> AppState:
    return request.app.state.app_state


@asynccontextmanager
async def start_app_state(
    model_options: ModelOptions, server_options: ServerOptions, on_engine_spawned: Callable[[], object] = lambda: None
) -> AsyncIterator[AppState]:
    """The engine loads in its own process, while this one loads the tokenizer and calls `on_engine_spawned`."""
    check_process_memory_limits()
    engine = EngineClient()
    try:
        directory, trained_config = fetch_model(model_options, server_options.tokenizer)
        engine.load(model_options, directory)
        sampling_defaults = load_sampling_defaults(directory, server_options.generation_config)
        tokenizer = load_model_tokenizer(
            directory, server_options.tokenizer, chat_template=server_options.chat_template
        )
        on_engine_spawned()
        await engine.connect(build_tokenizer_info(tokenizer, trained_config), server_options.stall_timeout)

        model = ServedModel(
            cache_config=engine.cache_config, info=engine.info, tokenizer=tokenizer, sampling_defaults=sampling_defaults
        )
        model.log_summary()
        disable_created_metrics()
        registry = CollectorRegistry()
        alternative_configs = build_alternative_configs(engine.cache_config.trained_config, model_options)
        registry.register(EngineCollector(engine, alternative_configs))
        commit = get_snapshot_commit(directory)
        Info(PREFIX + "build", "What is running.", registry=registry).info(
            {
                "version": VERSION,
                "revision": commit or "",
                "device": engine.info.device,
                "strategy": engine.cache_config.name,
            }
        )
        yield AppState(
            name=server_options.served_model_name or model_options.model,
            commit=commit,
            options=server_options,
            has_random_weights=model_options.random_weights,
            model=model,
            engine=engine,
            metrics=RequestMetrics(registry, alternative_configs),
        )
        await engine.flush_tiers()
    finally:
        engine.stop("the server is shutting down")
        engine.process.wait()
