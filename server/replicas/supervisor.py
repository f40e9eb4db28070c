"""A process that cleans up a server's Ray resources when its standard input closes, even if the server was killed.

`supervisor local NUM_CPUS` starts Ray on loopback, prints its address, and later kills it. It also exits if Ray does.
`supervisor joined ADDRESS APPLICATION` later deletes the application from an existing cluster.
"""

import logging
import os
import select
import sys
import tempfile
from contextlib import suppress
from unittest import mock

import psutil
import ray

OBJECT_STORE_BYTES = 80 << 20  # near Ray's minimum; its default is 30% of the host's memory


def run_local_cluster(num_cpus: int) -> None:
    # TMPDIR is ignored, because a long one would push the paths of Ray's Unix sockets over the length limit.
    with tempfile.TemporaryDirectory(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp")) as directory:
        try:
            # With the dashboard and usage reports off, this would still query three clouds' metadata addresses.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    "local",
                    num_cpus=num_cpus,
                    resources={"TPU": 0},  # Ray looks up a TPU's type at a metadata address
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=directory,
                    _system_config={"enable_metrics_collection": False},
                )
            with suppress(BrokenPipeError):
                os.write(sys.stdout.fileno(), f"{ray.get_runtime_context().gcs_address}\n".encode())
            core_processes = [
                child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")
            ]
            while all(child.status() != psutil.STATUS_ZOMBIE for child in core_processes):
                if select.select([sys.stdin], [], [], 1)[0]:
                    break
        finally:
            processes = psutil.Process().children(recursive=True)  # ray.shutdown would not wait for the workers
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=1)
    os._exit(0)  # Ray's exit handlers would wait for the killed processes


def delete_application_on_exit(address: str, application_name: str) -> None:
    from ray import serve

    if not sys.stdin.read():  # the server never joined the cluster
        return
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    logging.disable(logging.WARNING)
    if application_name in serve.status().applications:
        serve.delete(application_name, _blocking=False)
        # The replicas would otherwise wait for the in-flight requests of a gateway that has exited.
        for actor in ray.util.list_named_actors(all_namespaces=True):
            if actor["name"].startswith(f"SERVE_REPLICA::{application_name}#"):
                with suppress(ValueError):
                    ray.kill(ray.get_actor(**actor))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["local", num_cpus]:
            run_local_cluster(int(num_cpus))
        case ["joined", address, application_name]:
            delete_application_on_exit(address, application_name)
