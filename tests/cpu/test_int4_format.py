"""The 4-bit weight formats, against dequantized weights in float64 and against llama.cpp's Q4_0."""

import json

import gguf
import pytest
import torch

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.formats.int4.format import AffineInt4Format, Int4Format
from llama.backends.cpu.gemm_dispatch import add_embedding, pack_linear
from llama.backends.cpu.graph import KernelGraph
from llama.backends.op_specs import LinearSpec, NormSpec
from llama.backends.quantized_weights import Int4Weight, dequantize
from llama.backends.reference import functional
from llama.loader import load_model
from llama.memory_budget import estimate_weights_bytes
from llama.models import read_config
from llama.options import ModelOptions
from tests.cpu.test_int16_format import compute_max_row_error, run_gemm, run_graph
from tests.llama.test_strategies import score_tokens
from tests.utils.engine import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")
FORMATS = pytest.mark.parametrize("format_class", [Int4Format, AffineInt4Format])


def make_weight(format_class, num_outputs, num_inputs):
    """The scales have both signs, and the outputs' magnitudes span more than float16's range."""
    torch.manual_seed(num_outputs)
    codes = torch.randint(16, (num_outputs, num_inputs), dtype=torch.uint8)
    scales = torch.randn(num_outputs, num_inputs // 32).half() * 2.0 ** torch.randint(-30, 10, (num_outputs, 1))
    zero_points = 8 if format_class is Int4Format else torch.randint(16, scales.shape)
    return Int4Weight.from_codes(codes, scales, -zero_points * scales, torch.float32)


@pytest.fixture
def pack_weight(checkpoint):
    allocator = BumpAllocator()
    config = read_config(checkpoint("gqa"))
    options = ModelOptions(weights="int4")
    return lambda weight, **fields: pack_linear(allocator, LinearSpec(weight=weight, **fields), config, options)


def read_rows(op):
    graph = KernelGraph(max_num_rows=op.out_features, num_threads=2)
    out = graph.allocate_activations(op.in_features)
    add_embedding(graph, op, None, 1.0, out)
    run_graph(graph, op.out_features)
    return out.values.clone()


@FORMATS
def test_embedding_recovers_every_quantized_weight(pack_weight, format_class):
    weight = make_weight(format_class, 75, 160)
    op = pack_weight(weight)
    assert type(op.weight_format) is format_class
    assert torch.equal(read_rows(op), dequantize(weight))


@FORMATS
@pytest.mark.parametrize("shape", [(75, 32), (200, 4256)])
def test_gemm_is_accurate_and_batch_invariant(pack_weight, format_class, shape):
    weight = make_weight(format_class, *shape)
    op = pack_weight(weight)
    x = torch.randn(150, shape[1]) * 10 ** (8 * torch.rand(150, 1) - 4)
    actual = run_gemm(op, x)
    assert compute_max_row_error(actual, x, dequantize(weight)) < 0.015
    for num_rows in (1, 2, 3, 4, 5, 6, 7, 16):
        assert torch.equal(run_gemm(op, x[-num_rows:]), actual[-num_rows:])


@FORMATS
def test_extreme_codes_and_inputs_do_not_overflow(pack_weight, format_class):
    half_signs = torch.tensor([1.0, 1.0, -1.0, -1.0]).repeat(16)  # the two int16 accumulators of a lane
    x = torch.stack([torch.ones(64), -torch.ones(64), half_signs, -half_signs])
    scales = torch.ones(4, 2)
    offsets = scales * (-8 if format_class is Int4Format else 0)
    weight = Int4Weight.from_codes((x > 0).byte() * 15, scales, offsets, torch.float32)
    torch.testing.assert_close(run_gemm(pack_weight(weight), x), x @ dequantize(weight).T, atol=1e-3, rtol=0)


@FORMATS
def test_non_finite_input_affects_only_its_row(pack_weight, format_class):
    op = pack_weight(make_weight(format_class, 40, 64))
    x = torch.zeros(129, 64)
    x[:64].fill_diagonal_(torch.nan)
    x[64:128].fill_diagonal_(torch.inf)
    actual = run_gemm(op, x)
    assert not actual[:128].isfinite().any()
    assert not actual[128].any()


@FORMATS
def test_fused_norm_bias_and_gate_match_the_reference(pack_weight, format_class):
    weight = make_weight(format_class, 70, 96)
    norm = NormSpec(weight=torch.rand(96) / 1000, eps=1e-5)
    bias = torch.randn(70)
    x = torch.randn(9, 96)
    expected = functional.apply_gate(functional.apply_rms_norm(x, norm) @ dequantize(weight).T + bias, "silu_and_mul")
    actual = run_gemm(pack_weight(weight, norm=norm, bias=bias, gate="silu_and_mul"), x)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_quantization_is_no_lossier_than_q4_0_in_any_group(pack_weight):
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(4).sample((100, 480)) / 50
    weight[3] = 0
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    baseline = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), q4_0), q4_0))
    errors = (read_rows(pack_weight(weight)) - weight).view(-1, 32).norm(dim=1)
    baseline_errors = (baseline - weight).view(-1, 32).norm(dim=1)
    assert (errors <= baseline_errors * 1.0001).all()
    assert errors.norm() < baseline_errors.norm()


def test_quantization_accepts_any_width(pack_weight):
    torch.manual_seed(0)
    weight = torch.randn(33, 77).bfloat16()
    op = pack_weight(weight)
    rounded = read_rows(op)
    x = torch.randn(8, 77)
    assert (rounded - weight).norm() < 0.1 * weight.norm()
    assert compute_max_row_error(run_gemm(op, x), x, rounded) < 0.015


def test_engine_has_the_planned_size_and_is_independent_of_threads(tmp_path):
    config = {"model_type": "llama", "vocab_size": 480, "hidden_size": 256, "intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "num_attention_heads": 4}))
    options = {"weights": "int4", "random_weights": True}
    model = load_model(tmp_path, ModelOptions(device="cpu", **options))
    assert model.ops.weights_bytes == pytest.approx(estimate_weights_bytes(read_config(tmp_path), "int4"), rel=0.05)
    assert torch.equal(*(score_tokens(tmp_path, threads=threads, **options)[0] for threads in (1, 3)))
