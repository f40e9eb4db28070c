"""The host and disk tiers, through the engine: restarts, isolation, damage, budgets and the stored format."""

import dataclasses
import errno
import os
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cache.common.errors import UserError
from cache.tiers import offloader, restorer
from cache.tiers.disk import DiskTier
from cache.tiers.disk_store import DiskStore
from cache.tiers.host import HostTier
from llama import fingerprint
from llama.backends.page_io import create_page_io
from llama.calibration import recorder
from server.engine.core import Engine
from tests.utils.checkpoint import save_checkpoint
from tests.utils.engine import DEVICE, create_engine, make_prompt, make_request, requires_cpu, run_requests, run_step

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "disk-cache-v1"
PROMPT = make_prompt(150)
HIT_LENGTH = 144
MODELS = {
    "gqa": ("gqa", {}),
    "mha-int8": ("gqa", {"cache": "mha", "kv_dtype": "int8"}),
    "hybrid-int4": ("hybrid", {"kv_dtype": "int4"}),
    "window": ("gqa", {"cache": "window", "window": 40}),
    "mixed": ("gqa", {"cache": "window", "window": 40, "full_attention_layers": 1, "kv_dtype": "k8v4"}),
    "mamba": ("mamba", {}),
    "hybrid": ("hybrid", {}),
    "delta-net": ("qwen3_5", {}),
    "shared-kv": ("gemma4", {}),
    "latent": ("deepseek-v2", {}),
}


@pytest.fixture(scope="module")
def get_model(checkpoint):
    models = {}

    def load_once(name):
        if name not in models:
            models[name] = create_engine(checkpoint(MODELS[name][0]), **MODELS[name][1]).model
        return models[name]

    return load_once


def start_engine(model, directory=None, disk_bytes=None, host_bytes=None, num_pages=None):
    """Start with an empty pool, as after a restart."""
    model.executor.cache_pages.fill_(0xFF)
    layout = model.cache_config.layout
    page_io = create_page_io(model.executor.cache_pages)
    tiers = []
    if host_bytes:
        tiers.append(HostTier(page_io, host_bytes))
    if directory:
        tiers.append(DiskTier(DiskStore(directory, disk_bytes), layout, page_io, fingerprint=b""))
    budget_bytes = num_pages * layout.page_bytes if num_pages else model.budget_bytes
    return Engine(dataclasses.replace(model, tiers=tuple(tiers), budget_bytes=budget_bytes))


def send(engine, prompt=PROMPT, **fields):
    [output] = run_requests(engine, replace(make_request(prompt, 20), **fields))
    engine.flush_tiers()
    return output


def count_cached(engine, prompt=PROMPT, **fields):
    return send(engine, prompt, **fields).scheduled.num_cached_tokens


def assert_same_output(actual, expected):
    if DEVICE == "cpu":
        assert actual.logprobs == expected.logprobs
    else:
        assert actual.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=0.05)


def list_block_files(directory):
    return sorted(directory.glob("*/*/*"))


def measure_directory(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.rglob("*"))


@pytest.mark.parametrize("name", MODELS)
def test_state_restored_from_disk_gives_the_cold_output(get_model, name, tmp_path):
    model = get_model(name)
    cold = send(start_engine(model, tmp_path))
    next_turn = PROMPT + cold.token_ids + make_prompt(30, 1)
    cold_next_turn = send(start_engine(model), next_turn)
    for prompt, expected, hit_length in ((PROMPT, cold, HIT_LENGTH), (next_turn, cold_next_turn, 160)):
        engine = start_engine(model, tmp_path)
        restored = send(engine, prompt)
        assert restored.scheduled.num_cached_tokens == hit_length
        assert engine.get_stats().tiers["disk"].num_hit_tokens == hit_length
        assert_same_output(restored, expected)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("name", ["gqa", "window", "hybrid"])
def test_preempted_sequence_resumes_from_a_tier(get_model, name, tier, tmp_path):
    model = get_model(name)
    num_pages = 2 * model.cache_config.layout.count_peak_pages(200)
    prompts = [make_prompt(20, seed) for seed in range(5)]
    expected = run_requests(start_engine(model), *(make_request(prompt, 180) for prompt in prompts))
    tier_options = {"directory": tmp_path} if tier == "disk" else {"host_bytes": 8 << 20}
    engine = start_engine(model, num_pages=num_pages, **tier_options)
    requests = [make_request(prompt, 180) for prompt in prompts]
    results = {}
    engine.submit(*requests[:2])
    for _ in range(70):
        run_step(engine, results)
    preempted = engine.scheduler.preempt_newest()
    engine.scheduler.waiting.remove(preempted)
    engine.submit(*requests[2:])  # these take every page before it can resume
    engine.scheduler.waiting.append(preempted)
    while engine.has_work:
        run_step(engine, results)
    assert engine.get_stats().tiers[tier].num_hit_tokens >= 64
    for request, output in zip(requests, expected, strict=True):
        assert_same_output(results[request.id], output)


