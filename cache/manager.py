"""Allocates the blocks that each sequence's strategies require, frees expired ones, and finds prefix hits."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from cache.block_pool import Block, BlockPool
from cache.block_table import NO_BLOCKS, BlockTable, SequenceCacheState
from cache.eviction import EvictionPolicy
from cache.layout import CacheLayout
from cache.lookup import count_hit_blocks
from cache.snapshots import SnapshotPolicy
from cache.strategies.base import BlockRange
from cache.tiers.base import Tier
from cache.tiers.hierarchy import TierHierarchy


class CacheManager:
    """After `admit`, a sequence alternates between `allocate_slots` before a step and `commit_tokens` after it."""

    def __init__(
        self,
        layout: CacheLayout,
        budget_bytes: int,
        enable_prefix_caching: bool = True,
        *,
        tiers: Sequence[Tier] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.layout = layout
        self.pool = BlockPool(layout, budget_bytes // layout.page_bytes, lambda: self.eviction_policy.drop_lowest())
        self.sequences: dict[SequenceCacheState, None] = {}  # the admitted sequences, as an ordered set
        self._enable_prefix_caching = enable_prefix_caching
        self.eviction_policy = EvictionPolicy(self.pool, layout, clock)
        self._snapshots = SnapshotPolicy(self.pool, layout, self.eviction_policy)
        self.tiers = TierHierarchy(tiers if enable_prefix_caching else (), self.pool, layout, self.eviction_policy)
        self._page_copies: list[tuple[int, int]] = []

    @property
    def num_unreserved_pages(self) -> int:
        """The available pages, without those for sequences whose prefixes are being loaded from a tier."""
        return self.pool.num_available_pages - self.tiers.restorer.num_reserved_pages

    def find_longest_cache_hit(self, state: SequenceCacheState) -> int:
        """Return the length of the longest prefix for which the pool has every strategy's required blocks."""
        if not self._enable_prefix_caching:
            return 0
        cached = self.pool.cached_blocks
        num_blocks = count_hit_blocks(
            self.layout, state.list_lookup_hashes(), lambda layout: cached[layout].__contains__
        )
        return num_blocks * self.layout.block_size

    def count_shared_tokens(self, state: SequenceCacheState, other: SequenceCacheState) -> int:
        """Return the hit that `state` could get from the blocks that `other` has hashed."""
        if not self._enable_prefix_caching:
            return 0
        block_size = self.layout.block_size
        state.hash_blocks(len(state.token_ids))
        num_blocks = state.hash_chain.count_common_blocks(other.hash_chain)
        return min(num_blocks, (len(state.token_ids) - 1) // block_size) * block_size

    def schedule_branch_snapshots(self, state: SequenceCacheState, branches: Iterable[SequenceCacheState]) -> None:
        """Make a sequence take a snapshot at each length where one of `branches` diverges from it."""
        if self.layout.bounded_blocks:
            for branch in branches:
                state.resume_points.setdefault(
                    self.count_shared_tokens(branch, state) // self.layout.block_size, "branch"
                )

    def start_restore(
        self, state: SequenceCacheState, hit_length: int, length: int, num_reserved_pages: int = 0
    ) -> bool:
        """Look in the tiers for a longer hit, if `admit` would accept these arguments.

        Returns True if the sequence must wait while `tiers.restorer.is_pending`, and then look up its hit again.
        """
        if not self.tiers.tiers:
            return False
        num_pages = self._count_admission_pages(self._find_hit_blocks(state, hit_length), length)
        if num_pages + num_reserved_pages > self.num_unreserved_pages:
            return False
        return self.tiers.restorer.start(state, hit_length // self.layout.block_size, num_pages)

    def admit(self, state: SequenceCacheState, hit_length: int, length: int, num_reserved_pages: int = 0) -> bool:
        """Acquire the blocks of a prefix hit, if the sequence can then reach `length` beside the reserved pages."""
        hit_blocks = self._find_hit_blocks(state, hit_length)
        if self._count_admission_pages(hit_blocks, length) + num_reserved_pages > self.num_unreserved_pages:
            self.tiers.restorer.end(state)
            return False
        for table, blocks in hit_blocks.items():
            table.block_range = table.strategy.get_required_blocks(hit_length - 1, hit_length)
            for block in blocks:
                self.pool.acquire(block)
                table.append(block)
        state.num_computed_tokens = hit_length
        self.sequences[state] = None
        state.is_cacheable &= self._enable_prefix_caching
        if state.is_cacheable:
            state.hash_blocks(len(state.token_ids))
            self._snapshots.on_admission(state)
        self.tiers.restorer.end(state, hit_length // self.layout.block_size)
        return True

    def count_required_pages(self, state: SequenceCacheState, length: int) -> int:
        """Return the further pages that an admitted sequence needs to reach `length`, with any copy-on-write."""
        num_copied = sum(table.layout.num_pages for table in state.tables if table.shares_recurrent_state)
        return max(0, self.layout.count_peak_pages(length) + num_copied - state.num_pages)

    def allocate_slots(self, state: SequenceCacheState, num_tokens: int) -> int:
        """Allocate blocks for up to `num_tokens` more tokens, and return for how many it did."""
        start = state.num_computed_tokens
        if num_tokens > 1:
            num_tokens = self._snapshots.limit_step(state, num_tokens)
        if num_tokens == 1 and start % self.layout.block_size:
            return 1  # the last block has a free slot, and no snapshot is taken inside a block
        for table in state.tables:
            if not table.strategy.updates_in_place:
                self._free_expired_blocks(table, table.strategy.get_required_blocks(start, start + 1))
        num_available = self.pool.num_available_pages
        if self._count_new_pages(state, num_tokens) > num_available:
            num_tokens = bisect_right(
                range(1, num_tokens), num_available, key=lambda n: self._count_new_pages(state, n)
            )
        if not num_tokens:
            return 0
        # A copy that only preserves a snapshot comes last, since it is skipped if no pages are left for it.
        for table in sorted(state.tables, key=lambda t: (t.needs_copy_on_write, not t.shares_recurrent_state)):
            required = table.strategy.get_required_blocks(start, start + num_tokens)
            if table.needs_copy_on_write:
                self._copy_on_write(table)
            while len(table.blocks) < required.num_blocks:
                table.append(self.pool.allocate(table.layout))
            table.block_range = required
        return num_tokens

    def count_lookahead_slots(self, state: SequenceCacheState) -> int:
        """After one slot is allocated, return how many draft tokens the step can add without another block.

        They need not be committed. A recurrent state can't be rolled back, so it allows none.
        """
        if self.layout.has_recurrent_state:
            return 0
        return -(state.num_computed_tokens + 1) % self.layout.block_size

    def commit_tokens(self, state: SequenceCacheState, num_tokens: int) -> None:
        """Record that a step computed `num_tokens` more tokens. Caches full blocks, and frees expired ones."""
        block_size = self.layout.block_size
        length = state.num_computed_tokens + num_tokens
        full_blocks = range(state.num_computed_tokens // block_size, length // block_size)
        state.num_computed_tokens = length
        if full_blocks and state.is_cacheable:
            state.hash_blocks(length)
            for table in state.tables:
                if not table.strategy.updates_in_place:
                    self._cache_blocks(state, table, full_blocks)
            self._snapshots.on_full_blocks(state, full_blocks)
        for table in state.tables:
            if table.layout.is_bounded:
                self._free_expired_blocks(table, table.strategy.get_required_blocks(length - 1, length))

    def offload_resume_points(self, state: SequenceCacheState, verified_positions: range) -> None:
        """Queue the snapshots and windows that end in `verified_positions` for the tiers.

        A sequence doesn't reference them, so they could be evicted before its `release`.
        """
        if state.is_cacheable and self.tiers.tiers:
            block_size = self.layout.block_size
            points = [point for point in state.resume_points if point * block_size - 1 in verified_positions]
            self.tiers.offload(state, points, self.layout.bounded_blocks)

    def release(self, state: SequenceCacheState, num_verified_tokens: int | None = None) -> None:
        """Release a finished or preempted sequence. Its cached blocks stay until they are evicted, and go to the tiers.

        If a step that is still running may turn out to be non-finite, the tiers get only `num_verified_tokens`.
        """
        self._snapshots.on_release(state)
        if state.is_cacheable and self.tiers.tiers:
            limit = state.num_resumable_blocks
            if num_verified_tokens is not None:
                limit = min(limit, num_verified_tokens // self.layout.block_size)
            points = [point for point in state.resume_points if 0 < point < limit]
            self.tiers.offload(state, [*points, limit], self.layout.blocks)
        del self.sequences[state]
        for table in state.tables:
            for block in reversed(table.remove(0, len(table.blocks))):
                self.pool.release(block)
            table.block_range = NO_BLOCKS
        state.num_computed_tokens = 0

    def evict_prefix(self, state: SequenceCacheState, start: int) -> None:
        """Remove the blocks and snapshots of a sequence's tokens from position `start` on from the prefix cache."""
        first_block = start // self.layout.block_size
        state.is_cacheable = False
        self.eviction_policy.forget_prefix(state, first_block)
        for cached_blocks in self.pool.cached_blocks.values():
            for block_hash in state.hash_chain.hashes[first_block:]:
                if block_hash in cached_blocks:
                    self.pool.evict_block(cached_blocks[block_hash])

    def clear_tenant(self, tenant: bytes) -> list[Future[bool]]:
        """Remove a tenant's state from the prefix cache and its history. Its running sequences add nothing more.

        Returns, for each tier, whether it has deleted that state too.
        """
        for state in self.sequences:
            if state.scope.tenant == tenant:
                state.is_cacheable = False
        self.eviction_policy.forget_tenant(tenant)
        for cached_blocks in self.pool.cached_blocks.values():
            for block in [block for block in cached_blocks.values() if block.tenant == tenant]:
                self.pool.evict_block(block)
        return self.tiers.clear(tenant)

    def pop_page_copies(self) -> list[tuple[int, int]]:
        """Return the (source, destination) pages that must be copied, in this order, before the next step."""
        page_copies = self._page_copies
        self._page_copies = []
        return page_copies

    def _find_hit_blocks(self, state: SequenceCacheState, hit_length: int) -> dict[BlockTable, list[Block]]:
        return {table: self._get_cached_blocks(table, state, hit_length) for table in state.tables}

    def _count_admission_pages(self, hit_blocks: dict[BlockTable, list[Block]], length: int) -> int:
        """Blocks that are already active cost nothing, unless this sequence will expire or overwrite them."""
        num_pages = self.layout.count_peak_pages(length)
        for table, blocks in hit_blocks.items():
            if not table.strategy.updates_in_place:
                final_range = table.strategy.get_required_blocks(length - 1, length)
                retained = blocks[: final_range.num_pinned] if final_range.num_expired else blocks
                num_pages -= sum(len(block.pages) for block in retained if block.ref_count)
        return num_pages

    def _cache_blocks(self, state: SequenceCacheState, table: BlockTable, indices: range) -> None:
        """A block that is already cached replaces the sequence's own, so that it can't be evicted and leave a gap."""
        for index in indices:
            block = table.get_block(index)
            cached = self.pool.cache_block(block, state.hash_chain.hashes[index], state.scope.tenant)
            if cached is not block:
                self.pool.acquire(cached)
                table.set_block(index, cached)
                self.pool.release(block)

    def _get_cached_blocks(self, table: BlockTable, state: SequenceCacheState, length: int) -> list[Block]:
        required = table.strategy.get_required_blocks(length - 1, length)
        hashes = state.hash_chain.hashes
        cached_blocks = self.pool.cached_blocks[table.layout]
        return [cached_blocks[key] for key in hashes[: required.num_pinned] + hashes[required.start : required.stop]]

    def _count_new_pages(self, state: SequenceCacheState, num_tokens: int) -> int:
        start = state.num_computed_tokens
        num_pages = 0
        for table in state.tables:
            num_blocks = table.strategy.get_required_blocks(start, start + num_tokens).num_blocks - len(table.blocks)
            if table.shares_recurrent_state:
                num_blocks += 1
            num_pages += num_blocks * table.layout.num_pages
        return num_pages

    def _copy_on_write(self, table: BlockTable) -> None:
        """Give the sequence a private copy of its recurrent state, and leave the cached one as a snapshot."""
        snapshot = table.blocks[0]
        if self.pool.num_available_pages < table.layout.num_pages:
            self.tiers.save_block(snapshot)
            self.pool.evict_block(snapshot)
            return
        table.remove(0, 1)
        table.append(self.pool.allocate(table.layout))
        self._page_copies.extend(zip(snapshot.pages, table.pages, strict=True))
        self.pool.release(snapshot)

    def _free_expired_blocks(self, table: BlockTable, required: BlockRange) -> None:
        current = table.block_range
        if required.start <= current.start or not table.blocks:
            return
        if table.strategy.updates_in_place:
            table.block_range = required
            return
        num_expired = required.num_expired - current.num_expired
        for block in table.remove(current.num_pinned, current.num_pinned + num_expired):
            self.pool.release(block)
        table.block_range = current._replace(start=current.start + num_expired)
