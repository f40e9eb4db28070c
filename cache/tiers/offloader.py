"""Copies the blocks of released sequences from the pool to a tier, a bounded amount between two steps."""

import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from cache.block_pool import Block
from cache.tiers.base import BlockUse, Tier

MAX_JOBS = 4096  # beyond these, the tier can't keep up, and sequences are not offloaded
STALL_TIMEOUT_SECONDS = 5  # after this long without progress, the queue is dropped


@dataclass(kw_only=True)
class _Job:
    blocks: deque[Block]
    is_stored: Future[list[bool]] | None  # for each of `blocks`; None once the stored ones have been removed


class Offloader:
    """It holds no reference to a block, so it never delays an allocation."""

    def __init__(self, tier: Tier, page_bytes: int) -> None:
        self.tier = tier
        self._page_bytes = page_bytes
        self._jobs: deque[_Job] = deque()
        self._pending: dict[Block, BlockUse] = {}
        self._last_progress_time = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def submit(self, uses: dict[Block, BlockUse]) -> None:
        if not self._jobs:
            self._last_progress_time = time.monotonic()
        if uses and len(self._jobs) < MAX_JOBS:
            self._pending |= uses
            self._jobs.append(_Job(blocks=deque(uses), is_stored=self.tier.touch(list(uses.values()))))

    def save_block(self, block: Block) -> bool:
        """Copy `block` now, if it is still waiting for that. Returns False if the tier is busy."""
        use = self._pending.get(block)
        if use and use.key.block_hash == block.block_hash and not self.tier.store(use, block.pages):
            return False
        self._pending.pop(block, None)
        return True

    def advance(self, max_bytes: int) -> bool:
        """Copy about `max_bytes` at most. Returns whether there was any progress."""
        has_progressed = False
        while self._jobs and max_bytes > 0:
            job = self._jobs[0]
            if job.is_stored:
                if not job.is_stored.done():
                    break
                self._remove_stored(job, job.is_stored.result())
            elif not job.blocks:
                self._jobs.popleft()
            elif self.save_block(job.blocks[0]):
                max_bytes -= job.blocks.popleft().layout.num_pages * self._page_bytes
            else:
                break
            has_progressed = True
        if has_progressed:
            self._last_progress_time = time.monotonic()
        elif self._jobs and time.monotonic() - self._last_progress_time > STALL_TIMEOUT_SECONDS:
            self._jobs.clear()
            self._pending.clear()
        return has_progressed

    def _remove_stored(self, job: _Job, is_stored: list[bool]) -> None:
        missing: deque[Block] = deque()
        for block, is_block_stored in zip(job.blocks, is_stored, strict=True):
            if is_block_stored:
                self._pending.pop(block, None)
            else:
                missing.append(block)
        job.blocks = missing
        job.is_stored = None
