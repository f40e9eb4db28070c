"""The terms of the two accounting identities. Each has its own source, so that an identity can fail.

budget = active + reusable + free       from the pool's block counts and its free list
active = formula + padding − shared     from the strategies' formulas, the block tables and the reference counts
"""

from dataclasses import dataclass

from cache.block_pool import ACTIVE, REUSABLE, SHARED
from cache.manager import CacheManager
from cache.strategies.base import StateKind


@dataclass(frozen=True, kw_only=True)
class TierUsage:
    """A tier is outside the two identities."""

    budget_bytes: int
    used_bytes: int
    num_hit_tokens: int  # in total since the start


@dataclass(frozen=True, kw_only=True)
class CacheUsage:
    """A snapshot of the cache's bytes. Each dictionary has every kind of state."""

    budget_bytes: int
    free_bytes: int
    active_bytes: dict[StateKind, int]
    reusable_bytes: dict[StateKind, int]
    padding_bytes: dict[StateKind, int]
    shared_bytes: dict[StateKind, int]
    sequence_lengths: list[int]  # the computed tokens of each sequence that has state


def measure_cache_usage(manager: CacheManager) -> CacheUsage:
    """Call this between steps, when every `allocate_slots` has been followed by its `commit_tokens`."""
    pool = manager.pool
    page_bytes = manager.layout.page_bytes
    padding_bytes = dict.fromkeys(manager.layout.state_kinds, 0)
    for state in manager.sequences:
        for table in state.tables:
            padding_bytes[table.layout.slack_kind] += table.layout.slack_bytes * len(table.blocks)
            unused_bytes = table.strategy.compute_padding_bytes(table.block_range, state.num_computed_tokens)
            for kind, num_bytes in unused_bytes.items():
                padding_bytes[kind] += num_bytes
    return CacheUsage(
        budget_bytes=pool.num_pages * page_bytes,
        free_bytes=pool.num_free_pages * page_bytes,
        active_bytes=pool.count_bytes(ACTIVE, SHARED),
        reusable_bytes=pool.count_bytes(REUSABLE),
        padding_bytes=padding_bytes,
        shared_bytes=pool.count_shared_bytes(),
        sequence_lengths=[state.num_computed_tokens for state in manager.sequences if state.num_computed_tokens],
    )


def measure_tier_usage(manager: CacheManager) -> dict[str, TierUsage]:
    return {
        tier.name: TierUsage(
            budget_bytes=tier.budget_bytes, used_bytes=tier.used_bytes, num_hit_tokens=tier.num_hit_tokens
        )
        for tier in manager.tiers.tiers
    }
