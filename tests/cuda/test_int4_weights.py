"""The CUDA kernels with 4-bit weights, against the same weights dequantized."""

import pytest
import torch

pytest.importorskip("triton")

from llama.backends.cuda.formats import WEIGHT_FORMATS
from llama.backends.cuda.kernels.gather import embedding_kernel
from llama.backends.cuda.ops.linear import CudaLinear
from llama.backends.op_specs import LinearSpec
from llama.backends.quantized_weights import Int4Weight, dequantize, map_rows
from llama.backends.reference import functional
from tests.utils.fake_devices import DefaultDevice

SYMMETRIES = pytest.mark.parametrize("is_symmetric", [True, False], ids=["symmetric", "affine"])


@pytest.fixture(scope="module")
def device():
    return DefaultDevice()


def make_weight(device, num_inputs, is_symmetric):
    torch.manual_seed(0)
    codes = torch.randint(16, (10, num_inputs), dtype=torch.uint8)
    scales = (torch.randn(10, num_inputs // 32) / 50).half().float()
    zero_points = 8 if is_symmetric else torch.randint(16, scales.shape)
    weight = Int4Weight.from_codes(codes, scales, -zero_points * scales, torch.float32)
    return map_rows(weight, lambda rows: rows.to(device.torch_device))


def run_linear(op, x):
    out = x.new_empty(len(x), op.output_width)
    op.run(x, out, accumulate=False)
    return out


@SYMMETRIES
@pytest.mark.parametrize(("num_rows", "num_inputs"), [(1, 32), (2, 1120), (5, 96)])
def test_gated_linear_matches_the_dequantized_weight(device, num_rows, num_inputs, is_symmetric):
    weight = make_weight(device, num_inputs, is_symmetric)
    op = CudaLinear(device, LinearSpec(weight=weight, gate="silu_and_mul"), WEIGHT_FORMATS["auto"])
    assert op.weight.scales.dtype == (torch.float16 if is_symmetric else torch.float32)
    x = torch.randn(num_rows, num_inputs, device=device.torch_device)
    expected = functional.apply_gate(x @ dequantize(weight).T, "silu_and_mul")
    torch.testing.assert_close(run_linear(op, x), expected, atol=1e-3, rtol=1e-3)


@SYMMETRIES
def test_embedding_matches_the_dequantized_weight(device, is_symmetric):
    weight = make_weight(device, 96, is_symmetric)
    token_ids = torch.tensor([9, 0, 4], dtype=torch.int32, device=device.torch_device)
    header = torch.full([32], len(token_ids), device=device.torch_device).view(torch.int32)
    out = weight.scales.new_empty(3, 96)
    packed = WEIGHT_FORMATS["int4"].pack_quantized(weight)
    device.launch(embedding_kernel, (3, 2), out, header, *[token_ids] * 3, *packed, None, None, 2.0, 96, 64)
    torch.testing.assert_close(out, 2 * dequantize(weight)[token_ids])


@pytest.mark.parametrize(("num_inputs", "dtype"), [(64, torch.uint8), (40, torch.int8)])
def test_weight_is_quantized_at_load(device, num_inputs, dtype):
    torch.manual_seed(0)
    weight = torch.randn(30, num_inputs, device=device.torch_device)
    op = CudaLinear(device, LinearSpec(weight=weight), WEIGHT_FORMATS["int4"])
    assert op.weight.values.dtype == dtype
    assert (run_linear(op, torch.eye(num_inputs, device=weight.device)) - weight.T).norm() < 0.1 * weight.norm()
