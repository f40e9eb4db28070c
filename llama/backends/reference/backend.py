"""The reference back end. It records nothing: every step calls the model's `forward`, on float32 tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cache.common.errors import UserError
from cache.layout import CacheLayout
from llama.backends.base import Backend, Ops
from llama.backends.batch import FIRST_POSITION, NUM_TOKENS, Batch, BatchLimits, BatchResult
from llama.backends.non_finite_tokens import NonFiniteTokens
from llama.backends.op_specs import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerCacheRef,
    LinearSpec,
    NormSpec,
    ScanSpec,
)
from llama.backends.quantized_weights import dequantize, map_rows
from llama.backends.reference import functional
from llama.backends.reference.cache_io import SequenceCache
from llama.backends.reference.sampling import sample_tokens
from llama.config import Activation, ModelConfig
from llama.device import get_free_device_memory
from llama.options import ModelOptions

SpecT = TypeVar("SpecT")


def create_backend(config: ModelConfig, options: ModelOptions, device: torch.device) -> Backend:
    if options.weights != "auto":
        raise UserError("the reference back end keeps the checkpoint's precision; leave out --weights")
    ops = ReferenceOps(device)
    return Backend(ops=cast(Ops, ops), executor=ReferenceExecutor(ops))


class ReferenceOps:
    """Implements `OpsProtocol`. Activations are tensors, and a prepared operation is its spec."""

    default_kv_dtype = "float16"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.weights_bytes = 0
        self._non_finite_tokens = NonFiniteTokens()

    def start_step(self, batch: Batch, cache_pages: Tensor) -> None:
        """Make `batch` the input of the operations that follow."""
        self._batch = batch
        self._cache_pages = cache_pages
        self._token_sequences = np.arange(len(batch.sequences)).repeat(batch.sequences[:, NUM_TOKENS])
        self._row_sequences = self._token_sequences  # the sequence of each row of the current activations
        self._is_non_finite = np.zeros(len(batch.sequences), bool)
        self._non_finite_tokens.flag_sequences(batch.token_ids, self._token_sequences, self._is_non_finite)

    def list_non_finite_sequences(self) -> list[int]:
        return [int(index) for index in np.flatnonzero(self._is_non_finite)]

    def _register_spec(self, spec: SpecT) -> SpecT:
        self.weights_bytes += sum(value.nbytes for value in vars(spec).values() if isinstance(value, Tensor))
        return spec

    prepare_norm = prepare_attention = prepare_convolution = prepare_scan = _register_spec
    prepare_delta_rule = prepare_latent_attention = prepare_experts = _register_spec

    def prepare_linear(self, spec: LinearSpec) -> LinearSpec:
        if not isinstance(spec.weight, Tensor):
            self._register_spec(spec.weight)
        return self._register_spec(self._non_finite_tokens.mask_rows(spec))

    def prepare_constant(self, values: Tensor) -> Tensor:
        return values.float()[None]  # one row, which broadcasts

    def embed(self, tokens: LinearSpec, positions: LinearSpec | None, scale: float) -> Tensor:
        rows = map_rows(tokens.weight, lambda weight: weight[self._batch.token_ids.tolist()])
        x = dequantize(rows, torch.float32).float() * scale
        if positions is None:
            return x
        spans = self._batch.sequences[:, [FIRST_POSITION, NUM_TOKENS]].tolist()
        table = dequantize(positions.weight, torch.float32)
        return x + torch.cat([table[start : start + num_tokens] for start, num_tokens in spans])

    def linear(self, x: Tensor, op: LinearSpec, residual: Tensor | None = None) -> Tensor:
        bias = None if op.bias is None else op.bias.float()
        y = F.linear(functional.apply_rms_norm(x, op.norm), dequantize(op.weight, torch.float32).float(), bias)
        if op.gate:
            y = functional.apply_gate(y, op.gate)
        return self._flag_non_finite(y * op.scale if residual is None else residual + y * op.scale)

    def rms_norm(self, x: Tensor, op: NormSpec) -> Tensor:
        return functional.apply_rms_norm(x, op)

    def activation(self, x: Tensor, function: Activation) -> Tensor:
        return functional.ACTIVATIONS[function](x)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def attend(self, qkv: Tensor, op: AttentionSpec) -> Tensor:
        outputs = [_attend_sequence(qkv[cache.rows], op, cache) for cache in self._iter_sequence_caches(op.cache)]
        return self._flag_non_finite(torch.cat(outputs))

    def attend_latent(self, q: Tensor, kv: Tensor, op: LatentAttentionSpec) -> Tensor:
        caches = self._iter_sequence_caches(op.cache)
        outputs = [_attend_latent_sequence(q[cache.rows], kv[cache.rows], op, cache) for cache in caches]
        return self._flag_non_finite(torch.cat(outputs))

    def mix_experts(self, x: Tensor, router_logits: Tensor, op: ExpertsSpec) -> Tensor:
        return self._flag_non_finite(functional.mix_experts(x, router_logits, op))

    def convolve(self, x: Tensor, op: ConvolutionSpec) -> Tensor:
        outputs = []
        for cache in self._iter_sequence_caches(op.cache):
            history = cache.read_state("conv", x.shape[1])
            inputs = x[cache.rows].to(cache.dtype).float()
            y, history = functional.convolve_causally(history, inputs, op.weight, op.bias)
            cache.write_state("conv", history)
            outputs.append(F.silu(y) if op.applies_silu else y)
        return torch.cat(outputs)

    def scan(self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor, op: ScanSpec) -> Tensor:
        config = op.config
        head_dim = config.num_channels // len(op.D)  # the channels that share a Δ
        delta = F.softplus(dt + op.dt_bias.float()).clamp(*config.dt_limits).repeat_interleave(head_dim, 1)
        delta = delta.expand_as(x)
        A = op.A.view(len(op.D), -1).repeat_interleave(head_dim, 0)
        B = B.expand(len(x), -1).unflatten(1, (config.num_groups, -1))
        C = C.expand(len(x), -1).unflatten(1, (config.num_groups, -1))
        outputs = []
        for cache in self._iter_sequence_caches(op.cache):
            h = cache.read_state("ssm", config.num_channels, config.num_groups)
            rows = cache.rows
            if config.kind == "s4" and len(cache.positions) > 1:
                y, h = functional.scan_by_convolution(h, x[rows], delta[0], A, B[0, 0], C[0, 0])
            else:
                y, h = functional.scan_by_recurrence(h, x[rows], delta[rows], A, B[rows], C[rows], cache.dtype)
            cache.write_state("ssm", h, config.num_groups)
            outputs.append(y)
        return self._flag_non_finite((torch.cat(outputs) + op.D.float().repeat_interleave(head_dim) * x) * F.silu(z))

    def apply_delta_rule(self, qkv: Tensor, a: Tensor, b: Tensor, op: DeltaRuleSpec) -> Tensor:
        num_heads = op.num_value_heads
        key_size = op.num_key_heads * op.key_dim
        q, k = qkv[:, : 2 * key_size].unflatten(1, (2, op.num_key_heads, -1)).unbind(1)
        v = qkv[:, 2 * key_size :].unflatten(1, (num_heads, -1))
        decay = (op.A * F.softplus(a + op.dt_bias.float())).exp()
        outputs = []
        for cache in self._iter_sequence_caches(op.cache):
            state = cache.read_state("ssm", num_heads * op.value_dim, num_heads).unflatten(0, (num_heads, -1))
            rows = cache.rows
            y, state = functional.apply_delta_rule(
                state, q[rows], k[rows], v[rows], decay[rows], b[rows].sigmoid(), cache.dtype
            )
            cache.write_state("ssm", state.flatten(0, 1), num_heads)
            outputs.append(y)
        return self._flag_non_finite(torch.cat(outputs))

    def gather_logit_rows(self, x: Tensor) -> Tensor:
        token_indices = self._batch.sampling_params["token_index"]
        self._row_sequences = self._token_sequences  # an earlier call in this step may have narrowed it
        self._flag_non_finite(x)
        self._row_sequences = self._token_sequences[token_indices]
        return x[token_indices.tolist()]

    def compute_logits(self, x: Tensor, op: LinearSpec, soft_cap: float | None = None) -> Tensor:
        logits = self.linear(x, op)
        return logits if soft_cap is None else soft_cap * (logits / soft_cap).tanh()

    def _flag_non_finite(self, x: Tensor) -> Tensor:
        """Flag the sequence of each row of `x` that has a non-finite element, and return `x`."""
        self._is_non_finite[self._row_sequences[~x.isfinite().all(1).cpu().numpy()]] = True
        return x

    def _iter_sequence_caches(self, layer: LayerCacheRef) -> Iterator[SequenceCache]:
        for index in range(len(self._batch.sequences)):
            yield SequenceCache(self._cache_pages, self._batch, index, layer)


def split_heads(qkv: Tensor, op: AttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalized q, k and v, each [num_tokens, heads, head_dim]. With shared KV, k and v have no heads."""
    config = op.config
    heads = qkv.unflatten(1, (-1, config.head_dim))
    q = functional.apply_rms_norm(heads[:, : config.num_heads], op.q_norm) * config.scale
    k, v = heads[:, config.num_heads :].tensor_split(2, 1)
    return q, functional.apply_rms_norm(k, op.k_norm), functional.apply_rms_norm(v, op.v_norm)


