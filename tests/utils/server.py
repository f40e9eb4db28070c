"""Runs `stateserve serve` on a free port, and provides a client for it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cache.strategies.base import BUILTIN_STATE_KINDS

COMMAND = [sys.executable, "-P", "-m", "server.cli"]
DEVICE = os.environ.get("STATESERVE_DEVICE", "cpu")
BACKEND = os.environ.get("STATESERVE_BACKEND", "auto")
IS_BATCH_INVARIANT = DEVICE == "cpu"
requires_batch_invariance = pytest.mark.skipif(not IS_BATCH_INVARIANT, reason="only the CPU is batch-invariant")


def wait_until(condition, seconds=60):
    """Poll `condition` for up to `seconds`, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Scrape(dict):
    """Samples by unprefixed name and label values, without `model_name`: scrape["cache_bytes", "kv", "active"]."""

    def __init__(self, text):
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                name = sample.name.removeprefix("stateserve_")
                label_values = [value for label, value in sample.labels.items() if label != "model_name"]
                self[(name, *label_values) if label_values else name] = sample.value

    @property
    def state_kinds(self):
        return {key[1] for key in self if key[0] == "cache_bytes"}

    def held(self, state):
        return sum(self["cache_bytes", kind, state] for kind in self.state_kinds)

    @property
    def is_idle(self):
        return not (self.held("active") or self["num_requests_running"] or self["num_requests_waiting"])

    def check_identities(self):
        assert self["cache_budget_bytes"] == self.held("active") + self.held("reusable") + self["cache_free_bytes"]
        assert self.state_kinds >= set(BUILTIN_STATE_KINDS)
        for kind in self.state_kinds:
            formula, padding, shared = (self[f"cache_{term}_bytes", kind] for term in ("formula", "padding", "shared"))
            assert self["cache_bytes", kind, "active"] == formula + padding - shared


class Server:
    def __init__(self, process, log_file, key):
        self.process = process
        self._log_file = log_file
        match = wait_until(lambda: re.search(r' at (http://[^\s"]+)["\n]', self.log) or process.poll() is not None, 300)
        assert match is not True, self.log
        self.url = match[1]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_file.read_text()

    def wait_for_log_record(self, request_id):
        """Return the one record of a request, from a server that logs JSON."""
        (line,) = wait_until(lambda: [line for line in self.log.splitlines() if request_id in line])
        return json.loads(line)

    def post(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(self, prompt, **body):
        """POST /generate, with a default temperature of 0."""
        return self.post("/generate", **{"prompt": prompt, "temperature": 0} | body)

    def events(self, path, **body):
        """Yield a stream's events as they arrive. Closing the iterator disconnects."""
        with self.client.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in filter(None, response.iter_lines()):
                if line == "data: [DONE]":
                    return
                yield json.loads(line.removeprefix("data: "))
        raise AssertionError("the stream has no [DONE]")

    def scrape(self):
        scrape = Scrape(self.client.get("/metrics").raise_for_status().text)
        scrape.check_identities()
        return scrape

    def wait_until_idle(self):
        return wait_until(lambda: (scrape := self.scrape()).is_idle and scrape)


@contextlib.contextmanager
def serve(model, *arguments, key=None, env=None):
    """`stateserve serve MODEL ARGUMENTS`. STATESERVE_ variables of the tests' own environment reach it too."""
    command = [*COMMAND, "serve", str(model), "--port", "0", *map(str, arguments), *(["--api-key", key] if key else [])]
    defaults = {"STATESERVE_DEVICE": DEVICE, "STATESERVE_CACHE_BUDGET": "256MiB"}  # servers may share a GPU
    if "--no-drafts" not in arguments:
        defaults["STATESERVE_DRAFTS"] = "1"  # so that servers with a key or --allow-host also test speculative decoding
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=defaults | os.environ | (env or {}))
        try:
            server = Server(process, Path(log.name), key)
            with server.client:
                yield server
        finally:
            process.kill()  # the engine process exits with it
            process.wait()
