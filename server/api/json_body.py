"""Reads a request's body up to a size limit, as JSON whatever its Content-Type, since `curl -d` sends another."""

import json
import time
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Body
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from server.api.errors import CLIENT_CLOSED_STATUS, APIError

MAX_BODY_BYTES = 8 << 20  # a million token ids fit
MAX_SMALL_BODY_BYTES = 4096  # up to this size, tokenizing takes less time than switching to a thread


def make_body_parameter(example: dict[str, Any]) -> Any:
    """Return the annotation that marks a parameter as the body, with the `example` that /docs shows."""
    return Body(openapi_examples={"example": {"value": example}})


def has_large_body(request: Request) -> bool:
    return request.scope["body_bytes"] > MAX_SMALL_BODY_BYTES


def _check_body_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise APIError(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")


class _JsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            _check_body_size(int(self.headers.get("content-length", 0)))  # before reading sends `100 Continue`
            chunks = []
            size = 0
            try:
                async for chunk in self.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    _check_body_size(size)
            except ClientDisconnect:
                raise APIError(CLIENT_CLOSED_STATUS, "the connection closed before the end of the body") from None
            self._body = b"".join(chunks)
            self.scope["body_bytes"] = size
            self.scope["arrival_time"] = time.monotonic()
        return self._body

    async def json(self) -> Any:
        body = await self.body()
        try:  # this parser rejects an unpaired surrogate, and nesting deeper than 200
            return from_json(body.decode(json.detect_encoding(body)), cache_strings="keys")
        except (ValueError, TypeError) as error:
            raise APIError(400, f"the body is not valid JSON: {error}") from None


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            request.scope["headers"] = [(b"content-type", b"application/json"), *request.scope["headers"]]
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_json
