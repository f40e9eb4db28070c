"""The block allocator. It tracks which pages are free, active or cached, and never reads or writes their bytes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from cache.common.math import ceil_div
from cache.layout import BlockLayout, CacheLayout
from cache.strategies.base import StateKind

#: The states of a block. An active block has one reference, a shared one has several, and a reusable one has none
#: but is still in the prefix cache.
FREE, REUSABLE, ACTIVE, SHARED = range(4)


def summarize_page_states(page_states: np.ndarray, max_cells: int) -> tuple[int, np.ndarray]:
    """Group pages into at most `max_cells` cells. Returns the pages per cell, and the highest state in each cell."""
    pages_per_cell = max(1, ceil_div(len(page_states), max(1, max_cells)))
    return pages_per_cell, np.maximum.reduceat(page_states, np.arange(0, len(page_states), pages_per_cell))


@dataclass(eq=False, slots=True)
class Block:
    layout: BlockLayout
    pages: list[int]
    ref_count: int = 0
    block_hash: bytes | None = None  # set while the block is in the prefix cache
    tenant: bytes = b""  # whose request added it to the prefix cache
    num_retainers: int = 0


class BlockPool:
    """Evicts the reusable blocks that nothing retains, in the order in which they became such."""

    def __init__(self, layout: CacheLayout, num_pages: int, unretain_some: Callable[[], object]) -> None:
        """The pool calls `unretain_some` repeatedly while it needs pages and every reusable block is retained."""
        self.num_pages = num_pages
        self.num_active_pages = 0
        self.num_evicted_pages = 0  # to make space, in total
        #: Called with a block before it is evicted to make space, while its pages are still intact.
        self.on_evict: Callable[[Block], object] | None = None
        self.cached_blocks: dict[BlockLayout, dict[bytes, Block]] = {block: {} for block in layout.blocks}
        #: The state of every page that was ever allocated, so its length is the high-water mark.
        self.page_states = bytearray()
        self._state_kinds = layout.state_kinds
        self._num_blocks_by_state = {block: [0, 0, 0, 0] for block in layout.blocks}
        self._num_extra_references = dict.fromkeys(layout.blocks, 0)  # beyond the first of each block
        self._free_pages: list[int] = []  # reused before untouched pages, which limits the resident size
        self._evictable_blocks: OrderedDict[Block, None] = OrderedDict()
        self._unretain_some = unretain_some

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages) + self.num_pages - len(self.page_states)

    @property
    def num_available_pages(self) -> int:
        """The pages that are free or can be evicted."""
        return self.num_pages - self.num_active_pages

    def count_bytes(self, *states: int) -> dict[StateKind, int]:
        """Return the bytes of the blocks in any of `states`. A shared block counts once."""
        return self._sum_bytes(
            {layout: sum(counts[state] for state in states) for layout, counts in self._num_blocks_by_state.items()}
        )

    def count_shared_bytes(self) -> dict[StateKind, int]:
        """Return the bytes that sharing saves: a block's size for each reference after the first."""
        return self._sum_bytes(self._num_extra_references)

    def allocate(self, layout: BlockLayout) -> Block:
        """Return a block with one reference, evicting as needed. The caller has checked `num_available_pages`."""
        while self.num_free_pages < layout.num_pages:
            while not self._evictable_blocks:
                self._unretain_some()
            victim = next(iter(self._evictable_blocks))
            if self.on_evict:
                self.on_evict(victim)
            self.num_evicted_pages += victim.layout.num_pages
            self.evict_block(victim)
        num_reused = min(layout.num_pages, len(self._free_pages))
        pages = [self._free_pages.pop() for _ in range(num_reused)]
        num_untouched = layout.num_pages - num_reused
        pages += range(len(self.page_states), len(self.page_states) + num_untouched)
        self.page_states.extend(bytes(num_untouched))
        block = Block(layout=layout, pages=pages, ref_count=1)
        self.num_active_pages += layout.num_pages
        self._set_state(block, FREE, ACTIVE)
        return block

    def acquire(self, block: Block) -> None:
        """Add a reference to a cached block."""
        block.ref_count += 1
        if block.ref_count == 1:
            self._evictable_blocks.pop(block, None)
            self.num_active_pages += block.layout.num_pages
            self._set_state(block, REUSABLE, ACTIVE)
            return
        self._num_extra_references[block.layout] += 1
        if block.ref_count == 2:
            self._set_state(block, ACTIVE, SHARED)

    def release(self, block: Block) -> None:
        """Remove a reference. After the last one, a cached block becomes reusable and any other is freed."""
        block.ref_count -= 1
        if block.ref_count:
            self._num_extra_references[block.layout] -= 1
            if block.ref_count == 1:
                self._set_state(block, SHARED, ACTIVE)
            return
        self.num_active_pages -= block.layout.num_pages
        if block.block_hash is None:
            self._free(block, ACTIVE)
            return
        self._set_state(block, ACTIVE, REUSABLE)
        if not block.num_retainers:
            self._evictable_blocks[block] = None

    def retain(self, blocks: Iterable[Block]) -> None:
        """Keep cached `blocks` from being evicted to make space, until the matching `unretain`."""
        for block in blocks:
            block.num_retainers += 1
            self._evictable_blocks.pop(block, None)

    def unretain(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.num_retainers -= 1
            if not (block.num_retainers or block.ref_count or block.block_hash is None):
                self._evictable_blocks[block] = None

    def cache_block(self, block: Block, block_hash: bytes, tenant: bytes) -> Block:
        """Add a full block to the prefix cache, unless another has the same hash. Returns the one that is cached."""
        cached = self.cached_blocks[block.layout].setdefault(block_hash, block)
        cached.block_hash = block_hash
        cached.tenant = tenant
        return cached

    def evict_block(self, block: Block) -> None:
        """Remove a block from the prefix cache, and free it if it has no references."""
        if block.block_hash is None:
            return
        del self.cached_blocks[block.layout][block.block_hash]
        block.block_hash = None
        if not block.ref_count:
            self._evictable_blocks.pop(block, None)
            self._free(block, REUSABLE)

    def _sum_bytes(self, num_blocks: dict[BlockLayout, int]) -> dict[StateKind, int]:
        return {
            kind: sum(layout.bytes_by_kind.get(kind, 0) * count for layout, count in num_blocks.items())
            for kind in self._state_kinds
        }

    def _free(self, block: Block, old_state: int) -> None:
        self._free_pages.extend(block.pages)
        self._set_state(block, old_state, FREE)

    def _set_state(self, block: Block, old_state: int, new_state: int) -> None:
        counts = self._num_blocks_by_state[block.layout]
        counts[old_state] -= 1
        counts[new_state] += 1
        for page in block.pages:
            self.page_states[page] = new_state
