"""The CPU back end's operations that use the cache, against the reference back end, on batches built by hand."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from cache.common.math import ceil_div
from cache.layout import CacheLayout
from cache.strategies import CacheStrategy, LatentKV, LatentWindow, PagedKV, RecurrentState, SlidingWindow
from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE, SAMPLING_PARAMS_DTYPE, Batch
from llama.backends.cpu import backend as cpu
from llama.backends.op_specs import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    LatentAttentionSpec,
    LayerCacheRef,
    LinearSpec,
    NormSpec,
)
from llama.backends.reference import backend as reference
from llama.config import AttentionConfig
from llama.options import ModelOptions
from tests.cpu.test_plain_ops import CONFIG
from tests.utils.engine import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")

SEQUENCE_LENGTHS = (290, 70)  # the first has two KV chunks
#: Each step gives the number of tokens of each sequence.
BATCHED_STEPS = [(270, 3), (1, 66), (18, 0), (1, 1)]
SEPARATE_STEPS = [(0, 1), (0, 69), (5, 0), (283, 0), (2, 0)]


@dataclass(frozen=True, kw_only=True)
class Case:
    strategy: CacheStrategy  # of two layers; the operation uses the second
    input_width: int
    prepare: Callable  # takes (ops, cache), and returns the operation as a function of its input
    tolerance: float


def make_random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def make_norm(width, mean=1.0):
    return NormSpec(weight=mean + 0.2 * make_random(width), eps=1e-3)


def make_inv_freq(rope_dim):
    return 1000 ** -torch.linspace(0, 1, rope_dim // 2, dtype=torch.float64)


def make_delta_rule_case(num_key_heads, num_heads, key_dim, value_dim, dtype="float32", tolerance=2e-6):
    width = 2 * num_key_heads * key_dim + num_heads * value_dim

    def prepare(ops, cache):
        spec = DeltaRuleSpec(
            cache=cache,
            num_key_heads=num_key_heads,
            num_value_heads=num_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            A=-torch.logspace(-2, 0, num_heads),
            dt_bias=make_random(num_heads),
        )
        op = ops.prepare_delta_rule(spec)
        return lambda x: ops.apply_delta_rule(x[:, :width], x[:, width:-num_heads], x[:, -num_heads:], op)

    shape = {"num_channels": num_heads * value_dim, "state_size": key_dim, "num_groups": num_heads}
    strategy = RecurrentState(num_layers=2, block_size=16, dtype=dtype, **shape)
    return Case(strategy=strategy, input_width=width + 2 * num_heads, prepare=prepare, tolerance=tolerance)


def make_short_convolution_case(width=300):
    def prepare(ops, cache):
        spec = ConvolutionSpec(cache=cache, weight=make_random(width, 3), bias=make_random(width), applies_silu=False)
        op = ops.prepare_convolution(spec)
        return lambda x: ops.convolve(x, op)

    shape = {"num_channels": 0, "state_size": 0, "num_conv_channels": width, "conv_state_size": 2}
    strategy = RecurrentState(num_layers=2, block_size=16, dtype="float32", **shape)
    return Case(strategy=strategy, input_width=width, prepare=prepare, tolerance=4e-6)


def make_shared_kv_case(
    num_heads, num_kv_heads, head_dim, strategy_class=PagedKV, dtype="float16", tolerance=5e-3, **options
):
    """A layer with all three norms, whose output is the query of a layer that reads its keys and values."""
    config = AttentionConfig(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, scale=2 * head_dim**-0.5, rope=None
    )

    def prepare(ops, cache):
        spec = AttentionSpec(
            config=config,
            cache=cache,
            dtype=torch.float32,
            inv_freq=make_inv_freq(head_dim),
            q_norm=make_norm(head_dim),
        )
        writer = ops.prepare_attention(replace(spec, k_norm=make_norm(head_dim, 0.8), v_norm=make_norm(head_dim, 0.6)))
        reader = ops.prepare_attention(replace(spec, reads_shared_kv=True))
        return lambda x: ops.attend(ops.attend(x, writer), reader)

    strategy = strategy_class(
        num_layers=2, block_size=16, dtype=dtype, num_kv_heads=num_kv_heads, head_dim=head_dim, **options
    )
    return Case(
        strategy=strategy, input_width=(num_heads + 2 * num_kv_heads) * head_dim, prepare=prepare, tolerance=tolerance
    )


def make_latent_case(num_heads, rank, rope_dim, nope_dim, value_dim, strategy_class=LatentKV, **options):
    q_width = num_heads * (nope_dim + rope_dim)

    def prepare(ops, cache):
        spec = LatentAttentionSpec(
            cache=cache,
            scale=2 * (nope_dim + rope_dim) ** -0.5,
            key_projection=make_random(num_heads, nope_dim, rank) * rank**-0.5,
            value_projection=make_random(num_heads, value_dim, rank) * rank**-0.5,
            latent_norm=make_norm(rank),
            inv_freq=make_inv_freq(rope_dim),
            rope_scale=1.1,
        )
        op = ops.prepare_latent_attention(spec)
        return lambda x: ops.attend_latent(x[:, :q_width], x[:, q_width:], op)

    strategy = strategy_class(num_layers=2, num_kv_heads=1, head_dim=rank + rope_dim, **options)
    tolerance = 3e-5 if strategy.dtype == "float32" else 2e-3
    return Case(strategy=strategy, input_width=q_width + rank + rope_dim, prepare=prepare, tolerance=tolerance)


CASES = {
    "delta rule": make_delta_rule_case(2, 4, key_dim=128, value_dim=32),
    "odd delta rule": make_delta_rule_case(1, 3, key_dim=19, value_dim=21),
    "bfloat16 delta rule": make_delta_rule_case(1, 2, key_dim=32, value_dim=16, dtype="bfloat16", tolerance=3e-3),
    "short convolution": make_short_convolution_case(),
    "shared KV": make_shared_kv_case(4, 2, head_dim=512),
    "shared windowed KV": make_shared_kv_case(4, 1, head_dim=256, strategy_class=SlidingWindow, window=100, sinks=0),
    "shared int8 KV": make_shared_kv_case(8, 2, head_dim=256, dtype="int8", tolerance=3e-2),
    "latent": make_latent_case(16, rank=512, rope_dim=64, nope_dim=32, value_dim=32, block_size=16, dtype="float16"),
    "odd latent": make_latent_case(53, rank=21, rope_dim=6, nope_dim=5, value_dim=3, block_size=128, dtype="float32"),
    "windowed latent": make_latent_case(
        3, 40, 8, 7, 33, strategy_class=LatentWindow, window=50, sinks=5, block_size=2, dtype="float32"
    ),
}


def build_batch(strategy, page_tables, starts, lengths):
    """A token's id is its row of the inputs, in which the sequences follow each other."""
    token_ids = []
    sequences = []
    first_visible = []
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        positions = range(start, start + length)
        if length:
            sequences.append([len(token_ids), length, start, index * page_tables.shape[1], 0])
        token_ids += [sum(SEQUENCE_LENGTHS[:index]) + position for position in positions]
        first_visible += map(strategy.get_first_visible, positions) if isinstance(strategy, PagedKV) else [0] * length
    sampling_params = np.zeros(len(token_ids), SAMPLING_PARAMS_DTYPE)  # each token has a logit row, and scores id 0
    sampling_params["token_index"] = range(len(token_ids))
    sampling_params["num_logprobs"] = -1
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        sequences=np.array(sequences, np.int32),
        first_visible=np.array([first_visible], np.int32),
        pages=page_tables.ravel(),
        page_copies=[],
        sampling_params=sampling_params,
        logit_adjustments=np.zeros(0, LOGIT_ADJUSTMENT_DTYPE),
        token_masks=[],
    )


