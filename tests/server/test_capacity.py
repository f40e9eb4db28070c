"""The limits on the queue, on a buffered response and on a sequence's length, through HTTP."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from server.processing.request_builder import MAX_BUFFERED_LOGPROBS
from tests.engine.test_non_finite_requests import NAN_TOKEN, save_with_nan_embedding
from tests.server.conftest import CHAT, COMPLETIONS, get_error_message, make_messages
from tests.server.test_load import send_raw_request
from tests.utils.engine import make_prompt
from tests.utils.server import serve, wait_until

STATE_BYTES = 2 * 64 * (16 + 3) * 4  # of the tiny Mamba
ENDLESS_STREAM = {"max_tokens": 1_000_000, "ignore_eos": True, "stream": True}


def send_burst(server, stack, bodies):
    """Send every request before reading any response, and count the statuses."""
    connections = [
        stack.enter_context(send_raw_request(server, COMPLETIONS, **ENDLESS_STREAM, **body)) for body in bodies
    ]
    return Counter(int(connection.recv(12)[-3:]) for connection in connections)


@pytest.mark.parametrize(
    "max_queue, num_samples, num_requests, num_accepted", [(4, 1, 7, 7), (4, 1, 20, 9), (100, 32, 40, 3)]
)
def test_queue_limit_holds_under_a_burst(checkpoint, max_queue, num_samples, num_requests, num_accepted):
    arguments = ["--max-queue", max_queue, "--cache-budget", 5 * STATE_BYTES]
    with serve(checkpoint("mamba"), *arguments) as server, ExitStack() as stack:
        bodies = [{"prompt": make_prompt(8, seed), "n": num_samples} for seed in range(num_requests)]
        assert send_burst(server, stack, bodies) == Counter({200: num_accepted, 429: num_requests - num_accepted})
        expected_waiting = num_accepted * num_samples - 5
        wait_until(lambda: server.scrape()["num_requests_waiting"] == expected_waiting)
        assert server.scrape()["requests_rejected_total"] == num_requests - num_accepted


def test_buffered_logprobs_are_bounded(tiny_server):
    body = {"messages": make_messages("a"), "n": 128, "logprobs": True, "top_logprobs": 20, "stop": ["e", " "]}
    limit = MAX_BUFFERED_LOGPROBS // 21 // 128
    message = get_error_message(tiny_server, CHAT, body | {"max_tokens": limit + 1})
    assert f"{limit:,} for each of 128 choices" in message and "stream" in message
    assert len(tiny_server.post(CHAT, **body, max_tokens=limit)["choices"]) == 128
    assert list(tiny_server.events(CHAT, **body, max_tokens=limit + 1))


def test_max_model_len_is_the_usable_length(byte_level_directory):
    with serve(byte_level_directory, "--cache-budget", "64KiB") as server:
        length = server.client.get("/v1/models").json()["data"][0]["max_model_len"]
        assert server.post("/tokenize", prompt="a")["max_model_len"] == length
        assert (
            server.generate(make_prompt(length - 3), max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        )
        assert "--cache-budget" in get_error_message(
            server, "/generate", {"prompt": make_prompt(length - 3), "max_tokens": 4}
        )


def test_non_finite_request_gets_a_500_and_a_log_line(tmp_path):
    with serve(save_with_nan_embedding("mha", tmp_path)) as server:
        tokens = [*make_prompt(40), NAN_TOKEN, *make_prompt(40, 1)]
        assert "NaN" in get_error_message(server, "/generate", {"prompt": tokens}, status=500)
        assert "NaN" in server.log
        assert server.wait_until_idle().held("reusable") == 0
        *_, last_event = server.events("/generate", prompt=tokens)
        assert last_event["error"]["type"] == "server_error"
        assert server.generate(make_prompt(40), max_tokens=1)["finish_reason"] == "length"


def test_queue_limit_holds_while_the_engine_is_unresponsive(checkpoint):
    with serve(checkpoint("mamba"), "--max-queue", 2) as server, ThreadPoolExecutor(5) as pool:
        (engine_process,) = psutil.Process(server.process.pid).children()
        engine_process.suspend()
        body = {"prompt": [5], "max_tokens": 1}
        futures = [pool.submit(server.client.post, "/generate", json=body) for _ in range(5)]
        wait_until(lambda: sum(future.done() for future in futures) == 3)
        engine_process.resume()
        assert Counter(future.result().status_code for future in futures) == {200: 2, 429: 3}
        assert server.wait_until_idle()["generation_tokens_total"] == 2