def test_choices_that_share_a_prefix_read_it_once(get_model, tmp_path, monkeypatch):
    send(start_engine(get_model("gqa"), tmp_path))
    paths = []
    read = DiskStore.read
    monkeypatch.setattr(
        DiskStore, "read", lambda store, path, payload: (paths.append(path), read(store, path, payload))
    )
    outputs = run_requests(start_engine(get_model("gqa"), tmp_path), *(make_request(PROMPT) for _ in range(8)))
    assert [output.scheduled.num_cached_tokens for output in outputs] == [HIT_LENGTH] * 8
    assert len(paths) == HIT_LENGTH // 16


def test_salts_and_tenants_are_isolated_and_cleared_across_restarts(get_model, tmp_path):
    model = get_model("hybrid")
    first = {"salt": b"first", "tenant": b"first"}
    second = {"salt": b"second", "tenant": b"second"}
    send(start_engine(model, tmp_path), **first)
    assert count_cached(start_engine(model, tmp_path), **first | {"salt": b"another salt"}) == 0
    assert count_cached(start_engine(model, tmp_path), **second) == 0
    engine = start_engine(model, tmp_path, host_bytes=1 << 20)
    assert count_cached(engine, **first) == HIT_LENGTH
    assert [result.result() for result in engine.cache_manager.clear_tenant(b"first")] == [True, True]
    assert engine.get_stats().tiers["host"].used_bytes == 0
    assert len({file.parent for file in list_block_files(tmp_path)}) == 1
    assert count_cached(engine, **first) == 0
    assert count_cached(start_engine(model, tmp_path), **second) == HIT_LENGTH


def test_files_are_private_and_hold_no_unused_bytes(get_model, tmp_path):
    model = get_model("hybrid")
    send(start_engine(model, tmp_path / "new"))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert any(block.slack_bytes for block in model.cache_config.layout.blocks)
    assert not any(b"\xff" * 64 in file.read_bytes() for file in list_block_files(tmp_path / "new"))


@pytest.mark.parametrize("name", ["gqa", "hybrid"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "rotate"])
def test_damaged_files_give_a_logged_miss_and_are_replaced(get_model, name, damage, tmp_path, caplog):
    model = get_model(name)
    cold = send(start_engine(model, tmp_path))
    files = [*list_block_files(tmp_path), tmp_path / "blocks-v1" / "usage"]
    contents = [file.read_bytes() for file in files]
    for index, (file, content) in enumerate(zip(files, contents, strict=True)):
        damaged = {
            "flip": content[:-1] + bytes([content[-1] ^ 1]),
            "truncate": content[:9],
            "rotate": contents[index - 1],
        }
        file.write_bytes(damaged[damage])
    output = send(start_engine(model, tmp_path))
    assert output.scheduled.num_cached_tokens == 0
    assert_same_output(output, cold)
    assert "is damaged" in caplog.text
    assert count_cached(start_engine(model, tmp_path)) == HIT_LENGTH


def test_vanished_directory_is_created_again(get_model, tmp_path, caplog):
    engine = start_engine(get_model("gqa"), tmp_path / "cache")
    send(engine)
    shutil.rmtree(tmp_path / "cache")
    send(engine)
    assert "has vanished" in caplog.text
    assert count_cached(start_engine(get_model("gqa"), tmp_path / "cache")) == HIT_LENGTH


