"""Runs a server with replicas, from the start of Ray to the exit."""

import asyncio
import logging
import os
import socket

from llama.options import ModelOptions
from llama.system_resources import count_usable_cores
from server.api.http_server import serve_http
from server.options import ServerOptions
from server.replicas.cluster import connect_to_ray

logger = logging.getLogger(__name__)


async def serve_replicas(model_options: ModelOptions, server_options: ServerOptions) -> None:
    ray_address = server_options.ray_address
    # The name is deterministic, so after a host's crash the same command replaces the application left in the cluster.
    application_name = f"stateserve-{socket.gethostname()}-{server_options.port or os.getpid()}"
    logger.info("Starting replicas on %s", f"Ray at {ray_address}" if ray_address else "a local Ray")
    if server_options.log_format == "json":  # Ray's prefix would make the replicas' lines invalid JSON
        os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"
    num_local_cpus = max(count_usable_cores(), server_options.replica_limit * (model_options.threads or 0))
    async with connect_to_ray(ray_address, application_name, num_local_cpus) as exit_descriptor:
        # These import Ray, which must not happen before `connect_to_ray` has set its environment variables.
        from server.replicas.deployment import deploy_replicas
        from server.replicas.gateway import build_gateway

        pool = await deploy_replicas(application_name, model_options, server_options)
        asyncio.get_running_loop().add_reader(exit_descriptor, pool.stop, "one of Ray's own processes died")
        model_name = server_options.served_model_name or model_options.model
        async with pool.session:
            await serve_http(build_gateway(pool, model_name), model_name, pool, server_options)
