"""Finds the longest prefix hit among a set of blocks, and explains why it is not longer."""

from collections.abc import Callable
from itertools import accumulate, takewhile
from typing import Literal

from cache.layout import BlockLayout, CacheLayout
from cache.prefix_tree import PrefixMatch

MissReason = Literal["new_prefix", "evicted", "no_snapshot", "disabled"]


def count_hit_blocks(
    layout: CacheLayout, hashes: list[bytes], get_membership_test: Callable[[BlockLayout], Callable[[bytes], bool]]
) -> int:
    """Return the length, in blocks, of the longest prefix of `hashes` at which every strategy has what it requires.

    `get_membership_test` returns a function that says whether a strategy's block with some hash is available.
    """
    for block_layout in layout.growing_blocks:
        hashes = list(takewhile(get_membership_test(block_layout), hashes))
    # For each strategy, element i is the number of available blocks among the first i.
    cumulative_hits = [
        (block_layout.strategy, [0, *accumulate(map(get_membership_test(block_layout), hashes))])
        for block_layout in layout.bounded_blocks
    ]
    for num_blocks in range(len(hashes), 0, -1):
        length = num_blocks * layout.block_size
        for strategy, hits in cumulative_hits:
            if hits[num_blocks] == hits[num_blocks - 1]:
                break
            required = strategy.get_required_blocks(length - 1, length)
            if hits[required.num_pinned] + hits[required.stop] - hits[required.start] < required.num_blocks:
                break
        else:
            return num_blocks
    return 0


def classify_misses(
    layout: CacheLayout, match: PrefixMatch | None, hit_length: int, num_prompt_tokens: int
) -> dict[MissReason, int]:
    """Divide the tokens that could have hit, and did not, among the reasons, in the prompt's order.

    `match` is None if the request could not use the prefix cache.
    """
    max_hit_length = (num_prompt_tokens - 1) // layout.block_size * layout.block_size
    if match is None:
        return {"disabled": max_hit_length}
    num_evicted = match.num_resumable if layout.has_recurrent_state else match.num_known
    stops: dict[MissReason, int] = {
        "evicted": num_evicted * layout.block_size,
        "no_snapshot": match.num_known * layout.block_size,
        "new_prefix": max_hit_length,
    }
    misses = {}
    start = hit_length
    for reason, stop in stops.items():
        if stop > start:
            misses[reason] = stop - start
            start = stop
    return misses
