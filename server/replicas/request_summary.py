"""Carries a request's log fields from its replica to the gateway, which writes the request log.

They are a header of an ordinary response, and an unterminated comment after a stream's last event. The gateway
removes both.
"""

from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api.request_log import summarize_request

SUMMARY_HEADER = "x-stateserve-summary"
_COMMENT_PREFIX = b":"


class RequestSummaryMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_stream = False

        async def send_with_summary(message: Message) -> None:
            nonlocal is_stream
            if message["type"] == "http.response.start":
                is_stream = Headers(raw=message["headers"]).get("content-type", "").startswith("text/event-stream")
                if not is_stream:
                    message["headers"] = [*message["headers"], (SUMMARY_HEADER.encode(), _encode_summary(scope))]
            elif is_stream and not message.get("more_body"):
                message["body"] += _COMMENT_PREFIX + _encode_summary(scope)
            await send(message)

        await self._app(scope, receive, send_with_summary)


def _encode_summary(scope: Scope) -> bytes:
    return msgspec.json.encode(summarize_request(scope))


def decode_summary(data: bytes) -> dict[str, Any]:
    """`data` is the header's value or the stream's comment."""
    return msgspec.json.decode(data.removeprefix(_COMMENT_PREFIX))
