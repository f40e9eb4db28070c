"""Runs a model on the reference back end, on one fixed sequence, and records the statistics of its attention layers.

The sequence is random tokens, so it needs no tokenizer and no data set. Its second half repeats spans of the first,
which shows the layers that copy from a distance.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from cache.common.math import ceil_div
from cache.layout import CacheLayout
from cache.strategies import PagedKV
from llama.backends.base import Ops
from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE, SAMPLING_PARAMS_DTYPE, Batch
from llama.backends.op_specs import MIN_KEY_RANGE_SHIFT, AttentionSpec, KVTransform, LinearSpec
from llama.backends.quantized_weights import dequantize
from llama.backends.reference import functional
from llama.backends.reference.backend import ReferenceOps, split_heads
from llama.cache_config import build_cache_config
from llama.checkpoint.weights import Weights
from llama.config import AttentionConfig, ModelConfig
from llama.layers.kv_transform import KVMoments, fit_kv_transform
from llama.models.base import Decoder
from llama.options import ModelOptions

NUM_TOKENS = 512
SPAN_TOKENS = 8
MAX_KEY_RANGES = 512
#: The weight of the first token in the keys' statistics. As the attention sink, its score affects every output.
SINK_WEIGHT = 0.3


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The keys are the indices of the layers that store keys and values."""

    kv_transforms: dict[int, KVTransform]
    #: The attention that the layer's heads together pay to the source of a repeated span.
    retrieval_scores: dict[int, float]


def calibrate_model(config: ModelConfig, weights: Weights, context: int) -> Calibration:
    """`config` is the model as served, for positions below `context`. It holds all `weights` until it returns."""
    cache_config = build_cache_config(config, ModelOptions(kv_dtype="float32"))
    recorder = _AttentionRecorder(config, weights.device, context)
    decoder = Decoder(cast(Ops, recorder), cache_config, weights)
    batch = _build_batch(recorder.token_ids, cache_config.layout)
    page_bytes = cache_config.layout.page_bytes
    recorder.start_step(batch, torch.zeros(len(batch.pages), page_bytes, dtype=torch.uint8, device=weights.device))
    decoder.forward()
    return Calibration(
        kv_transforms={index: fit_kv_transform(moments) for index, moments in recorder.moments.items()},
        retrieval_scores=dict(recorder.retrieval_scores),
    )


class _AttentionRecorder(ReferenceOps):
    """Accumulates `moments` and `retrieval_scores` in one step. A layer with shared KV adds to those of its source."""

    def __init__(self, config: ModelConfig, device: torch.device, context: int) -> None:
        super().__init__(device)
        generator = random.Random(0)
        self.token_ids, self._source_spans = _generate_tokens(
            min(NUM_TOKENS, config.trained_context or NUM_TOKENS), config.vocab_size, generator
        )
        self._context = context
        # The statistics are taken over the whole context. Most sequences are short, so low positions are more likely.
        positions = [int(context * generator.random() ** 2) for _ in self.token_ids[1:]]
        self._sampled_positions = torch.tensor([0, *positions], device=device)
        self._kv_layers = (
            block.get_kv_layer(index)
            for index, layer in enumerate(config.layers)
            for block in layer
            if isinstance(block.body, AttentionConfig)
        )
        self._keys: dict[int, Tensor] = {}
        self._pending_moments: KVMoments | None = None  # of the layer whose output projection is next
        self.moments: dict[int, KVMoments] = {}
        self.retrieval_scores: dict[int, float] = defaultdict(float)

    def attend(self, qkv: Tensor, op: AttentionSpec) -> Tensor:
        def rotate(x: Tensor, positions: Tensor) -> Tensor:
            return functional.apply_rope(x, positions, op.inv_freq, op.rope_scale)

        layer_index = next(self._kv_layers)
        positions = torch.arange(len(qkv), device=self.device)
        q, k, v = split_heads(qkv, op)
        if not op.reads_shared_kv:
            self._keys[layer_index] = rotate(k, positions)
            self.moments[layer_index] = _compute_kv_moments(k, v, op, self._sampled_positions, self._context)
        moments = self.moments[layer_index]
        moments.queries += _sum_outer_products(rotate(q, self._sampled_positions), op.config.num_kv_heads)
        self._pending_moments = moments
        self.retrieval_scores[layer_index] += self._score_retrieval(rotate(q, positions), self._keys[layer_index])
        return super().attend(qkv, op)

    def linear(self, x: Tensor, op: LinearSpec, residual: Tensor | None = None) -> Tensor:
        if self._pending_moments:
            num_kv_heads, _, head_dim = self._pending_moments.keys.shape
            rows = dequantize(op.weight, torch.float32).unflatten(1, (-1, head_dim))
            self._pending_moments.output_weights += _sum_outer_products(rows, num_kv_heads)
            self._pending_moments = None
        return super().linear(x, op, residual)

    def _score_retrieval(self, q: Tensor, k: Tensor) -> float:
        positions = torch.arange(len(q), device=self.device)
        scores = functional.compute_attention_scores(q, k)
        weights = scores.masked_fill(positions > positions[:, None], -torch.inf).softmax(-1)
        is_source = positions // SPAN_TOKENS == torch.tensor(self._source_spans, device=self.device)[:, None]
        return float((weights * is_source).nan_to_num().double().sum() / len(q))


