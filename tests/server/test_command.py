"""`stateserve serve` as a process: its startup errors and its shutdown."""

import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.utils.server import COMMAND, DEVICE, serve, wait_until

ENDLESS_REQUEST = {"prompt": [5], "max_tokens": 1_000_000, "ignore_eos": True}


def run_failing_serve(*arguments, cwd=None):
    command = [*COMMAND, "serve", "--port", "0", "--device", DEVICE, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=cwd)
    assert result.returncode > 0 and "Traceback" not in result.stderr
    return result.stderr


def get_engine_process(server):
    (engine,) = psutil.Process(server.process.pid).children()
    return engine


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--cache-budget", "lots"], "512MiB"),
        (["--cache-budget", "100"], "one block"),
        (["--block-size", "3"], "--block-size"),
        (["--cache", "ssm"], "--random-weights"),
        (["--host", "0.0.0.0"], "--no-api-key"),
        (["--api-key", ""], "--api-key"),
        (["--tokenizer", "./nowhere"], "./nowhere"),
    ],
    ids=str,
)
def test_invalid_option_is_named(checkpoint, arguments, cause):
    assert cause in run_failing_serve(checkpoint("gqa"), *arguments)


def test_port_in_use_is_reported_before_loading(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        (line,) = run_failing_serve(checkpoint("gqa"), "--port", port).splitlines()
    assert str(port) in line and "in use" in line


def test_truncated_weights_are_named_despite_a_shadowing_module(byte_level_directory, tmp_path):
    weights = shutil.copytree(byte_level_directory, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    (tmp_path / "cache.py").write_text("raise SystemExit('shadowed')")
    assert "model.safetensors" in run_failing_serve("copy", cwd=tmp_path).splitlines()[-1]


def test_cli_imports_no_large_library():
    code = "import sys, server.cli; print({'torch', 'transformers', 'fastapi', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
def test_api_server_process_does_not_load_torch(tiny_server):
    def has_torch(process):
        return any("libtorch" in mapped.path for mapped in process.memory_maps())

    assert has_torch(get_engine_process(tiny_server)) and not has_torch(psutil.Process(tiny_server.process.pid))


def test_window_reports_dropped_tokens_with_a_separate_tokenizer(checkpoint, sentencepiece_directory):
    arguments = ["--cache", "window", "--window", 20, "--sinks", 4, "--tokenizer", sentencepiece_directory]
    with serve(checkpoint("gqa"), *arguments, "--no-prefix-cache", "--no-drafts") as server:
        body = {"prompt": [5] * 60, "max_tokens": 5, "ignore_eos": True}
        cache = server.generate(**body)["cache"]
        assert (cache["strategy"], cache["tokens"], cache["dropped_tokens"]) == ("window", 64, 40)
        details = server.post("/v1/completions", **body)["usage"]["prompt_tokens_details"]
        assert details == {"cached_tokens": 0, "dropped_tokens": 40}
        server.generate(**body, logit_bias={"5": 100})  # it repeats itself, so drafts would be proposed
        assert server.scrape()["spec_decode_num_draft_tokens_total"] == 0
        assert server.post("/detokenize", tokens=[3 + ord("!")]) == {"prompt": "!"}
        assert server.client.post("/generate", json={"prompt": "the"}).status_code == 400  # ids that the model lacks


def test_server_with_a_key_makes_no_drafts_and_logs_the_reason(checkpoint):
    with serve(checkpoint("gqa"), key="key", env={"STATESERVE_DRAFTS": ""}) as server:
        server.generate([5] * 8, max_tokens=30, logit_bias={"5": 100})
        assert server.scrape()["spec_decode_num_draft_tokens_total"] == 0
        assert "Speculative decoding: off (--api-key is set" in server.log


def test_sigterm_lets_requests_finish(checkpoint):
    with serve(checkpoint("mamba"), "--drain-timeout", 100) as server:
        engine = get_engine_process(server)
        events = server.events("/generate", **ENDLESS_REQUEST | {"max_tokens": 5000})
        next(events)
        server.process.terminate()
        assert list(events)[-1]["usage"]["completion_tokens"] == 5000
        assert server.process.wait(60) == 0 and has_exited(engine)


@pytest.mark.parametrize(
    ("target", "signal_number", "cause", "status"),
    [
        ("api_server", signal.SIGTERM, "shutting down", 0),
        ("engine", signal.SIGKILL, "killed", 1),
        ("engine", signal.SIGSTOP, "no progress", 1),
    ],
)
def test_requests_in_flight_get_an_error(checkpoint, target, signal_number, cause, status):
    with serve(checkpoint("mamba"), "--drain-timeout", 1) as server, ThreadPoolExecutor(1) as pool:
        buffered_response = pool.submit(server.client.post, "/generate", json=ENDLESS_REQUEST)
        engine = get_engine_process(server)
        events = server.events("/v1/completions", **ENDLESS_REQUEST)
        next(events)
        wait_until(lambda: server.scrape()["num_requests_running"] == 2)
        (engine if target == "engine" else server.process).send_signal(signal_number)
        assert cause in list(events)[-1]["error"]["message"]
        assert buffered_response.result().status_code == 503
        with pytest.raises(httpx.HTTPError):
            server.client.get("/health").raise_for_status()
        assert server.process.wait(60) == status and has_exited(engine)
        assert "Traceback" not in server.log and (cause in server.log) == bool(status)


def test_engine_exits_when_the_api_server_is_killed(checkpoint):
    with serve(checkpoint("mamba")) as server:
        engine = get_engine_process(server)
        server.process.kill()
        wait_until(lambda: has_exited(engine))
