"""Downloads by the real hub client from a mock hub."""

import json
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from cache.common.errors import UserError
from llama.checkpoint.download import fetch_checkpoint
from llama.checkpoint.hub import get_snapshot_commit
from tests.utils.mock_hub import COMMIT, REPOSITORY, TAG, TAGGED_COMMIT, MockHub

SHARDS = ["model.safetensors-00001-of-00002.safetensors", "part[2].safetensors"]
INDEX = "model.safetensors.index.json"
CONFIGS = ["config.json", "generation_config.json"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/rag.jinja"]
REQUIRED = [*CONFIGS, *TOKENIZER, INDEX, *SHARDS]
UNUSED = ["consolidated.safetensors", "model-00001-of-00009.safetensors", "pytorch_model.bin", "onnx/config.json"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        server.files = {name: name.encode() for name in REQUIRED + UNUSED}
        server.files[INDEX] = json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch_all():
    return fetch_checkpoint(REPOSITORY, weights=True, tokenizer=True)


def cache_without_listing(names):
    """Fill the cache file by file, as transformers does."""
    for name in names:
        huggingface_hub.hf_hub_download(REPOSITORY, name)


def test_download_succeeds_with_huge_timeouts(hub, tmp_path):
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": ""}
    variables |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000", "HF_HUB_OFFLINE": "0"}
    script = "from llama.checkpoint.download import fetch_checkpoint\n"
    script += f"fetch_checkpoint({REPOSITORY!r}, weights=True, tokenizer=True)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert sorted(hub.downloaded_names) == sorted(REQUIRED)


def test_config_download_includes_generation_config_only(hub):
    fetch_checkpoint(REPOSITORY)
    assert sorted(hub.downloaded_names) == CONFIGS


def test_pickled_weights_are_downloaded_without_safetensors(hub):
    del hub.files[INDEX]
    fetch_checkpoint(REPOSITORY, weights=True)
    assert sorted(hub.downloaded_names) == [*CONFIGS, "pytorch_model.bin"]


@pytest.mark.parametrize("absent_names", [[], ["generation_config.json", *TOKENIZER]])
def test_complete_cache_makes_no_request(hub, absent_names):
    hub.files = {name: content for name, content in hub.files.items() if name not in absent_names}
    directory = fetch_all()
    hub.num_requests = 0
    assert (fetch_checkpoint(REPOSITORY), fetch_all(), hub.num_requests) == (directory, directory, 0)


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("name", REQUIRED)
def test_partial_cache_downloads_only_the_missing_file(hub, name, has_listing):
    cache_without_listing(other for other in REQUIRED if other != name)
    if has_listing:
        huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=[])
    hub.downloaded_names.clear()
    assert (fetch_all() / name).read_bytes() == hub.files[name]
    assert hub.downloaded_names == [name]


def test_complete_cache_without_listing_works_offline(hub):
    cache_without_listing(REQUIRED)
    hub.is_online = False
    assert (fetch_all() / "config.json").exists()


@pytest.mark.parametrize(
    ("name", "has_listing"), [("chat_template.jinja", True), ("tokenizer.json", False), (SHARDS[1], False)]
)
def test_partial_cache_is_rejected_offline(hub, name, has_listing):
    directory = fetch_all()
    (directory / name).unlink()
    if not has_listing:
        shutil.rmtree(directory.parents[1] / "trees")
    hub.is_online = False
    with pytest.raises(UserError, match="downloading it from the hub failed"):
        fetch_all()


def test_tokenizer_only_repository_is_a_tokenizer_but_no_model(hub):
    hub.files = {name: hub.files[name] for name in TOKENIZER}
    assert (fetch_checkpoint(REPOSITORY, tokenizer=True) / "tokenizer.json").exists()
    hub.num_requests = 0
    fetch_checkpoint(REPOSITORY, tokenizer=True)
    assert hub.num_requests == 0
    with pytest.raises(UserError, match=r"has no config\.json"):
        fetch_checkpoint(REPOSITORY)


@pytest.mark.parametrize(
    "error",
    [
        (401, "GatedRepo", "Access to model owner/model is restricted. Please log in."),
        (403, "GatedRepo", "Your request to access model owner/model is awaiting a review."),
        (403, "", "Please enable access to public gated repositories in your fine-grained token settings"),
    ],
)
def test_access_error_quotes_the_hub(hub, error):
    hub.file_error = error
    with pytest.raises(UserError, match=error[2]):
        fetch_checkpoint(REPOSITORY)


def test_mistyped_repository_is_reported_as_not_found(hub):
    with pytest.raises(UserError, match=r"owner/modle .* Repository Not Found"):
        fetch_checkpoint("owner/modle")


@pytest.mark.parametrize("revision", [TAG, TAGGED_COMMIT])
def test_revision_selects_its_own_snapshot_also_offline(hub, revision):
    assert get_snapshot_commit(fetch_all()) == COMMIT
    directory = fetch_checkpoint(REPOSITORY, revision=revision, weights=True)
    assert get_snapshot_commit(directory) == TAGGED_COMMIT and (directory / SHARDS[1]).exists()
    hub.is_online = False
    assert fetch_checkpoint(REPOSITORY, revision=revision, weights=True) == directory
    assert get_snapshot_commit(fetch_all()) == COMMIT


def test_revision_of_a_local_directory_is_rejected(tmp_path):
    assert get_snapshot_commit(tmp_path) is None
    with pytest.raises(UserError, match="--revision v1 applies to a hub repository"):
        fetch_checkpoint(str(tmp_path), revision=TAG)


GGUF_SPLITS = [f"Q8_0/model-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
GGUF_FILES = ["mmproj-F16.gguf", "model-BF16.gguf", "model-F16.gguf", "model.Q4_K_M.gguf", *GGUF_SPLITS]


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [("q4_k_m", ["model.Q4_K_M.gguf"]), ("F16", ["model-F16.gguf"]), ("Q8_0", GGUF_SPLITS)],
)
def test_quantization_selects_one_gguf_model_and_is_cached(hub, quantization, expected):
    hub.files = {name: name.encode() for name in GGUF_FILES}
    path = fetch_checkpoint(f"{REPOSITORY}:{quantization}")
    assert path.read_text() == expected[0]
    assert sorted(hub.downloaded_names) == expected
    assert get_snapshot_commit(path) == COMMIT
    hub.is_online = False
    assert fetch_checkpoint(f"{REPOSITORY}:{quantization}", weights=True, tokenizer=True) == path


@pytest.mark.parametrize("suffix", ["", ":", ":Q4_K"])
def test_missing_quantization_lists_the_gguf_models(hub, suffix):
    hub.files = {name: name.encode() for name in GGUF_FILES}
    with pytest.raises(UserError, match=r"model-F16.gguf, model-BF16.gguf, model.Q4_K_M.gguf, Q8_0/"):
        fetch_checkpoint(REPOSITORY + suffix)
    assert not hub.downloaded_names
