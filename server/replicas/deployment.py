"""Divides the cluster's resources among the replicas, and deploys them on Ray Serve."""

import asyncio
import math
import re
import secrets
import time
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from cache.common.errors import UserError
from cache.common.units import format_size
from llama.options import ModelOptions
from llama.system_resources import get_available_host_memory
from server.options import ServerOptions
from server.replicas.autoscaling import compute_target_replicas
from server.replicas.replica import Replica
from server.replicas.replica_pool import ANONYMOUS_TENANT, ReplicaPool
from server.replicas.routing import PrefixRouter, RoutingContext

SCALE_DOWN_DRAIN_SECONDS = 300
# Ray would log a traceback for every failure. The replicas log their own errors.
_RAY_LOGGING_CONFIG = {"log_level": "CRITICAL", "enable_access_log": False}
# Given the path of the defining module, Ray would use a copy of the class, and `instance` would stay unset.
_ROUTER_IMPORT_PATH = f"{__name__}.{PrefixRouter.__name__}"


async def deploy_replicas(
    application_name: str, model_options: ModelOptions, server_options: ServerOptions
) -> ReplicaPool:
    """Return when every replica accepts requests. Raises `UserError` if they fail to start."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not server_options.ray_address and model_options.device != "cpu" and any(node.get("GPU") for node in nodes):
        from llama.device import choose_device  # imports torch, which the gateway otherwise doesn't need

        if choose_device(model_options.device).type == "cpu":  # Ray also counts unsupported GPUs
            model_options = replace(model_options, device="cpu")
    if model_options.disk_cache:  # a replica may have another working directory
        model_options = replace(model_options, disk_cache=str(Path(model_options.disk_cache).expanduser().absolute()))
    deployment = _define_deployment(compute_replica_resources(nodes, model_options, server_options), server_options)

    # Each API key maps to an internal key, so the replicas isolate the tenants' caches but never see the real keys.
    # The tenants are those of a single server, so a disk cache outlives the internal keys.
    tenants = [ANONYMOUS_TENANT, *(sha256(key.encode()).digest() for key in server_options.api_keys)]
    keys_by_tenant = {tenant: secrets.token_hex(32) for tenant in tenants}
    tenants_by_key = {key: tenant for tenant, key in keys_by_tenant.items()}
    replica_options = replace(
        server_options, api_keys=tuple(tenants_by_key) if server_options.api_keys else (), metrics_key=None
    )
    application = deployment.bind(model_options, replica_options, tenants_by_key, int(time.time()))

    def run_application() -> Any:
        serve.start(proxy_location="Disabled", logging_config=_RAY_LOGGING_CONFIG)
        return serve.run(application, name=application_name, route_prefix=None)

    try:
        handle = await asyncio.to_thread(run_application)
    except RuntimeError as error:
        status = (await asyncio.to_thread(serve.status)).applications.get(application_name)
        details = status.deployments[deployment.name].message if status and status.deployments else str(error)
        user_error = re.search(r"UserError: (.*)", details)
        raise UserError(user_error[1] if user_error else f"the replicas did not start: {details}") from None
    context = RoutingContext(prefix_hashes=[])
    async with handle.choose_replica(context):  # Ray constructs the router on first use
        router = PrefixRouter.instance
        router.policy.release(context)
    return ReplicaPool(handle, router, keys_by_tenant)


def compute_replica_resources(
    nodes: list[dict[str, float]], model_options: ModelOptions, server_options: ServerOptions
) -> dict[str, float]:
    """Return the Ray resources of one replica, such that `replica_limit` replicas fit on `nodes`."""
    max_replicas = server_options.replica_limit
    total_gpus = 0 if model_options.device == "cpu" else sum(node.get("GPU", 0) for node in nodes)
    if server_options.ray_address and (total_gpus or model_options.device == "cuda"):
        return {"num_cpus": 1, "num_gpus": 1}  # the cluster's autoscaler may add the missing GPUs
    if 0 < total_gpus < max_replicas and model_options.cache_budget is None:
        raise UserError(
            f"{max_replicas} replicas must share the GPUs ({total_gpus:.0f}), so set each one's --cache-budget"
        )
    if not total_gpus and not server_options.ray_address:
        _check_total_cache_budget(max_replicas, model_options.cache_budget or 0)

    cpus_per_node = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    replicas_per_node = math.ceil(max_replicas / len(cpus_per_node))
    num_cpus = model_options.threads or min(cpus_per_node) / replicas_per_node
    return {
        "num_cpus": int(num_cpus) if num_cpus >= 1 else _round_down_resource(num_cpus),
        "num_gpus": _round_down_resource(1 / math.ceil(max_replicas / total_gpus)) if total_gpus else 0,
    }


def _define_deployment(resources: dict[str, float], server_options: ServerOptions) -> Any:
    return serve.deployment(
        Replica,
        ray_actor_options=resources,
        max_ongoing_requests=1 << 30,  # each replica enforces --max-queue itself
        max_constructor_retry_count=1,
        health_check_period_s=1,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=SCALE_DOWN_DRAIN_SECONDS,
        logging_config=_RAY_LOGGING_CONFIG,
        request_router_config={"request_router_class": _ROUTER_IMPORT_PATH},
        autoscaling_config=AutoscalingConfig(
            min_replicas=server_options.replicas or 1,
            max_replicas=server_options.replica_limit,
            look_back_period_s=15,
            upscale_delay_s=5,
            downscale_delay_s=300,
            policy=AutoscalingPolicy(policy_function=compute_target_replicas),
        ),
    )


def _check_total_cache_budget(num_replicas: int, budget_bytes: int) -> None:
    """A replica checks only its own budget, and its pages become resident only as the cache fills."""
    total_bytes = num_replicas * budget_bytes
    available_bytes = get_available_host_memory()
    if total_bytes > available_bytes:
        raise UserError(
            f"{num_replicas} times --cache-budget is {format_size(total_bytes)}, "
            f"and {format_size(available_bytes)} are free"
        )


def _round_down_resource(amount: float) -> float:
    """Ray's resolution is 1/10,000, and amounts that were rounded up would sum to more than the node has."""
    return math.floor(amount * 10_000) / 10_000
