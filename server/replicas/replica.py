"""The Ray actor of a replica: one engine and the usual HTTP routes, on a port that only the gateway has keys for."""

import asyncio
import logging
import os
import socket
from contextlib import AsyncExitStack
from dataclasses import replace
from unittest import mock

import ray
import uvicorn
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server

from llama.options import ModelOptions
from llama.system_resources import count_usable_cores
from server.api.app import build_app
from server.api.app_state import start_app_state
from server.api.http_server import build_http_config, listen
from server.log_config import configure_logging
from server.options import ServerOptions
from server.replicas.request_summary import RequestSummaryMiddleware

logger = logging.getLogger(__name__)


class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        model_options: ModelOptions,
        server_options: ServerOptions,
        tenants_by_key: dict[str, bytes],
        start_time: int,
    ) -> None:
        # Ray forwards this process's standard error to the gateway's.
        configure_logging(server_options.log_level, server_options.log_format)
        host = ray.util.get_node_ip_address()
        # After this constructor, Serve opens a gRPC port that unpickles its input, by default on every interface.
        mock.patch(
            "ray.serve._private.replica.add_port_to_grpc_server",
            lambda server, address: add_port_to_grpc_server(server, build_address(host, 0)),
        ).start()

        host_share = _compute_host_share()
        num_threads = model_options.threads or max(1, int(count_usable_cores() * host_share))
        model_options = replace(model_options, host_share=host_share, threads=num_threads)
        self._exit_stack = AsyncExitStack()  # never closed: the engine exits with this process
        try:
            app_state = await self._exit_stack.enter_async_context(start_app_state(model_options, server_options))
        except Exception as error:
            logger.error("error: %s", error)
            raise
        self._engine = app_state.engine
        self._disk_cache_id = None  # equal for replicas that share a disk cache
        if model_options.disk_cache:
            self._disk_cache_id = f"{socket.gethostname()}:{model_options.disk_cache}"
        app_state.start_time = start_time  # so that /v1/models is the same on every replica

        http_options = ServerOptions(host=host, port=0, api_keys=tuple(tenants_by_key))
        listener = listen(http_options)
        self._url = f"http://{build_address(host, listener.getsockname()[1])}"
        app = RequestSummaryMiddleware(build_app(app_state))
        server = uvicorn.Server(
            build_http_config(app, http_options, logs_requests=False, tenants_by_key=tenants_by_key)
        )
        self._tasks = [asyncio.create_task(server.serve([listener])), asyncio.create_task(self._watch_engine())]

    async def record_replica_metadata(self) -> dict[str, str | None]:
        return {"url": self._url, "disk_cache": self._disk_cache_id}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._engine.stats
        usage = sum(stats.cache_usage.active_bytes.values()) / stats.cache_usage.budget_bytes
        return {"running": stats.num_running, "waiting": stats.num_waiting, "usage": usage}

    async def _watch_engine(self) -> None:
        """Exit when the engine stops. Ray replaces a dead replica at once, but an unhealthy one after three checks."""
        await self._engine.stopped.wait()
        logger.error("error: %s", self._engine.failure)
        os._exit(1)


def _compute_host_share() -> float:
    """Return the fraction of its node's CPUs that Ray has assigned to this actor."""
    context = ray.get_runtime_context()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    return context.get_assigned_resources()["CPU"] / node["Resources"]["CPU"]
