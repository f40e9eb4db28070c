"""Four servers that the tests share. After each test, those that it used must be idle and still work."""

import json
from pathlib import Path

import pytest
import transformers as hf

from tests.server import models
from tests.utils.checkpoint import SMOLLM
from tests.utils.server import serve

LEARNED_POSITION_CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "learned-position-llama"
CONTEXT = 256  # of `keyed_server`, whose budget holds one such sequence and a quarter
KEYS = ("first-key", "second-key")
METRICS_KEY = "metrics-key"
ORIGIN = "http://app.test:3000"  # `keyed_server` and `no_tokenizer_server` allow it
SHARED_SERVERS = ("tiny_server", "keyed_server", "no_tokenizer_server", "smollm_server")
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def make_messages(text):
    return [{"role": "user", "content": text}]


def get_error_message(server, path, body, status=400):
    """Post `body`, check the error response's `status` and keys, and return its message."""
    response = server.client.post(path, content=body if isinstance(body, str | bytes) else json.dumps(body))
    assert response.status_code == status, response.text
    error = json.loads(response.content.decode())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


@pytest.fixture(scope="session")
def byte_level_directory(tmp_path_factory):
    return models.save_byte_level(tmp_path_factory.mktemp("byte-level"))


@pytest.fixture(scope="session")
def sentencepiece_directory(tmp_path_factory):
    return models.save_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def byte_level(byte_level_directory):
    return hf.AutoTokenizer.from_pretrained(byte_level_directory)


@pytest.fixture(scope="session")
def sentencepiece(sentencepiece_directory):
    return hf.AutoTokenizer.from_pretrained(sentencepiece_directory)


@pytest.fixture(scope="package")
def tiny_server(byte_level_directory):
    arguments = ["--served-model-name", "tiny", "--allow-host", "llm.test", "--cache-budget", "64MiB"]
    with serve(byte_level_directory, *arguments, "--kv-dtype", "float32") as server:
        yield server


@pytest.fixture(scope="package")
def keyed_server(sentencepiece_directory):
    arguments = ["--api-key", KEYS[1], "--max-context", CONTEXT, "--cache-budget", "80KiB"]
    arguments += ["--log-format", "json", "--metrics-key", METRICS_KEY, "--allow-origin", ORIGIN]
    with serve(sentencepiece_directory, *arguments, key=KEYS[0]) as server:
        yield server


@pytest.fixture(scope="package")
def no_tokenizer_server():
    env = {"STATESERVE_KV_DTYPE": "float32", "STATESERVE_CACHE_BUDGET": "1MiB", "STATESERVE_ALLOW_ORIGIN": ORIGIN}
    with serve(LEARNED_POSITION_CHECKPOINT, env=env) as server:
        yield server


@pytest.fixture(scope="package")
def smollm_server():
    with serve(SMOLLM) as server:
        yield server


@pytest.fixture(autouse=True)
def check_shared_servers(request):
    used_servers = [request.getfixturevalue(name) for name in SHARED_SERVERS if name in request.fixturenames]
    yield
    for server in used_servers:
        server.wait_until_idle()
        assert len(server.generate([5, 6], max_tokens=1)["token_ids"]) == 1
        assert "Traceback" not in server.log
