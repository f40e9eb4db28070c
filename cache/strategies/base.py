"""The interface of a cache strategy.

A strategy defines what a block contains, which blocks a range of tokens requires, and the formula for a sequence's
bytes. The cache manager derives allocation, freeing, prefix hits and accounting from those definitions.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from cache.common.math import ceil_div

#: The label of a kind of state in the metrics. A strategy may define kinds beyond `BUILTIN_STATE_KINDS`.
StateKind = str
BUILTIN_STATE_KINDS: tuple[StateKind, ...] = ("kv", "ssm", "conv")

MAX_PEAK_SEARCH_BLOCKS = 8192


class CacheComponent(NamedTuple):
    """The bytes of one kind of state in a block. They are split into units, and a unit never spans two pages."""

    kind: StateKind
    num_units: int  # in each layer
    unit_bytes: int


class BlockRange(NamedTuple):
    """The blocks [0, num_pinned) and [start, stop) of a sequence. Those between the two ranges have expired."""

    num_pinned: int
    start: int
    stop: int

    @property
    def num_blocks(self) -> int:
        return self.num_pinned + self.stop - self.start

    @property
    def num_expired(self) -> int:
        return self.start - self.num_pinned


@dataclass(frozen=True, kw_only=True)
class AttentionLayers:
    """The shape of a group of identical attention layers, from which a strategy is built."""

    num_layers: int
    block_size: int
    dtype: str
    num_heads: int
    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class CacheStrategy(ABC):
    """An immutable description of the state of `num_layers` identical layers. Every method is a pure function."""

    num_layers: int
    block_size: int  # tokens in a block
    dtype: str

    #: Whether each token overwrites the sequence's one block. Prefix reuse then needs snapshots.
    updates_in_place: ClassVar[bool] = False

    @property
    @abstractmethod
    def components(self) -> tuple[CacheComponent, ...]:
        """The contents of one block."""

    @abstractmethod
    def get_required_blocks(self, start: int, stop: int) -> BlockRange:
        """Return the blocks that computing the tokens [start, stop) reads or writes.

        A block that has expired must not be required again at a later position. For an empty sequence, the manager
        passes `start` = -1 and `stop` = 0, and the range must be empty.
        """

    @abstractmethod
    def compute_theoretical_bytes(self, num_tokens: int) -> dict[StateKind, int]:
        """Return the formula's bytes for a sequence of `num_tokens` tokens, ignoring block boundaries."""

    @abstractmethod
    def format_formula(self) -> str:
        """Return the formula as text, with the model's values filled in and n for the number of tokens."""

    @abstractmethod
    def compute_padding_bytes(self, blocks: BlockRange, num_tokens: int) -> dict[StateKind, int]:
        """Return the empty or expired bytes in the `blocks` of a sequence of `num_tokens` tokens.

        Don't derive this from `compute_theoretical_bytes`: the metrics check the two against each other.
        """

    def count_peak_blocks(self, num_tokens: int) -> int:
        """Return the most blocks that a sequence requires at once while it grows to `num_tokens`, a token at a time.

        The count can rise only at the first token of a block. This checks the first `MAX_PEAK_SEARCH_BLOCKS` blocks
        and the last one, so a strategy whose peak lies elsewhere must override it.
        """
        num_blocks = ceil_div(num_tokens, self.block_size)
        if not num_blocks:
            return 0
        peaks = self._running_peaks
        num_searched = min(num_blocks, MAX_PEAK_SEARCH_BLOCKS)
        for index in range(len(peaks) - 1, num_searched):
            peaks.append(max(peaks[-1], self._count_blocks_at(index)))
        return max(peaks[num_searched], self._count_blocks_at(num_blocks - 1))

    def _count_blocks_at(self, block_index: int) -> int:
        position = block_index * self.block_size
        return self.get_required_blocks(position, position + 1).num_blocks

    @cached_property
    def _running_peaks(self) -> list[int]:
        """Element i is the peak over the first i blocks. It is extended on demand."""
        return [0]
