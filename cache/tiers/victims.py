"""The order in which a tier evicts: the least recently used block first, and one with a retention last."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import NamedTuple

from cache.retention import select_protected

#: One pass over a tier yields victims for this part of its bytes, so the cost of each is logarithmic, amortized.
BATCH_FRACTION = 0.25


class StoredBlock(NamedTuple):
    id: Hashable
    tenant: bytes
    num_bytes: int
    timestamp: int  # as in `BlockUse`. If it has changed by the block's turn, the block is no longer a victim


def list_victims(blocks: Iterable[StoredBlock], budget_bytes: int) -> deque[StoredBlock]:
    """Return the next blocks to evict, in order: enough to get well below `budget_bytes`, and none only if empty."""
    ordered = sorted(blocks, key=attrgetter("timestamp"))
    now = time.time_ns()
    claims: defaultdict[bytes, list[tuple[StoredBlock, int]]] = defaultdict(list)
    for block in reversed(ordered):
        if block.timestamp <= now:
            break
        claims[block.tenant].append((block, block.num_bytes))
    protected = select_protected(claims, budget_bytes)
    ordered.sort(key=protected.__contains__)

    remaining_bytes = sum(block.num_bytes for block in ordered)
    target_bytes = (1 - BATCH_FRACTION) * min(budget_bytes, remaining_bytes)
    victims: deque[StoredBlock] = deque()
    for block in ordered:
        if remaining_bytes <= target_bytes:
            break
        victims.append(block)
        remaining_bytes -= block.num_bytes
    return victims
