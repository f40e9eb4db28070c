"""`python -m tests.cuda.compile_all CAPABILITY DIRECTORY` compiles every kernel, as starting a server would.

It prints a line of JSON for each kernel that would run.
"""

import json
import sys
from pathlib import Path
from typing import get_args
from unittest import mock

import torch

from benchmarks.gpu_shapes import write_config
from llama.backends.cuda.batch_metadata import GraphBucket
from llama.backends.cuda.ops.elementwise import apply_elementwise, apply_soft_cap
from llama.config import Activation
from tests.cuda.op_cases import PUBLISHED_SHAPES
from tests.cuda.op_runner import capture_ops, create_cuda_backend
from tests.utils.fake_devices import CompileOnlyDevice, create_cuda_engine

_SMALL = {"num_hidden_layers": 1, "vocab_size": 8000, "hidden_size": 1024, "intermediate_size": 4096}
_LLAMA = _SMALL | {"num_attention_heads": 8, "num_key_value_heads": 2}
#: The shape, its config overrides, and the model options.
MODELS = [
    ("Llama-3.1-8B", _LLAMA, {}),
    ("Llama-3.1-8B", _LLAMA, {"cache": "window", "kv_dtype": "int8", "weights": "int8"}),
    ("Mamba-1.4b", _SMALL, {}),
    ("Mamba-1.4b", _SMALL | {"model_type": "mamba2", "num_heads": 32, "n_groups": 1, "state_size": 128}, {}),
]
#: Keys of `PUBLISHED_SHAPES`, which to save time are compiled only for the smallest and the largest step.
OP_NAMES = ["delta_rule", "latent", "experts", "int4_kv"]
OP_BUCKETS = [
    GraphBucket(has_prefill=False, num_tokens=1, num_sequences=1),
    GraphBucket(has_prefill=True, num_tokens=2048, num_sequences=16),
]


def main():
    device = CompileOnlyDevice(int(sys.argv[1]))
    x = torch.empty(16, 1024, dtype=torch.bfloat16)
    for function in (*get_args(Activation), "identity"):
        apply_elementwise(device, function, x)
    for function in ("add", "multiply"):
        apply_elementwise(device, function, x, x.float())
    apply_soft_cap(device, x.float(), 30)
    with mock.patch("llama.backends.cuda.graphs.list_buckets", return_value=OP_BUCKETS):
        for name in OP_NAMES:
            capture_ops(create_cuda_backend(device=device), *PUBLISHED_SHAPES[name]())
    for shape, overrides, options in MODELS:
        create_cuda_engine(write_config(shape, Path(sys.argv[2]), **overrides), device, random_weights=True, **options)
    for kernel in device.compiled_kernels.values():
        uses_pdl = "griddepcontrol.wait" in kernel.asm["ptx"]
        print(json.dumps({"name": kernel.name, "shared_bytes": kernel.metadata.shared, "uses_pdl": uses_pdl}))


if __name__ == "__main__":
    main()