def test_full_disk_gives_a_logged_miss(get_model, tmp_path, caplog, monkeypatch):
    def fail_rename(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", fail_rename)
    engine = start_engine(get_model("gqa"), tmp_path)
    assert send(engine).finish.reason == "length"
    assert caplog.text.count("No space left") == 1
    assert engine.get_stats().tiers["disk"].used_bytes == 0
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["usage"]


@pytest.mark.parametrize("method", ["read", "get_path"])
def test_unresponsive_disk_stalls_no_request(get_model, method, tmp_path, caplog, monkeypatch):
    model = get_model("gqa")
    cold = send(start_engine(model, tmp_path))
    is_responsive = threading.Event()
    original = getattr(DiskStore, method)
    monkeypatch.setattr(DiskStore, method, lambda *arguments: is_responsive.wait() and original(*arguments))
    monkeypatch.setattr(restorer, "STALL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(offloader, "STALL_TIMEOUT_SECONDS", 0.1)
    try:
        [output] = run_requests(start_engine(model, tmp_path), make_request(PROMPT, 20))
    finally:
        is_responsive.set()
    assert_same_output(output, cold)
    assert "has not responded" in caplog.text


def test_long_step_is_not_taken_for_an_unresponsive_disk(get_model, tmp_path, monkeypatch):
    send(start_engine(get_model("gqa"), tmp_path))
    engine = start_engine(get_model("gqa"), tmp_path)
    monkeypatch.setattr(restorer, "LOOKUP_WAIT_SECONDS", 60)
    request = make_request(PROMPT)
    results = {}
    engine.submit(request)
    run_step(engine, results)  # accepts the lookup, and starts no read
    monkeypatch.setattr(restorer, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60))
    while engine.has_work:
        run_step(engine, results)
    assert results[request.id].scheduled.num_cached_tokens == HIT_LENGTH


def test_load_is_skipped_where_recomputing_is_faster(get_model, tmp_path):
    send(start_engine(get_model("gqa"), tmp_path))
    for seconds_per_token, expected in ((1e-6, 0), (1e3, HIT_LENGTH)):
        engine = start_engine(get_model("gqa"), tmp_path)
        engine.cache_manager.tiers.restorer.seconds_per_token = seconds_per_token
        engine.model.tiers[0].seconds_per_byte = 1e-3
        assert count_cached(engine) == expected


def test_replicas_share_a_directory_within_its_budget(get_model, tmp_path):
    model = get_model("gqa")
    budget_bytes = 400_000
    engines = [start_engine(each, tmp_path, budget_bytes) for each in (model, get_model("hybrid"))]
    (tmp_path / "notes.txt").write_text("not the cache's")
    send(engines[0], retention_seconds=3600)
    for seed in range(1, 16):
        send(engines[seed % 2], make_prompt(150, seed))
        assert measure_directory(tmp_path / "blocks-v1") <= budget_bytes
    assert measure_directory(tmp_path) > budget_bytes / 2
    hits = [count_cached(start_engine(model, tmp_path), make_prompt(150, seed)) for seed in (0, 14, 2)]
    assert hits == [HIT_LENGTH, HIT_LENGTH, 0]

    engine = start_engine(model, tmp_path, budget_bytes // 4)
    engine.flush_tiers()
    assert 0 < engine.get_stats().tiers["disk"].used_bytes <= measure_directory(tmp_path) <= budget_bytes // 4 + 4096
    assert (tmp_path / "notes.txt").exists()


def test_other_weights_strategies_and_formats_never_match(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint("gqa"), tmp_path / "model")

    def count_cached_after_start(**options):
        return count_cached(create_engine(directory, disk_cache=str(tmp_path / "cache"), **options))

    assert count_cached_after_start(kv_dtype="float16") == 0
    assert count_cached_after_start(kv_dtype="float16", cache_budget=4 << 20, max_context=500) == HIT_LENGTH
    for options in ({"kv_dtype": "bfloat16"}, {"cache": "window"}, {"weights": "int8"}, {"random_weights": True}):
        assert count_cached_after_start(**{"kv_dtype": "float16"} | options) == 0

    file = directory / "model.safetensors"
    status = file.stat()
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert count_cached_after_start(kv_dtype="float16") == 0


def test_blocks_of_other_full_attention_layers_never_match(tmp_path):
    directory = save_checkpoint("gqa", tmp_path / "model", num_hidden_layers=3)
    options = {"disk_cache": str(tmp_path / "blocks"), "cache": "window", "backend": "reference"}
    counts = [count_cached(create_engine(directory, full_attention_layers=(index,), **options)) for index in (1, 2, 1)]
    assert counts == [0, 0, HIT_LENGTH]


def test_blocks_of_another_calibration_never_match(checkpoint, tmp_path, monkeypatch):
    options = {"disk_cache": str(tmp_path / "blocks"), "kv_dtype": "int4", "backend": "reference"}
    assert count_cached(create_engine(checkpoint("gqa"), **options)) == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "same"))
    assert count_cached(create_engine(checkpoint("gqa"), **options)) == HIT_LENGTH
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(recorder, "SINK_WEIGHT", 0.9)
    assert count_cached(create_engine(checkpoint("gqa"), **options)) == 0


@requires_cpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hybrid", {}),
        ("hybrid", {"kv_dtype": "int8"}),
        ("hybrid", {"backend": "reference"}),
        ("qwen3_5", {}),
        ("deepseek", {}),
    ],
)
def test_format_1_is_still_read(name, options, tmp_path, monkeypatch):
    """If this fails, the files that users have stored would be missed or misread. Don't write the fixture again."""
    monkeypatch.setattr(fingerprint, "describe_processor", lambda device: "fixture")
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    engine = create_engine(tmp_path / name, random_weights=True, disk_cache=str(tmp_path), **options)
    prompt = list(range(3, 27))
    assert count_cached(engine, prompt, max_tokens=1) == 16
    restored_logits = engine.model.executor.get_logits(1).clone()

    def measure_error(other_prompt):
        run_requests(engine, replace(make_request(other_prompt, 1), salt=b"cold"))
        return (engine.model.executor.get_logits(1) - restored_logits).abs().max()

    # Another processor rounds differently, but by far less than another prefix changes the logits.
    assert measure_error(prompt) < 0.05 * measure_error(prompt[15::-1] + prompt[16:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk_cache_budget": 1 << 20}, "needs --disk-cache"),
        ({"disk_cache": "cache", "disk_cache_budget": 1000}, "one block of tokens needs"),
        ({"disk_cache": "cache", "prefix_cache": False}, "--no-prefix-cache disables"),
        ({"disk_cache": "file"}, "--disk-cache file can't be used"),
        ({"host_cache_budget": 1 << 20, "device": "cpu"}, "needs a GPU"),
    ],
)
def test_invalid_tier_options_are_rejected(checkpoint, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(UserError, match=message):
        create_engine(checkpoint("gqa"), **options)
