"""The routes that describe the server."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import generate_latest

from cache.common.errors import UserError
from cache.strategies.sliding_window import PagedKV, SlidingWindow
from llama.full_attention_layers import list_marked_layers
from server.api.app_state import VERSION, AppState, get_app_state
from server.api.errors import APIError
from server.api.request_log import HTTP_REQUESTS
from server.metrics import LabeledCollector
from server.processing.served_model import ServedModel

MAX_CELLS = 65_536
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter()


@router.get("/health")
async def get_health(request: Request) -> dict[str, str]:
    """Returns 200 while the engine can make progress."""
    if failure := get_app_state(request).engine.failure:
        raise APIError(503, failure)
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def get_metrics(request: Request) -> Response:
    """Prometheus metrics."""
    state = get_app_state(request)
    families = [*state.metrics.registry.collect(), *HTTP_REQUESTS.collect()]
    collector = LabeledCollector([(families, {"model_name": state.name})])
    return Response(generate_latest(collector), media_type=METRICS_TYPE)


@router.get("/version")
async def get_version() -> dict[str, str]:
    """The version of stateserve."""
    return {"version": VERSION}


@router.get("/arena")
async def get_page_map(request: Request, cells: Annotated[int, Query(ge=1, le=MAX_CELLS)] = 1024) -> dict[str, Any]:
    """The states of the pages that were ever used, in at most `cells` runs: 0 free, 1 reusable, 2 active, 3 shared."""
    engine = get_app_state(request).engine
    page_map = await engine.get_page_map(cells)
    if page_map is None:
        raise APIError(503, engine.failure or "")
    return {
        "pages": page_map.num_pages,
        "page_bytes": engine.info.page_bytes,
        "pages_per_cell": page_map.pages_per_cell,
        "cells": list(page_map.cells),
    }


@router.delete("/cache")
async def clear_cache(request: Request) -> dict[str, str]:
    """Drops the calling key's reusable state from memory and from every tier."""
    engine = get_app_state(request).engine
    if not await engine.clear_cache(request.scope.get("tenant", b"")):
        if engine.failure:
            raise APIError(503, engine.failure)
        raise APIError(500, "the disk cache's files could not be deleted; the server's log has the cause")
    return {"status": "ok"}


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """The one model that is served."""
    return {"object": "list", "data": [_describe_model(get_app_state(request))]}


@router.get("/v1/models/{name:path}", include_in_schema=False)
async def get_model(request: Request, name: str) -> dict[str, Any]:
    state = get_app_state(request)
    state.check_model_name(name)
    return _describe_model(state)


def _describe_model(state: AppState) -> dict[str, Any]:
    model = state.model
    strategies = model.cache_config.layout.strategies
    windows = [strategy for strategy in strategies if isinstance(strategy, SlidingWindow)]
    return {
        "id": state.name,
        "object": "model",
        "created": state.start_time,
        "owned_by": "stateserve",
        "revision": state.commit,
        "max_model_len": model.info.max_model_len,
        "vocab_size": model.vocab_size,
        "strategy": model.cache_config.name,
        "cache_formula": " + ".join(strategy.format_formula() for strategy in strategies),
        "cache_windows": [{"window": strategy.window, "sinks": strategy.sinks} for strategy in windows],
        "full_attention_layers": list_marked_layers(model.cache_config.model_config),
        "kv_dtypes": sorted({strategy.dtype for strategy in strategies if isinstance(strategy, PagedKV)}),
        "random_weights": state.has_random_weights,
        "has_tokenizer": model.tokenizer is not None,
        "has_chat_template": _has_chat_template(model),
        "device": model.info.device,
    }


def _has_chat_template(model: ServedModel) -> bool:
    try:
        model.require_tokenizer("messages").get_template_source()
    except UserError:
        return False
    return True
