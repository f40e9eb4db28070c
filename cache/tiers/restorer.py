"""Loads a waiting sequence's prefix from the tiers into the pool's prefix cache, where its admission then finds it."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from cache.block_pool import BlockPool
from cache.block_table import SequenceCacheState
from cache.eviction import EvictionPolicy
from cache.layout import BlockLayout, CacheLayout, list_required_blocks
from cache.lookup import count_hit_blocks
from cache.tiers.base import BlockKey, BlockRead, Tier, make_done_future

logger = logging.getLogger(__name__)

LOOKUP_WAIT_SECONDS = 0.002  # a lookup that is this quick doesn't cost its sequence a step
STALL_TIMEOUT_SECONDS = 2  # after this long without progress, the sequences compute their prefixes instead
STALL_BACKOFF_SECONDS = 30  # and the tiers are then not asked for this long
#: A shorter load is never skipped, since it leaves the processor to other sequences.
MIN_SKIPPED_LOAD_SECONDS = 0.1
#: A skipped load measures nothing, so each one makes the tier seem this much faster, until one is tried again.
SKIP_DISCOUNT = 0.9


class _Plan(NamedTuple):
    num_blocks: int  # the length of the hit
    sources: list[tuple[BlockKey, Tier | None]]  # each block that it requires. None stands for the pool


@dataclass(eq=False, kw_only=True)
class _Restore:
    state: SequenceCacheState
    num_pool_blocks: int  # the hit without the tiers
    num_reserved_pages: int
    lookup: Future[_Plan] | None  # None once its plan has been accepted
    num_blocks: int = 0
    unread: deque[tuple[BlockKey, Tier]] = field(default_factory=deque)
    reads: deque[tuple[BlockKey, Tier, BlockRead]] = field(default_factory=deque)
    num_remaining_pages: Counter[Tier] = field(default_factory=Counter)
    num_loaded_pages: Counter[Tier] = field(default_factory=Counter)


class Restorer:
    def __init__(self, tiers: Sequence[Tier], pool: BlockPool, layout: CacheLayout, policy: EvictionPolicy) -> None:
        self.seconds_per_token: float | None = None  # of recomputing; unknown until a prompt has been computed
        self._tiers = tiers
        self._pool = pool
        self._layout = layout
        self._policy = policy
        self._pending: dict[SequenceCacheState, _Restore] = {}
        self._finished: dict[SequenceCacheState, _Restore] = {}
        self._lookup_thread = ThreadPoolExecutor(1, "cache-lookup") if any(tier.is_slow for tier in tiers) else None
        self._last_lookup: Future[_Plan] = make_done_future(_Plan(num_blocks=0, sources=[]))
        self._last_progress_time = 0.0
        self._backoff_end_time = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._pending)

    @property
    def num_reserved_pages(self) -> int:
        return sum(restore.num_reserved_pages for restore in self._pending.values())

    def is_pending(self, state: SequenceCacheState) -> bool:
        return state in self._pending

    def start(self, state: SequenceCacheState, num_pool_blocks: int, num_pages: int) -> bool:
        """Look for a hit beyond `num_pool_blocks`, unless that was done already. Returns whether `state` must wait.

        While it does, `num_pages` are reserved for it.
        """
        hashes = state.list_lookup_hashes()
        if num_pool_blocks == len(hashes) or state in self._finished or time.monotonic() < self._backoff_end_time:
            return False
        if self._lookup_thread:
            lookup = self._lookup_thread.submit(self._plan_restore, hashes, state.scope.tenant, num_pool_blocks)
            if self._last_lookup.done():
                wait([lookup], LOOKUP_WAIT_SECONDS)
            self._last_lookup = lookup
        else:
            lookup = make_done_future(self._plan_restore(hashes, state.scope.tenant, num_pool_blocks))
        if not self._pending:
            self._last_progress_time = time.monotonic()
        restore = _Restore(state=state, num_pool_blocks=num_pool_blocks, num_reserved_pages=num_pages, lookup=lookup)
        self._pending[state] = restore
        self._accept_plan(restore)
        return state in self._pending

    def end(self, state: SequenceCacheState, num_hit_blocks: int = 0) -> None:
        """Forget a sequence. `num_hit_blocks` is its hit, if it has been admitted."""
        if state in self._pending:
            self._finish(self._pending[state])
        if restore := self._finished.pop(state, None):
            self._policy.release_hold(restore)
            num_tokens = max(0, num_hit_blocks - restore.num_pool_blocks) * self._layout.block_size
            for tier, num_pages in restore.num_loaded_pages.items():
                tier.num_hit_tokens += num_tokens * num_pages // restore.num_loaded_pages.total()

    def advance(self, max_bytes: int) -> bool:
        """Copy about `max_bytes` at most into the pool, and start more reads. Returns whether there was progress."""
        has_progressed = False
        for restore in list(self._pending.values()):
            has_progressed |= self._accept_plan(restore)
        loading = [restore for restore in self._pending.values() if restore.lookup is None]
        may_read = True
        for restore in sorted(loading, key=lambda restore: restore.num_remaining_pages.total()):
            num_remaining = restore.num_remaining_pages.total()
            num_unread = len(restore.unread)
            self._load_blocks(restore, max_bytes, may_read)
            num_pages = num_remaining - restore.num_remaining_pages.total()
            max_bytes -= num_pages * self._layout.page_bytes
            has_progressed |= bool(num_pages) or len(restore.unread) < num_unread or restore.state not in self._pending
            # One sequence reads at a time, so that a prefix that several of them share is read once.
            may_read &= restore.state not in self._pending

        if has_progressed:
            self._last_progress_time = time.monotonic()
        elif self._pending and time.monotonic() - self._last_progress_time > STALL_TIMEOUT_SECONDS:
            logger.warning(
                "A cache tier has not responded for %d seconds, so prefixes are recomputed", STALL_TIMEOUT_SECONDS
            )
            self._backoff_end_time = time.monotonic() + STALL_BACKOFF_SECONDS
            for restore in list(self._pending.values()):
                self._finish(restore)
        return has_progressed

    def list_awaited(self) -> list[Future]:
        """Return the transfers after whose end `advance` can make progress."""
        lookups: list[Future] = [restore.lookup for restore in self._pending.values() if restore.lookup]
        return lookups + [restore.reads[0][2].done for restore in self._pending.values() if restore.reads]

    def _plan_restore(self, hashes: list[bytes], tenant: bytes, num_pool_blocks: int) -> _Plan:
        """This may run in another thread, so the pool may have changed by the time that the plan is used."""
        sources: dict[tuple[BlockLayout, bytes], Tier | None] = {}

        def get_membership_test(layout: BlockLayout) -> Callable[[bytes], bool]:
            def is_available(block_hash: bytes) -> bool:
                if block_hash in self._pool.cached_blocks[layout]:
                    return True
                key = BlockKey(layout=layout, block_hash=block_hash, tenant=tenant)
                sources[layout, block_hash] = next((tier for tier in self._tiers if tier.contains(key)), None)
                return sources[layout, block_hash] is not None

            return is_available

        num_blocks = count_hit_blocks(self._layout, hashes, get_membership_test)
        if num_blocks <= num_pool_blocks:
            return _Plan(num_blocks=num_pool_blocks, sources=[])
        required = list_required_blocks(self._layout.blocks, [num_blocks])
        keys = [BlockKey(layout=layout, block_hash=hashes[index], tenant=tenant) for index, layout in required]
        return _Plan(num_blocks=num_blocks, sources=[(key, sources.get((key.layout, key.block_hash))) for key in keys])

    def _accept_plan(self, restore: _Restore) -> bool:
        if not (restore.lookup and restore.lookup.done()):
            return False
        plan = restore.lookup.result()
        restore.lookup = None
        restore.num_blocks = plan.num_blocks
        for key, tier in plan.sources:
            if not self._hold_if_cached(restore, key) and tier:
                restore.unread.append((key, tier))
                restore.num_remaining_pages[tier] += key.layout.num_pages
        if not restore.unread or self._should_recompute(restore):
            self._finish(restore)
        return True

    def _should_recompute(self, restore: _Restore) -> bool:
        if self.seconds_per_token is None:
            return False
        remaining = restore.num_remaining_pages
        load_seconds = sum(tier.seconds_per_byte * remaining[tier] * self._layout.page_bytes for tier in remaining)
        num_tokens = (restore.num_blocks - restore.num_pool_blocks) * self._layout.block_size
        if load_seconds <= max(MIN_SKIPPED_LOAD_SECONDS, num_tokens * self.seconds_per_token):
            return False
        for tier in remaining:
            tier.seconds_per_byte *= SKIP_DISCOUNT
        return True

    def _load_blocks(self, restore: _Restore, max_bytes: int, may_read: bool) -> None:
        max_pages = max_bytes / self._layout.page_bytes
        while max_pages > 0:
            if may_read:
                self._start_reads(restore)
            if not (restore.reads and restore.reads[0][2].done.done()):
                break
            key, tier, read = restore.reads.popleft()
            is_loaded = self._hold_if_cached(restore, key) or self._copy_block(restore, key, tier, read)
            read.close()
            restore.num_remaining_pages[tier] -= key.layout.num_pages
            max_pages -= key.layout.num_pages
            if not is_loaded:
                self._finish(restore)
                return
        if not (restore.reads or restore.unread) or self._should_recompute(restore):
            self._finish(restore)

    def _start_reads(self, restore: _Restore) -> None:
        while restore.unread:
            key, tier = restore.unread[0]
            if self._hold_if_cached(restore, key):
                restore.num_remaining_pages[tier] -= key.layout.num_pages
            elif read := tier.start_read(key):
                restore.reads.append((key, tier, read))
            else:
                return
            restore.unread.popleft()

    def _copy_block(self, restore: _Restore, key: BlockKey, tier: Tier, read: BlockRead) -> bool:
        """Returns False if the pool is full, or if the read has failed."""
        if self._pool.num_available_pages < key.layout.num_pages:
            return False
        block = self._pool.allocate(key.layout)
        is_loaded = read.copy_to(block.pages)
        if is_loaded:
            self._pool.cache_block(block, key.block_hash, key.tenant)
            self._policy.hold(restore, [block])
            restore.num_loaded_pages[tier] += len(block.pages)
        else:  # the later blocks may be damaged too. They are about to be recomputed, so they can all be replaced
            tier.discard([key, *(each[0] for each in restore.reads), *(each[0] for each in restore.unread)])
        self._pool.release(block)
        return is_loaded

    def _hold_if_cached(self, restore: _Restore, key: BlockKey) -> bool:
        block = self._pool.cached_blocks[key.layout].get(key.block_hash)
        if block:
            self._policy.hold(restore, [block])
        return block is not None

    def _finish(self, restore: _Restore) -> None:
        if restore.lookup:
            restore.lookup.cancel()
        while restore.reads:
            restore.reads.pop()[2].close()
        self._finished[restore.state] = self._pending.pop(restore.state)
