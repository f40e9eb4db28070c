"""Replicas on an existing Ray cluster: autoscaling, options and start-up errors."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.deploy.replicas import list_engine_processes, scrape_replicas, sum_over_replicas
from tests.engine.test_non_finite_requests import NAN_TOKEN, save_with_nan_embedding
from tests.utils.server import COMMAND, serve, wait_until

pytest.importorskip("ray", reason="replicas need the ray extra")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(confined_env):
    """The supervisor process of a Ray cluster, and the environment variables that join it."""
    env = confined_env | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "ab" * 32,
    }
    command = [sys.executable, "-P", "-m", "server.replicas.supervisor", "local", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | env) as process:
        yield process, env | {"STATESERVE_RAY_ADDRESS": process.stdout.readline().decode().strip()}


def run_failing_serve(*arguments, env):
    """Run a `serve` command that must fail, and return its last line of output."""
    command = [*COMMAND, "serve", "--port", "0", "--replicas", "2", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


def test_queue_adds_replica_and_killed_gateway_leaves_none(model_directory, cluster):
    supervisor, env = cluster
    arguments = ["--replicas", 1, "--max-replicas", 2, "--backend", "reference"]  # slow, so that the queue persists
    with (
        ThreadPoolExecutor() as pool,
        serve(model_directory, *arguments, "--cache-budget", "1MiB", env=env) as server,
    ):
        assert len(scrape_replicas(server)) == 1
        assert server.client.get("/metrics", headers={"Host": "other.test"}).status_code == 403
        assert server.client.post("/generate", headers={"Origin": "http://other.test"}).status_code == 403
        body = {"prompt": "a", "n": 128, "max_tokens": 4000, "ignore_eos": True}
        pool.submit(httpx.post, server.url + "/v1/completions", json=body, timeout=None, trust_env=False)
        wait_until(lambda: time.sleep(1) or len(scrape_replicas(server)) == 2, 180)
        assert len(list_engine_processes(supervisor)) == 2
    wait_until(lambda: not list_engine_processes(supervisor), 120)
    assert supervisor.poll() is None


class TestTwoReplicas:
    """The class scope stops the server before the next test needs the cluster's CPUs."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory, cluster):
        supervisor, env = cluster
        model = save_with_nan_embedding("mha", tmp_path_factory.mktemp("nan"))
        arguments = ["--replicas", 2, "--backend", "reference", "--cache", "window", "--cache-option", "window=32"]
        with serve(model, *arguments, "--sinks", 0, env=env) as server:
            yield server
        wait_until(lambda: not list_engine_processes(supervisor), 120)

    def test_cache_options_reach_the_replicas(self, server):
        short, long = (server.generate([5] * length, max_tokens=1)["cache"] for length in (16, 100))
        assert long["formula_bytes"] == 2 * short["formula_bytes"]

    def test_each_replica_logs_once_to_the_gateway(self, server):
        wait_until(lambda: server.log.count("Cache: window") >= 2)
        assert server.log.count("Loading ") == 2

    def test_non_finite_stream_is_not_retried(self, server):
        (event,) = server.events("/generate", prompt=[5, NAN_TOKEN, 5])
        assert event["error"]["type"] == "server_error"
        assert "NaN" in event["error"]["message"]
        assert sum_over_replicas(server, ("request_success_total", "error")) == 1


def test_replica_startup_error_is_reported_by_the_command(tmp_path, cluster):
    assert run_failing_serve(tmp_path / "nothing", env=cluster[1]) == f"error: {tmp_path / 'nothing'} does not exist"


def test_invalid_ray_address_is_rejected_immediately(confined_env):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert run_failing_serve("--ray-address", address, env=confined_env).startswith(
            f"error: can't reach --ray-address {address}"
        )
        assert "must be the HOST:PORT" in run_failing_serve("--ray-address", f"ray://{address}", env=confined_env)
