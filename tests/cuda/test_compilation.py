"""The kernels compile to machine code that fits each target's shared memory, which needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.cuda.compile_tiles import CASES, OP_CASES
from tests.utils.fake_devices import HAS_GPU, MAX_SHARED_BYTES

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run_compiler(module, *arguments):
    """Run `module` without Triton's interpreter, and return its lines of JSON."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile the kernels for this GPU")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path):
    kernels = run_compiler("tests.cuda.compile_all", capability, tmp_path)
    source = "".join(file.read_text() for file in (ROOT / "llama/backends/cuda/kernels").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", source))
    for kernel in kernels:
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[capability], kernel
        assert kernel["uses_pdl"] == (capability == 90), kernel


def test_largest_tiles_fit_in_shared_memory(tmp_path):
    kernels = run_compiler("tests.cuda.compile_tiles", tmp_path)
    assert {kernel["case"] for kernel in kernels} == set(range(len(CASES + OP_CASES)))
    for kernel in kernels:
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[kernel["capability"]], kernel
