"""Proxies one request to a replica. Until the response has started, a failed attempt is retried on another replica."""

import asyncio

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.api.errors import CLIENT_CLOSED_STATUS, MESSAGES_PATH, RESPONSES_PATH, APIError
from server.api.sse import encode_events
from server.replicas.replica_pool import REPLICA_TIMEOUT_SECONDS, ReplicaPool
from server.replicas.request_summary import SUMMARY_HEADER, decode_summary
from server.replicas.routing import RoutingContext

MAX_ATTEMPTS = 3  # so that a request that crashes replicas can't crash all of them
NO_REPLICA_MESSAGE = "no replica is ready; try again shortly"
REPLICA_DIED_MESSAGE = "the replica that had this request died"
_UNFORWARDED_HEADERS = {b"date", b"connection", b"transfer-encoding", SUMMARY_HEADER.encode()}
_ERROR_EVENT_PREFIXES = (b'data: {"error"', b"event: error\n")


class ProxyResponse(Response):
    def __init__(self, replica_pool: ReplicaPool, routing_context: RoutingContext, request_body: bytes) -> None:
        self.background = None
        self._pool = replica_pool
        self._routing_context = routing_context
        self._request_body = request_body
        self._has_started = False
        self._has_finished = False
        self._num_sent_events = 0
        self._summary = b"{}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        proxy_task = asyncio.create_task(self._try_replicas(scope, send))
        # The body has been read, so the only remaining ASGI message is the disconnect.
        disconnect_task = asyncio.ensure_future(receive())
        shutdown_task = asyncio.create_task(self._pool.stopped.wait())
        tasks = [proxy_task, disconnect_task, shutdown_task]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if proxy_task.done():
            error = proxy_task.result()
        elif self._pool.failure:
            error = APIError(503, self._pool.failure)
        else:
            error = APIError(CLIENT_CLOSED_STATUS, "the client has disconnected")
        for task in tasks:
            task.cancel()  # for `proxy_task`, this closes the connection, so the replica aborts the request
        if self._has_finished:
            scope["replica_summary"] = decode_summary(self._summary)
            if "error" not in scope["replica_summary"]:
                self._pool.router.policy.record_completion(self._routing_context)
        elif self._has_started:
            scope["error"] = error
            await send({"type": "http.response.body", "body": self._encode_error_event(error, scope["path"])})
        else:
            await error.to_response()(scope, receive, send)

    def _encode_error_event(self, error: APIError, path: str) -> bytes:
        events_by_path = {
            MESSAGES_PATH: error.build_anthropic_body(),
            RESPONSES_PATH: error.build_responses_event(self._num_sent_events),
        }
        return encode_events([events_by_path.get(path, error.body)], has_names=path in events_by_path, is_last=True)

    async def _try_replicas(self, scope: Scope, send: Send) -> APIError:
        """Proxy the request. The returned error applies only if the response has not finished."""
        pool = self._pool
        context = self._routing_context
        if not pool.router.replica_urls:
            return APIError(503, NO_REPLICA_MESSAGE)
        # Ray takes up to a minute to remove an unresponsive replica.
        routing_timeout = REPLICA_TIMEOUT_SECONDS if len(pool.router.replica_urls) > 1 else None
        num_attempts = 0
        while True:
            try:
                async with pool.forward_request(context, scope, self._request_body, routing_timeout) as response:
                    if response.status == 429 and pool.has_untried_replica(context):
                        continue
                    if response.status != 503:
                        await self._copy_response(response, send)
            except aiohttp.ClientError:
                pass
            except TimeoutError:
                routing_timeout = None  # repeated timeouts and retries would amplify an overload
                continue
            num_attempts += 1
            if self._has_started or num_attempts == MAX_ATTEMPTS or not pool.has_untried_replica(context):
                return APIError(503, REPLICA_DIED_MESSAGE)

    async def _copy_response(self, response: aiohttp.ClientResponse, send: Send) -> None:
        """Send `response` to the client, unless its first event reports that the replica's engine has stopped."""
        if response.content_type != "text/event-stream":
            self._summary = response.headers.get(SUMMARY_HEADER, "{}").encode()
            await self._send_chunk(response, send, await response.read(), is_last=True)
            return
        partial_event = b""
        last_events = b""
        async for chunk in response.content.iter_any():
            # Only whole events are sent, so that an error event can follow at any time.
            events, separator, partial_event = (partial_event + chunk).rpartition(b"\n\n")
            if not events:
                continue
            # A request with non-finite logits gets an error event too, and would get it from every replica.
            may_retry = not self._has_started and events.startswith(_ERROR_EVENT_PREFIXES)
            if may_retry and await self._pool.is_engine_stopped(response.url.origin()):
                return
            if response.content.at_eof():
                last_events = events + separator
            else:
                self._num_sent_events += events.count(separator) + 1
                await self._send_chunk(response, send, events + separator, is_last=False)
        self._summary = partial_event
        await self._send_chunk(response, send, last_events, is_last=True)

    async def _send_chunk(self, response: aiohttp.ClientResponse, send: Send, chunk: bytes, is_last: bool) -> None:
        if not self._has_started:
            headers = [header for header in response.raw_headers if header[0].lower() not in _UNFORWARDED_HEADERS]
            self._has_started = True
            await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": chunk, "more_body": not is_last})
        self._has_finished = is_last
