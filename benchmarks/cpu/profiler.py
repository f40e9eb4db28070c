"""Attributes the engine's time to kernel categories and compares each with its roofline, without HTTP or drafts."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from numba.core import types

from benchmarks.cpu.baselines import SAMPLING_FIELDS
from benchmarks.cpu.roofline import Roofline
from benchmarks.cpu.workloads import Workload, sample_text_tokens
from llama.backends.batch import FIRST_POSITION, NUM_TOKENS
from llama.backends.cpu.allocator import get_data_address
from llama.backends.cpu.codegen.pointers import I32, Pointer, define_intrinsic, emit_call, intrinsic
from llama.backends.cpu.graph import KernelGraph
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS
from llama.backends.cpu.thread_pool import ThreadPool
from llama.loader import load_model
from llama.options import ModelOptions
from server.llm import LLM, SamplingParams

#: Indices into the timer array: the nanoseconds of each category, the last timestamp, and a `struct timespec`.
GEMM, STATE, OTHER, LAST_TIMESTAMP, CLOCK_SECONDS, CLOCK_NANOSECONDS, NUM_TIMER_WORDS = range(7)

#: By `__name__`. Recording a kernel that is missing here raises an error.
KERNEL_CATEGORIES = {
    **dict.fromkeys(["gemm", "gemm_amx", "run_kernel_group"], GEMM),
    **dict.fromkeys(["route_tokens", "group_assignments", "combine_experts"], GEMM),
    **dict.fromkeys(["store_kv", "store_latent", "attend", "merge_partials"], STATE),
    **dict.fromkeys(["convolve", "scan", "apply_delta_rule"], STATE),
    **dict.fromkeys(["embed", "compute_rope_angles", "plan_attention", "check_rows", "gather_logit_rows"], OTHER),
    **dict.fromkeys(["rms_norm", "apply_activation", "multiply", "scale_rows", "add", "cap_logits", "sample"], OTHER),
}
ROW_LABELS = [
    "GEMM: share of the time",
    "GEMM: fraction of its roofline",
    "state: share of the time",
    "state: fraction of its roofline",
    "other kernels and Python: share of the time",
]


class _TimestampArgs(NamedTuple):
    timers: Pointer
    category: int  # of the kernels since the previous timestamp


@intrinsic
def _read_clock(typing_context: Any, timespec: Any) -> Any:
    def emit_clock_call(builder: Any, address: Any) -> Any:
        return emit_call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), address)

    return define_intrinsic(types.void, (timespec,), emit_clock_call)


def _record_timestamp(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    timers = args.timers
    if task != COUNT_TASKS:
        _read_clock(timers + CLOCK_SECONDS)
        now = timers[CLOCK_SECONDS] * 10**9 + timers[CLOCK_NANOSECONDS]
        timers[args.category] += now - timers[LAST_TIMESTAMP]
        timers[LAST_TIMESTAMP] = now
    return 1


class _TimedKernelGraph(KernelGraph):
    """Inserts a timestamp wherever the category of kernel changes."""

    timers = np.zeros(NUM_TIMER_WORDS, np.int64)
    _category = OTHER

    def add_kernel(self, kernel: Callable[..., int], *args: Any, **kwargs: Any) -> None:
        if kernel.__name__ not in KERNEL_CATEGORIES:
            raise LookupError(f"the kernel {kernel.__name__} is missing from KERNEL_CATEGORIES")
        self._set_category(KERNEL_CATEGORIES[kernel.__name__])
        super().add_kernel(kernel, *args, **kwargs)

    def create_thread_pool(self, *args: Any, **kwargs: Any) -> ThreadPool:
        self._set_category(OTHER)
        return super().create_thread_pool(*args, **kwargs)

    def _set_category(self, category: int) -> None:
        if category != self._category:
            args = _TimestampArgs(timers=get_data_address(self.timers), category=self._category)
            super().add_kernel(_record_timestamp, args)
            self._category = category


class Profiler:
    def __init__(self, options: ModelOptions) -> None:
        self._checkpoint = Path(options.model)
        with patch("llama.backends.cpu.backend.KernelGraph", _TimedKernelGraph):
            model = load_model(self._checkpoint, options)
        self._executor = model.executor
        self._llm = LLM.from_model(model, drafts=False)
        self._roofline = Roofline(options, model.ops.weights_bytes)

    def measure(self, workload: Workload, num_rounds: int) -> list[float]:
        """Return the median of each of `ROW_LABELS`."""
        prefix = sample_text_tokens(self._checkpoint, workload.prefix_length)
        self._roofline.prepare(prefix, workload.num_clients, workload.prompt_length + workload.output_length)
        self._measure_round(workload, prefix)  # caches the prefix
        return list(np.median([self._measure_round(workload, prefix) for _ in range(num_rounds)], axis=0))

    def _measure_round(self, workload: Workload, prefix: list[int]) -> list[float]:
        while self._llm.engine.prefault_pages():
            pass
        prompts = [
            prefix + sample_text_tokens(self._checkpoint, workload.prompt_length) for _ in range(workload.num_clients)
        ]
        timers = _TimedKernelGraph.timers

        # The host's speed drifts, so the roofline is the mean of one measurement before the run and one after it.
        cost_before = self._roofline.measure_cost_model()
        timers[:LAST_TIMESTAMP] = 0
        total_seconds, batches = self._run_generation(prompts, workload.output_length)
        cost_after = self._roofline.measure_cost_model()

        roofline_seconds = sum((cost_before(batch) + cost_after(batch)).max(axis=1) / 2 for batch in batches)
        kernel_seconds = timers[:OTHER] / 1e9
        category_rows = np.column_stack([kernel_seconds / total_seconds, roofline_seconds / kernel_seconds])
        return [*category_rows.flat, 1 - kernel_seconds.sum() / total_seconds]

    def _run_generation(self, prompts: list[list[int]], output_length: int) -> tuple[float, list[list[range]]]:
        """Return the seconds until the last step ended, and for each step the positions of each of its sequences."""
        params = SamplingParams(max_tokens=output_length, temperature=SAMPLING_FIELDS["temperature"], ignore_eos=True)
        execute = self._executor.execute
        sequence_tables = []
        step_end_times = []

        def record_batch(batch: Any) -> Any:
            sequence_tables.append(batch.sequences)
            return execute(batch)

        with patch.object(self._executor, "execute", record_batch):
            start_time = time.perf_counter()
            self._llm.generate(prompts, params, on_step=lambda: step_end_times.append(time.perf_counter()))
        batches = [
            [range(start, start + length) for start, length in table[:, [FIRST_POSITION, NUM_TOKENS]]]
            for table in sequence_tables
        ]
        return step_end_times[-1] - start_time, batches
