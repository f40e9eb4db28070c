import logging

import pytest
import torch

from cache.common.errors import UserError
from llama.device import choose_device
from llama.loader import load_model
from llama.options import ModelOptions


def mock_gpu(monkeypatch, capability, hip_version=None):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Mock GPU")
    monkeypatch.setattr(torch.version, "hip", hip_version)


@pytest.mark.parametrize(
    ("capability", "hip_version", "reason"), [((9, 4), "6.4", "ROCm"), ((7, 5), None, "compute capability 7.5")]
)
def test_unsupported_gpu_is_skipped_by_auto_and_rejected_by_cuda(
    checkpoint, monkeypatch, caplog, capability, hip_version, reason
):
    directory = checkpoint("gqa")
    mock_gpu(monkeypatch, capability, hip_version)
    caplog.clear()
    model = load_model(directory, ModelOptions(backend="reference", cache_budget=1 << 20))
    assert model.ops.device.type == "cpu"
    ((logger_name, level, message),) = caplog.record_tuples
    assert (logger_name, level) == ("llama.device", logging.WARNING)
    assert reason in message
    with pytest.raises(UserError, match=reason):
        load_model(directory, ModelOptions(device="cuda"))


@pytest.mark.parametrize("capability", [(8, 0), (12, 0)])
def test_supported_gpu_is_selected_unless_cpu_is_requested(monkeypatch, capability):
    mock_gpu(monkeypatch, capability)
    assert [choose_device(name).type for name in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]
