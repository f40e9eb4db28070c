"""Serves an ASGI application with uvicorn: the listening socket, the signals, and graceful shutdown."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Mapping
from types import FrameType
from typing import Protocol

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from cache.common.errors import UserError
from server.options import ServerOptions

logger = logging.getLogger(__name__)

BACKLOG = 4096
SEND_TIMEOUT_SECONDS = 60  # after this, the kernel drops a connection whose peer accepts no more bytes
FLUSH_TIMEOUT_SECONDS = 2  # for sending the error responses at the end of a drain


class Stoppable(Protocol):
    """An engine client or a pool of replicas. `stop` fails the requests in progress, and sets the two attributes."""

    failure: str | None
    stopped: asyncio.Event

    def stop(self, reason: str) -> None: ...


def listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(options.host, options.port, family)[0][4]
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        error_number = getattr(error, "errno", None) or 0
        reason = os.strerror(error_number).lower() if error_number > 0 else "no such address"
        raise UserError(f"can't listen on --host {options.host} --port {options.port}: {reason}") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SEND_TIMEOUT_SECONDS * 1000)
    return listener


class _DrainingServer(uvicorn.Server):
    """The first signal gives the requests in progress `drain_timeout` seconds. A second one fails them at once."""

    def __init__(self, config: uvicorn.Config, engine: Stoppable, drain_timeout: int) -> None:
        super().__init__(config)
        self._engine = engine
        self._drain_timeout = drain_timeout

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        loop = asyncio.get_running_loop()
        delay = 0 if self.should_exit else self._drain_timeout
        loop.call_soon_threadsafe(loop.call_later, delay, self._engine.stop, "the server is shutting down")
        self.should_exit = True


def build_http_config(
    app: ASGIApp,
    options: ServerOptions,
    *,
    logs_requests: bool = True,
    tenants_by_key: Mapping[str, bytes] | None = None,
) -> uvicorn.Config:
    # These import FastAPI, which the launcher delays until the engine process has started.
    from server.api.app import ROUTE_PATHS
    from server.api.auth import AuthMiddleware
    from server.api.connection import KEEP_ALIVE_SECONDS, HttpConnection
    from server.api.request_log import RequestLogMiddleware

    app = AuthMiddleware(app, options, tenants_by_key)
    if options.allowed_origins:  # outside the key check, because a preflight request has no key
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
        )
    if logs_requests:
        app = RequestLogMiddleware(app, ROUTE_PATHS)
    return uvicorn.Config(
        app,
        http=HttpConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )


async def serve_http(app: ASGIApp, name: str, engine: Stoppable, options: ServerOptions) -> None:
    """Serve `app` until a signal's drain ends. Raises `UserError` if `engine` fails before a signal arrives."""
    server = _DrainingServer(build_http_config(app, options), engine, options.drain_timeout)
    listener = listen(options)
    host, port = listener.getsockname()[:2]
    gc.freeze()  # otherwise each full collection visits every imported object, which delays the streams
    serve_task = asyncio.create_task(server.serve([listener]))
    await asyncio.sleep(0)  # lets uvicorn install its signal handlers
    logger.info("Serving %s at http://%s:%d", name, f"[{host}]" if ":" in host else host, port)

    stop_task = asyncio.create_task(engine.stopped.wait())
    await asyncio.wait([serve_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
    was_signaled = server.should_exit
    server.should_exit = True
    await asyncio.wait([serve_task], timeout=FLUSH_TIMEOUT_SECONDS)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await serve_task
    if not was_signaled:
        raise UserError(engine.failure)
