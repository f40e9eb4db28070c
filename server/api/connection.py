"""The HTTP/1.1 protocol of one connection: uvicorn's, with read timeouts, size limits and declined upgrades."""

import asyncio
import resource
from collections import OrderedDict
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from server.api.errors import APIError
from server.api.json_body import MAX_BODY_BYTES
from server.api.request_log import UNKNOWN_ROUTE, record_request

MAX_HEADER_BYTES = 512 << 10
READ_TIMEOUT_SECONDS = 30
MIN_BODY_BYTES_PER_SECOND = 1024
KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, or one may reuse a connection just as it closes
SHUTDOWN_READ_TIMEOUT_SECONDS = 1


class HttpConnection(HttpToolsProtocol):
    """Closes the connection if the client is too slow. No timeout runs while a complete request awaits its response.

    `READ_TIMEOUT_SECONDS` limits the wait for a new connection's first byte, the time from a request's first byte to
    the end of its headers, and how far its body may fall behind `MIN_BODY_BYTES_PER_SECOND`.
    """

    #: The connections that wait for their client, least recently active first. Per process, like file descriptors.
    _waiting: ClassVar[OrderedDict["HttpConnection", None]] = OrderedDict()

    _read_deadline = 0.0
    _is_reading_request = False
    _is_shutting_down = False
    _header_bytes = 0  # or trailer bytes; httptools buffers both without a limit
    _body_bytes = 0
    _keep_alive_after_continue = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._evict_waiting_connection()
        self._reset_deadline(READ_TIMEOUT_SECONDS)
        self._timer = self.loop.call_later(READ_TIMEOUT_SECONDS, self._check_deadline)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._waiting.pop(self, None)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._is_shutting_down = True
        self._timer.cancel()
        self._timer = self.loop.call_later(SHUTDOWN_READ_TIMEOUT_SECONDS, self._check_deadline)
        super().shutdown()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self._parse_data(memoryview(data))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("Invalid HTTP request received.")
            return
        if self._is_reading_request:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are larger than the limit of {MAX_HEADER_BYTES:,} bytes.")

    def send_400_response(self, msg: str) -> None:
        self._record_error(APIError(400, msg))
        super().send_400_response(msg)

    def _parse_data(self, data: memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            self._decline_upgrade()

    def _decline_upgrade(self) -> None:
        """Parse the headers again without `Upgrade`, because httptools skips the body of a request that has it.

        Raises HttpParserUpgrade for CONNECT, which is an upgrade whatever its headers.
        """
        version = self.parser.get_http_version().encode()
        request_line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
        header_lines = [b"%b: %b\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)  # after `Connection: close`, the old one ignores all input
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self.parser.feed_data(b"".join([request_line, *header_lines, b"\r\n"]))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_reading_request = True
        self._header_bytes = 0
        self._body_bytes = 0
        self._reset_deadline(READ_TIMEOUT_SECONDS)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._header_bytes = 0
        self._reset_deadline(READ_TIMEOUT_SECONDS)
        if self.expect_100_continue:
            # After an early response the client may omit the body, and its next request would be parsed as that body.
            self._keep_alive_after_continue = self.cycle.keep_alive
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._restore_keep_alive()
        self._header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes <= MAX_BODY_BYTES:  # a rejected body is discarded, but not indefinitely
            remaining_seconds = self._read_deadline - self.loop.time() + len(body) / MIN_BODY_BYTES_PER_SECOND
            self._reset_deadline(min(remaining_seconds, READ_TIMEOUT_SECONDS))

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._restore_keep_alive()
        self._is_reading_request = False
        self._reset_deadline(KEEP_ALIVE_SECONDS)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.transport.is_closing():
            self._reset_deadline(READ_TIMEOUT_SECONDS if self._is_reading_request else KEEP_ALIVE_SECONDS)

    def _restore_keep_alive(self) -> None:
        if self._keep_alive_after_continue and not (self.cycle.response_started or self._is_shutting_down):
            self.cycle.keep_alive = True
        self._keep_alive_after_continue = False

    def _is_reading_body(self) -> bool:
        return self._is_reading_request and self.cycle is not None and self.cycle.scope is self.scope

    def _record_error(self, error: APIError) -> None:
        """Log the request that is being read, or leave that to the middleware if the application has received it."""
        if self._is_reading_body():
            self.scope["error"] = error  # type: ignore[typeddict-unknown-key]
        else:
            record_request({"route": UNKNOWN_ROUTE, "status": error.status_code, "error": error.type})

    def _is_response_pending(self) -> bool:
        """Whether a request was received in full, and its response has not ended."""
        if self.pipeline:
            return True
        return self.cycle is not None and not (self.cycle.more_body or self.cycle.response_complete)

    def _reset_deadline(self, timeout_seconds: float) -> None:
        self._read_deadline = self.loop.time() + timeout_seconds
        self._waiting.pop(self, None)
        if not self._is_response_pending():
            self._waiting[self] = None

    def _check_deadline(self) -> None:
        """The one timer of a connection. Requests only move `_read_deadline`, which is cheaper than a new timer."""
        delay: float = SHUTDOWN_READ_TIMEOUT_SECONDS if self._is_shutting_down else READ_TIMEOUT_SECONDS
        if not self._is_response_pending():
            if self._is_shutting_down:
                self._close_with_error(503, "the server is shutting down")
                return
            delay = min(delay, self._read_deadline - self.loop.time())
        if delay > 0:
            self._timer = self.loop.call_later(delay, self._check_deadline)
            return
        message = (
            f"the request timed out: its headers must arrive within {READ_TIMEOUT_SECONDS} seconds, "
            f"and its body at {MIN_BODY_BYTES_PER_SECOND:,} bytes per second or more"
        )
        self._close_with_error(408, message)

    def _evict_waiting_connection(self) -> None:
        """Keep file descriptors available for new connections, and for a gateway's connections to its replicas."""
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The second condition protects new connections when most of the others have responses in progress.
        if len(self.connections) > descriptor_limit // 2 and len(self._waiting) > descriptor_limit // 8:
            next(iter(self._waiting))._close_with_error(503, "the server has too many open connections")

    def _close_with_error(self, status: int, message: str) -> None:
        """Close the connection. Only an incomplete request that has no response yet receives the error."""
        self._waiting.pop(self, None)
        if self.transport.is_closing():
            return
        if self._is_reading_request and not (self._is_reading_body() and self.cycle.response_started):
            error = APIError(status, message)
            self._record_error(error)
            response = error.render(self.url.decode("latin-1"))
            headers = [*self.server_state.default_headers, *response.raw_headers, (b"connection", b"close")]
            header_lines = [b"%b: %b\r\n" % header for header in headers]
            self.transport.write(b"".join([STATUS_LINE[status], *header_lines, b"\r\n", response.body]))
        if self.cycle is not None:
            self.cycle.disconnected = True  # the application must not write before `connection_lost` runs
        self.transport.close()
