"""Runs a real server in a subprocess, on a free port, with an API key that only the caller has."""

import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

from cache.common.errors import UserError
from llama.options import ModelOptions
from server.tools.compare.serve_arguments import build_serve_arguments

SERVE_COMMAND = (sys.executable, "-P", "-m", "server.cli.subprocess_entrypoint", "serve")
POLL_INTERVAL_SECONDS = 0.05
EXIT_TIMEOUT_SECONDS = 10


@contextmanager
def run_server(options: ModelOptions, tokenizer: str | None) -> Iterator[tuple[str, str]]:
    """Yield the URL and the API key of a server that is ready. It is killed when the context exits."""
    api_key = secrets.token_hex(16)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STATESERVE_")}
    environment["STATESERVE_API_KEY"] = api_key  # a flag would show in the process list
    with NamedTemporaryFile() as log_file:
        process = subprocess.Popen(
            [*SERVE_COMMAND, *_build_arguments(options, tokenizer)],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=environment,
            start_new_session=True,
        )
        try:
            yield _wait_for_url(process, Path(log_file.name)), api_key
        finally:
            _kill_server(process)


def _build_arguments(options: ModelOptions, tokenizer: str | None) -> list[str]:
    flags = ["--port=0"]
    if options.drafts:  # a server with an API key disables them by default
        flags.append("--drafts")
    return flags + build_serve_arguments(options, tokenizer)


def _wait_for_url(process: subprocess.Popen[bytes], log_path: Path) -> str:
    while True:
        has_exited = process.poll() is not None  # before the read, so that the log is complete if it has
        text = log_path.read_text(errors="replace")
        if has_exited:
            reason = text.strip().rpartition("error: ")[2] or f"it exited with status {process.returncode}"
            raise UserError(f"the server did not start: {reason}")
        if match := re.search(r" at (http://127\.0\.0\.1:\d+)\n", text):
            return match[1]
        time.sleep(POLL_INTERVAL_SECONDS)


def _kill_server(process: subprocess.Popen[bytes]) -> None:
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, EXIT_TIMEOUT_SECONDS)  # while their parent is alive to reap them
    process.kill()
    process.communicate()
