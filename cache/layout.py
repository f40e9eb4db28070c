"""Maps the blocks of a model's strategies onto pages of equal size."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from operator import itemgetter

from cache.common.math import ceil_div
from cache.strategies.base import BUILTIN_STATE_KINDS, CacheComponent, CacheStrategy, StateKind

PAGE_ALIGNMENT = 4  # kernels read float32 scales and states in place
MAX_POSITION = 2**30


@dataclass(frozen=True, kw_only=True)
class ComponentLayout:
    """The location of one component's units in a block. Unit u occupies slot `first_slot + u`."""

    component: CacheComponent
    first_page: int
    first_slot: int
    slots_per_page: int
    first_page_offset: int  # added to offsets in the first page, so that it starts where the previous component ends

    def locate(self, layer: int, unit: int = 0) -> tuple[int, int]:
        """Return the index of the unit's page within the block, and its byte offset within that page."""
        page, slot = divmod(self.first_slot + layer * self.component.num_units + unit, self.slots_per_page)
        offset = slot * self.component.unit_bytes
        if page == 0:
            offset += self.first_page_offset
        return self.first_page + page, offset


class BlockLayout:
    """One strategy's block, whose components follow each other across whole pages."""

    def __init__(self, strategy: CacheStrategy, page_bytes: int) -> None:
        self.strategy = strategy
        self.components: dict[StateKind, ComponentLayout] = {}
        page = 0
        used_bytes = 0  # of that page
        for component in strategy.components:
            slots_per_page = page_bytes // component.unit_bytes
            first_slot = slots_per_page - (page_bytes - used_bytes) // component.unit_bytes
            layout = ComponentLayout(
                component=component,
                first_page=page,
                first_slot=first_slot,
                slots_per_page=slots_per_page,
                first_page_offset=used_bytes - first_slot * component.unit_bytes,
            )
            self.components[component.kind] = layout
            page, offset = layout.locate(strategy.num_layers - 1, component.num_units - 1)
            used_bytes = offset + component.unit_bytes
        self.num_pages = page + 1

        #: These add up to whole pages: the bytes that no unit uses count toward `slack_kind`.
        self.bytes_by_kind = _compute_component_bytes(strategy)
        self.slack_kind = strategy.components[0].kind
        self.slack_bytes = self.num_pages * page_bytes - sum(self.bytes_by_kind.values())
        self.bytes_by_kind[self.slack_kind] += self.slack_bytes
        #: Whether a sequence requires only some of its blocks, as under a window or a recurrent state.
        self.is_bounded = bool(strategy.get_required_blocks(MAX_POSITION - 1, MAX_POSITION).num_expired)

    def list_required_indices(self, num_blocks: int) -> list[int]:
        """Return the indices of the blocks that a prefix hit of `num_blocks` blocks requires."""
        length = num_blocks * self.strategy.block_size
        required = self.strategy.get_required_blocks(length - 1, length)
        return [*range(required.num_pinned), *range(required.start, required.stop)]

    @cached_property
    def used_bytes_by_page(self) -> list[int]:
        """Where the last unit of each page ends."""
        ends = [0] * self.num_pages
        for layout in self.components.values():
            for layer, unit in product(range(self.strategy.num_layers), range(layout.component.num_units)):
                page, offset = layout.locate(layer, unit)
                ends[page] = offset + layout.component.unit_bytes
        return ends


class CacheLayout:
    """The page size for a set of strategies, and the layout of each one's block."""

    def __init__(self, strategies: Sequence[CacheStrategy]) -> None:
        self.strategies = tuple(strategies)
        self.block_size = strategies[0].block_size
        self.state_kinds = list_state_kinds(strategies)
        # KV blocks are numerous, so the page size fits them without slack. A recurrent state spans several pages.
        growing = [strategy for strategy in strategies if not strategy.updates_in_place] or strategies
        exact_bytes = math.gcd(*(sum(_compute_component_bytes(strategy).values()) for strategy in growing))
        max_unit_bytes = max(component.unit_bytes for strategy in strategies for component in strategy.components)
        self.page_bytes = ceil_div(max(exact_bytes, max_unit_bytes), PAGE_ALIGNMENT) * PAGE_ALIGNMENT
        self.blocks = tuple(BlockLayout(strategy, self.page_bytes) for strategy in strategies)
        self.growing_blocks = tuple(block for block in self.blocks if not block.is_bounded)
        self.bounded_blocks = tuple(block for block in self.blocks if block.is_bounded)
        self.has_recurrent_state = any(strategy.updates_in_place for strategy in strategies)
        self._count_cached_peak_pages = lru_cache(4096)(self._count_peak_pages)

    def __reduce__(self) -> tuple[type["CacheLayout"], tuple[Sequence[CacheStrategy]]]:
        """Pickle only the strategies, since an `lru_cache` can't be pickled."""
        return CacheLayout, (self.strategies,)

    def count_peak_pages(self, num_tokens: int) -> int:
        """Return the pages that a sequence needs to reach a length. Admission calls it for every running sequence."""
        return self._count_cached_peak_pages(num_tokens + -num_tokens % self.block_size)

    def _count_peak_pages(self, num_tokens: int) -> int:
        return sum(block.num_pages * block.strategy.count_peak_blocks(num_tokens) for block in self.blocks)

    def compute_max_sequences(self, budget_bytes: int, num_tokens: int) -> int:
        """Return how many sequences can reach `num_tokens` tokens together within `budget_bytes`."""
        return budget_bytes // self.page_bytes // self.count_peak_pages(num_tokens)

    def compute_max_tokens(self, budget_bytes: int, limit: int) -> int:
        """Return the length, up to `limit`, that one sequence can reach within `budget_bytes`."""
        return bisect_right(range(1, limit + 1), budget_bytes // self.page_bytes, key=self.count_peak_pages)


def list_required_blocks(layouts: Sequence[BlockLayout], hit_lengths: Iterable[int]) -> list[tuple[int, BlockLayout]]:
    """Return the index and layout of each block that a hit of any of `hit_lengths` blocks requires, by index."""
    required = {
        (index, layout): None
        for num_blocks in hit_lengths
        for layout in layouts
        for index in layout.list_required_indices(num_blocks)
    }
    return sorted(required, key=itemgetter(0))


def list_state_kinds(strategies: Sequence[CacheStrategy]) -> list[StateKind]:
    """Return the built-in kinds, which are always reported, followed by any others that `strategies` store."""
    stored = (component.kind for strategy in strategies for component in strategy.components)
    return list(dict.fromkeys([*BUILTIN_STATE_KINDS, *stored]))


def _compute_component_bytes(strategy: CacheStrategy) -> dict[StateKind, int]:
    return {
        component.kind: strategy.num_layers * component.num_units * component.unit_bytes
        for component in strategy.components
    }
