"""Decides at which lengths a sequence leaves resume points, and adds what they require to the prefix cache.

A recurrent state is overwritten by every token, so a prefix hit needs a snapshot from exactly that length. Snapshots
are taken at block boundaries, so that the same hashes index them and KV blocks.
"""

from cache.block_pool import Block, BlockPool
from cache.block_table import SequenceCacheState
from cache.eviction import EvictionPolicy
from cache.layout import CacheLayout

#: Some chat templates end a prompt with tokens, such as an empty think block, that they omit from the history.
MAX_SUFFIX_TOKENS = 8


class SnapshotPolicy:
    def __init__(self, pool: BlockPool, layout: CacheLayout, eviction_policy: EvictionPolicy) -> None:
        self._pool = pool
        self._layout = layout
        self._eviction_policy = eviction_policy

    def on_admission(self, state: SequenceCacheState) -> None:
        """Plan resume points at the end of a new request's prompt, and where it diverges from earlier prompts."""
        block_size = self._layout.block_size
        num_hit_blocks = state.num_computed_tokens // block_size
        if state.history_match is None:
            state.history_match = self._eviction_policy.record_request(state)
            if self._layout.bounded_blocks:
                state.resume_points[state.history_match.num_known] = "branch"
                state.resume_points[(state.num_prompt_tokens - MAX_SUFFIX_TOKENS) // block_size] = "before_suffix"
            state.resume_points[(state.num_prompt_tokens - 1) // block_size] = "prompt"
        state.resume_points.setdefault(num_hit_blocks, "branch")
        state.num_resumable_blocks = num_hit_blocks
        self._eviction_policy.add_resume_point(state, num_hit_blocks, state.resume_points[num_hit_blocks])

    def limit_step(self, state: SequenceCacheState, num_tokens: int) -> int:
        """Return how many of the next `num_tokens` tokens a step can compute without passing a due snapshot."""
        if self._layout.has_recurrent_state:
            for num_blocks in state.resume_points:
                distance = num_blocks * self._layout.block_size - state.num_computed_tokens
                if 0 < distance < num_tokens:
                    num_tokens = distance
        return num_tokens

    def on_full_blocks(self, state: SequenceCacheState, full_blocks: range) -> None:
        """Call this when a step has filled `full_blocks`, before any block that has expired is released."""
        num_blocks = full_blocks.stop
        if self._layout.has_recurrent_state:
            is_due = num_blocks in state.resume_points or state.num_computed_tokens >= state.num_prompt_tokens
            if not is_due or state.num_computed_tokens % self._layout.block_size:
                return
            for table in state.tables:
                if table.strategy.updates_in_place:
                    self._pool.cache_block(table.blocks[0], state.hash_chain.hashes[num_blocks - 1], state.scope.tenant)
        for point in sorted(state.resume_points):
            if point - 1 in full_blocks:
                self._eviction_policy.add_resume_point(state, point, state.resume_points[point])
        state.num_resumable_blocks = num_blocks
        if self._layout.bounded_blocks:  # the completion's length is unknown, so each boundary may be the last
            self._release_boundary(state)
            self._eviction_policy.hold(state, self._list_expiring_blocks(state, num_blocks))

    def on_release(self, state: SequenceCacheState) -> None:
        if state.is_cacheable:
            self._eviction_policy.add_resume_point(state, state.num_resumable_blocks, "completion")
            self._eviction_policy.record_release(state, state.num_resumable_blocks)
        self._release_boundary(state)

    def _list_expiring_blocks(self, state: SequenceCacheState, num_blocks: int) -> list[Block]:
        """Return the cached blocks that a hit of `num_blocks` blocks requires, and that expire within the next one."""
        length = num_blocks * self._layout.block_size
        next_length = length + self._layout.block_size
        blocks = []
        for layout in self._layout.bounded_blocks:
            start = layout.strategy.get_required_blocks(length - 1, length).start
            stop = layout.strategy.get_required_blocks(next_length - 1, next_length).start
            for block_hash in state.hash_chain.hashes[start : min(stop, num_blocks)]:
                if block := self._pool.cached_blocks[layout].get(block_hash):
                    blocks.append(block)
        return blocks

    def _release_boundary(self, state: SequenceCacheState) -> None:
        """A snapshot that has not become a resume point is freed at once, which limits the resident size."""
        for block in self._eviction_policy.release_hold(state):
            if block.layout.strategy.updates_in_place and not (block.num_retainers or block.ref_count):
                self._pool.evict_block(block)