def run_case(case, backend, steps, inputs):
    """Return the output for each row of `inputs`, and the non-finite sequences of each step."""
    ops, executor = backend
    layout = CacheLayout([case.strategy])
    embedding = ops.prepare_linear(LinearSpec(weight=inputs))
    operation = case.prepare(ops, LayerCacheRef(strategy_index=0, block_layout=layout.blocks[0], layer_index=1))

    def forward():
        return ops.gather_logit_rows(operation(ops.embed(embedding, None, 1.0)))

    executor.capture_graphs(forward, layout, max(SEQUENCE_LENGTHS))
    num_pages = 2 * ceil_div(max(SEQUENCE_LENGTHS), layout.block_size) * layout.blocks[0].num_pages
    executor.allocate_cache(num_pages)
    executor.cache_pages.fill_(0xFF)
    page_tables = np.random.default_rng(0).permutation(num_pages).astype(np.int32).reshape(2, -1)
    outputs = {}
    non_finite_sequences = []
    for starts, lengths in zip(np.cumsum([(0, 0), *steps[:-1]], 0), steps, strict=True):
        batch = build_batch(case.strategy, page_tables, starts, lengths)
        non_finite_sequences.append(executor.execute(batch)().non_finite_sequences)
        outputs.update(zip(batch.token_ids, executor.get_logits(len(batch.token_ids)).clone(), strict=True))
    return torch.stack([outputs[row] for row in range(len(inputs))]), non_finite_sequences


def run_on_cpu(case, steps, inputs, num_threads=2):
    return run_case(case, cpu.create_backend(CONFIG, ModelOptions(threads=num_threads)), steps, inputs)


@pytest.mark.parametrize("name", CASES)
def test_operation_matches_reference_and_is_batch_invariant(name):
    case = CASES[name]
    inputs = make_random(sum(SEQUENCE_LENGTHS), case.input_width)
    outputs, non_finite_sequences = run_on_cpu(case, BATCHED_STEPS, inputs)
    assert not any(non_finite_sequences)
    assert torch.equal(outputs, run_on_cpu(case, SEPARATE_STEPS, inputs, num_threads=1)[0])
    backend = reference.create_backend(CONFIG, ModelOptions(), torch.device("cpu"))
    torch.testing.assert_close(outputs, run_case(case, backend, BATCHED_STEPS, inputs)[0], atol=case.tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        *[("odd delta rule", column) for column in (0, 19, 38, -4, -1)],  # q, k, v, a and b
        *[("windowed latent", column) for column in (0, 7, -9, -1)],  # q_nope, q_rope, the latent and k_rope
    ],
)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_non_finite_input_is_reported_only_for_its_sequence(name, column, value):
    case = CASES[name]
    inputs = make_random(sum(SEQUENCE_LENGTHS), case.input_width)
    inputs[SEQUENCE_LENGTHS[0], column] = value
    outputs, non_finite_sequences = run_on_cpu(case, BATCHED_STEPS, inputs)
    assert non_finite_sequences[0] == [1]
    assert outputs[: SEQUENCE_LENGTHS[0]].isfinite().all()
