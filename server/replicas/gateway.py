"""The public HTTP server of a deployment with replicas.

/health, /metrics, /arena and DELETE /cache go to all replicas. For any other request, the gateway asks Ray's router
for a replica, and proxies the request to that replica's private HTTP port. Ray places, monitors, replaces and scales
the replicas; prompts, completions and API keys never pass through it.
"""

import json
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, FastAPI, Query, Request, Response
from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from cache.block_pool import summarize_page_states
from server.api.app import add_error_handlers
from server.api.errors import APIError
from server.api.json_body import JsonRoute
from server.api.request_log import HTTP_REQUESTS
from server.api.status import MAX_CELLS, METRICS_TYPE
from server.metrics import LabeledCollector
from server.replicas.proxy import NO_REPLICA_MESSAGE, ProxyResponse
from server.replicas.replica_pool import ANONYMOUS_TENANT, ReplicaPool
from server.replicas.routing import RoutingContext, compute_prefix_hashes

router = APIRouter(route_class=JsonRoute)


def build_gateway(replica_pool: ReplicaPool, model_name: str) -> FastAPI:
    disable_created_metrics()
    app = FastAPI(openapi_url=None)  # /openapi.json is proxied to a replica
    app.state.replica_pool = replica_pool
    app.state.model_name = model_name
    app.include_router(router)
    add_error_handlers(app)
    return app


async def _query_replicas(request: Request, path: str) -> dict[str, str]:
    responses: dict[str, str] = await request.app.state.replica_pool.query_replicas(path)
    if not responses:
        raise APIError(503, NO_REPLICA_MESSAGE)
    return responses


@router.get("/health")
async def get_health(request: Request) -> dict[str, str]:
    await _query_replicas(request, "/health")
    return {"status": "ok"}


@router.get("/metrics")
async def get_metrics(request: Request) -> Response:
    """The replicas' samples get the label `replica`. The gateway itself counts the HTTP requests."""
    scrapes = await _query_replicas(request, "/metrics")
    groups = [(text_string_to_metric_families(text), {"replica": replica_id}) for replica_id, text in scrapes.items()]
    collector = LabeledCollector([*groups, (HTTP_REQUESTS.collect(), {"model_name": request.app.state.model_name})])
    return Response(generate_latest(collector), media_type=METRICS_TYPE)


@router.get("/arena")
async def get_page_map(request: Request, cells: Annotated[int, Query(ge=1, le=MAX_CELLS)] = 1024) -> dict[str, Any]:
    """Concatenate the used parts of the replicas' page maps."""
    responses = await _query_replicas(request, f"/arena?cells={cells}")
    page_maps = [json.loads(text) for text in responses.values()]
    page_states = np.concatenate(
        [np.repeat(np.array(page_map["cells"], np.uint8), page_map["pages_per_cell"]) for page_map in page_maps]
    )
    pages_per_cell, cell_states = summarize_page_states(page_states, cells)
    num_pages = sum(page_map["pages"] for page_map in page_maps)
    return page_maps[0] | {"pages": num_pages, "pages_per_cell": pages_per_cell, "cells": cell_states.tolist()}


@router.delete("/cache")
async def clear_cache(request: Request) -> dict[str, str]:
    if not await request.app.state.replica_pool.clear_caches(request.scope.get("tenant", ANONYMOUS_TENANT)):
        raise APIError(503, "not every replica has cleared its cache; try again shortly")
    return {"status": "ok"}


@router.api_route("/{path:path}", methods=["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
async def forward_request(request: Request) -> Response:
    body = await request.body()
    prefix_hashes = []
    with suppress(APIError):  # the replica reports an invalid body
        prefix_hashes = compute_prefix_hashes(await request.json(), request.scope.get("tenant", b""))
    return ProxyResponse(request.app.state.replica_pool, RoutingContext(prefix_hashes=prefix_hashes), body)
