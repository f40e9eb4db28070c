"""Replays a `KernelGraph` for each batch, and owns the cache's memory."""

import weakref
from collections.abc import Callable

import numpy as np
from torch import Tensor

from cache.layout import CacheLayout
from llama.backends.batch import NUM_TOKENS, SAMPLE_DTYPE, Batch, BatchLimits, BatchResult
from llama.backends.cpu.allocator import get_data_address, map_memory
from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.microkernel import count_single_pass_rows
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.graph import CpuActivations, KernelGraph
from llama.backends.cpu.kernels.batch_metadata import BatchMetadata
from llama.backends.cpu.kernels.sampling import SamplerArgs, reserve_sampler_scratch, sample
from llama.backends.non_finite_tokens import NonFiniteTokens
from llama.system_resources import get_available_memory

BATCH_LIMITS = BatchLimits(
    max_num_batched_tokens=528,
    max_num_logit_rows=528,
    max_prefill_tokens=32,
    overlaps_steps=False,
    speculative_token_budget=count_single_pass_rows("float32"),
    draft_length_reduction=1 if HOST.is_avx2_only else 0,
)
PREFAULT_BYTES = 128 << 20  # at least, beyond the pages that have been used
#: A recurrent state can take tens of megabytes from its first token on. So prefaulting also covers this many new
#: sequences or snapshots, up to the size of the weights.
NUM_PREFAULTED_STATES = 64
PREFAULT_BYTES_PER_CALL = 128 << 10  # small, because a request may arrive during the call


class CpuExecutor:
    """Implements `Executor`."""

    cache_pages: Tensor

    def __init__(self, graph: KernelGraph, non_finite_tokens: NonFiniteTokens) -> None:
        self.limits = BATCH_LIMITS
        self._graph = graph
        self._non_finite_tokens = non_finite_tokens
        self._samples = np.zeros(self.limits.max_num_logit_rows, SAMPLE_DTYPE)
        self._non_finite_flags = np.zeros(self.limits.max_num_batched_tokens, np.int32)  # by sequence
        self._non_finite_flags_address = self._non_finite_flags.ctypes.data
        self._num_prefaulted_bytes = 0

    @property
    def workspace_bytes(self) -> int:
        return self._graph.workspace.num_bytes

    def get_device_memory(self) -> dict[str, int]:
        return {}

    def capture_graphs(self, forward: Callable[[], CpuActivations], layout: CacheLayout, max_context: int) -> None:
        self._page_bytes = layout.page_bytes
        states_bytes = NUM_PREFAULTED_STATES * layout.count_peak_pages(1) * layout.page_bytes
        self._prefault_bytes = max(PREFAULT_BYTES, min(states_bytes, self._graph.weights.num_bytes))
        self._logits = forward()
        scratch_layout = ScratchLayout()
        args = SamplerArgs(
            logits=self._logits.view,
            vocab_size=self._logits.width,
            samples=get_data_address(self._samples.view(np.int32)),
            offsets=reserve_sampler_scratch(scratch_layout, self._logits.width),
        )
        self._graph.add_kernel(sample, args, scratch_layout)
        self._thread_pool = self._graph.create_thread_pool((self._samples, self._non_finite_flags))
        weakref.finalize(self, self._thread_pool.shutdown)

    def get_free_memory(self) -> int:
        return get_available_memory()

    def allocate_cache(self, num_pages: int) -> None:
        # Small pages keep resident memory close to usage, and faulting in a huge page can take milliseconds in a VM.
        self.cache_pages = map_memory(num_pages * self._page_bytes, huge_pages=False).view(num_pages, self._page_bytes)
        self._cache_array = self.cache_pages.numpy()

    def execute(self, batch: Batch) -> Callable[[], BatchResult]:
        for source, destination in batch.page_copies:
            self._cache_array[destination] = self._cache_array[source]
        num_sequences, sequence_stride = batch.sequences.shape
        num_logit_rows = len(batch.sampling_params)
        sequence_indices = np.arange(num_sequences, dtype=np.int32).repeat(batch.sequences[:, NUM_TOKENS])
        token_masks = np.concatenate(batch.token_masks) if batch.token_masks else None
        metadata = BatchMetadata(
            num_tokens=len(batch.token_ids),
            num_sequences=num_sequences,
            num_logit_rows=num_logit_rows,
            sequence_stride=sequence_stride,
            page_bytes=self._page_bytes,
            token_ids=batch.token_ids.ctypes.data,
            sequence_indices=sequence_indices.ctypes.data,
            sequences=batch.sequences.ctypes.data,
            first_visible=batch.first_visible.ctypes.data,
            pages=batch.pages.ctypes.data,
            sampling_params=batch.sampling_params.ctypes.data,
            logit_adjustments=batch.logit_adjustments.ctypes.data,
            token_masks=0 if token_masks is None else token_masks.ctypes.data,
            cache=self.cache_pages.data_ptr(),
            non_finite_flags=self._non_finite_flags_address,
        )
        self._graph.set_batch(metadata)
        self._non_finite_flags.fill(0)
        self._non_finite_tokens.flag_sequences(batch.token_ids, sequence_indices, self._non_finite_flags)
        self._thread_pool.run()
        result = BatchResult(
            samples=self._samples[:num_logit_rows],
            non_finite_sequences=self._non_finite_flags[:num_sequences].nonzero()[0].tolist(),
        )
        return lambda: result

    def prefault_pages(self, num_used_pages: int) -> bool:
        """In a VM, page faults can take milliseconds for each megabyte, so they are moved out of the steps."""
        used_bytes = num_used_pages * self._page_bytes
        start = max(self._num_prefaulted_bytes, used_bytes)
        if start >= min(used_bytes + self._prefault_bytes, self._cache_array.size):
            return False
        self._num_prefaulted_bytes = start + PREFAULT_BYTES_PER_CALL
        self._cache_array.reshape(-1)[start : self._num_prefaulted_bytes] = 0
        return True

    def get_logits(self, num_rows: int) -> Tensor:
        return self._logits.values[:num_rows]
