"""Gives each HTTP request an id, a log line and a count by route and status.

Of what a client sends, only the method and the request id are logged. Error messages are not, since they quote input.
"""

import itertools
import logging
import re
import secrets
import time
from collections.abc import Collection
from typing import Any

from prometheus_client import Counter
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api.auth import PUBLIC_PATHS
from server.api.errors import is_anthropic_path
from server.metrics import PREFIX

logger = logging.getLogger(__name__)

UNKNOWN_ROUTE = "other"
_MODEL_ROUTE_PREFIX = "/v1/models/"
_VALID_REQUEST_ID = re.compile(rb"[ -~]{1,200}")
# Probes, scrapers and the dashboard poll these, so their successful requests are logged at the debug level.
_POLLED_ROUTES = PUBLIC_PATHS | {"/metrics", "/arena", "/v1/models"}

HTTP_REQUESTS = Counter(PREFIX + "http_requests", "HTTP requests that have ended.", ["route", "status"], registry=None)


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp, route_paths: Collection[str]) -> None:
        """A path that is not among `route_paths` is recorded as `UNKNOWN_ROUTE`."""
        self._app = app
        self._route_paths = route_paths
        # `rate()` misses the first increment of a series, so those that alerts use start at zero.
        for route, status in itertools.product(sorted(set(route_paths) - _POLLED_ROUTES), (200, 500, 503)):
            HTTP_REQUESTS.labels(route, status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        request_id = _resolve_request_id(scope)
        id_headers = [(b"x-request-id", request_id)]
        if is_anthropic_path(scope["path"]):
            id_headers.append((b"request-id", request_id))
        status = 500  # if the application raises before it responds

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *id_headers]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500  # also for a stream that has started
            raise
        finally:
            fields = {
                "request_id": request_id.decode(),
                "method": scope["method"],
                "route": self._get_route(scope["path"]),
                "status": status,
                "duration_seconds": _round_seconds(time.monotonic() - start_time),
            }
            record_request(fields | scope.get("replica_summary", {}) | summarize_request(scope))

    def _get_route(self, path: str) -> str:
        if path.startswith(_MODEL_ROUTE_PREFIX):
            return _MODEL_ROUTE_PREFIX + "{name}"
        return path if path in self._route_paths else UNKNOWN_ROUTE


def record_request(fields: dict[str, Any]) -> None:
    """Count and log a request that has ended. `fields` has at least "route" and "status"."""
    route = fields["route"]
    status = fields["status"]
    HTTP_REQUESTS.labels(route, status).inc()
    if status >= 500:
        level = logging.ERROR
    elif status >= 400:
        level = logging.WARNING
    elif route in _POLLED_ROUTES:
        level = logging.DEBUG
    else:
        level = logging.INFO
    logger.log(level, "request", extra={"fields": fields})


def summarize_request(scope: Scope) -> dict[str, Any]:
    """Return the log fields of the `GenerationResponse` and the `APIError` that the application has left in `scope`.

    An error's status replaces the 200 of a stream that has started.
    """
    fields: dict[str, Any] = {}
    error = scope.get("error")
    if generation := scope.get("generation"):
        error = error or generation.error
        choices = generation.choices
        first_samples = choices[:: generation.num_samples]  # each prompt counts once, as in `usage`
        first_choice = choices[0]
        fields = {
            "prompt_tokens": sum(len(choice.request.prompt) for choice in first_samples),
            "completion_tokens": sum(choice.num_completion_tokens for choice in choices),
            "cached_tokens": sum(choice.num_cached_tokens for choice in first_samples),
            "miss_reason": first_choice.miss_reason,
            "finish_reason": first_choice.finish_reason,
            "queue_seconds": _round_seconds(first_choice.queue_seconds or None),
            "ttft_seconds": _round_seconds(first_choice.first_token_seconds),
        }
    if error:
        fields |= {"status": error.status_code, "error": error.code or error.type}
    return fields


def _resolve_request_id(scope: Scope) -> bytes:
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _VALID_REQUEST_ID.fullmatch(value.strip()):
            return value.strip()
    return secrets.token_hex(16).encode()


def _round_seconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 4)
