"""`rms_norm`, `activation`, `multiply` and `add` against torch, alone and inside the graphs."""

from functools import partial
from typing import get_args

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from cache.layout import CacheLayout
from cache.strategies import PagedKV
from llama.backends.cuda.backend import create_backend
from llama.backends.cuda.formats import WEIGHT_FORMATS
from llama.backends.cuda.ops.elementwise import CudaNorm, apply_elementwise, apply_soft_cap
from llama.backends.cuda.ops.linear import CudaLinear
from llama.backends.op_specs import LinearSpec, NormSpec
from llama.config import Activation
from llama.models import read_config
from llama.options import ModelOptions
from tests.cuda.batches import make_batch
from tests.utils.checkpoint import VOCAB
from tests.utils.engine import make_prompt
from tests.utils.fake_devices import DefaultDevice

TORCH_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture(scope="module")
def device():
    return DefaultDevice()


def make_matrix(device, num_rows, width, dtype=torch.float32, seed=0):
    """Return random values in a slice of columns, whose row stride differs from its width."""
    values = torch.randn(num_rows, width + 5, generator=torch.Generator().manual_seed(seed))
    return values.to(device.torch_device, dtype)[:, 2 : width + 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("function", get_args(Activation))
def test_activation_matches_torch(device, function, dtype):
    x = make_matrix(device, 3, 1100, dtype).mul_(4)
    x[0, :4] = torch.tensor([torch.nan, 200, -200, 0])
    actual = apply_elementwise(device, function, x)
    torch.testing.assert_close(actual, TORCH_ACTIVATIONS[function](x.double()).to(dtype), equal_nan=True)


@pytest.mark.parametrize("function", ["add", "multiply"])
@pytest.mark.parametrize("y_dtype", [torch.float32, torch.float16])
def test_binary_function_matches_torch(device, function, y_dtype):
    x = make_matrix(device, 37, 50, torch.float16)
    y = make_matrix(device, 37, 50, y_dtype, seed=1)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    actual = apply_elementwise(device, function, x, y)
    torch.testing.assert_close(actual, getattr(torch, function)(x, y), equal_nan=True)


def test_one_column_scales_each_row(device):
    x = make_matrix(device, 37, 50)
    y = make_matrix(device, 37, 1, seed=1)
    torch.testing.assert_close(apply_elementwise(device, "multiply", x, y), x * y)


def test_soft_cap_matches_torch_and_keeps_infinities_non_finite(device):
    x = 40 * make_matrix(device, 3, 500)
    x[0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, -1e30, 1e30])
    expected = (30 * (x / 30).tanh()).where(x.isfinite(), torch.nan)
    apply_soft_cap(device, x, 30)
    torch.testing.assert_close(x, expected, equal_nan=True)


@pytest.mark.parametrize("weights", ["auto", "int8"])
@pytest.mark.parametrize("num_rows", [1, 5])
def test_gelu_gate_after_a_float32_norm_matches_torch(device, num_rows, weights):
    x = make_matrix(device, num_rows, 40)
    weight = make_matrix(device, 6, 40, torch.float16, seed=1).sign() / 4  # which int8 represents exactly
    norm = NormSpec(weight=make_matrix(device, 1, 40, seed=2)[0], eps=1e-5)
    op = CudaLinear(device, LinearSpec(weight=weight, norm=norm, gate="gelu_tanh_and_mul"), WEIGHT_FORMATS[weights])
    actual = x.new_empty(num_rows, 3)
    op.run(x, actual, accumulate=False)
    gate, up = (functional.rms_norm(x, [40], norm.weight, norm.eps) @ weight.float().T).chunk(2, 1)
    torch.testing.assert_close(actual, TORCH_ACTIVATIONS["gelu_tanh"](gate) * up, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("eps_outside", [False, True])
@pytest.mark.parametrize(("width", "num_groups"), [(1100, 1), (60, 3)])
def test_rms_norm_matches_torch(device, width, num_groups, eps_outside):
    x = make_matrix(device, 5, width)
    x[0, 0] = torch.nan
    x[1, 0] = torch.inf
    weight = make_matrix(device, 1, width, seed=1)[0]
    norm = CudaNorm(device, NormSpec(weight=weight, eps=0.1, num_groups=num_groups, eps_outside=eps_outside))
    groups = x.unflatten(1, (num_groups, -1))
    mean_square = groups.square().mean(2, keepdim=True)
    rms = mean_square.sqrt() + 0.1 if eps_outside else (mean_square + 0.1).sqrt()
    torch.testing.assert_close(norm.run(x, x.dtype), (groups / rms).flatten(1) * weight, equal_nan=True)


@pytest.mark.parametrize("function", ["gelu", "relu2"])
def test_chained_ops_match_torch_and_propagate_nan_in_the_graphs(device, checkpoint, function):
    width = 48
    nan_token = 1
    shapes = ((VOCAB, 2 * width), (width, width), (VOCAB, width), (2, width))
    embedding, projection, head, (gain, offset) = (
        make_matrix(device, *shape, seed=seed).contiguous() for seed, shape in enumerate(shapes)
    )
    embedding[nan_token] = torch.nan
    ops, executor = create_backend(read_config(checkpoint("gqa")), ModelOptions(), device)
    embedding_op = ops.prepare_linear(LinearSpec(weight=embedding, is_embedding=True))
    projection_op = ops.prepare_linear(LinearSpec(weight=projection))
    head_op = ops.prepare_linear(LinearSpec(weight=head))
    norm_op = ops.prepare_norm(NormSpec(weight=gain, eps=1e-5))
    constant = ops.prepare_constant(offset)

    def forward():
        x = ops.embed(embedding_op, None, 1)
        x = ops.multiply(ops.activation(x[:, :width], function), x[:, width:])
        x = ops.gather_logit_rows(ops.add(constant, x))
        x = ops.linear(x, projection_op, residual=x)  # the residual is also the input
        return ops.compute_logits(ops.add(ops.rms_norm(x, norm_op), constant), head_op)

    def compute_expected_logits(token_ids):
        gate, up = embedding[token_ids].chunk(2, 1)
        x = TORCH_ACTIVATIONS[function](gate) * up + offset
        return (functional.rms_norm(x + x @ projection.T, [width], gain, 1e-5) + offset) @ head.T

    strategy = PagedKV(num_layers=1, block_size=16, dtype="float32", num_kv_heads=1, head_dim=16)
    executor.capture_graphs(forward, CacheLayout([strategy]), max_context=64)
    executor.allocate_cache(1)
    for token_lists in ([[5]], [[6], [7], [8]], [make_prompt(20), make_prompt(3, 1)]):
        assert executor.execute(make_batch(token_lists))().non_finite_sequences == []
        expected = compute_expected_logits([tokens[-1] for tokens in token_lists])
        torch.testing.assert_close(executor.get_logits(len(token_lists)), expected, atol=1e-4, rtol=1e-4)
    for token_lists in ([[5], [nan_token]], [[5, 6], [nan_token, 7]]):
        assert executor.execute(make_batch(token_lists))().non_finite_sequences == [1]
