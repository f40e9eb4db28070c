"""Connects this process to Ray: an existing cluster, or a local one that exits with the server."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from unittest import mock
from urllib.parse import urlsplit

from cache.common.errors import UserError

CONNECT_TIMEOUT_SECONDS = 5  # Ray itself would retry for minutes

# Ray reads these when it is imported, and its processes inherit them.
_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, a new node's address is then loopback, and Ray does not probe for a route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, it would upload the working directory
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # the handler reports SIGTERM as a crash
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",  # the gateway shares the router's state
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}
_LOCAL_RAY_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",  # access to Ray's ports allows code execution, also by other local users
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's own calls cause these warnings
}


@contextlib.asynccontextmanager
async def connect_to_ray(address: str | None, application_name: str, num_local_cpus: int) -> AsyncIterator[int]:
    """Join the cluster at `address`, or start a local one. On exit, the application is deleted.

    Ray must not be imported before this call. Yields a file descriptor that becomes readable if the local Ray exits.
    """
    if importlib.util.find_spec("ray") is None:
        raise UserError("--replicas needs Ray Serve: in stateserve's directory, run pip install '.[ray]'")
    os.environ.update(_RAY_ENVIRONMENT)
    if address:
        _check_reachable(address)
    else:
        os.environ.update(_LOCAL_RAY_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    supervisor_arguments = ["joined", address, application_name] if address else ["local", str(num_local_cpus)]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "server.replicas.supervisor", *supervisor_arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={name: value for name, value in os.environ.items() if not name.startswith("STATESERVE_")},
        start_new_session=True,  # a signal to the server's process group must leave the replicas time to drain
    ) as supervisor:
        import ray.serve

        assert supervisor.stdin and supervisor.stdout
        cluster_address = address or supervisor.stdout.readline().strip()
        if not cluster_address:
            raise UserError("the local Ray did not start; its own error is above")
        try:
            await asyncio.to_thread(
                _initialize_ray, cluster_address
            )  # in the main thread, Ray would install a SIGTERM handler
            if address:
                print("joined", file=supervisor.stdin, flush=True)
            yield supervisor.stdout.fileno()
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc != address or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:
        raise UserError(f"--ray-address {address} must be the HOST:PORT that `ray start --head` printed") from None
    except OSError as error:
        raise UserError(f"can't reach --ray-address {address}: {error.strerror or error}") from None


def _initialize_ray(address: str) -> None:
    import ray

    # Ray would record the command line, API keys included, and let the working directory's modules shadow ours.
    with mock.patch("ray._private.utils.get_entrypoint_name", return_value="stateserve serve"), contextlib.chdir("/"):
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(f"can't join Ray at {address}: {error}") from None
    # A replica's death would print a traceback for each of its requests.
    logging.getLogger("ray.serve").addFilter(lambda record: False)
