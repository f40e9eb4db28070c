"""Attention in the packed KV dtypes, against the reference back end, on batches built by hand."""

import math
from dataclasses import replace

import pytest
import torch

from cache.strategies import PagedKV, SlidingWindow
from llama.backends.op_specs import AttentionSpec
from llama.backends.reference import backend as reference
from llama.config import AttentionConfig
from llama.options import ModelOptions
from tests.cpu.test_plain_ops import CONFIG
from tests.cpu.test_stateful_ops import (
    BATCHED_STEPS,
    SEPARATE_STEPS,
    SEQUENCE_LENGTHS,
    Case,
    make_inv_freq,
    make_random,
    run_case,
    run_on_cpu,
)
from tests.utils.engine import DEVICE
from tests.utils.kv_transform import make_kv_transform

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end"),
    pytest.mark.parametrize("dtype", ["int4", "k8v4"]),
]


def make_case(dtype, num_heads=4, num_kv_heads=2, head_dim=24, block_size=16, **window):
    strategy = (SlidingWindow if window else PagedKV)(
        num_layers=2, block_size=block_size, dtype=dtype, num_kv_heads=num_kv_heads, head_dim=head_dim, **window
    )
    config = AttentionConfig(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, scale=head_dim**-0.5, rope=None
    )

    def prepare(ops, cache):
        spec = AttentionSpec(config=config, cache=cache, dtype=torch.float32, inv_freq=make_inv_freq(head_dim))
        op = ops.prepare_attention(replace(spec, kv_transform=make_kv_transform(strategy)))
        return lambda x: ops.attend(x, op)

    return Case(
        strategy=strategy, input_width=(num_heads + 2 * num_kv_heads) * head_dim, prepare=prepare, tolerance=0.01
    )


def run_on_reference(case, inputs):
    backend = reference.create_backend(CONFIG, ModelOptions(), torch.device("cpu"))
    return run_case(case, backend, BATCHED_STEPS, inputs)[0]


@pytest.mark.parametrize(
    "shape",
    [
        {"num_heads": 9, "num_kv_heads": 3, "head_dim": 64},
        {"num_heads": 7, "num_kv_heads": 1, "head_dim": 8, "block_size": 128},
        {"head_dim": 152, "block_size": 2, "window": 50, "sinks": 5},
    ],
    ids=str,
)
def test_attention_matches_reference_and_is_batch_invariant(dtype, shape):
    case = make_case(dtype, **shape)
    inputs = make_random(sum(SEQUENCE_LENGTHS), case.input_width)
    outputs, non_finite_sequences = run_on_cpu(case, BATCHED_STEPS, inputs)
    assert not any(non_finite_sequences)
    assert torch.equal(outputs, run_on_cpu(case, SEPARATE_STEPS, inputs, num_threads=1)[0])

    # Norms are compared, since the back ends may round an element that is near a tie differently.
    expected = run_on_reference(case, inputs)
    assert (outputs - expected).norm() < case.tolerance * expected.norm()
    unquantized = run_on_reference(make_case("float32", **shape), inputs)
    assert (outputs - unquantized).norm() < (0.2 if dtype == "int4" else 0.13) * unquantized.norm()


def test_zero_vectors_give_zero_outputs(dtype):
    case = make_case(dtype)
    outputs, non_finite_sequences = run_on_cpu(
        case, BATCHED_STEPS, torch.zeros(sum(SEQUENCE_LENGTHS), case.input_width)
    )
    assert not any(non_finite_sequences) and not outputs.any()


@pytest.mark.parametrize(("column", "value"), [(0, math.nan), (4 * 24, -math.inf), (-1, math.nan), (-1, 3e38)])
def test_non_finite_input_is_reported_only_for_its_sequence(dtype, column, value):
    case = make_case(dtype)
    inputs = make_random(sum(SEQUENCE_LENGTHS), case.input_width)
    inputs[SEQUENCE_LENGTHS[0], column] = value
    outputs, non_finite_sequences = run_on_cpu(case, BATCHED_STEPS, inputs)
    assert non_finite_sequences[0] == [1]
    assert outputs[: SEQUENCE_LENGTHS[0]].isfinite().all()
