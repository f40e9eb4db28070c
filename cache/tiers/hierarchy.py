"""The tiers of one pool, with the transfers in both directions."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from cache.block_pool import Block, BlockPool
from cache.block_table import SequenceCacheState
from cache.eviction import EvictionPolicy
from cache.layout import BlockLayout, CacheLayout, list_required_blocks
from cache.tiers.base import BlockKey, BlockUse, Tier
from cache.tiers.offloader import Offloader
from cache.tiers.restorer import Restorer

#: What is copied between two steps, in each direction, which bounds the pause of the running sequences.
MAX_TRANSFER_BYTES = 64 << 20
POLL_SECONDS = 0.002


class TierHierarchy:
    def __init__(self, tiers: Sequence[Tier], pool: BlockPool, layout: CacheLayout, policy: EvictionPolicy) -> None:
        """`tiers` has the fastest first, and may be empty. Every block is written to all of them."""
        self.tiers = tiers
        self.restorer = Restorer(tiers, pool, layout, policy)
        self._pool = pool
        self._offloaders = [Offloader(tier, layout.page_bytes) for tier in tiers]
        if tiers:
            pool.on_evict = self.save_block

    @property
    def has_work(self) -> bool:
        return self.restorer.has_work or any(offloader.has_work for offloader in self._offloaders)

    def offload(self, state: SequenceCacheState, resume_points: Iterable[int], layouts: Sequence[BlockLayout]) -> None:
        """Queue the blocks of `layouts` that a hit requires at each of `resume_points`, in blocks."""
        timestamp = time.time_ns() + int(state.scope.retention_seconds * 1e9)
        uses = {}
        for index, layout in list_required_blocks(layouts, resume_points):
            key = BlockKey(layout=layout, block_hash=state.hash_chain.hashes[index], tenant=state.scope.tenant)
            if block := self._pool.cached_blocks[layout].get(key.block_hash):
                uses[block] = BlockUse(key=key, timestamp=timestamp - index)  # so that the prefix's end goes first
        for offloader in self._offloaders:
            offloader.submit(uses)

    def save_block(self, block: Block) -> None:
        """Call this before the pages of a cached block are overwritten."""
        for offloader in self._offloaders:
            offloader.save_block(block)

    def advance(self, max_bytes: int = MAX_TRANSFER_BYTES) -> bool:
        """Continue the transfers, between two steps. Returns whether there was any progress."""
        has_progressed = self.restorer.advance(max_bytes)
        for offloader in self._offloaders:
            has_progressed |= offloader.advance(max_bytes)
        return has_progressed

    def wait_briefly(self) -> None:
        """Call this when there is neither a step to run nor progress, so that the caller's loop doesn't spin."""
        if awaited := self.restorer.list_awaited():
            wait(awaited, POLL_SECONDS, FIRST_COMPLETED)
        else:
            time.sleep(POLL_SECONDS)

    def clear(self, tenant: bytes) -> list[Future[bool]]:
        return [tier.clear(tenant) for tier in self.tiers]

    def flush(self, timeout_seconds: float) -> None:
        """Wait until every queued block has been written, or until the timeout."""
        deadline = time.monotonic() + timeout_seconds
        while any(offloader.has_work for offloader in self._offloaders) and time.monotonic() < deadline:
            if not self.advance():
                self.wait_briefly()
        wait([tier.flush() for tier in self.tiers], max(0, deadline - time.monotonic()))
