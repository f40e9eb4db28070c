"""Evaluates the strategies' formulas, with no model or allocator."""

from bisect import bisect_right
from collections.abc import Sequence

from cache.layout import list_state_kinds
from cache.strategies.base import CacheStrategy, StateKind

MAX_LINEAR_SEARCH_TOKENS = 4096


def compute_formula_bytes_by_kind(strategies: Sequence[CacheStrategy], lengths: Sequence[int]) -> dict[StateKind, int]:
    """Return the formula's bytes, summed over sequences of these `lengths`."""
    total_bytes = dict.fromkeys(list_state_kinds(strategies), 0)
    for strategy in strategies:
        for length in lengths:
            for kind, num_bytes in strategy.compute_theoretical_bytes(length).items():
                total_bytes[kind] += num_bytes
    return total_bytes


def compute_formula_bytes(strategies: Sequence[CacheStrategy], num_tokens: int) -> int:
    """Return the formula's bytes for one sequence of `num_tokens` tokens."""
    return sum(compute_formula_bytes_by_kind(strategies, [num_tokens]).values())


def find_first_length_above(strategies: Sequence[CacheStrategy], num_bytes: int, limit: int) -> int | None:
    """Return the shortest length, up to `limit`, at which a sequence takes more than `num_bytes`.

    A formula need not be monotonic, so short lengths are tried in turn before the rest is bisected.
    """
    lengths = range(limit + 1)
    for length in lengths[:MAX_LINEAR_SEARCH_TOKENS]:
        if compute_formula_bytes(strategies, length) > num_bytes:
            return length
    length = bisect_right(lengths, num_bytes, key=lambda length: compute_formula_bytes(strategies, length))
    return length if length <= limit else None
