"""`CudaOps` launches a model's kernels while a graph is captured, and `CudaExecutor` replays the graphs."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from cache.common.errors import UserError
from cache.common.math import ceil_div
from cache.layout import CacheLayout
from llama.backends.base import Backend, Ops, OpsProtocol
from llama.backends.batch import FIRST_TOKEN, SAMPLE_DTYPE, Batch, BatchResult
from llama.backends.cuda.batch_metadata import GraphInputs, Worklist, group_independent_copies
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.formats import WEIGHT_FORMATS, Int4WeightFormat
from llama.backends.cuda.graphs import GraphSet
from llama.backends.cuda.ops import gather
from llama.backends.cuda.ops.attention import CudaAttention, CudaLatentAttention, CudaTransformedAttention, RotaryTables
from llama.backends.cuda.ops.delta_rule import CudaDeltaRule
from llama.backends.cuda.ops.elementwise import CudaNorm, apply_elementwise, apply_soft_cap
from llama.backends.cuda.ops.experts import CudaExperts
from llama.backends.cuda.ops.linear import CudaLinear
from llama.backends.cuda.ops.sampling import CudaSampler
from llama.backends.cuda.ops.ssm import CudaConvolution, CudaScan
from llama.backends.non_finite_tokens import NonFiniteTokens
from llama.backends.op_specs import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LinearSpec,
    NormSpec,
    ScanSpec,
)
from llama.backends.quantized_weights import dequantize
from llama.config import Activation, ModelConfig
from llama.options import ModelOptions

MEMORY_MARGIN_BYTES = 64 << 20  # for the allocator's rounding of the cache, and for the driver's own allocations

StatefulOpT = TypeVar("StatefulOpT", CudaAttention, CudaLatentAttention, CudaConvolution, CudaScan, CudaDeltaRule)


def create_backend(config: ModelConfig, options: ModelOptions, device: CudaDevice | None = None) -> Backend:
    device = device or CudaDevice()
    ops = CudaOps(device, config, options)
    return Backend(ops=cast(Ops, ops), executor=CudaExecutor(device, ops, config.vocab_size))


@dataclass(frozen=True, kw_only=True)
class ForwardContext:
    """What the operations need from the executor during one call of the model's `forward`."""

    inputs: GraphInputs
    page_bytes: int
    sampler: CudaSampler
    rotary_tables: RotaryTables = field(default_factory=dict)


