"""`python -m tests.cuda.compile_tiles DIRECTORY` compiles the kernels that have the largest tiles.

It prints a line of JSON for each kernel that would run.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from benchmarks.gpu_shapes import write_config
from llama.backends.cuda.batch_metadata import GraphBucket
from tests.cuda.op_cases import PUBLISHED_SHAPES
from tests.cuda.op_runner import capture_ops, create_cuda_backend
from tests.utils.fake_devices import CompileOnlyDevice, create_cuda_engine

_SMALL = {"num_hidden_layers": 1, "vocab_size": 512, "hidden_size": 512, "intermediate_size": 2048}
_LLAMA = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 1}
_MAMBA2 = _SMALL | {"model_type": "mamba2", "num_heads": 16, "n_groups": 1, "state_size": 128}
_WIDE_HEADS = _LLAMA | {"dtype": "float32", "head_dim": 512}  # the preferred tiles exceed 99 KiB
#: The compute capability, the kernel, the shape, its config overrides, the model options, and the step's tokens.
CASES = [
    *((capability, "gemm_kernel", "Llama-3.1-8B", _LLAMA, {}, 64) for capability in (80, 86, 89, 120)),
    *((capability, "prefill_attention_kernel", "Llama-3.1-8B", _LLAMA, {}, 64) for capability in (86, 120)),
    (120, "gemm_kernel", "Llama-3.1-8B", _LLAMA, {"weights": "int8"}, 128),
    (86, "gemm_kernel", "Llama-3.1-8B", _LLAMA, {"weights": "int4"}, 128),
    (120, "prefill_attention_kernel", "Llama-3.1-8B", _WIDE_HEADS, {"kv_dtype": "float32"}, 64),
    (120, "scan_kernel", "Mamba-1.4b", _MAMBA2, {}, 64),
]
#: The compute capability, the kernel, and a key of `PUBLISHED_SHAPES`.
OP_CASES = [
    *((capability, "prefill_attention_kernel", "head_dim_256") for capability in (86, 90)),
    (86, "prefill_attention_kernel", "head_dim_512"),
    (120, "expert_gemm_kernel", "experts"),
]


class SingleKernelDevice(CompileOnlyDevice):
    """To save time, compiles only `kernel_name`, and of `gemm_kernel` only the variant for the first projection."""

    def __init__(self, capability, kernel_name):
        super().__init__(capability)
        self._kernel_name = kernel_name

    def launch(self, kernel, grid, *args, **options):
        if kernel.__name__ == self._kernel_name and (kernel.__name__ != "gemm_kernel" or not self._traced_launches):
            super().launch(kernel, grid, *args, **options)


def restrict_to_prefill(num_tokens):
    bucket = GraphBucket(has_prefill=True, num_tokens=num_tokens, num_sequences=16)
    return mock.patch("llama.backends.cuda.graphs.list_buckets", return_value=[bucket])


def main():
    devices = []
    for capability, kernel_name, shape, overrides, options, num_tokens in CASES:
        devices.append(SingleKernelDevice(capability, kernel_name))
        directory = write_config(shape, Path(sys.argv[1]), **overrides)
        with restrict_to_prefill(num_tokens):
            create_cuda_engine(directory, devices[-1], random_weights=True, **options)
    for capability, kernel_name, name in OP_CASES:
        devices.append(SingleKernelDevice(capability, kernel_name))
        with restrict_to_prefill(2048):
            capture_ops(create_cuda_backend(device=devices[-1]), *PUBLISHED_SHAPES[name]())
    for case_index, ((capability, *_), device) in enumerate(zip(CASES + OP_CASES, devices, strict=True)):
        for kernel in device.compiled_kernels.values():
            print(json.dumps({"capability": capability, "case": case_index, "shared_bytes": kernel.metadata.shared}))


if __name__ == "__main__":
    main()
