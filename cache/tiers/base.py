"""The interface of a tier, which stores copies of cached blocks by their hashes.

Only the engine's thread touches the pool's pages, between steps. A tier that is slow works on copies in other threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from cache.layout import BlockLayout

T = TypeVar("T")


class BlockKey(NamedTuple):
    layout: BlockLayout
    block_hash: bytes
    tenant: bytes


class BlockUse(NamedTuple):
    key: BlockKey
    #: Nanoseconds since the epoch. The lowest is evicted first, and one in the future is the end of a retention.
    timestamp: int


class BlockRead(ABC):
    """A block on its way from a tier. Every read must be closed."""

    done: Future[None]

    @abstractmethod
    def copy_to(self, pages: Sequence[int]) -> bool:
        """Call this after `done`. Returns False if the block has turned out to be missing or damaged."""

    @abstractmethod
    def close(self) -> None: ...


class Tier(ABC):
    """No method blocks or raises an I/O error, unless it says so."""

    name: str
    #: Whether `contains` may block, so that it must be called in another thread.
    is_slow = False
    seconds_per_byte = 0.0  # of recent reads
    num_hit_tokens = 0

    @property
    @abstractmethod
    def budget_bytes(self) -> int: ...

    @property
    @abstractmethod
    def used_bytes(self) -> int: ...

    @abstractmethod
    def contains(self, key: BlockKey) -> bool: ...

    @abstractmethod
    def touch(self, uses: list[BlockUse]) -> Future[list[bool]]:
        """Raise the timestamps of the blocks that the tier has, and return for each of `uses` whether it has it."""

    @abstractmethod
    def store(self, use: BlockUse, pages: Sequence[int]) -> bool:
        """Copy a block out of the pool's `pages`. Returns False if the tier is busy."""

    @abstractmethod
    def start_read(self, key: BlockKey) -> BlockRead | None:
        """Returns None if the tier is busy."""

    @abstractmethod
    def discard(self, keys: list[BlockKey]) -> None:
        """Delete the blocks that the tier has among `keys`, so that they are stored again."""

    @abstractmethod
    def clear(self, tenant: bytes) -> Future[bool]:
        """Delete the blocks of `tenant`, those of earlier calls to `store` included. Returns whether that worked."""

    @abstractmethod
    def flush(self) -> Future[None]:
        """The result is done when earlier calls to `store` have finished."""


def make_done_future(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
