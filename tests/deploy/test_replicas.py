"""Two replicas on a local Ray, compared with a server that has no replicas."""

import ipaddress
import json
import random
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.deploy.replicas import (
    LONG_GENERATION,
    is_alive,
    list_engine_processes,
    list_process_tree,
    scrape_replicas,
    sum_over_replicas,
)
from tests.utils.server import COMMAND, Scrape, serve, wait_until

pytest.importorskip("ray", reason="replicas need the ray extra")
pytestmark = pytest.mark.slow

API_KEYS = ("first-private-key", "second-private-key")
METRICS_KEY = "private-metrics-key"
MAX_QUEUE = 8
ARGUMENTS = ["--api-key", API_KEYS[1], "--max-queue", MAX_QUEUE, "--drain-timeout", 5, "--cache-budget", "64MiB"]
ARGUMENTS += ["--log-format", "json", "--metrics-key", METRICS_KEY, "--allow-origin", "http://app.test"]


@pytest.fixture(scope="module")
def single_server(model_directory):
    with serve(
        model_directory, *ARGUMENTS, "--threads", 1, key=API_KEYS[0], env={"STATESERVE_DEVICE": "cpu"}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def disk_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("disk-cache")


@pytest.fixture(scope="module")
def gateway(model_directory, confined_env, disk_cache_directory):
    with serve(
        model_directory,
        *ARGUMENTS,
        "--replicas",
        2,
        "--disk-cache",
        disk_cache_directory,
        key=API_KEYS[0],
        env=confined_env,
    ) as server:
        assert len(scrape_replicas(server)) == 2  # both are ready when the gateway starts serving
        yield server


def make_prompt(seed):
    return random.Random(seed).choices(range(3, 900), k=100)


def wait_until_idle(server):
    wait_until(lambda: all(scrape.is_idle for scrape in scrape_replicas(server).values()))


@contextmanager
def suspend_processes(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def test_completions_match_single_server(gateway, single_server):
    body = {"prompt": "Zürich 🦒", "max_tokens": 200, "ignore_eos": True, "temperature": 0}
    expected = single_server.generate(**body)
    assert gateway.generate(**body)["token_ids"] == expected["token_ids"]
    assert "".join(event["text"] for event in gateway.events("/generate", **body)) == expected["text"]
    with closing(gateway.events("/generate", prompt="a", **LONG_GENERATION)) as events:
        assert "finish_reason" not in next(events)  # the gateway does not buffer the stream


@pytest.mark.parametrize(
    ("method", "path", "content"),
    [
        ("GET", "/", None),
        ("HEAD", "/dashboard/main.js", None),
        ("GET", "/openapi.json", None),
        ("GET", "/health", None),
        ("GET", "/version", None),
        ("GET", "/docs/assets/swagger-ui.css", None),
        ("POST", "/v1/messages", "{"),
        ("POST", "/v1/messages", " " * (9 << 20)),
        ("GET", "/arena?cells=0", None),
        ("GET", "/v1/models/no%20such%2Fmodel%3F", None),
        ("GET", "/generate", None),
        ("POST", "/metrics", None),
        ("POST", "/nowhere", "{"),
        ("POST", "/generate", "{"),
        ("POST", "/generate", "[" * 100_000),
        ("POST", "/generate", '{"prompt": "\\ud83e"}'),
        ("POST", "/generate", '{"prompt": [%d], "stream": true}' % 2**70),  # noqa: UP031
        ("POST", "/v1/chat/completions", '{"messages": [NaN, {"a": []}], "tools": 3}'),
        ("POST", "/generate", " " * (9 << 20)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_pages_and_errors_match_single_server(gateway, single_server, method, path, content):
    response, expected = (
        server.client.request(
            method, path, content=content, headers={"X-Request-Id": "same", "Origin": "http://app.test"}
        )
        for server in (gateway, single_server)
    )
    assert (response.status_code, response.content) == (expected.status_code, expected.content)
    assert dict(response.headers) | {"date": ""} == dict(expected.headers) | {"date": ""}


def test_gateway_logs_no_traceback_for_an_incomplete_body(gateway):
    url = gateway.client.base_url
    with socket.create_connection((url.host, url.port), timeout=60) as client:
        headers = f"Authorization: Bearer {API_KEYS[0]}\r\nExpect: 100-continue\r\nContent-Length: 9"
        client.sendall(f"POST /generate HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert client.recv(4096).startswith(b"HTTP/1.1 100")
    gateway.generate("a", max_tokens=1)
    assert "Traceback" not in gateway.log


def test_replicas_follow_the_drafts_option_of_the_gateway(gateway):
    gateway.generate([5] * 8, max_tokens=30, logit_bias={"5": 100})
    assert sum_over_replicas(gateway, "spec_decode_num_draft_tokens_total") > 0  # with API keys, the default is off


def test_redirect_points_to_the_gateway(gateway):
    assert gateway.client.get("/v1/completions/").headers["location"] == gateway.url + "/v1/completions"


def test_api_keys_are_required_and_isolate_caches(gateway):
    assert httpx.get(gateway.url + "/metrics", trust_env=False).status_code == 401
    assert httpx.get(gateway.url + "/health", trust_env=False).status_code == 200

    def count_cached_tokens(key, **body):
        body |= {"prompt": make_prompt("tenants"), "max_tokens": 1}
        response = gateway.client.post("/generate", json=body, headers={"Authorization": f"Bearer {key}"})
        return response.json()["usage"]["cached_tokens"]

    assert [count_cached_tokens(API_KEYS[0]), count_cached_tokens(API_KEYS[0])] == [0, 96]
    # New prompts go round-robin, so after this one the next goes to the first replica again.
    count_cached_tokens(API_KEYS[0], cache_salt="other")
    assert [count_cached_tokens(API_KEYS[1]), count_cached_tokens(API_KEYS[1])] == [0, 96]


def test_disk_cache_of_the_replicas_serves_a_later_server(gateway, model_directory, disk_cache_directory):
    prompt = make_prompt("disk")
    expected = gateway.generate(prompt, max_tokens=4)
    flags = ["--disk-cache", disk_cache_directory]
    with serve(model_directory, *flags, key=API_KEYS[0], env={"STATESERVE_DEVICE": "cpu"}) as server:
        response = server.generate(prompt, max_tokens=4)
    assert response["usage"]["cached_tokens"] == 96
    assert response["token_ids"] == expected["token_ids"]


def test_delete_cache_clears_one_key_on_every_replica(gateway):
    def count_cached_tokens(key):
        bodies = [{"prompt": make_prompt(f"clear {index}"), "max_tokens": 1} for index in range(2)]  # one per replica
        responses = [
            gateway.client.post("/generate", json=body, headers={"Authorization": f"Bearer {key}"}) for body in bodies
        ]
        return [response.json()["usage"]["cached_tokens"] for response in responses]

    assert [count_cached_tokens(key) for key in API_KEYS] == [[0, 0], [0, 0]]
    assert gateway.client.delete("/cache").status_code == 200
    assert [count_cached_tokens(key) for key in API_KEYS] == [[0, 0], [96, 96]]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_gateway_logs_and_counts_each_request_once(gateway, single_server, path, stream):
    def log_request(server):
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "ignore_eos": True, "stream": stream}
        response = server.client.post(path, json=body)
        assert "ttft_seconds" not in response.text + str(response.headers)
        record = server.wait_for_log_record(response.headers["x-request-id"])
        assert record["ttft_seconds"] > 0
        return {key: value for key, value in record.items() if not key.endswith(("time", "_id", "_seconds"))}

    def count_requests():
        text = gateway.client.get("/metrics", headers={"Authorization": f"Bearer {METRICS_KEY}"}).text
        return Scrape(text)["http_requests_total", path, "200"]

    num_requests = count_requests()
    assert log_request(gateway) == log_request(single_server)
    assert count_requests() == num_requests + 1


def test_replicas_log_json_and_describe_the_same_model(gateway):
    assert sum("Loading" in json.loads(line)["message"] for line in gateway.log.splitlines()) == 2
    assert len({gateway.client.get("/v1/models").text for _ in range(4)}) == 1


def test_page_map_covers_all_replicas(gateway):
    gateway.generate(make_prompt("arena"), max_tokens=1)
    wait_until_idle(gateway)
    page_map = gateway.client.get("/arena?cells=65536").json()
    assert page_map["pages"] * page_map["page_bytes"] == sum_over_replicas(gateway, "cache_budget_bytes")
    assert page_map["cells"].count(1) * page_map["page_bytes"] == sum_over_replicas(
        gateway, ("cache_bytes", "kv", "reusable")
    )
    assert len(gateway.client.get("/arena?cells=3").json()["cells"]) <= 3


@pytest.mark.parametrize("stream", [True, False])
def test_disconnect_aborts_request(gateway, stream):
    num_aborted = sum_over_replicas(gateway, ("request_success_total", "abort"))
    with pytest.raises(httpx.ReadTimeout), suspend_processes(list_engine_processes(gateway.process)):
        gateway.client.post("/generate", json={"prompt": "a", "stream": stream, **LONG_GENERATION}, timeout=1)
    with closing(gateway.events("/generate", prompt="a", **LONG_GENERATION)) as events:
        next(events)
    wait_until(lambda: sum_over_replicas(gateway, ("request_success_total", "abort")) == num_aborted + 2)
    wait_until_idle(gateway)


@pytest.mark.parametrize("shared_tokens", [0, 200])
def test_chats_keep_their_prefix_hits(gateway, single_server, shared_tokens):
    def measure_hit_rate(server):
        load = ["--clients", 8, "--requests", 24, "--turns", 4, "--prefix-tokens", shared_tokens, "--seed", 1]
        command = [*COMMAND, "loadtest", server.url, "--api-key", API_KEYS[0], "--json", *map(str, load)]
        (run,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["results"]
        return run["server"]["prefix_hit_tokens"] / run["server"]["prefix_query_tokens"]

    before = scrape_replicas(gateway)
    assert measure_hit_rate(gateway) >= 0.9 * measure_hit_rate(single_server) > 0.3
    prompt_token_counts = [
        now["prompt_tokens_total"] - before[name]["prompt_tokens_total"]
        for name, now in scrape_replicas(gateway).items()
    ]
    assert min(prompt_token_counts) > max(prompt_token_counts) / 10


def test_429_is_returned_only_when_every_queue_is_full(gateway):
    body = {"prompt": make_prompt("queue"), "max_tokens": 1}
    with ThreadPoolExecutor(2 * MAX_QUEUE + 3) as pool, suspend_processes(list_engine_processes(gateway.process)):
        futures = [pool.submit(gateway.client.post, "/generate", json=body) for _ in range(2 * MAX_QUEUE + 3)]
        wait_until(lambda: sum(future.done() for future in futures) >= 3)
    responses = [future.result() for future in futures]
    outcomes = sorted((response.status_code, response.headers.get("retry-after")) for response in responses)
    assert outcomes == [(200, None)] * 2 * MAX_QUEUE + [(429, "1")] * 3


def test_unresponsive_replica_is_skipped(gateway):
    replica_ids = set(scrape_replicas(gateway))
    with suspend_processes([list_engine_processes(gateway.process)[0].parent()]):
        for index in range(2):  # new prompts go round-robin
            gateway.generate(make_prompt(f"silent {index}"), max_tokens=1)
        assert len(scrape_replicas(gateway)) == 1
    assert set(scrape_replicas(gateway)) == replica_ids


@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_killed_replica_fails_only_started_streams_and_is_replaced(gateway, victim):
    replica_ids = set(scrape_replicas(gateway))
    engine = list_engine_processes(gateway.process)[0]
    prompts = [make_prompt(f"{victim} {index}") for index in range(2)]  # one for each replica
    streams = [gateway.events("/generate", prompt=prompt, **LONG_GENERATION) for prompt in prompts]
    for stream in streams:
        next(stream)

    def generate_streamed(prompt):
        return list(gateway.events("/generate", prompt=prompt, max_tokens=4, ignore_eos=True))[-1]

    def generate_unstreamed(prompt):
        return gateway.generate(prompt, max_tokens=4, ignore_eos=True)

    with ThreadPoolExecutor(4) as pool, suspend_processes([engine]):
        futures = [
            pool.submit(generate, prompt) for prompt in prompts for generate in (generate_streamed, generate_unstreamed)
        ]
        wait_until(lambda: sum(future.done() for future in futures) == 2)
        victim_index = 1 if futures[0].done() else 0  # of the prompt whose requests are blocked
        (engine.parent() if victim == "replica" else engine).kill()
    assert [future.result()["usage"]["completion_tokens"] for future in futures] == [4] * 4
    assert list(streams[victim_index])[-1]["error"]["type"] == "server_error"
    assert "error" not in next(streams[1 - victim_index])
    streams[1 - victim_index].close()
    assert gateway.client.get("/health").status_code == 200

    (new_replica_id,) = wait_until(lambda: set(scrape_replicas(gateway)) - replica_ids, 180)
    for index in range(2):
        generate_unstreamed(make_prompt(f"after {victim} {index}"))
    assert scrape_replicas(gateway)[new_replica_id]["generation_tokens_total"] == 4
    assert not is_alive(engine)


def test_ray_listens_on_loopback_and_keeps_no_secret(gateway):
    gateway.generate("a private prompt", max_tokens=1)
    processes = [psutil.Process(gateway.process.pid), *filter(is_alive, list_process_tree(gateway.process))]
    bound = {
        ipaddress.ip_address(connection.laddr.ip) for process in processes for connection in process.net_connections()
    }
    assert bound and all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in bound)

    # Ray's dashboard process would query cloud metadata addresses.
    assert not [word for process in processes for word in process.cmdline() if word.endswith("dashboard.py")]

    files = [file for file in find_ray_directory(gateway).rglob("*") if file.is_file()]
    written = b"".join(file.read_bytes() for file in files) + gateway.log.encode()
    assert b"Loading" in written
    assert not [secret for secret in (*API_KEYS, METRICS_KEY, "a private prompt") if secret.encode() in written]
    assert "Traceback" not in gateway.log


def find_ray_directory(server):
    (raylet,) = (
        process for process in filter(is_alive, list_process_tree(server.process)) if process.name() == "raylet"
    )
    return Path(next(word for word in raylet.cmdline() if word.startswith("--temp_dir=")).partition("=")[2])


def test_sigterm_drains_and_cleans_up(gateway):
    """This stops `gateway`, so it must be the last test."""
    processes = list_process_tree(gateway.process)
    ray_directory = find_ray_directory(gateway)
    short = gateway.events("/generate", prompt=make_prompt("short"), max_tokens=500, ignore_eos=True)
    long = gateway.events("/v1/completions", prompt=make_prompt("long"), n=2, **LONG_GENERATION)
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True, **LONG_GENERATION}
    request = gateway.client.build_request("POST", "/v1/messages", json=body)
    messages_response = gateway.client.send(request, stream=True)
    next(long)
    next(short)
    gateway.process.send_signal(signal.SIGTERM)
    assert list(short)[-1]["finish_reason"] == "length"
    with suspend_processes(list_engine_processes(gateway.process)):
        assert list(long)[-1]["error"]["message"] == "the server is shutting down"
    assert b'event: error\ndata: {"type":"error","error":{"type":"api_error"' in messages_response.read()
    assert gateway.process.wait(60) == 0
    assert not list(filter(is_alive, processes))
    assert not ray_directory.exists()
