"""Clients that disconnect, stop reading or fill the queue."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from tests import soak
from tests.server import models
from tests.server.conftest import CHAT, get_error_message, make_messages
from tests.utils.engine import make_prompt
from tests.utils.server import requires_batch_invariance, serve, wait_until

BUDGET_TOKENS = 65_536  # of `saturated_server`
LONG_COMPLETION = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def saturated_server(checkpoint):
    arguments = ["--random-weights", "--max-context", 100_000, "--cache-budget", 256 * BUDGET_TOKENS, "--max-queue", 2]
    with serve(checkpoint("gqa"), *arguments) as server:
        yield server


def send_raw_request(server, path, **body):
    """Send a request on a new socket, and return the socket without reading the response."""
    url = httpx.URL(server.url)
    content = json.dumps(body).encode()
    connection = socket.create_connection((url.host, url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def count_aborts(server):
    return server.scrape()["request_success_total", "abort"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_disconnect_aborts_the_request(saturated_server, phase, stream):
    before = saturated_server.wait_until_idle()
    tokens = make_prompt(60_000, seed=stream) if phase == "prefill" else [5]
    with send_raw_request(
        saturated_server, "/generate", prompt=tokens, max_tokens=60_001 - len(tokens), ignore_eos=True, stream=stream
    ):
        wait_until(lambda: saturated_server.scrape()["cache_tokens"] > 1)
    after = saturated_server.wait_until_idle()
    assert after["request_success_total", "abort"] == before["request_success_total", "abort"] + 1
    assert (after["generation_tokens_total"] > before["generation_tokens_total"]) == (phase == "decode")


def test_full_queue_rejects_requests_until_clients_disconnect(saturated_server):
    before = count_aborts(saturated_server)
    with send_raw_request(saturated_server, "/generate", prompt=make_prompt(33_000, seed=2), **LONG_COMPLETION):
        wait_until(lambda: saturated_server.scrape()["num_requests_running"])
        body = {"prompt": make_prompt(60_000, seed=3), "max_tokens": 1}
        with (
            send_raw_request(saturated_server, "/generate", **body),
            send_raw_request(saturated_server, "/generate", stream=True, **body),
        ):
            wait_until(lambda: saturated_server.scrape()["num_requests_waiting"] == 2)
            response = saturated_server.client.post("/generate", json={"prompt": [5], "stream": True})
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
            assert saturated_server.client.get("/health").status_code == 200
        wait_until(lambda: count_aborts(saturated_server) == before + 2)
        scrape = saturated_server.scrape()
        assert (scrape["num_requests_running"], scrape["num_requests_waiting"]) == (1, 0)
        assert saturated_server.generate([5], max_tokens=1)["finish_reason"]
    assert saturated_server.wait_until_idle()["requests_rejected_total"] == 1


def test_request_larger_than_the_budget_is_rejected(saturated_server):
    message = get_error_message(saturated_server, "/generate", {"prompt": [5, 6], "max_tokens": BUDGET_TOKENS})
    assert "--cache-budget" in message and f"holds {BUDGET_TOKENS} tokens" in message


def test_random_weights_are_reported(saturated_server):
    assert "The weights are random" in saturated_server.log
    assert saturated_server.client.get("/v1/models").json()["data"][0]["random_weights"]


def test_health_and_metrics_respond_while_a_large_prompt_is_tokenized(tiny_server):
    """If the prompt were tokenized on the event loop, almost no other response would precede its own."""
    text = "lorem ipsum, " * 160_000
    num_responses = 0
    with ThreadPoolExecutor(1) as pool:
        large_request = pool.submit(get_error_message, tiny_server, "/generate", {"prompt": text})
        while not large_request.done():
            assert (
                tiny_server.client.get("/health").status_code == tiny_server.client.get("/metrics").status_code == 200
            )
            num_responses += 1
    assert "the prompt has" in large_request.result() and num_responses > 10
    assert "are at least" in get_error_message(tiny_server, "/generate", {"prompt": text * 3})


def test_unread_stream_is_aborted_while_others_continue(byte_level_directory):
    """The completions are too long for even a GPU to finish before the send timeout."""
    body = {"messages": make_messages("a"), "logprobs": True, "top_logprobs": 20, "n": 8, "max_tokens": 400_000}
    with (
        serve(byte_level_directory, "--random-weights", "--max-context", 500_000) as server,
        closing(send_raw_request(server, CHAT, stream=True, ignore_eos=True, **body)) as connection,
    ):
        wait_until(lambda: server.generate("a", max_tokens=2) and count_aborts(server) == 8, 120)
        server.wait_until_idle()
        tail = b""
        while b"[DONE]" not in tail:
            tail = tail[-1000:] + connection.recv(1 << 16)
    assert b"went unread" in tail


@requires_batch_invariance
@pytest.mark.parametrize("name", soak.MODELS)
def test_short_soak_has_no_errors(tmp_path, name):
    report = soak.run_soak(models.save_sentencepiece(tmp_path, name), num_requests=400, num_clients=40)
    assert report["completed"] > 200 and report["disconnected"] > 40 and report["invalid"] > 20


@pytest.mark.slow
@requires_batch_invariance
def test_short_soak_survives_a_kill_with_the_disk_cache(tmp_path):
    directory = models.save_sentencepiece(tmp_path, "hybrid")
    assert soak.run_soak(directory, num_requests=400, num_clients=40, num_kills=1)["completed"] > 200
