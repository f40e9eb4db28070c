"""The CPU back end's unfused operations against torch."""

import math
from typing import get_args

import pytest
import torch
import torch.nn.functional as F

from llama.backends.cpu.graph import KernelGraph
from llama.backends.cpu.kernels.batch_metadata import EMPTY_BATCH
from llama.backends.cpu.ops import CpuOps
from llama.backends.non_finite_tokens import NonFiniteTokens
from llama.backends.op_specs import LinearSpec, NormSpec
from llama.config import Activation
from llama.models import parse_config
from llama.options import ModelOptions
from tests.utils.engine import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")

CONFIG = parse_config({"model_type": "mamba", "vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1})  # unused
NUM_ROWS = 5
WIDTH = 1002  # neither it nor a third of it is a multiple of the vector length
NORM_WEIGHT = torch.linspace(0.5, 1.5, WIDTH)
TORCH_ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
}


def make_norm_case(num_groups, eps_outside):
    spec = NormSpec(weight=NORM_WEIGHT, eps=0.1, num_groups=num_groups, eps_outside=eps_outside)

    def compute_expected(x, y):
        groups = x.unflatten(1, (num_groups, -1))
        mean_square = groups.square().mean(-1, keepdim=True)
        divisor = mean_square.sqrt() + spec.eps if eps_outside else (mean_square + spec.eps).sqrt()
        return (groups / divisor).flatten(1) * NORM_WEIGHT

    return lambda ops, x, y: ops.rms_norm(x, ops.prepare_norm(spec)), compute_expected


def make_activation_case(name):
    return lambda ops, x, y: ops.activation(x, name), lambda x, y: TORCH_ACTIVATIONS[name](x)


#: Each is a function of (ops, x, y), and the same function of (x, y) in torch.
CASES = {name: make_activation_case(name) for name in get_args(Activation)} | {
    "rms_norm": make_norm_case(num_groups=1, eps_outside=False),
    "grouped rms_norm": make_norm_case(num_groups=3, eps_outside=True),
    "multiply": (lambda ops, x, y: ops.multiply(x, y), torch.mul),
    "multiply by a column": (lambda ops, x, y: ops.multiply(x, y[:, :1]), lambda x, y: x * y[:, :1]),
    "add": (lambda ops, x, y: ops.add(x, y), torch.add),
    "add constant": (lambda ops, x, y: ops.add(ops.prepare_constant(NORM_WEIGHT), x), lambda x, y: NORM_WEIGHT + x),
}


def run_operation(operation, inputs, is_logit_rows=False):
    """Apply `operation` to the two halves of the columns of `inputs` [NUM_ROWS, 2 · WIDTH]."""
    graph = KernelGraph(NUM_ROWS, num_threads=2)
    ops = CpuOps(CONFIG, ModelOptions(), graph, NonFiniteTokens())
    activations = graph.allocate_activations(2 * WIDTH, is_logit_rows)
    activations.values.copy_(inputs)
    out = operation(ops, activations[:, :WIDTH], activations[:, WIDTH:])
    graph.set_batch(EMPTY_BATCH._replace(**{"num_logit_rows" if is_logit_rows else "num_tokens": NUM_ROWS}))
    thread_pool = graph.create_thread_pool(None)
    thread_pool.run()
    thread_pool.shutdown()
    return out.values.clone()


def make_inputs():
    scales = torch.tensor([1e-3, 1, 4, 30, 1e6])[:, None]
    return scales * torch.randn(NUM_ROWS, 2 * WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("is_logit_rows", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_operation_matches_torch(name, is_logit_rows):
    operation, compute_expected = CASES[name]
    inputs = make_inputs()
    expected = compute_expected(*inputs.double().chunk(2, 1)).float()
    torch.testing.assert_close(run_operation(operation, inputs, is_logit_rows), expected, rtol=2e-6, atol=2e-7)


def test_soft_cap_matches_torch_and_propagates_infinity():
    def compute_capped_logits(ops, x, y):
        head = ops.prepare_linear(LinearSpec(weight=2 * torch.eye(WIDTH)))
        return ops.compute_logits(x, head, soft_cap=30)

    inputs = make_inputs()
    expected = 30 * (2 * inputs[:, :WIDTH].double() / 30).tanh().float()
    inputs[0, 0] = 3e38  # its logit overflows
    expected[0, 0] = math.nan
    logits = run_operation(compute_capped_logits, inputs, is_logit_rows=True)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_non_finite_input_propagates_only_within_its_row(name):
    inputs = make_inputs()
    inputs[:3, WIDTH - 1] = torch.tensor([math.nan, math.inf, -math.inf])
    inputs[:3, -1] = 0
    is_finite = run_operation(CASES[name][0], inputs).isfinite().all(1)
    assert is_finite.tolist() == [False, False, False, True, True]
