"""A tier in host memory, which is pinned for a GPU."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import cast

from cache.tiers.base import BlockKey, BlockRead, BlockUse, Tier, make_done_future
from cache.tiers.page_io import PageIO
from cache.tiers.victims import StoredBlock, list_victims


@dataclass(slots=True)
class _HostBlock:
    rows: list[int]
    timestamp: int


class HostTier(Tier):
    def __init__(self, page_io: PageIO, budget_bytes: int, name: str = "host") -> None:
        self.name = name
        self._page_io = page_io
        self._num_pages = budget_bytes // page_io.page_bytes
        self._buffer = page_io.allocate_host_pages(self._num_pages)
        self._free_rows = list(reversed(range(self._num_pages)))
        self._blocks: dict[BlockKey, _HostBlock] = {}
        self._victims: deque[StoredBlock] = deque()

    @property
    def budget_bytes(self) -> int:
        return self._num_pages * self._page_io.page_bytes

    @property
    def used_bytes(self) -> int:
        return self.budget_bytes - len(self._free_rows) * self._page_io.page_bytes

    def contains(self, key: BlockKey) -> bool:
        return key in self._blocks

    def touch(self, uses: list[BlockUse]) -> Future[list[bool]]:
        return make_done_future(list(map(self._touch_block, uses)))

    def store(self, use: BlockUse, pages: Sequence[int]) -> bool:
        if not self._touch_block(use) and len(pages) <= self._num_pages:
            while len(self._free_rows) < len(pages):
                self._evict_victim()
            rows = [self._free_rows.pop() for _ in pages]
            self._page_io.copy_to_host(pages, self._buffer, rows)
            self._blocks[use.key] = _HostBlock(rows=rows, timestamp=use.timestamp)
        return True

    def start_read(self, key: BlockKey) -> BlockRead:
        return _HostRead(self, key)

    def load(self, key: BlockKey, pages: Sequence[int]) -> bool:
        """Copy a block into the pool's `pages`. Returns False if the tier doesn't have it."""
        block = self._blocks.get(key)
        if block:
            self._page_io.copy_from_host(self._buffer, block.rows, pages)
        return block is not None

    def discard(self, keys: list[BlockKey]) -> None:
        for key in keys:
            if block := self._blocks.pop(key, None):
                self._free_rows += block.rows

    def clear(self, tenant: bytes) -> Future[bool]:
        self.discard([key for key in self._blocks if key.tenant == tenant])
        return make_done_future(True)

    def flush(self) -> Future[None]:
        return make_done_future(None)

    def _touch_block(self, use: BlockUse) -> bool:
        block = self._blocks.get(use.key)
        if block:
            block.timestamp = max(block.timestamp, use.timestamp)
        return block is not None

    def _evict_victim(self) -> None:
        if not self._victims:
            page_bytes = self._page_io.page_bytes
            stored = (
                StoredBlock(
                    id=key, tenant=key.tenant, num_bytes=len(block.rows) * page_bytes, timestamp=block.timestamp
                )
                for key, block in self._blocks.items()
            )
            self._victims = list_victims(stored, self.budget_bytes)
        victim = self._victims.popleft()
        key = cast(BlockKey, victim.id)
        if key in self._blocks and self._blocks[key].timestamp == victim.timestamp:
            self.discard([key])


class _HostRead(BlockRead):
    done = make_done_future(None)

    def __init__(self, tier: HostTier, key: BlockKey) -> None:
        self._tier = tier
        self._key = key

    def copy_to(self, pages: Sequence[int]) -> bool:
        return self._tier.load(self._key, pages)

    def close(self) -> None:
        pass
