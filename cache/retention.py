"""The cap on retention, which memory and the tiers share. Retention is a priority, and never blocks an allocation."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

#: The part of a budget that retention can protect. The tenants that use retention have equal shares of it.
MAX_PROTECTED_FRACTION = 0.5

T = TypeVar("T", bound=Hashable)


def select_protected(claims: Mapping[bytes, Iterable[tuple[T, int]]], budget: int) -> set[T]:
    """Return the items that fit their tenant's share of `budget`. The item that crosses the share is included.

    `claims` has each tenant's items with their sizes, the most important first.
    """
    protected = set()
    for items in claims.values():
        remaining = MAX_PROTECTED_FRACTION * budget / len(claims)
        for item, size in items:
            if remaining <= 0:
                break
            protected.add(item)
            remaining -= size
    return protected
