"""The real engine, with a back end that computes nothing and advances a virtual clock."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import cast

import numpy as np

from cache.tiers.base import Tier
from cache.tiers.host import HostTier
from llama.backends.batch import SAMPLE_DTYPE, BatchResult
from llama.cache_config import CacheConfig
from llama.loader import LoadedModel
from llama.memory_budget import MAX_PAGES
from server.engine.core import Engine
from server.engine.sequence import ScheduledSequence, Sequence
from server.tools.simulate.latency import LatencyModel, WorkCounter
from server.tools.simulate.tiers import SimulatedDiskTier, SimulatedPageIO, TierOptions

OUTPUT_TOKEN_ID = 0


class SimulatedEngine(Engine):
    """Steps don't overlap and have no draft tokens, since a trace has no text from which to accept any."""

    def __init__(
        self,
        cache_config: CacheConfig,
        budget_bytes: int | None,
        latency_model: LatencyModel,
        enable_prefix_caching: bool = True,
        tier_options: TierOptions | None = None,
    ) -> None:
        """A `budget_bytes` of None is unlimited."""
        self.now = 0.0
        self.busy_seconds = 0.0
        self.peak_active_pages = 0
        self.peak_num_running = 0
        self.latency_model = latency_model
        self._work_counter = WorkCounter(cache_config)
        self._disk_tier: SimulatedDiskTier | None = None
        self._is_steady = False  # the last step only decoded, and the next one would be scheduled in the same way
        limits = replace(latency_model.limits, overlaps_steps=False)
        self._samples = np.zeros(limits.max_num_logit_rows, SAMPLE_DTYPE)
        self._samples["token"] = OUTPUT_TOKEN_ID
        page_bytes = cache_config.layout.page_bytes
        num_pages = MAX_PAGES if budget_bytes is None else min(MAX_PAGES, budget_bytes // page_bytes)
        model = SimpleNamespace(
            ops=SimpleNamespace(device=SimpleNamespace(type="simulated"), weights_bytes=0),
            executor=SimpleNamespace(limits=limits, workspace_bytes=0, get_device_memory=dict),
            cache_config=cache_config,
            budget_bytes=num_pages * page_bytes,
            tiers=self._create_tiers(tier_options, page_bytes) if tier_options else (),
        )
        super().__init__(
            cast(LoadedModel, model),
            enable_prefix_caching=enable_prefix_caching,
            enable_drafts=False,
            clock=lambda: self.now,
        )
        self.cache_manager.tiers.wait_briefly = self._wait_for_read  # type: ignore[method-assign]

    def step(self) -> None:
        state_before = self._get_scheduling_state()
        self._is_steady = False
        if self._disk_tier:
            self._disk_tier.complete_reads()
        super().step()
        self._is_steady &= state_before == self._get_scheduling_state()

    def skip_decode_steps(self, end_time: float) -> None:
        """Advance over the steps before `end_time` that would repeat the last one. Call it directly after `step`.

        In those steps every running sequence decodes one token, and none finishes, fills a block or frees one. So
        neither the scheduler nor the block pool would do anything new, and the result is that of single steps.
        """
        if not self._is_steady or self.cache_manager.tiers.has_work:
            return
        running = self.scheduler.running
        num_steps = self.cache_manager.layout.block_size
        for sequence in running:
            num_steps = self._count_uneventful_steps(sequence, num_steps)
            if not num_steps:
                return
        lengths = [len(sequence.token_ids) for sequence in running]

        def predict_seconds(step_index: int) -> float:
            work = self._work_counter.count_decode_step([length + step_index for length in lengths])
            return self.latency_model.predict_step_seconds(work)

        # A step's duration is linear in the lengths, so the last is the longest and the two ends give the mean.
        num_steps = int(min(num_steps, (end_time - self.now) / predict_seconds(num_steps - 1)))
        if num_steps <= 0:
            return
        self._advance_clock(num_steps * (predict_seconds(0) + predict_seconds(num_steps - 1)) / 2)
        for sequence in running:
            self._commit_tokens(sequence, num_steps)
            sequence.num_verified_tokens += num_steps
            sequence.token_ids += [OUTPUT_TOKEN_ID] * num_steps

    def _execute(self, step: list[ScheduledSequence]) -> Callable[[], BatchResult]:
        self.cache_manager.pop_page_copies()
        work = self._work_counter.count_step(step)
        self._advance_clock(self.latency_model.predict_step_seconds(work))
        num_running = len(self.scheduler.running)
        self._is_steady = work.num_tokens == work.num_logit_rows == num_running
        self.peak_active_pages = max(self.peak_active_pages, self.cache_manager.pool.num_active_pages)
        self.peak_num_running = max(self.peak_num_running, num_running)
        result = BatchResult(samples=self._samples[: work.num_logit_rows], non_finite_sequences=[])
        return lambda: result

    def _create_tiers(self, options: TierOptions, page_bytes: int) -> list[Tier]:
        page_io = SimulatedPageIO(page_bytes, options.host_bytes_per_second, self._advance_clock)
        tiers: list[Tier] = []
        if options.host_budget_bytes:
            tiers.append(HostTier(page_io, options.host_budget_bytes))
        if options.disk_budget_bytes:
            self._disk_tier = SimulatedDiskTier(
                page_io, options.disk_budget_bytes, options.disk_bytes_per_second, clock=lambda: self.now
            )
            tiers.append(self._disk_tier)
        return tiers

    def _wait_for_read(self) -> None:
        if self._disk_tier and self._disk_tier.next_read_time:
            self.now = max(self.now, self._disk_tier.next_read_time)

    def _advance_clock(self, seconds: float) -> None:
        self.now += seconds
        self.busy_seconds += seconds

    def _get_scheduling_state(self) -> tuple[int, ...]:
        """These change when a sequence is admitted, is preempted or finishes, or the available pages change."""
        scheduler = self.scheduler
        num_active_pages = self.cache_manager.pool.num_active_pages
        return len(scheduler.running), len(scheduler.waiting), scheduler.num_preemptions, num_active_pages

    def _count_uneventful_steps(self, sequence: Sequence, limit: int) -> int:
        """Return for how many decode steps, up to `limit`, `sequence` keeps its blocks and doesn't finish."""
        state = sequence.cache_state
        position = state.num_computed_tokens
        block_size = self.cache_manager.layout.block_size
        if not position % block_size:
            return 0
        limit = min(limit, -position % block_size - 1, sequence.max_computed_tokens - position - 1)

        def changes_blocks(offset: int) -> bool:
            start = position + offset
            return any(each.strategy.get_required_blocks(start, start + 1) != each.block_range for each in state.tables)

        if limit and changes_blocks(limit - 1):
            return bisect_left(range(limit), True, key=changes_blocks)
        return limit
