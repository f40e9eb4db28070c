"""The load test, against a mock server that shares no code with stateserve, and against stateserve."""

import csv
import json
import signal
import socket
import subprocess
import threading
from array import array
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from cache.common.errors import UserError
from server.cli import app
from server.tools.loadtest.client import RequestRecord
from server.tools.loadtest.metrics_scraper import MetricsSnapshot
from server.tools.loadtest.summary import summarize_run
from server.tools.loadtest.workload import Scenario, Workload
from server.tools.slo import LatencySLO
from tests.tools.conftest import run_cli
from tests.utils.server import COMMAND, DEVICE, serve, wait_until

COMPLETION = "one\u2028two"


class MockHandler(BaseHTTPRequestHandler):
    """Sends each completion as two events, unless `server.intercept(handler, request_index)` returns true."""

    def do_GET(self):
        if self.server.is_down:
            return
        self.send_text(200 if self.path == "/v1/models" else 404, json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            request_index = len(self.server.bodies)  # 0 is the warm-up request
            self.server.bodies.append(body)
        if self.server.is_down or (request_index and self.server.intercept(self, request_index)):
            return
        first, second = (
            {"delta": {"content": text}} if "messages" in body else {"text": text}
            for text in (COMPLETION[:4], COMPLETION[4:])
        )
        usage = {"prompt_tokens": 7, "completion_tokens": body["max_tokens"]}
        self.send_events({"choices": [first]}, {"choices": [second | {"finish_reason": "length"}]}, {"usage": usage})

    def send_text(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())
        return True

    def send_events(self, *events):
        return self.send_text(
            200, "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events)
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.bodies = []
        server.lock = threading.Lock()
        server.is_down = False
        server.intercept = lambda handler, request_index: False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_loadtest(capsys):
    def run(url, options):
        app(["loadtest", url, "--json", *options.split()], standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return run


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_sweep_counts_tokens_from_usage(mock_server, run_loadtest, tmp_path):
    report = run_loadtest(
        mock_server.url + "/v1/", f"--clients 1,2 --requests 3 --output-tokens 10,50 --out {tmp_path}"
    )
    actual = [
        (run["scenario"]["clients"], run["succeeded"], run["output_tokens"], run["server"]) for run in report["results"]
    ]
    assert actual == [(1, 3, 30, None), (2, 3, 30, None), (1, 3, 150, None), (2, 3, 150, None)]
    assert json.loads((tmp_path / "loadtest.json").read_text()) == report
    assert [row["total_output_tokens"] for row in read_csv(tmp_path / "summary.csv")] == ["30", "30", "150", "150"]
    assert len(read_csv(tmp_path / "requests.csv")) == 12
    assert len({body["prompt"] for body in mock_server.bodies if body["max_tokens"] > 1}) == 12


def test_table_labels_distinguish_runs(mock_server, capsys):
    app(["loadtest", mock_server.url, "--clients", "2", "--output-tokens", "10,50"], standalone_mode=False)
    output = capsys.readouterr().out
    assert output.count("2 clients, 10 out") == output.count("2 clients, 50 out") == 2


def test_seed_determines_every_request(mock_server, run_loadtest):
    for seed in (1, 1, 2):
        run_loadtest(
            mock_server.url, f"--clients 1 --requests 2 --send ids --prefix-tokens 5 --prompt-tokens 9 --seed {seed}"
        )
    first, repeated, other = (mock_server.bodies[start : start + 3] for start in (0, 3, 6))
    assert first == repeated != other
    warm_up, one, two = (body["prompt"] for body in first)
    assert warm_up[:5] == one[:5] == two[:5]
    assert len(one) == len(two) == 14 and one != two


def test_chat_request_includes_history(mock_server, run_loadtest, tmp_path):
    (tmp_path / "own.txt").write_text("First\nSecond\n")
    run_loadtest(mock_server.url, f"--clients 1 --requests 1 --turns 2 --prompts {tmp_path / 'own.txt'}")
    turns = [(message["role"], message["content"]) for message in mock_server.bodies[-1]["messages"]]
    assert turns == [("user", "First"), ("assistant", COMPLETION), ("user", "Second")]


def test_open_loop_does_not_wait_for_responses(mock_server, run_loadtest):
    barrier = threading.Barrier(5, timeout=60)
    mock_server.intercept = lambda handler, request_index: barrier.wait() is None
    assert run_loadtest(mock_server.url, "--rate 50 --requests 5")["results"][0]["succeeded"] == 5


@pytest.mark.parametrize("prompt_format", ["ids", "text"])
def test_trace_is_replayed_with_scaled_times_lengths_and_prefixes(mock_server, run_loadtest, tmp_path, prompt_format):
    (tmp_path / "trace.jsonl").write_text(
        '{"timestamp": 1000, "input_length": 1280, "output_length": 64, "hash_ids": [0, 1, 2]}\n'
        '{"timestamp": 3000, "input_length": 1536, "output_length": 96, "hash_ids": [0, 1, 3]}\n'
    )
    options = f"--time-scale 0.01 --length-scale 0.03125 --send {prompt_format} --seed 1 --out {tmp_path}"
    report = run_loadtest(mock_server.url, f"--trace {tmp_path / 'trace.jsonl'} {options}")
    bodies = sorted(mock_server.bodies[1:], key=lambda body: body["max_tokens"])
    assert [body["max_tokens"] for body in bodies] == [2, 3]
    first, second = (body["prompt"] if prompt_format == "ids" else body["prompt"].split() for body in bodies)
    assert (len(first), len(second)) == (40, 48)
    assert first[:32] == second[:32] and first[32:34] != second[32:34]
    assert sorted(float(row["planned"]) for row in read_csv(tmp_path / "requests.csv")) == [0, 0.02]
    assert report["trace"]["rate"] == pytest.approx(50)
    first_token = report["results"][0]["first_token"]
    assert first_token["p90"] <= first_token["p95"] <= first_token["p99"]


def test_trace_prompts_are_sent_as_they_are(mock_server, run_loadtest, tmp_path):
    (tmp_path / "trace.csv").write_text('timestamp,prompt,max_tokens\n0,"Hello, world",5\n')
    run_loadtest(mock_server.url, f"--trace {tmp_path / 'trace.csv'}")
    assert (mock_server.bodies[-1]["prompt"], mock_server.bodies[-1]["max_tokens"]) == ("Hello, world", 5)


@pytest.mark.parametrize("load", ["--rate 1000 --requests 2", "--trace {trace}"])
def test_max_rate_search_bisects_below_the_first_failure(mock_server, run_loadtest, tmp_path, load):
    """Each trial has a warm-up request and two more. The server is overloaded from the third trial on."""
    mock_server.intercept = lambda handler, request_index: (
        request_index > 6 and request_index % 3 and handler.send_text(429, "overloaded")
    )
    (tmp_path / "trace.csv").write_text("timestamp,prompt_tokens,output_tokens\n0,5,1\n0.001,5,1\n")
    options = f"{load.format(trace=tmp_path / 'trace.csv')} --find-max-rate --first-token-target 100"
    report = run_loadtest(mock_server.url, f"{options} --between-tokens-target 100")
    rates = [result["scenario"]["rate"] for result in report["results"]]
    assert rates == pytest.approx([1000, 2000, 4000, *(2000 * 2 ** (1 / count) for count in (2, 4, 8, 16))])
    assert report["max_rate"] == pytest.approx(2000)


def test_max_rate_search_stops_if_requests_are_invalid(mock_server, run_loadtest):
    mock_server.intercept = lambda handler, request_index: handler.send_text(400, "too long")
    with pytest.raises(UserError, match="no rate that was tried"):
        run_loadtest(mock_server.url, "--find-max-rate --rate 1000 --requests 4")
    assert len(mock_server.bodies) == 5


def test_arrivals_are_poisson():
    scenario = Scenario(rate=4, conversations=20_000, prompt_tokens=1, output_tokens=1)
    intervals = np.diff(list(Workload(prompt_format="ids", seed=0).generate_arrivals(scenario, 4)))
    assert (intervals.mean(), intervals.std()) == pytest.approx((0.25, 0.25), rel=0.03)


def test_prompts_for_a_seed_match_the_recorded_ones():
    scenario = Scenario(clients=1, conversations=2, prompt_tokens=4, output_tokens=8)
    assert Workload(prompt_format="ids", seed=1).make_prompt(scenario, 1, 0) == [19435, 26080, 29026, 4153]


def test_latency_is_measured_from_scheduled_arrival():
    records = [
        RequestRecord(
            arrival_time=10, send_time=12, event_times=array("d", [12.5, 13.5]), end_time=13.5, num_output_tokens=11
        ),
        RequestRecord(
            arrival_time=11,
            send_time=11,
            event_times=array("d", [11.5, 11.6, 12.5]),
            end_time=12.5,
            num_output_tokens=21,
        ),
        RequestRecord(arrival_time=12, send_time=12, event_times=array("d", [12.1]), end_time=14, error="lost"),
    ]
    scenario = Scenario(rate=1, conversations=3, prompt_tokens=1, output_tokens=21)
    run = SimpleNamespace(scenario=scenario, records=records, start_time=10, is_complete=True, metrics_poller=None)
    result = summarize_run(run, LatencySLO(first_token=1, between_tokens=0.2))
    assert (result["first_token"]["max"], result["first_token"]["p50"]) == (2.5, 1.5)
    assert result["between_tokens"]["mean"] == pytest.approx((0.1 + 0.05) / 2)
    assert (result["output_tokens_per_second"], result["goodput_per_second"]) == (32 / 4, 1 / 4)
    assert result["goodput_share"] == 1 / 3


def test_every_error_is_reported(mock_server, tmp_path):
    failures = {
        1: lambda handler: handler.send_text(429, json.dumps({"error": {"message": "=1+1 [red]\x1b[2J"}})),
        2: lambda handler: handler.send_events({"choices": [{"text": "a"}]}),
        3: lambda handler: handler.send_events({"choices": [{"text": "a", "finish_reason": "stop"}]}),
        4: lambda handler: handler.send_events({"error": {"message": "out of memory"}}),
        5: lambda handler: handler.send_text(200, "data: {\n\n"),
        6: lambda handler: True,
    }
    mock_server.intercept = lambda handler, request_index: (
        request_index in failures and failures[request_index](handler)
    )
    result = run_cli("loadtest", mock_server.url, "--clients", 1, "--requests", 8, "--out", tmp_path)
    assert result.returncode == 1 and "6 of 8 requests failed" in result.stderr
    causes = ["HTTP 429: =1+1 [red] [2J", "ended before", "no usage", "out of memory", "malformed", "connection broke"]
    for cause, row in zip(causes, read_csv(tmp_path / "requests.csv"), strict=False):
        assert cause in result.stderr and cause in row["error"] and row["error"][0].isalpha()


def test_requests_succeed_if_server_drops_reused_connections(mock_server, run_loadtest, monkeypatch):
    """llama.cpp's server does this after a stream."""

    def send_text(handler, status, text):
        handler.wfile.write(f"HTTP/1.1 {status} OK\r\nContent-Length: {len(text.encode())}\r\n\r\n{text}".encode())
        handler.rfile.read(1)

    monkeypatch.setattr(MockHandler, "send_text", send_text)
    assert run_loadtest(mock_server.url, "--clients 1 --requests 3")["results"][0]["succeeded"] == 3


def test_unreachable_server_is_reported_without_credentials():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        result = run_cli("loadtest", f"http://user:secret@{address}")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: can't reach http://{address}: no connection")


def test_url_password_is_sent_and_never_printed(mock_server):
    auth_headers = []

    def send_invalid_response(handler, request_index):
        auth_headers.append(handler.headers["Authorization"])
        return handler.wfile.write(b"not HTTP\r\n\r\n")

    mock_server.intercept = send_invalid_response
    url = mock_server.url.replace("//", "//user:secret@")
    result = run_cli("loadtest", url, "--clients", 1, "--requests", 1, "--api-key", "key")
    assert auth_headers == ["Basic dXNlcjpzZWNyZXQ="]
    assert "connection broke" in result.stderr and "secret" not in result.stderr + result.stdout


def test_unresponsive_server_times_out(mock_server):
    release = threading.Event()
    mock_server.intercept = lambda handler, request_index: release.wait(60)
    result = run_cli("loadtest", mock_server.url, "--clients", 1, "--requests", 1, "--timeout", 1)
    release.set()
    assert result.returncode == 1 and "no response before the timeout" in result.stderr


def test_server_crash_keeps_partial_results(mock_server):
    def crash_on_fourth_request(handler, request_index):
        mock_server.is_down = request_index == 4
        return mock_server.is_down

    mock_server.intercept = crash_on_fourth_request
    result = run_cli("loadtest", mock_server.url, "--clients", "1,2", "--requests", 100, "--json")
    assert result.returncode == 1 and "became unreachable during the test" in result.stderr
    (run,) = json.loads(result.stdout)["results"]
    assert (run["succeeded"], run["failed"], run["complete"]) == (3, 1, False)


def test_sigint_keeps_partial_results(mock_server, tmp_path):
    release = threading.Event()
    mock_server.intercept = lambda handler, request_index: request_index == 4 and release.wait(60)
    command = [*COMMAND, "loadtest", mock_server.url, "--clients", "1", "--out", tmp_path]
    # A shell's background jobs inherit an ignored SIGINT.
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: len(mock_server.bodies) == 5)
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate(timeout=60)
    release.set()
    assert process.returncode == 130 and "Incomplete run" in output
    report = json.loads((tmp_path / "loadtest.json").read_text())
    assert (report["complete"], report["results"][0]["succeeded"]) == (False, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--clients 0", "--clients takes"),
        ("--prompt-tokens 1,024", "none inside"),
        ("--rate nan", "--rate takes"),
        ("--rate 1 --clients 1", "give one"),
        ("--clients 8 --requests 4", "can't keep 8 clients busy"),
        ("--requests 10000000", "at most 1,000,000"),
        ("--trace a.csv --turns 2", "leave out --turns"),
        ("--time-scale 2", "needs --trace"),
        ("--find-max-rate --clients 2", "leave out --clients"),
        ("--find-max-rate --output-tokens 1k,2k", "one workload"),
        ("--extra []", "JSON object"),
        ("--prompts missing.txt", "can't read missing.txt"),
        (f"--out {__file__}/below", "can't write"),
    ],
)
def test_invalid_options_are_rejected_before_any_request(mock_server, run_loadtest, options, message):
    with pytest.raises(UserError, match=message):
        run_loadtest(mock_server.url, options)
    assert not mock_server.bodies


def test_metrics_are_summed_over_replicas():
    snapshot = MetricsSnapshot(
        'stateserve_cache_bytes{model_name="a",replica="0",state="active"} 3.0\n'
        'stateserve_cache_bytes{replica="1",state="active"} 4.0\n'
        'stateserve_cache_bytes{replica="1",state="reusable"} 9.0\n'
    )
    assert snapshot.sum_samples("cache_bytes", state="active") == 7


def test_report_matches_metrics_of_server_without_tokenizer(checkpoint, run_loadtest):
    with serve(checkpoint("gqa"), "--cache-budget", "512KiB", key="secret") as server:
        with pytest.raises(UserError, match="needs a valid --api-key"):
            run_loadtest(server.url, "")
        options = "--api-key secret --seed 1 --clients 1 --requests 3 --prefix-tokens 64 --prompt-tokens 20"
        for _ in range(2):  # the second run gets no hits on the first one's blocks
            (shared,) = run_loadtest(server.url, options)["results"]
            assert shared["cached_tokens"] == shared["server"]["prefix_hit_tokens"] == 3 * 64
        (chat,) = run_loadtest(server.url, "--api-key secret --clients 1 --requests 1 --turns 2")["results"]
        assert chat["prompt_tokens"] == 128 + (128 + 64 + 128)
        options = '--api-key secret --clients 1 --requests 1 --prompt-tokens 4 --extra {"logit_bias":{"5":100}}'
        (looping,) = run_loadtest(server.url, options)["results"]
        assert (32 < looping["server"]["guessed_tokens"] < 64) == (DEVICE == "cpu")

        before = server.scrape()
        (saturated,) = run_loadtest(server.url, "--api-key secret --clients 8 --requests 8 --output-tokens 1500")[
            "results"
        ]
        after = server.scrape()
    assert (
        saturated["output_tokens"]
        == 8 * 1500
        == after["generation_tokens_total"] - before["generation_tokens_total"] - 1
    )
    assert 0 < saturated["server"]["preemptions"] == after["num_preemptions_total"] - before["num_preemptions_total"]
    assert 0 < saturated["server"]["peak_cache_bytes"] <= saturated["server"]["budget_bytes"] == 512 << 10
