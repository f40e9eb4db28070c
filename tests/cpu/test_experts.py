"""The CPU back end's mixture of experts and fused gates against the reference back end."""

import math
from dataclasses import replace
from typing import get_args

import pytest
import torch

from llama.backends.cpu.graph import KernelGraph
from llama.backends.cpu.kernels.batch_metadata import EMPTY_BATCH
from llama.backends.cpu.ops import CpuOps
from llama.backends.non_finite_tokens import NonFiniteTokens
from llama.backends.op_specs import ExpertsSpec, FusedGate, LinearSpec
from llama.backends.reference import functional
from llama.config import RoutingConfig
from llama.models import parse_config
from llama.options import ModelOptions
from tests.utils.engine import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")

CONFIG = parse_config(
    {
        "model_type": "llama",
        "vocab_size": 8,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
)
MAX_NUM_ROWS = 400  # an expert that every token selects has several blocks
SMALL_ROUTING = RoutingConfig(num_experts=5, top_k=3)
ROUTINGS = {
    "softmax": RoutingConfig(num_experts=37, top_k=4),
    "not normalized": RoutingConfig(num_experts=8, top_k=2, normalizes=False),
    "one expert": RoutingConfig(num_experts=1, top_k=1, scoring="sigmoid", normalizes=False),
    "all experts": RoutingConfig(num_experts=17, top_k=17),
    "softmax groups": RoutingConfig(num_experts=60, top_k=6, num_groups=20, top_groups=2),
    "sigmoid groups": RoutingConfig(
        num_experts=256, top_k=8, scoring="sigmoid", num_groups=8, top_groups=4, num_group_scores=2
    ),
}


def make_experts(routing, gate="silu_and_mul", width=70, intermediate_size=19, dtype=torch.float32):
    torch.manual_seed(0)
    num_experts = routing.num_experts
    num_up_outputs = intermediate_size if gate == "relu2" else 2 * intermediate_size
    return ExpertsSpec(
        routing=routing,
        up=(torch.randn(num_experts, num_up_outputs, width) / width**0.5).to(dtype),
        down=(torch.randn(num_experts, width, intermediate_size) / intermediate_size**0.5).to(dtype),
        gate=gate,
        expert_scales=0.5 + torch.rand(num_experts),
        selection_bias=0.2 * torch.randn(num_experts) - 1 if routing.scoring == "sigmoid" else None,
    )


def make_inputs(spec, num_rows):
    """Return x and the router's logits."""
    return torch.randn(num_rows, spec.up.shape[2]), 2 * torch.randn(num_rows, spec.routing.num_experts)


def run_operation(operation, inputs, num_threads=2, is_logit_rows=False, weights="auto"):
    """Return `operation(ops, *activations)`, where the activations hold the tensors `inputs`."""
    num_rows = len(inputs[0])
    graph = KernelGraph(MAX_NUM_ROWS, num_threads)
    activations = [graph.allocate_activations(values.shape[1], is_logit_rows) for values in inputs]
    for destination, values in zip(activations, inputs, strict=True):
        destination.values[:num_rows] = values
    out = operation(CpuOps(CONFIG, ModelOptions(weights=weights), graph, NonFiniteTokens()), *activations)
    graph.set_batch(EMPTY_BATCH._replace(**{"num_logit_rows" if is_logit_rows else "num_tokens": num_rows}))
    thread_pool = graph.create_thread_pool(None)
    thread_pool.run()
    thread_pool.shutdown()
    return out.values[:num_rows].clone()


def run_experts(spec, x, logits, **options):
    return run_operation(
        lambda ops, *inputs: ops.mix_experts(*inputs, ops.prepare_experts(spec)), [x, logits], **options
    )


@pytest.mark.parametrize("gate", get_args(FusedGate))
def test_fused_gate_matches_reference(gate):
    torch.manual_seed(0)
    spec = LinearSpec(weight=torch.randn(38, 70) / 4, gate=gate)
    x = torch.randn(9, 70)
    actual = run_operation(lambda ops, x: ops.linear(x, ops.prepare_linear(spec)), [x])
    torch.testing.assert_close(actual, functional.apply_gate(x @ spec.weight.T, gate))


@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.parametrize("is_logit_rows", [False, True])
@pytest.mark.parametrize("gate", ["silu_and_mul", "gelu_tanh_and_mul", "relu2"])
def test_experts_match_reference(name, gate, is_logit_rows):
    spec = make_experts(ROUTINGS[name], gate)
    x, logits = make_inputs(spec, 23)
    actual = run_experts(spec, x, logits, is_logit_rows=is_logit_rows)
    torch.testing.assert_close(actual, functional.mix_experts(x, logits, spec))


@pytest.mark.parametrize("name", ROUTINGS)
def test_lower_index_wins_among_equal_scores(name):
    spec = replace(make_experts(ROUTINGS[name]), selection_bias=None)
    x, logits = make_inputs(spec, 23)
    logits = (logits > 3).float()
    torch.testing.assert_close(run_experts(spec, x, logits), functional.mix_experts(x, logits, spec))


@pytest.mark.parametrize(("weights", "tolerance"), [("auto", 1e-2), ("int8", 4e-2), ("int4", 0.25)])
@pytest.mark.parametrize("gate", ["silu_and_mul", "relu2"])
def test_16_bit_experts_are_accurate_and_batch_invariant(weights, tolerance, gate):
    spec = make_experts(SMALL_ROUTING, gate, width=256, intermediate_size=192, dtype=torch.bfloat16)
    x, logits = make_inputs(spec, MAX_NUM_ROWS)
    logits[:, 3] += 5
    batched = run_experts(spec, x, logits, weights=weights)
    expected = functional.mix_experts(x, logits, spec)
    assert ((batched - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
    for num_rows, num_threads in [(1, 1), (2, 3), (7, 2), (50, 16)]:
        actual = run_experts(spec, x[-num_rows:], logits[-num_rows:], weights=weights, num_threads=num_threads)
        assert torch.equal(actual, batched[-num_rows:])


def test_unselected_experts_do_not_affect_the_result():
    spec = make_experts(SMALL_ROUTING)
    x, logits = make_inputs(spec, 9)
    logits[:, [0, 3]] = -20
    expected = run_experts(spec, x, logits)
    spec.up[[0, 3]] = math.nan
    spec.down[[0, 3]] = math.nan
    assert torch.equal(run_experts(spec, x, logits), expected)


@pytest.mark.parametrize("name", ["softmax", "sigmoid groups"])
@pytest.mark.parametrize("input_index", [0, 1], ids=["x", "logits"])
def test_non_finite_input_propagates_only_within_its_row(name, input_index):
    spec = make_experts(ROUTINGS[name], "relu2")
    inputs = make_inputs(spec, 5)
    inputs[input_index][:3, -1] = torch.tensor([math.nan, math.inf, -math.inf])
    assert run_experts(spec, *inputs).isfinite().all(1).tolist() == [False, False, False, True, True]


def test_consecutive_layers_share_buffers_but_not_their_routing():
    """With more threads than cores, some threads reach a layer only after the others have finished later ones."""
    spec = make_experts(ROUTINGS["softmax"], width=37)
    x, _ = make_inputs(spec, 6)

    def apply_layers(ops, x):
        op = ops.prepare_experts(spec)
        for _ in range(40):
            x = ops.add(x, ops.mix_experts(ops.activation(x, "sigmoid"), x, op))
        return x

    expected = run_operation(apply_layers, [x], num_threads=1)
    assert expected.isfinite().all()
    assert torch.equal(run_operation(apply_layers, [x], num_threads=16), expected)