def _generate_tokens(num_tokens: int, vocab_size: int, generator: random.Random) -> tuple[list[int], list[int]]:
    """Return the ids, and for each token the index of the span that it repeats, or −1.

    A vocabulary is roughly in order of frequency after its special and byte tokens, so ids follow Zipf's law.
    """
    first_id = min(256, ceil_div(vocab_size, 16))
    num_spans = ceil_div(num_tokens, 2 * SPAN_TOKENS)
    token_ids = [int(first_id * (vocab_size / first_id) ** generator.random()) for _ in range(num_spans * SPAN_TOKENS)]
    source_spans = [-1] * len(token_ids)
    for span in sorted(range(1, num_spans), key=lambda _: generator.random()):  # span 0 has the attention sink
        token_ids += token_ids[span * SPAN_TOKENS : (span + 1) * SPAN_TOKENS]
        source_spans += [span] * SPAN_TOKENS
    return token_ids[:num_tokens], source_spans[:num_tokens]


def _compute_kv_moments(k: Tensor, v: Tensor, op: AttentionSpec, positions: Tensor, context: int) -> KVMoments:
    """k and v are [num_tokens, num_kv_heads, head_dim], unrotated. The moments of their multipliers start from zero."""
    range_shift = max(MIN_KEY_RANGE_SHIFT, ((context - 1) // MAX_KEY_RANGES).bit_length())
    key_means = _average_rotations(k[1:].mean(0), op, 1 << range_shift, context)
    k = functional.apply_rope(k, positions, op.inv_freq, op.rope_scale)
    key_means[0] = key_means[0].lerp(k[0], SINK_WEIGHT)
    token_weights = k.new_full((len(k), 1, 1), (1 - SINK_WEIGHT) / len(k))
    token_weights[0] += SINK_WEIGHT
    keys = _sum_outer_products((k - key_means[positions >> range_shift]) * token_weights.sqrt(), k.shape[1])
    return KVMoments(
        key_means=key_means.transpose(0, 1).cpu(),
        range_shift=range_shift,
        keys=keys,
        values=_sum_outer_products(v, v.shape[1]),
        queries=torch.zeros_like(keys),
        output_weights=torch.zeros_like(keys),
    )


def _average_rotations(key: Tensor, op: AttentionSpec, range_size: int, context: int) -> Tensor:
    """Return [num_ranges, num_kv_heads, head_dim]: the mean of the rotated `key` over the positions of each range."""
    centers = torch.arange(0, context, range_size, device=key.device) + range_size // 2
    means = functional.apply_rope(key.repeat(len(centers), 1, 1), centers, op.inv_freq, op.rope_scale)
    if op.inv_freq is None:
        return means
    return means * torch.sinc(op.inv_freq * range_size / math.tau).repeat(2).to(means)


def _sum_outer_products(x: Tensor, num_kv_heads: int) -> Tensor:
    """Map [n, num_heads, head_dim] to float64 [num_kv_heads, head_dim, head_dim] on the CPU."""
    grouped = x.double().unflatten(1, (num_kv_heads, -1))
    return torch.einsum("nhgd,nhge->hde", grouped, grouped).cpu()


def _build_batch(token_ids: list[int], layout: CacheLayout) -> Batch:
    """Return a step that prefills one sequence in consecutive pages, and computes no logits."""
    num_tokens = len(token_ids)
    fields = [0, num_tokens, 0]
    first_visible = np.zeros((len(layout.blocks), num_tokens), np.int32)
    num_pages = 0
    for index, block in enumerate(layout.blocks):
        fields += [num_pages, 0]
        num_pages += block.num_pages * block.strategy.get_required_blocks(0, num_tokens).num_blocks
        if isinstance(block.strategy, PagedKV):
            first_visible[index] = list(map(block.strategy.get_first_visible, range(num_tokens)))
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        sequences=np.array([fields], np.int32),
        first_visible=first_visible,
        pages=np.arange(num_pages, dtype=np.int32),
        page_copies=[],
        sampling_params=np.empty(0, SAMPLING_PARAMS_DTYPE),
        logit_adjustments=np.empty(0, LOGIT_ADJUSTMENT_DTYPE),
        token_masks=[],
    )
