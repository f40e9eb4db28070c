"""Request ids, the request log and the HTTP counters. `keyed_server` logs JSON, and `tiny_server` text."""

import json
import re
import secrets
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from tests.server.conftest import CHAT, KEYS
from tests.utils.engine import make_prompt
from tests.utils.server import wait_until


def send_logged_request(server, method, path, headers=None, **arguments):
    """Return the response and its one log record."""
    response = server.client.request(method, path, headers=headers, **arguments)
    return response, server.wait_for_log_record(response.headers["x-request-id"])


@pytest.mark.parametrize("stream", [False, True])
def test_log_record_matches_usage(keyed_server, stream):
    body = {"prompt": make_prompt(40, seed=51), "max_tokens": 3, "ignore_eos": True, "cache_salt": str(stream)}
    keyed_server.post("/generate", **body)
    _, record = send_logged_request(keyed_server, "POST", "/generate", json=body | {"stream": stream})
    expected = {"level": "info", "method": "POST", "route": "/generate", "status": 200, "finish_reason": "length"}
    expected |= {"prompt_tokens": 40, "completion_tokens": 3, "cached_tokens": 32, "miss_reason": None}
    assert {key: record[key] for key in expected} == expected
    assert 0 <= record["queue_seconds"] <= record["ttft_seconds"] <= record["duration_seconds"]


@pytest.mark.parametrize(
    ("path", "headers", "route", "status", "error"),
    [
        (CHAT, {}, CHAT, 400, "invalid_request_error"),
        (CHAT, {"Authorization": "Bearer secret"}, CHAT, 401, "invalid_api_key"),
        ("/secret?secret", {}, "other", 404, "invalid_request_error"),
        ("/v1/models/secret", {}, "/v1/models/{name}", 405, "invalid_request_error"),
    ],
)
def test_failed_request_is_logged_and_counted(keyed_server, path, headers, route, status, error):
    series = ("http_requests_total", route, str(status))
    num_requests = keyed_server.scrape().get(series, 0)
    _, record = send_logged_request(keyed_server, "POST", path, headers, json={"messages": "secret"})
    assert [record[key] for key in ("level", "route", "status", "error")] == ["warning", route, status, error]
    assert keyed_server.scrape()[series] == num_requests + 1
    assert "secret" not in keyed_server.log


def test_disconnect_is_logged_as_499(tiny_server):
    series = ("http_requests_total", "/generate", "499")
    num_requests = tiny_server.scrape().get(series, 0)
    with closing(tiny_server.events("/generate", prompt="a", max_tokens=30_000, ignore_eos=True)) as events:
        next(events)
    wait_until(lambda: tiny_server.scrape().get(series) == num_requests + 1)
    assert re.search(r"status=499 .* completion_tokens=[1-9]", tiny_server.log)


def test_invalid_http_is_counted(keyed_server):
    series = ("http_requests_total", "other", "400")
    num_requests = keyed_server.scrape().get(series, 0)
    url = keyed_server.client.base_url
    with socket.create_connection((url.host, url.port), timeout=60) as client:
        client.sendall(b"not HTTP\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 400")
    assert keyed_server.scrape()[series] == num_requests + 1


def test_successful_polls_are_not_logged(keyed_server):
    paths = ("/health", "/metrics", "/arena", "/v1/models", "/")
    request_ids = [keyed_server.client.get(path).headers["x-request-id"] for path in paths]
    send_logged_request(keyed_server, "GET", "/version")
    assert len(set(request_ids)) == len(paths)
    assert not [request_id for request_id in request_ids if request_id in keyed_server.log]


def test_every_line_of_a_json_log_is_json(keyed_server):
    records = [json.loads(line) for line in keyed_server.log.splitlines()]
    assert any(record["message"].startswith("Loading") for record in records)
    assert not any(key in keyed_server.log for key in KEYS)


def test_request_id_is_echoed_and_quoted_in_a_text_log(tiny_server):
    request_id = f'{secrets.token_hex(4)}" status=500 \\n%s'
    assert (
        tiny_server.client.get("/version", headers={"X-Request-Id": request_id}).headers["x-request-id"] == request_id
    )
    wait_until(lambda: f"request_id={json.dumps(request_id)} method=GET route=/version status=200" in tiny_server.log)


@pytest.mark.parametrize("request_id", [b"", b"a" * 201, b"a\tb", "a\u2028b".encode()], ids=lambda text: str(text[:5]))
def test_invalid_request_id_is_replaced(keyed_server, request_id):
    _, record = send_logged_request(keyed_server, "GET", "/version", {"X-Request-Id": request_id})
    assert re.fullmatch("[0-9a-f]{32}", record["request_id"])


def test_unread_log_drops_records_and_does_not_block():
    script = """
import logging, sys
from server.log_config import configure_logging
configure_logging()
for index in range(5000):
    logging.getLogger("server").info("x" * 200)
print("finished", flush=True)
sys.stdin.readline()
logging.getLogger("server").info("last")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"finished\n"
        num_written = process.stderr.read1(1 << 21).count(b"\n")
        _, remainder = process.communicate(b"\n", timeout=60)
    assert remainder.decode().startswith(f"warning: {5000 - num_written} log records were dropped")
    assert remainder.endswith(b"\nlast\n")
