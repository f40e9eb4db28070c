"""Fakes for a GPU: one runs the kernels in Triton's interpreter, and one only compiles them."""

from functools import partial
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from llama.backends.batch import BatchLimits
from llama.backends.cuda.backend import create_backend
from llama.backends.cuda.device import CudaDevice
from llama.device import choose_device
from tests.utils.engine import create_engine

HAS_GPU = choose_device("auto").type == "cuda"
#: The shared memory of one thread block, by compute capability (CUDA C++ Programming Guide, "Compute Capabilities").
MAX_SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}

requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


class InterpreterDevice(CudaDevice):
    limits = BatchLimits(max_num_batched_tokens=64, max_num_logit_rows=16, max_prefill_tokens=32, overlaps_steps=True)

    def __init__(self):
        self.torch_device = torch.device("cpu")
        self.num_sms = 1
        self.is_hopper_or_newer = False
        self.max_shared_bytes = MAX_SHARED_BYTES[86]

    def launch(self, kernel, grid, *args, **options):
        kernel[grid](*args, USE_PDL=False)

    def run_cublas_gemm(self, x, weight, out, scale=1, accumulate=False):
        out.copy_(scale * x.float() @ weight.float().T + (out if accumulate else 0))

    def compile_kernels(self, steps):
        return []

    def capture_graphs(self, steps):
        return list(steps)

    def allocate_pinned(self, num_words):
        """The fill value is an invalid index, so that a kernel that uses an unwritten word fails."""
        return torch.full((num_words,), -(2**30), dtype=torch.int32)

    def record_event(self):
        return lambda: None

    def get_free_memory(self):
        return 1 << 30

    def get_memory_stats(self):
        return {"reserved": 0}


class CompileOnlyDevice(InterpreterDevice):
    """Compiles for a compute capability such as 90. Triton must have been imported without TRITON_INTERPRET."""

    limits = CudaDevice.limits
    run_cublas_gemm = CudaDevice.run_cublas_gemm

    def __init__(self, capability):
        super().__init__()
        self.num_sms = 132
        self.is_hopper_or_newer = capability >= 90
        self.max_shared_bytes = MAX_SHARED_BYTES[capability]
        self._shared_bytes = {}
        self.compiled_kernels = {}
        driver = mock.Mock()
        driver.get_current_device.return_value = capability  # Triton keeps the kernels of each device separately
        driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel, grid, *args, **options):
        launch = partial(CudaDevice.launch, self, kernel, grid, *args, **options)
        if self._traced_launches is None:  # outside the graphs
            self.compile_kernels([launch])
        else:
            launch()

    def compile_kernels(self, steps):
        for kernel in CudaDevice.compile_kernels(self, steps):
            self.compiled_kernels[kernel.hash] = kernel


#: The GPU if there is one, and otherwise the interpreter.
DefaultDevice = CudaDevice if HAS_GPU else InterpreterDevice


def create_cuda_engine(directory, cuda_device=None, **options):
    """Return an engine on the CUDA back end, which runs on `cuda_device` or else on a new `DefaultDevice`."""
    with mock.patch("llama.loader.create_backend", partial(create_backend, device=cuda_device or DefaultDevice())):
        return create_engine(directory, **options)
