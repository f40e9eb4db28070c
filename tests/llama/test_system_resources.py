import mmap
import resource
from unittest import mock

import psutil
import pytest
import torch

from cache.common.errors import UserError
from llama import system_resources
from llama.backends.cpu.executor import PREFAULT_BYTES
from llama.checkpoint.weights import CheckpointWeights
from llama.loader import load_model
from llama.models import read_config
from llama.options import ModelOptions
from tests.utils.checkpoint import build_hf_model, save_checkpoint
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests

CGROUP_FILES = {
    "0::/pod/app": {
        "pod/cpu.max": "150000 100000",
        "pod/app/cpu.max": "max 100000",
        "pod/app/memory.max": "500000000",
        "pod/app/memory.stat": "anon 100000000\nfile 390000000",
    },
    "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1": {
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "500000000",
        "memory/memory.stat": "cache 390000000\nrss 100000000",
    },
    "0::/throttled": {
        "throttled/cpu.max": "100000 100000",
        "throttled/memory.max": "max",
        "throttled/memory.high": "500000000",
        "throttled/memory.stat": "anon 60000000\nfile 390000000\nshmem 40000000",
    },
    "4:cpu:/\n3:memory:/nested": {
        "cpu/cpu.cfs_quota_us": "100000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory/memory.stat": "rss 0\nshmem 0\nhierarchical_memory_limit 500000000\n"
        "total_rss 60000000\ntotal_shmem 40000000",
    },
}


@pytest.mark.parametrize("own_cgroups", CGROUP_FILES, ids=["v2", "v1", "v2-high", "v1-hierarchy"])
def test_threads_and_budget_follow_cgroup_limits(checkpoint, tmp_path, monkeypatch, own_cgroups):
    for name, text in {"own": own_cgroups, **CGROUP_FILES[own_cgroups]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system_resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system_resources, "OWN_CGROUPS", tmp_path / "own")
    assert (system_resources.count_usable_cores(), system_resources.get_available_memory()) == (1, 400_000_000)
    assert load_model(checkpoint("gqa"), ModelOptions(device="cpu")).budget_bytes == pytest.approx(
        100_000_000, abs=4096
    )


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit_id", "usage_field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_available_memory_can_be_mapped_under_a_resource_limit(limit_id, usage_field):
    original = resource.getrlimit(limit_id)
    limit = getattr(psutil.Process().memory_info(), usage_field) + system_resources.RLIMIT_HEADROOM_BYTES + (100 << 20)
    resource.setrlimit(limit_id, (limit, original[1]))
    try:
        available = system_resources.get_available_memory()
        mmap.mmap(-1, available, flags=mmap.MAP_PRIVATE).close()
    finally:
        resource.setrlimit(limit_id, original)
    assert available == pytest.approx(100 << 20, abs=8 << 20)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda *arguments: bytearray(1 << 60),
        lambda *arguments: mmap.mmap(-1, 1 << 60),
        lambda *arguments: torch.empty(1 << 58),
    ],
    ids=["python", "mmap", "torch"],
)
def test_failed_allocation_at_start_raises_user_error(checkpoint, allocate):
    with mock.patch("llama.loader.Decoder", allocate), pytest.raises(UserError, match="out of memory"):
        load_model(checkpoint("gqa"), ModelOptions(device="cpu", backend="reference"))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
def test_resource_limit_below_the_minimum_is_rejected_by_name(checkpoint):
    directory = checkpoint("gqa")
    with mock.patch("resource.getrlimit", return_value=(1 << 30, -1)), pytest.raises(UserError, match="ulimit -v"):
        load_model(directory, ModelOptions(device="cpu"))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
def test_tensors_hold_no_file_mapping_under_a_resource_limit(tmp_path):
    directory = save_checkpoint("gqa", tmp_path)
    with mock.patch("resource.getrlimit", return_value=(1 << 40, -1)):
        tensor = CheckpointWeights(read_config(directory), torch.device("cpu"), directory)["model.embed_tokens.weight"]
    assert not [region for region in psutil.Process().memory_maps() if region.path.startswith(str(directory))]
    assert tensor.equal(build_hf_model("gqa").model.embed_tokens.weight)


def test_unused_cache_pages_are_not_resident(checkpoint):
    load_model(checkpoint("gqa"), ModelOptions(device="cpu"))  # loads the kernels
    before = psutil.Process().memory_info().rss
    model = load_model(checkpoint("gqa"), ModelOptions(device="cpu", cache_budget=1 << 30))
    assert psutil.Process().memory_info().rss - before < model.budget_bytes / 20


def test_prefaulting_is_bounded_and_preserves_used_pages(checkpoint):
    engine = create_engine(checkpoint("gqa"), device="cpu", cache_budget=2 * PREFAULT_BYTES)
    run_requests(engine, make_request(make_prompt(100)))
    cache_bytes = engine.model.executor.cache_pages.view(-1)
    used_bytes = len(engine.cache_manager.pool.page_states) * engine.cache_manager.layout.page_bytes
    before = cache_bytes[:used_bytes].clone()
    while engine.prefault_pages():
        pass
    assert cache_bytes[:used_bytes].equal(before)
    assert (
        cache_bytes[used_bytes:].count_nonzero() == PREFAULT_BYTES - used_bytes
    )  # the rest is as `create_engine` filled it


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux lists a process's mappings")
def test_releasing_library_pages_frees_memory_and_keeps_outputs(checkpoint):
    engine = create_engine(checkpoint("gqa"), device="cpu", prefix_cache=False)
    (before,) = run_requests(engine, make_request(make_prompt(20)))
    resident_bytes = psutil.Process().memory_info().rss
    system_resources.release_library_pages()
    assert psutil.Process().memory_info().rss < resident_bytes - 50e6
    assert run_requests(engine, make_request(make_prompt(20)))[0].logprobs == before.logprobs