def _attend_sequence(qkv: Tensor, op: AttentionSpec, cache: SequenceCache) -> Tensor:
    transform = op.kv_transform
    q, k, v = split_heads(qkv, op)

    def rotate_queries(positions: Tensor) -> Tensor:
        rotated = functional.apply_rope(q, positions, op.inv_freq, op.rope_scale)
        return functional.transform_heads(rotated, transform.query) if transform else rotated

    if not op.reads_shared_kv:
        k = functional.apply_rope(k, cache.positions, op.inv_freq, op.rope_scale)
        if transform:
            k = functional.transform_heads(k, transform.key) - transform.get_key_means(cache.positions)
            v = functional.transform_heads(v, transform.value)
        cache.write_kv(torch.cat([k, v], 1))
    key_positions = _list_key_positions(cache, op.strategy.num_sinks)
    k, v = cache.read_kv(key_positions).chunk(2, 1)
    if transform:
        k = k + transform.get_key_means(key_positions)
    y = _attend_to_visible(rotate_queries, k, v, key_positions, cache, op.strategy.num_sinks)
    return functional.transform_heads(y.view(q.shape), transform.output).flatten(1) if transform else y


def _attend_latent_sequence(q: Tensor, kv: Tensor, op: LatentAttentionSpec, cache: SequenceCache) -> Tensor:
    num_heads, nope_dim, rank = op.key_projection.shape

    def append_rotated(latent: Tensor, x: Tensor, positions: Tensor) -> Tensor:
        return torch.cat([latent, functional.apply_rope(x, positions, op.inv_freq, op.rope_scale)], -1)

    latent = functional.apply_rms_norm(kv[:, None, :rank], op.latent_norm)
    cache.write_kv(append_rotated(latent, kv[:, None, rank:], cache.positions))
    key_positions = _list_key_positions(cache, op.strategy.num_sinks)
    k = cache.read_kv(key_positions)

    q = q.unflatten(1, (num_heads, -1)) * op.scale
    latent_q = torch.einsum("qhd,hdr->qhr", q[..., :nope_dim], op.key_projection.float())
    rotate_queries = partial(append_rotated, latent_q, q[..., nope_dim:])
    y = _attend_to_visible(rotate_queries, k, k[..., :rank], key_positions, cache, op.strategy.num_sinks)
    return torch.einsum("qhr,hdr->qhd", y.unflatten(1, (num_heads, rank)), op.value_projection.float()).flatten(1)


