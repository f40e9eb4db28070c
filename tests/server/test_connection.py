"""Read timeouts, connection eviction and declined upgrades, on an in-process server with short timeouts."""

import asyncio
import json
import logging
import select
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
import uvloop
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from server.api import connection
from server.api.errors import handle_error
from server.api.http_server import build_http_config, listen
from server.api.json_body import MAX_BODY_BYTES, JsonRoute
from server.options import ServerOptions
from tests.utils.server import wait_until

TIMEOUT_SECONDS = 0.4
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\n\r\n"
H2C_HEADERS = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA")


def build_headers(*lines, key="key", path="/echo"):
    return "\r\n".join([f"POST {path} HTTP/1.1", f"Authorization: Bearer {key}", *lines, "", ""]).encode()


def build_app(release):
    app = FastAPI(exception_handlers={HTTPException: handle_error})
    app.router.route_class = JsonRoute

    @app.get("/health")
    async def get_health():
        return "ok"

    @app.post("/echo")
    async def echo_body(request: Request):
        return await request.json()

    @app.post("/delayed")
    async def echo_after_release(request: Request):
        body = await request.json()
        await asyncio.to_thread(release.wait)
        return body

    return app


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(connection, "READ_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", TIMEOUT_SECONDS)


@pytest.fixture
def server(monkeypatch, caplog):
    """Fails the test if the server logs an exception. Responses of /delayed wait for `release`."""
    options = ServerOptions(port=0, api_keys=("key",))
    release = threading.Event()
    instance = uvicorn.Server(build_http_config(build_app(release), options))
    monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
    listener = listen(options)
    address = listener.getsockname()
    thread = threading.Thread(target=uvloop.run, args=[instance.serve([listener])], daemon=True)
    thread.start()
    wait_until(lambda: instance.started)
    with ExitStack() as sockets:

        def connect(data=b""):
            client = sockets.enter_context(socket.create_connection(address, timeout=10))
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.sendall(data)
            return client

        url = f"http://127.0.0.1:{address[1]}"
        yield SimpleNamespace(connect=connect, url=url, release=release, instance=instance, thread=thread)
    release.set()
    instance.should_exit = True
    thread.join()
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not [record for record in errors if record.name != "server.api.request_log"]


