"""Runs `stateserve serve`, with one engine or with replicas, until the process should exit."""

import importlib
import logging
import os
import resource
import signal
from contextlib import suppress
from dataclasses import replace

import uvloop

from llama.options import ModelOptions
from server.api.app_state import start_app_state
from server.api.http_server import listen, serve_http
from server.options import ServerOptions, resolve_drafts

logger = logging.getLogger(__name__)


def launch_server(model_options: ModelOptions, server_options: ServerOptions) -> None:
    listen(server_options).close()  # so that a port in use is reported before the model loads
    allows_drafts, reason = resolve_drafts(model_options, server_options)
    model_options = replace(model_options, drafts=allows_drafts)
    if allows_drafts:
        logger.info(
            "Speculative decoding: allowed (%s); only the CPU back end uses it, on models without SSM layers", reason
        )
    else:
        logger.info("Speculative decoding: off (%s)", reason)
    # There are no requests to drain until `serve_http` replaces these handlers. The engine exits with this process.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, frame: os._exit(128 + number))
    _raise_descriptor_limit()
    if server_options.replicas:
        from server.replicas.run import serve_replicas

        uvloop.run(serve_replicas(model_options, server_options))
    else:
        uvloop.run(_serve_single_engine(model_options, server_options))


def _raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 is lower than the number of requests that the queue holds."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, hard_limit), hard_limit))


async def _serve_single_engine(model_options: ModelOptions, server_options: ServerOptions) -> None:
    # FastAPI is imported after the engine process has started, so that the two load in parallel.
    async with start_app_state(
        model_options, server_options, on_engine_spawned=lambda: importlib.import_module("server.api.app")
    ) as state:
        from server.api.app import build_app

        await serve_http(build_app(state), state.name, state.engine, server_options)
