"""The int16 weight format: bfloat16 weights as scaled integers and outliers."""

import pytest
import torch

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.formats.int16.format import Int16Format
from llama.backends.cpu.gemm_dispatch import add_embedding, add_gemm, pack_linear
from llama.backends.cpu.graph import KernelGraph
from llama.backends.cpu.kernels.batch_metadata import EMPTY_BATCH
from llama.backends.op_specs import LinearSpec
from llama.models import read_config
from llama.options import ModelOptions
from tests.utils.engine import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu" or not HOST.uses_int16_gemm, reason="needs a CPU with only AVX2")
NUM_ROWS = 300


def make_weight(num_outputs, num_inputs):
    """The outputs and a few inputs differ widely in magnitude, and some weights are zero, tiny or large."""
    torch.manual_seed(num_outputs)
    weight = torch.randn(num_outputs, num_inputs) * 10 ** (8 * torch.rand(num_outputs, 1) - 4)
    weight[:, 5::301] *= 1e-6
    weight[:, 9::401] *= 100
    weight.view(-1)[::1999] = 0
    weight.view(-1)[3::4001] = 1e-20
    weight.view(-1)[7::5003] *= 20
    weight[40] = 0
    weight[:, 70] = 0
    return weight.bfloat16()


@pytest.fixture
def pack_weight(checkpoint):
    allocator = BumpAllocator()
    config = read_config(checkpoint("gqa"))
    return lambda weight: pack_linear(allocator, LinearSpec(weight=weight), config, ModelOptions())


def run_graph(graph, num_tokens):
    token_ids = torch.arange(num_tokens, dtype=torch.int32)
    graph.set_batch(EMPTY_BATCH._replace(num_tokens=num_tokens, token_ids=token_ids.data_ptr()))
    thread_pool = graph.create_thread_pool(None)
    thread_pool.run()
    thread_pool.shutdown()


def run_gemm(op, x):
    graph = KernelGraph(max_num_rows=NUM_ROWS, num_threads=2)
    inputs = graph.allocate_activations(op.in_features)
    out = graph.allocate_activations(op.out_features)
    inputs.values[: len(x)] = x
    add_gemm(graph, op, inputs, out, accumulates=False)
    run_graph(graph, len(x))
    return out.values[: len(x)].clone()


def compute_max_row_error(actual, x, weight):
    """Each output's error is relative to the L2 norm of its terms, and a row's error is their RMS."""
    x = x.double()
    weight = weight.double()
    norms = (x.square() @ weight.square().T).sqrt() + 1e-300
    return ((actual - x @ weight.T) / norms).square().mean(1).sqrt().max()


@pytest.mark.parametrize("shape", [(1700, 392), (200, 4200), (512, 512)])
def test_embedding_recovers_every_weight(pack_weight, shape):
    weight = make_weight(*shape).T.contiguous().T  # a pickled matrix can be column-major
    op = pack_weight(weight)
    graph = KernelGraph(max_num_rows=len(weight), num_threads=1)
    out = graph.allocate_activations(op.in_features)
    add_embedding(graph, op, None, 1.0, out)
    run_graph(graph, len(weight))
    assert isinstance(op.weight_format, Int16Format)
    assert torch.equal(out.values, weight.float())


@pytest.mark.parametrize("shape", [(1700, 392), (200, 4200)])
def test_gemm_is_accurate_and_batch_invariant(pack_weight, shape):
    """The inputs whose weights are small are very large."""
    weight = make_weight(*shape)
    op = pack_weight(weight)
    x = torch.randn(NUM_ROWS, shape[1]) * 10 ** (12 * torch.rand(NUM_ROWS, 1) - 6)
    x[:, 5::301] *= 1e6
    x[:, 9::401] /= 100
    batched = run_gemm(op, x)
    assert compute_max_row_error(batched, x, weight) < 4e-4
    for num_rows in (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 50):
        assert torch.equal(run_gemm(op, x[-num_rows:]), batched[-num_rows:])


def test_accumulators_do_not_overflow(pack_weight):
    """In the worst case, each output has a group of equal weights of the maximum size, and the input is the same."""
    torch.manual_seed(0)
    weight = torch.randn(NUM_ROWS, 1024)
    rows = torch.arange(NUM_ROWS)[:, None]
    weight[rows, rows % 16 * 64 + torch.arange(64)] = 3.9
    weight = weight.bfloat16()
    op = pack_weight(weight)
    assert op.weights.metadata.max_input_norm < 1.05 * 2**13
    assert compute_max_row_error(run_gemm(op, weight.float()), weight, weight) < 2e-3


def test_matrix_with_many_outliers_uses_float32_activations(pack_weight):
    weight = (torch.randn(512, 512) ** 5).bfloat16()
    assert pack_weight(weight).weight_format.activations.dtype == "float32"