def read_response(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, json.loads(response.read())


def read_until_closed(client):
    with client.makefile("rb") as stream:
        return stream.read()


def is_readable(client, timeout_seconds=0):
    return bool(select.select([client], [], [], timeout_seconds)[0])


def send_until_closed(client, data):
    with suppress(ConnectionError):
        for _ in range(500):
            if is_readable(client, 0.02) and not client.recv(4096):
                return
            client.sendall(data)
        pytest.fail("the connection stayed open")


@pytest.mark.parametrize("is_reused", [False, True])
def test_stalled_connections_are_closed(short_timeouts, server, is_reused):
    clients = []
    for data in (b"", b"POST /echo HTTP/1.1\r\nHo", build_headers("Content-Length: 9") + b"[1"):
        client = server.connect()
        if is_reused:
            client.sendall(HEALTH_REQUEST)
            assert read_response(client) == (200, "ok")
        client.sendall(data)
        clients.append(client)
    for client in clients[1:]:
        status, body = read_response(client)
        assert status == 408 and f"{TIMEOUT_SECONDS} seconds" in body["error"]["message"]
    assert [read_until_closed(client) for client in clients] == [b""] * 3


@pytest.mark.parametrize(
    ("start", "increment"),
    [
        pytest.param(b"GET /health HTTP/1.1\r\nX: ", b"a", id="header"),
        pytest.param(HEALTH_REQUEST, b"\r\n", id="blank lines after a response"),
        pytest.param(build_headers("Content-Length: 9999"), b" ", id="body"),
        pytest.param(build_headers("Content-Length: 9999", *H2C_HEADERS), b" ", id="body after Upgrade"),
        pytest.param(build_headers("Content-Length: 999999") + b" " * 900_000, b" ", id="body after a fast start"),
        pytest.param(build_headers("Transfer-Encoding: chunked") + b"0\r\nX: ", b"a" * 100, id="trailer"),
        pytest.param(build_headers("Content-Length: 9999", key="wrong"), b" ", id="body after 401"),
        pytest.param(build_headers(f"Content-Length: {1 << 40}"), b" ", id="body after 413"),
        pytest.param(build_headers(f"Content-Length: {1 << 40}"), b" " * (1 << 20), id="endless body after 413"),
        pytest.param(HEALTH_REQUEST + build_headers("Content-Length: 9999"), b" ", id="pipelined body"),
    ],
)
def test_trickled_input_does_not_keep_a_connection_open(short_timeouts, server, start, increment):
    send_until_closed(server.connect(start), increment)
    wait_until(lambda: not server.instance.server_state.connections)


def test_body_completed_after_an_early_response_starts_the_keep_alive_timeout(short_timeouts, server):
    client = server.connect(build_headers("Content-Length: 2", key="wrong"))
    assert read_response(client)[0] == 401
    client.sendall(b"{}")
    assert read_until_closed(client) == b""


def test_steady_upload_outlasts_the_timeout(short_timeouts, server):
    body = b"[1]".ljust(MAX_BODY_BYTES)
    client = server.connect(build_headers(f"Content-Length: {len(body)}"))
    for offset in range(0, len(body), 1 << 18):
        assert not is_readable(client, TIMEOUT_SECONDS / 10)
        client.sendall(body[offset : offset + (1 << 18)])
    assert read_response(client) == (200, [1])


def test_pending_response_outlasts_the_timeout(short_timeouts, server):
    request = build_headers("Content-Length: 3", path="/delayed") + b"[1]"
    clients = [server.connect(request), server.connect(request + b"GET /hea")]
    for _ in range(2):
        assert read_until_closed(server.connect()) == b""
    server.release.set()
    assert [read_response(client) for client in clients] == [(200, [1])] * 2


def test_oldest_waiting_connections_are_evicted_near_the_descriptor_limit(server, monkeypatch):
    monkeypatch.setattr(connection.resource, "getrlimit", lambda kind: (16, 16))
    active = server.connect(build_headers("Content-Length: 3", path="/delayed") + b"[1]")
    wait_until(lambda: server.instance.server_state.tasks)
    idle = [server.connect() for _ in range(20)]
    assert read_response(server.connect(HEALTH_REQUEST)) == (200, "ok")
    assert [read_until_closed(client) for client in idle[:14]] == [b""] * 14
    assert not any(map(is_readable, idle[14:]))
    server.release.set()
    assert read_response(active) == (200, [1])


def test_shutdown_waits_only_for_complete_requests(server):
    active = server.connect(build_headers("Content-Length: 3", path="/delayed") + b"[1]")
    idle = [server.connect(), server.connect(b"GET /hea")]
    uploading = server.connect(build_headers("Content-Length: 9") + b"[1")
    wait_until(lambda: len(server.instance.server_state.tasks) == 2)
    server.instance.should_exit = True
    assert [read_until_closed(client) for client in idle] == [b"", b""]
    assert read_response(uploading)[0] == 503
    server.release.set()
    assert read_response(active) == (200, [1])
    wait_until(lambda: not server.thread.is_alive(), 10)


@pytest.mark.parametrize("packet_bytes", [1, 4096])
@pytest.mark.parametrize(
    ("framing", "body"), [("Content-Length: 3", b"[1]"), ("Transfer-Encoding: chunked", b"3\r\n[1]\r\n0\r\n\r\n")]
)
@pytest.mark.parametrize("upgrade_headers", [H2C_HEADERS, ("Connection: upgrade", "Upgrade: websocket")])
def test_upgrade_is_declined_and_the_body_is_read(server, upgrade_headers, framing, body, packet_bytes):
    request = build_headers(*upgrade_headers, framing) + body
    client = server.connect()
    for _ in range(2):
        for offset in range(0, len(request), packet_bytes):
            assert not is_readable(client, 0.0005)
            client.sendall(request[offset : offset + packet_bytes])
        assert read_response(client) == (200, [1])


def test_pipelined_upgrade_requests_get_their_own_responses(server):
    first = build_headers(*H2C_HEADERS, "Content-Length: 3") + b"[1]"
    last = build_headers("Connection: close, upgrade", "Upgrade: TLS/1.0", "Content-Length: 3") + b"[2]"
    responses = read_until_closed(server.connect(first + last)).split(b"HTTP/1.1 200 OK")
    assert [response[-3:] for response in responses] == [b"", b"[1]", b"[2]"]


def test_connect_method_is_rejected(server):
    assert read_until_closed(server.connect(b"CONNECT /health HTTP/1.1\r\n\r\n")).startswith(b"HTTP/1.1 400")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_http2_gets_a_response_over_http1(server):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", "--oauth2-bearer", "key", "-d", "[1]"]
    assert subprocess.check_output([*command, *[server.url + "/echo"] * 2], timeout=10) == b"[1][1]"


@pytest.mark.parametrize("upgrade_headers", [(), H2C_HEADERS])
def test_expect_continue_gets_an_interim_response_and_keeps_the_connection(server, upgrade_headers):
    client = server.connect()
    for _ in range(2):
        client.sendall(build_headers("Expect: 100-continue", "Content-Length: 3", *upgrade_headers))
        assert client.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"[1]")
        assert read_response(client) == (200, [1])


@pytest.mark.parametrize(("key", "body_bytes", "status"), [("wrong", 3, 401), ("key", MAX_BODY_BYTES + 1, 413)])
def test_expect_continue_is_rejected_before_the_body_and_closes_the_connection(server, key, body_bytes, status):
    client = server.connect(build_headers("Expect: 100-continue", f"Content-Length: {body_bytes}", key=key))
    response = read_until_closed(client)
    assert response.startswith(b"HTTP/1.1 %d" % status) and b"connection: close" in response


def test_oversized_upload_receives_its_413(server):
    headers = {"Authorization": "Bearer key"}
    response = httpx.post(server.url + "/echo", content=b" " * 3 * MAX_BODY_BYTES, headers=headers, trust_env=False)
    assert response.status_code == 413


def test_oversized_trailers_close_the_connection(server):
    client = server.connect(build_headers("Transfer-Encoding: chunked") + b"0\r\nX: ")
    with pytest.raises(ConnectionError):
        client.sendall(b"a" * (64 << 20))
