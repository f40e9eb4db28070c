"""Resolves --device to the CPU or to a GPU that the CUDA back end supports."""

import logging

import torch

from cache.common.errors import UserError
from llama.options import DeviceName
from llama.system_resources import get_available_memory

logger = logging.getLogger(__name__)

MIN_COMPUTE_CAPABILITY = (8, 0)


def choose_device(name: DeviceName) -> torch.device:
    """Use this instead of `torch.cuda.is_available()`, which is also true for GPUs that can't run the kernels.

    With such a GPU, "auto" returns the CPU and logs the reason, and "cuda" raises UserError.
    """
    if name == "cpu":
        return torch.device("cpu")
    is_available = torch.cuda.is_available()
    reason = _find_gpu_incompatibility() if is_available else f"torch {torch.__version__} finds none"
    if reason is None:
        return torch.device("cuda")
    requirement = "an NVIDIA GPU of compute capability {}.{} or newer".format(*MIN_COMPUTE_CAPABILITY)
    if name == "cuda":
        raise UserError(f"--device cuda needs {requirement}, and {reason}")
    if is_available:
        logger.warning("Using the CPU: the GPU back end needs %s, and %s.", requirement, reason)
    return torch.device("cpu")


def get_free_device_memory(device: torch.device) -> int:
    """Return the bytes that this process may still allocate on `device`."""
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else get_available_memory()


def _find_gpu_incompatibility() -> str | None:
    if torch.version.hip:
        return f"torch {torch.__version__} is a ROCm build"
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < MIN_COMPUTE_CAPABILITY:
        return f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}"
    return None
