import math

import pytest

from benchmarks.cpu import profiler, roofline
from benchmarks.cpu.workloads import Workload
from llama.options import ModelOptions
from tests.utils.engine import make_prompt


def create_profiler(model_directory):
    return profiler.Profiler(ModelOptions(model=str(model_directory), device="cpu", cache_budget=8 << 20))


@pytest.mark.parametrize("name", ["gqa", "mamba", "qwen3_5-moe", "gemma4", "deepseek-v3"])
def test_profiler_measures_every_category(checkpoint, monkeypatch, name):
    monkeypatch.setattr(profiler, "sample_text_tokens", lambda checkpoint, num_tokens: make_prompt(num_tokens))
    monkeypatch.setattr(roofline, "BUFFER_BYTES", 1 << 20)
    workload = Workload(num_clients=2, prefix_length=16, prompt_length=5, output_length=4)

    values = create_profiler(checkpoint(name)).measure(workload, num_rounds=1)

    assert [label for label, value in zip(profiler.ROW_LABELS, values, strict=True) if not 0 < value < math.inf] == []


def test_unclassified_kernel_is_an_error(checkpoint, monkeypatch):
    monkeypatch.delitem(profiler.KERNEL_CATEGORIES, "store_kv")
    with pytest.raises(LookupError, match="store_kv"):
        create_profiler(checkpoint("gqa"))
