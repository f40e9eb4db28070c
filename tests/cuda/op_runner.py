"""Runs a few operations as a model of their own, on the CUDA and the reference back end."""

from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import torch

from cache.layout import CacheLayout
from cache.strategies import PagedKV
from llama.backends.cuda.backend import create_backend
from llama.backends.op_specs import LayerCacheRef, LinearSpec
from llama.backends.reference import backend as reference
from llama.options import ModelOptions
from tests.cuda.batches import PAGES_PER_SEQUENCE, make_batch
from tests.utils.checkpoint import VOCAB
from tests.utils.engine import make_prompt
from tests.utils.fake_devices import DefaultDevice

#: The tokens of each sequence in each step: prefills, a continued prefill among decodes, decodes, and one decode.
MIXED_STEPS = ([37, 1, 18], [35, 1, 1], [1, 1, 1], [1])
UNUSED_STRATEGY = PagedKV(num_layers=1, block_size=16, dtype="float32", num_kv_heads=1, head_dim=16)


def make_tensor(*shape, scale=1.0):
    """Return normally distributed values, which depend only on the shape."""
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape)))


def make_cache_ref(strategy):
    return LayerCacheRef(strategy_index=0, block_layout=CacheLayout([strategy]).blocks[0], layer_index=0)


def move_spec(spec, device):
    """Return a copy of `spec` whose tensors are on `device`."""
    if isinstance(spec, torch.Tensor):
        return spec.to(device)
    if not type(spec).__name__.endswith(("Spec", "KVTransform")):
        return spec
    return replace(spec, **{field.name: move_spec(getattr(spec, field.name), device) for field in fields(spec)})


def capture_ops(backend, build_forward, embedding, strategy):
    """Return a function that gives the outputs of the last step, followed by rows of padding.

    `build_forward(ops, move)` prepares specs, after `move` has put them on the device, and returns a function from the
    tokens' rows of `embedding` to their outputs.
    """
    ops, executor = backend
    forward = build_forward(ops, lambda spec: move_spec(spec, ops.device))
    embedding_op = ops.prepare_linear(LinearSpec(weight=embedding.to(ops.device), precision="exact"))
    head_op = ops.prepare_linear(LinearSpec(weight=torch.ones(VOCAB, 1, device=ops.device), precision="exact"))
    buffers = {}  # allocated by the first call, which precedes the capture of the graphs

    def run_model():
        y = forward(ops.embed(embedding_op, None, 1))
        if not buffers:
            buffers["outputs"] = torch.empty(executor.limits.max_num_batched_tokens, y.shape[1], device=ops.device)
        buffers["outputs"][: len(y)] = y
        return ops.compute_logits(ops.gather_logit_rows(y)[:, :1], head_op)

    executor.capture_graphs(run_model, CacheLayout([strategy]), max_context=256)
    return lambda: buffers["outputs"]


def run_ops(backend, build_forward, embedding, strategy, steps):
    """Return the outputs of every token in `steps`."""
    get_outputs = capture_ops(backend, build_forward, embedding, strategy)
    executor = backend.executor
    executor.allocate_cache(max(map(len, steps)) * PAGES_PER_SEQUENCE)
    executor.cache_pages.fill_(0xFF)  # NaN
    positions = [0] * max(map(len, steps))
    outputs = []
    for step, lengths in enumerate(steps):
        batch = make_batch([make_prompt(length, 10 * step + index) for index, length in enumerate(lengths)], positions)
        token_positions = []
        for index, length in enumerate(lengths):
            token_positions += range(positions[index], positions[index] + length)
            positions[index] += length
        if isinstance(strategy, PagedKV):
            batch.first_visible = np.array([list(map(strategy.get_first_visible, token_positions))], np.int32)
        executor.execute(batch)()
        outputs.append(get_outputs()[: sum(lengths)].to("cpu", copy=True))
    return torch.cat(outputs)


def create_cuda_backend(weights="auto", device=None):
    config = SimpleNamespace(dtype="float32", vocab_size=VOCAB)
    return create_backend(config, ModelOptions(weights=weights), device or DefaultDevice())


def assert_ops_match_reference(
    build_forward, embedding, strategy=UNUSED_STRATEGY, steps=MIXED_STEPS, tolerance=1e-4, weights="auto"
):
    """`tolerance` bounds the error of each token's output, relative to the mean norm of the outputs."""
    reference_backend = reference.create_backend(None, ModelOptions(), torch.device("cpu"))
    expected = run_ops(reference_backend, build_forward, embedding, strategy, steps)
    actual = run_ops(create_cuda_backend(weights), build_forward, embedding, strategy, steps)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).mean()
    assert errors.max() < tolerance, errors