class CudaOps(
    OpsProtocol[
        Tensor,
        CudaLinear,
        CudaNorm,
        CudaAttention,
        CudaConvolution,
        CudaScan,
        CudaDeltaRule,
        CudaLatentAttention,
        CudaExperts,
    ]
):
    """Activations are tensors whose rows are padded to the bucket's size. Only their last axis must be contiguous."""

    context: ForwardContext  # the executor sets it for each call of `forward`

    def __init__(self, device: CudaDevice, config: ModelConfig, options: ModelOptions) -> None:
        self.device = device.torch_device
        self.default_kv_dtype = "bfloat16" if config.dtype == "bfloat16" else "float16"
        self.worklists: list[Worklist] = []  # the distinct ones that the prepared operations read
        self._device = device
        self._weight_format = WEIGHT_FORMATS[options.weights]
        self._vocab_size = config.vocab_size
        self._weights_bytes = 0

    @property
    def weights_bytes(self) -> int:
        return self._weights_bytes

    def prepare_linear(self, spec: LinearSpec) -> CudaLinear:
        weight_format = self._weight_format
        if spec.precision == "exact":
            spec = replace(spec, weight=dequantize(spec.weight))
            weight_format = WEIGHT_FORMATS["auto"]
        elif isinstance(weight_format, Int4WeightFormat) and len(spec.weight) == self._vocab_size:
            weight_format = WEIGHT_FORMATS["int8"]  # the embedding and the head keep more bits
        # `embed` reads the mask on the device, because the host does not know the tokens of an overlapping step.
        op = CudaLinear(self._device, NonFiniteTokens().mask_rows(spec), weight_format)
        self._count_weights(*op.weights)
        return op

    def prepare_norm(self, spec: NormSpec) -> CudaNorm:
        self._count_weights(spec.weight)
        return CudaNorm(self._device, spec)

    def prepare_attention(self, spec: AttentionSpec) -> CudaAttention:
        if spec.kv_transform:
            return self._register_stateful_op(CudaTransformedAttention(self._device, spec, spec.kv_transform))
        return self._register_stateful_op(CudaAttention(self._device, spec))

    def prepare_latent_attention(self, spec: LatentAttentionSpec) -> CudaLatentAttention:
        return self._register_stateful_op(CudaLatentAttention(self._device, spec))

    def prepare_convolution(self, spec: ConvolutionSpec) -> CudaConvolution:
        return self._register_stateful_op(CudaConvolution(self._device, spec))

    def prepare_scan(self, spec: ScanSpec) -> CudaScan:
        return self._register_stateful_op(CudaScan(self._device, spec))

    def prepare_delta_rule(self, spec: DeltaRuleSpec) -> CudaDeltaRule:
        return self._register_stateful_op(CudaDeltaRule(self._device, spec))

    def prepare_experts(self, spec: ExpertsSpec) -> CudaExperts:
        if isinstance(self._weight_format, Int4WeightFormat):
            raise UserError("on a GPU, --weights int4 does not support a mixture of experts; use --weights int8")
        op = CudaExperts(self._device, spec, self._weight_format)
        self._count_weights(*op.weights)
        return op

    def prepare_constant(self, values: Tensor) -> Tensor:
        self._count_weights(values)
        return values.contiguous().expand(self._device.limits.max_num_batched_tokens, -1)

    def _register_stateful_op(self, op: StatefulOpT) -> StatefulOpT:
        self.worklists = list(dict.fromkeys([*self.worklists, *op.worklists]))
        self._count_weights(*op.weights)
        return op

    def _count_weights(self, *tensors: Tensor | None) -> None:
        self._weights_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def _trim_rows(self, x: Tensor) -> Tensor:
        """A constant has as many rows as the largest bucket, and other activations are returned whole."""
        return x[: self.context.inputs.bucket.num_tokens]

    def embed(self, tokens: CudaLinear, positions: CudaLinear | None, scale: float) -> Tensor:
        sampled_token_ids = self.context.sampler.sampled_token_ids
        return gather.embed_tokens(self._device, self.context.inputs, sampled_token_ids, tokens, positions, scale)

    def linear(self, x: Tensor, op: CudaLinear, residual: Tensor | None = None) -> Tensor:
        x = self._trim_rows(x)
        if residual is not None and _can_accumulate_in_place(x, residual):
            op.run(x, residual, accumulate=True)
            return residual
        out = x.new_empty(len(x), op.output_width, dtype=op.output_dtype)
        op.run(x, out, accumulate=False)
        return out if residual is None else self.add(out, residual)

    def rms_norm(self, x: Tensor, op: CudaNorm) -> Tensor:
        return op.run(self._trim_rows(x), x.dtype)

    def activation(self, x: Tensor, function: Activation) -> Tensor:
        return apply_elementwise(self._device, function, self._trim_rows(x))

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return apply_elementwise(self._device, "multiply", self._trim_rows(x), y)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return apply_elementwise(self._device, "add", self._trim_rows(x), y)

    def attend(self, qkv: Tensor, op: CudaAttention) -> Tensor:
        return op.run(self._trim_rows(qkv), self.context.inputs, self.context.page_bytes, self.context.rotary_tables)

    def attend_latent(self, q: Tensor, kv: Tensor, op: CudaLatentAttention) -> Tensor:
        return op.run(self._trim_rows(q), kv, self.context.inputs, self.context.page_bytes, self.context.rotary_tables)

    def mix_experts(self, x: Tensor, router_logits: Tensor, op: CudaExperts) -> Tensor:
        return op.run(self._trim_rows(x), router_logits, self.context.inputs)

    def convolve(self, x: Tensor, op: CudaConvolution) -> Tensor:
        return op.run(self._trim_rows(x), self.context.inputs, self.context.page_bytes)

    def scan(self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor, op: CudaScan) -> Tensor:
        return op.run(self._trim_rows(x), dt, B, C, z, self.context.inputs, self.context.page_bytes)

    def apply_delta_rule(self, qkv: Tensor, a: Tensor, b: Tensor, op: CudaDeltaRule) -> Tensor:
        return op.run(self._trim_rows(qkv), a, b, self.context.inputs, self.context.page_bytes)

    def gather_logit_rows(self, x: Tensor) -> Tensor:
        inputs = self.context.inputs
        x = self._trim_rows(x)
        if not inputs.bucket.has_prefill:
            return x  # every token has a logit row, and a non-finite hidden state makes its logits non-finite
        gather.flag_non_finite_rows(self._device, inputs, x, are_logit_rows=False)
        return gather.gather_logit_rows(self._device, inputs, x)

    def compute_logits(self, x: Tensor, op: CudaLinear, soft_cap: float | None = None) -> Tensor:
        logits = self.context.sampler.logits[: len(x)]
        op.run(x, logits, accumulate=False)
        if soft_cap is not None:
            apply_soft_cap(self._device, logits, soft_cap)
        return logits


def _can_accumulate_in_place(x: Tensor, residual: Tensor) -> bool:
    """The kernels accumulate into a contiguous float32 matrix that none of their programs reads as input."""
    is_aliased = x.untyped_storage().data_ptr() == residual.untyped_storage().data_ptr()
    return residual.dtype == torch.float32 and residual.is_contiguous() and len(residual) == len(x) and not is_aliased


