"""A paged KV cache. It is also the base class of every strategy for attention layers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from cache.common.dtypes import SCALE_BYTES, SCALED_KV_DTYPES, get_kv_element_bytes
from cache.common.errors import UserError
from cache.common.math import ceil_div
from cache.strategies.base import AttentionLayers, BlockRange, CacheComponent, CacheStrategy, StateKind


@dataclass(frozen=True, kw_only=True)
class PagedKV(CacheStrategy):
    """Stores the keys and values of every token, for each of `num_kv_heads` heads.

    The query at position p attends to the first `num_sinks` tokens and to the tokens from `get_first_visible(p)` to
    p. The attention kernels receive that range as data. A subclass that narrows it overrides `get_first_visible`,
    and gives its formula in `count_retained_tokens` and `format_retained_tokens`. Dataclass fields that it adds are
    its options, which `--cache-option` sets.
    """

    num_kv_heads: int
    head_dim: int

    @classmethod
    def from_attention_layers(cls, layers: AttentionLayers, **options: Any) -> Self:
        return cls(
            num_layers=layers.num_layers,
            block_size=layers.block_size,
            dtype=layers.dtype,
            num_kv_heads=layers.num_kv_heads,
            head_dim=layers.head_dim,
            **options,
        )

    @property
    def num_sinks(self) -> int:
        """The number of initial tokens that every later query attends to.

        They are scored as if they directly preceded the other visible tokens, so rotary distances stay bounded.
        """
        return 0

    @property
    def max_visible_tokens(self) -> int | None:
        """The most tokens that one query attends to, with the sinks and itself, or None if that is unbounded."""
        return None

    def get_first_visible(self, position: int) -> int:
        """Return the first position after the sinks that the query at `position` attends to.

        The result must be from `num_sinks` to max(`position`, `num_sinks`), and must not decrease as `position` grows.
        """
        return 0

    def count_retained_tokens(self, num_tokens: int) -> int:
        """Return the formula's number of cached tokens for a sequence of `num_tokens` tokens."""
        return num_tokens

    def format_retained_tokens(self) -> str:
        """Return `count_retained_tokens` as text, with n for the number of tokens."""
        return "n"

    @property
    def num_vectors(self) -> int:
        """The number of vectors that one layer stores for one token: a key and a value for each head."""
        return 2 * self.num_kv_heads

    def format_num_vectors(self) -> str:
        """Return `num_vectors` as text, for the formula."""
        return f"2 · {self.num_kv_heads}"

    @cached_property
    def vector_bytes(self) -> int:
        """The size of one head's key, or of its value, for one token. If the two differ, it is their mean."""
        scale_bytes = SCALE_BYTES if self.dtype in SCALED_KV_DTYPES else 0
        return int(self.head_dim * get_kv_element_bytes(self.dtype)) + scale_bytes

    @cached_property
    def token_bytes(self) -> int:
        return self.num_layers * self.num_vectors * self.vector_bytes

    @property
    def components(self) -> tuple[CacheComponent, ...]:
        unit_bytes = self.block_size * self.num_vectors * self.vector_bytes
        return (CacheComponent(kind="kv", num_units=1, unit_bytes=unit_bytes),)

    def get_required_blocks(self, start: int, stop: int) -> BlockRange:
        num_blocks = ceil_div(stop, self.block_size)
        num_pinned = min(ceil_div(self.num_sinks, self.block_size), num_blocks)
        first_block = min(self.get_first_visible(max(0, start)) // self.block_size, num_blocks)
        return BlockRange(num_pinned=num_pinned, start=max(num_pinned, first_block), stop=num_blocks)

    def compute_theoretical_bytes(self, num_tokens: int) -> dict[StateKind, int]:
        return {"kv": self.count_retained_tokens(num_tokens) * self.token_bytes}

    def format_formula(self) -> str:
        vector = f"{self.head_dim} · {get_kv_element_bytes(self.dtype)}"
        if self.dtype in SCALED_KV_DTYPES:
            vector = f"({vector} + {SCALE_BYTES})"
        return f"{self.format_retained_tokens()} · {self.num_layers} · {self.format_num_vectors()} · {vector}"

    def compute_padding_bytes(self, blocks: BlockRange, num_tokens: int) -> dict[StateKind, int]:
        num_hidden = self.get_first_visible(max(0, num_tokens - 1)) - self.num_sinks
        return {"kv": (blocks.num_blocks * self.block_size - (num_tokens - num_hidden)) * self.token_bytes}

    def list_first_visible(self, blocks: BlockRange, start: int, stop: int) -> list[int]:
        """Return `get_first_visible` for the positions [start, stop), whose queries will read `blocks`.

        Raises `UserError` if a query would read outside `blocks`, since a kernel would then read freed pages.
        """
        firsts = list(map(self.get_first_visible, range(start, stop)))
        num_sinks = self.num_sinks
        previous = num_sinks
        for position, first in enumerate(firsts, start):
            if first < previous or (first > position and first > num_sinks):
                raise UserError(
                    f"the cache strategy {type(self).__name__} returns {first} from get_first_visible({position}), "
                    f"which must be from {previous} to {max(position, num_sinks)}"
                )
            previous = first
        is_stored = stop <= blocks.stop * self.block_size
        if blocks.num_expired:
            is_stored &= firsts[0] >= blocks.start * self.block_size
            is_stored &= num_sinks <= blocks.num_pinned * self.block_size
        if not is_stored:
            raise UserError(
                f"the visible range of the cache strategy {type(self).__name__} exceeds its blocks: the queries at "
                f"positions [{start}, {stop}) attend to {num_sinks} sinks and to the tokens from {firsts[0]} on, but "
                f"get_required_blocks keeps only {blocks}, with {self.block_size} tokens in a block"
            )
        return firsts


@dataclass(frozen=True, kw_only=True)
class MultiHeadKV(PagedKV):
    """Stores a key and a value for every query head, as multi-head attention (MHA) does."""

    @classmethod
    def from_attention_layers(cls, layers: AttentionLayers, **options: Any) -> Self:
        return super().from_attention_layers(replace(layers, num_kv_heads=layers.num_heads), **options)