def _list_key_positions(cache: SequenceCache, num_sinks: int) -> Tensor:
    """Return the positions that any of the sequence's queries attends to."""
    positions = [*range(min(num_sinks, cache.stop)), *range(int(cache.first_visible[0]), cache.stop)]
    return torch.tensor(positions, device=cache.positions.device)


def _attend_to_visible(
    rotate_queries: Callable[[Tensor], Tensor],
    k: Tensor,
    v: Tensor,
    key_positions: Tensor,
    cache: SequenceCache,
    num_sinks: int,
) -> Tensor:
    """`rotate_queries` returns the scaled queries as if they were at the given positions."""
    scores = functional.compute_attention_scores(rotate_queries(cache.positions), k)
    sink_q = rotate_queries(cache.positions - cache.first_visible + num_sinks)
    scores[..., :num_sinks] = functional.compute_attention_scores(sink_q, k[:num_sinks])
    is_visible = (key_positions < num_sinks) | (key_positions >= cache.first_visible[:, None])
    is_visible &= key_positions <= cache.positions[:, None]
    return functional.compute_attention_output(scores, is_visible, v)


class ReferenceExecutor:
    """Implements `Executor` for a model that is written against `ops`, which may be a subclass's instance."""

    limits = BatchLimits(
        max_num_batched_tokens=256, max_num_logit_rows=256, max_prefill_tokens=64, overlaps_steps=False
    )
    cache_pages: Tensor

    def __init__(self, ops: ReferenceOps) -> None:
        self._ops = ops
        self.workspace_bytes = 0

    def capture_graphs(self, forward: Callable[[], Any], layout: CacheLayout, max_context: int) -> None:
        self._forward = forward
        self._page_bytes = layout.page_bytes

    def get_free_memory(self) -> int:
        # The scores of naive attention have no fixed size, so half of the memory is left to them.
        return get_free_device_memory(self._ops.device) // 2

    def allocate_cache(self, num_pages: int) -> None:
        self.cache_pages = torch.empty(num_pages, self._page_bytes, dtype=torch.uint8, device=self._ops.device)

    def execute(self, batch: Batch) -> Callable[[], BatchResult]:
        for source, destination in batch.page_copies:
            self.cache_pages[destination] = self.cache_pages[source]
        self._ops.start_step(batch, self.cache_pages)
        self._logits: Tensor = self._forward()
        self.workspace_bytes = self._logits.nbytes
        result = BatchResult(
            samples=sample_tokens(self._logits, batch), non_finite_sequences=self._ops.list_non_finite_sequences()
        )
        return lambda: result

    def prefault_pages(self, num_used_pages: int) -> bool:
        return False

    def get_logits(self, num_rows: int) -> Tensor:
        return self._logits[:num_rows]

    def get_device_memory(self) -> dict[str, int]:
        return {}