class CudaExecutor:
    """Implements `Executor`. The graphs are captured before the cache exists, and no step allocates device memory."""

    cache_pages: Tensor

    def __init__(self, device: CudaDevice, ops: CudaOps, vocab_size: int) -> None:
        self.limits = device.limits
        self.workspace_bytes = 0
        self._device = device
        self._ops = ops
        self._vocab_size = vocab_size

    def capture_graphs(self, forward: Callable[[], Any], layout: CacheLayout, max_context: int) -> None:
        device = self._device
        self._page_bytes = layout.page_bytes
        gc.collect()  # garbage that is freed later would distort the measurements
        free_bytes = device.get_free_memory()
        reserved_bytes = device.get_memory_stats()["reserved"]
        num_table_words = self._compute_max_table_words(layout, max_context, free_bytes)
        try:
            self._sampler = CudaSampler(device, self._vocab_size)
            self._graphs = GraphSet(device, partial(self._run_step, forward), self._ops.worklists, num_table_words)
        except torch.OutOfMemoryError:
            # The workspace exceeds the free memory, and is at least as large as the block tables and the logits.
            min_bytes = max(free_bytes + 1, 4 * (num_table_words + self.limits.max_num_logit_rows * self._vocab_size))
            raise UserError(
                f"the workspace needs at least {min_bytes:,} bytes, and the weights leave {free_bytes:,} of the GPU's "
                "memory; try --weights int8, or a smaller --max-context"
            ) from None
        # Copying no pages loads the only kernel that runs outside the graphs.
        gather.copy_pages(device, self._graphs.metadata, self._page_bytes, self._graphs.metadata, 0, num_copies=0)
        self._free_bytes = device.get_free_memory()
        self.workspace_bytes = device.get_memory_stats()["reserved"] - reserved_bytes

    def _compute_max_table_words(self, layout: CacheLayout, max_context: int, free_bytes: int) -> int:
        """Bound the size of a batch's block tables and page copies. A shared block is in each sequence's table."""
        max_sequence_pages = min(layout.count_peak_pages(max_context), free_bytes // layout.page_bytes)
        kv_block_pages = sum(block.num_pages for block in layout.blocks if not block.strategy.updates_in_place)
        state_pages = sum(block.num_pages for block in layout.blocks if block.strategy.updates_in_place)
        words_per_sequence = max_sequence_pages + kv_block_pages + 2 * state_pages
        max_new_blocks = ceil_div(self.limits.max_num_batched_tokens, layout.block_size)
        return self.limits.max_num_logit_rows * words_per_sequence + max_new_blocks * kv_block_pages

    def _run_step(self, forward: Callable[[], Tensor], inputs: GraphInputs) -> None:
        self._ops.context = ForwardContext(inputs=inputs, page_bytes=self._page_bytes, sampler=self._sampler)
        # The logits are checked before the sampler adjusts and masks them.
        gather.flag_non_finite_rows(self._device, inputs, forward(), are_logit_rows=True)
        self._sampler.run(inputs)
        del self._ops.context  # returns the rotary tables to the graphs' memory pool

    def get_free_memory(self) -> int:
        return max(0, self._free_bytes - MEMORY_MARGIN_BYTES)

    def allocate_cache(self, num_pages: int) -> None:
        shape = (num_pages, self._page_bytes)
        try:
            self.cache_pages = torch.empty(shape, dtype=torch.uint8, device=self._device.torch_device)
        except torch.OutOfMemoryError:  # another process has allocated memory since it was measured
            raise UserError(
                f"the cache needs {num_pages * self._page_bytes:,} bytes, and {self._device.get_free_memory():,} of "
                "the GPU's are free"
            ) from None

    def execute(self, batch: Batch) -> Callable[[], BatchResult]:
        graph = self._graphs.select_graph(batch)
        metadata = self._graphs.metadata
        staging = graph.layout.pack_batch(batch, self.cache_pages.data_ptr(), self._device)
        metadata[: len(staging.metadata)].copy_(staging.metadata, non_blocking=True)
        for copies in group_independent_copies(batch.page_copies):
            first_word = staging.page_copies_offset + 2 * copies.start
            gather.copy_pages(self._device, self.cache_pages, self._page_bytes, metadata, first_word, len(copies))
        graph.replay()
        wait_for_step = self._device.record_event()

        def wait_for_result() -> BatchResult:  # this closure keeps `staging` allocated while the kernels use it
            wait_for_step()
            flags = np.maximum.reduceat(staging.non_finite_flags.numpy(), batch.sequences[:, FIRST_TOKEN])
            samples = staging.samples.numpy().view(SAMPLE_DTYPE)[: len(batch.sampling_params)].copy()
            return BatchResult(samples=samples, non_finite_sequences=flags.nonzero()[0].tolist())

        return wait_for_result

    def prefault_pages(self, num_used_pages: int) -> bool:
        return False

    def get_logits(self, num_rows: int) -> Tensor:
        return self._sampler.logits[:num_rows]

    def get_device_memory(self) -> dict[str, int]:
        return self._device.get_memory_stats()
