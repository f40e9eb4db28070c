"""A stateful property test for cache strategies, for the tests of plug-ins too. It needs `hypothesis`.

    check_strategy(ChunkedAttention(num_layers=2, block_size=4, dtype="float16", num_kv_heads=2, head_dim=8))

Choose a small block size, and options that take effect within about 20 tokens.
"""

import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from cache.accounting import CacheUsage, measure_cache_usage
from cache.block_table import CacheScope, SequenceCacheState
from cache.capacity import compute_formula_bytes_by_kind
from cache.layout import CacheLayout
from cache.manager import CacheManager
from cache.strategies import CacheStrategy, PagedKV
from cache.tiers.base import Tier, make_done_future
from cache.tiers.disk import DiskTier
from cache.tiers.disk_store import OVERHEAD_BYTES, DiskStore, compute_file_bytes
from cache.tiers.host import HostTier
from cache.tiers.page_io import HostPageIO

_SEQUENCE_LENGTH = 24  # the budget is a few sequences of this length
_COMMON_TOKEN = 7
_DIGEST_BYTES = 4
_PREFIX_LENGTHS = st.integers(0, 18)
_SUFFIXES = st.lists(st.integers(0, 1), min_size=1, max_size=6)
_SCOPES = st.sampled_from(
    [
        CacheScope(salt=b"a", tenant=b"a"),
        CacheScope(salt=b"a", tenant=b"a", retention_seconds=3600),
        CacheScope(salt=b"a2", tenant=b"a"),
        CacheScope(salt=b"b", tenant=b"b"),
    ]
)


def check_strategy(*strategies: CacheStrategy, max_examples: int = 100) -> None:
    """Drive one model's `strategies` through admission, sharing, preemption, eviction and the tiers.

    The seed is fixed. Raises `AssertionError` if an accounting identity fails, a step reads a page that doesn't hold
    its prefix, or the peak is wrong. Raises `UserError` if a visible range exceeds its blocks.
    """
    for strategy in strategies:
        peak = 0
        for position in range(4 * _SEQUENCE_LENGTH):
            blocks = strategy.get_required_blocks(position, position + 1)
            if isinstance(strategy, PagedKV):
                strategy.list_first_visible(blocks, position, position + 1)
            peak = max(peak, blocks.num_blocks)
            assert strategy.count_peak_blocks(position + 1) == peak, f"count_peak_blocks({position + 1}) is not {peak}"
    test_settings = settings(
        max_examples=max_examples, stateful_step_count=60, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(lambda: CacheStateMachine(strategies), settings=test_settings)  # type: ignore[arg-type]


def check_identities(usage: CacheUsage, strategies: Sequence[CacheStrategy]) -> None:
    """Assert both accounting identities."""
    used_bytes = sum(usage.active_bytes.values()) + sum(usage.reusable_bytes.values())
    assert usage.budget_bytes == used_bytes + usage.free_bytes, f"budget != active + reusable + free in {usage}"
    for kind, formula_bytes in compute_formula_bytes_by_kind(strategies, usage.sequence_lengths).items():
        expected_bytes = formula_bytes + usage.padding_bytes[kind] - usage.shared_bytes[kind]
        assert usage.active_bytes[kind] == expected_bytes, (
            f"active != formula + padding − shared for {kind}, where the formula is {formula_bytes}, in {usage}"
        )
        assert usage.padding_bytes[kind] >= 0, f"the padding of {kind} is negative in {usage}"


class _InlineExecutor(Executor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return make_done_future(function(*args, **kwargs))


class _InlineDiskTier(DiskTier):
    """It has no threads, so that a run can be repeated."""

    is_slow = False

    def _create_executor(self, num_threads: int) -> Executor:
        return _InlineExecutor()


class CacheStateMachine(RuleBasedStateMachine):
    """A cache manager and its tiers, over pages that each hold a digest of the prefix that they were computed from."""

    def __init__(self, strategies: Sequence[CacheStrategy]) -> None:
        super().__init__()
        self._layout = CacheLayout(strategies)
        self._directory = Path(tempfile.mkdtemp())

    def teardown(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    @initialize(
        num_sequences=st.integers(1, 4),
        enable_prefix_caching=st.sampled_from([True, True, True, False]),
        tier_names=st.sampled_from([("disk",), ("host", "disk"), ("host",), ()]),
    )
    def configure(self, num_sequences: int, enable_prefix_caching: bool, tier_names: tuple[str, ...]) -> None:
        self._num_pages = num_sequences * self._layout.count_peak_pages(_SEQUENCE_LENGTH)
        self._enable_prefix_caching = enable_prefix_caching
        self._tier_names = tier_names
        self.restart()

    @precondition(lambda self: "disk" in self._tier_names and self._manager.tiers.tiers and self._list_files())
    @rule()
    def restart(self) -> None:
        """Only the disk's files survive."""
        page_bytes = self._layout.page_bytes
        self._pages = np.zeros((self._num_pages, page_bytes), np.uint8)
        self._waiting: list[SequenceCacheState] = []
        page_io = HostPageIO(self._pages)
        tiers: list[Tier] = []
        if "host" in self._tier_names:
            tiers.append(HostTier(page_io, 2 * self._pages.nbytes))
        if "disk" in self._tier_names:
            store = DiskStore(self._directory, OVERHEAD_BYTES + 3 * self._num_pages * compute_file_bytes(page_bytes))
            tiers.append(_InlineDiskTier(store, self._layout, page_io, fingerprint=b""))
        self._manager = CacheManager(self._layout, self._pages.nbytes, self._enable_prefix_caching, tiers=tiers)

    @rule(prefix_length=_PREFIX_LENGTHS, suffix=_SUFFIXES, scope=_SCOPES)
    def submit_sequence(self, prefix_length: int, suffix: list[int], scope: CacheScope) -> None:
        self._admit(SequenceCacheState(self._layout, [_COMMON_TOKEN] * prefix_length + suffix, scope))

    @rule(prefix_length=_PREFIX_LENGTHS, suffix=_SUFFIXES, scope=_SCOPES)
    def run_whole_request(self, prefix_length: int, suffix: list[int], scope: CacheScope) -> None:
        state = SequenceCacheState(self._layout, [_COMMON_TOKEN] * prefix_length + suffix, scope)
        self._admit(state)
        if self._manager.tiers.restorer.is_pending(state):
            self._manager.tiers.advance()
            self._waiting.remove(state)
            self._admit(state)
        if state in self._manager.sequences:
            while state.num_computed_tokens < state.num_prompt_tokens and self._run_step({state: _SEQUENCE_LENGTH}):
                pass
            self._manager.release(state)
            self._manager.tiers.advance()

    @precondition(lambda self: self._waiting)
    @rule(is_aborted=st.sampled_from([False, False, False, True]))
    def resume_sequence(self, is_aborted: bool) -> None:
        state = self._waiting.pop(0)
        if is_aborted:
            self._manager.tiers.restorer.end(state)
        else:
            self._admit(state)

    @precondition(lambda self: self._manager.tiers.has_work)
    @rule(num_pages=st.integers(1, 8))
    def transfer_blocks(self, num_pages: int) -> None:
        self._manager.tiers.advance(num_pages * self._layout.page_bytes)

    @precondition(lambda self: self._list_files())
    @rule(index=st.integers(0, 50), damage=st.sampled_from(["flip", "truncate", "swap", "delete", "delete all"]))
    def damage_disk(self, index: int, damage: str) -> None:
        files = self._list_files()
        file = files[index % len(files)]
        content = bytearray(file.read_bytes())
        if damage == "delete all":
            shutil.rmtree(self._directory)
        elif damage == "delete":
            file.unlink()
        elif damage == "swap":
            file.write_bytes(files[index % len(files) - 1].read_bytes()[: len(content)])
        elif damage == "truncate":
            file.write_bytes(content[: index % max(1, len(content))])
        elif content:
            content[index % len(content)] ^= 1
            file.write_bytes(content)

    @rule(scope=_SCOPES)
    def clear_tenant(self, scope: CacheScope) -> None:
        assert all(result.result() for result in self._manager.clear_tenant(scope.tenant))
        probe = SequenceCacheState(self._layout, [_COMMON_TOKEN] * _SEQUENCE_LENGTH, scope)
        assert self._manager.find_longest_cache_hit(probe) == 0
        assert not self._manager.start_restore(probe, 0, 1), "a tier still has the tenant's state"
        self._manager.tiers.restorer.end(probe)

    @precondition(lambda self: self._manager.sequences)
    @rule(token_budgets=st.lists(st.integers(0, 12), min_size=4, max_size=4))
    def run_step(self, token_budgets: list[int]) -> None:
        self._run_step(dict(zip(self._manager.sequences, token_budgets, strict=False)))

    @precondition(lambda self: self._manager.sequences)
    @rule(data=st.data(), is_preemption=st.booleans())
    def release_sequence(self, data: st.DataObject, is_preemption: bool) -> None:
        state = data.draw(st.sampled_from(list(self._manager.sequences)))
        self._manager.release(state)
        if is_preemption:
            self._waiting.append(state)

    @invariant()
    def check_accounting_identities(self) -> None:
        check_identities(measure_cache_usage(self._manager), self._layout.strategies)

    @invariant()
    def check_counters_against_a_recount(self) -> None:
        usage = measure_cache_usage(self._manager)
        pool = self._manager.pool
        page_bytes = self._layout.page_bytes
        references = Counter(
            page for state in self._manager.sequences for table in state.tables for page in table.pages
        )
        cached = {page for blocks in pool.cached_blocks.values() for block in blocks.values() for page in block.pages}
        assert sum(usage.active_bytes.values()) == len(references) * page_bytes
        assert sum(usage.shared_bytes.values()) == (references.total() - len(references)) * page_bytes
        assert sum(usage.reusable_bytes.values()) == len(cached - set(references)) * page_bytes
        assert all(0 <= page < pool.num_pages for page in references)

    @invariant()
    def check_tier_budgets(self) -> None:
        for tier in self._manager.tiers.tiers:
            assert tier.used_bytes <= tier.budget_bytes
            if tier.name == "disk":
                assert sum(file.stat().st_size for file in self._list_files()) <= tier.used_bytes

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.glob("*/*/*"))

    def _admit(self, state: SequenceCacheState) -> None:
        manager = self._manager
        hit_length = manager.find_longest_cache_hit(state)
        length = len(state.token_ids)
        is_loading = manager.tiers.restorer.is_pending(state) or manager.start_restore(state, hit_length, length)
        if is_loading or not manager.admit(state, hit_length, length):
            self._waiting.append(state)

    def _run_step(self, token_budgets: dict[SequenceCacheState, int]) -> bool:
        """Returns whether any token was computed."""
        scheduled = {}
        for state, token_budget in token_budgets.items():
            num_tokens = min(token_budget, len(state.token_ids) - state.num_computed_tokens)
            if num_tokens and (num_allocated := self._manager.allocate_slots(state, num_tokens)):
                scheduled[state] = num_allocated
        for source, destination in self._manager.pop_page_copies():
            self._pages[destination] = self._pages[source]
        for state, num_tokens in scheduled.items():
            self._compute_tokens(state, state.num_computed_tokens, state.num_computed_tokens + num_tokens)
        for state, num_tokens in scheduled.items():
            self._manager.commit_tokens(state, num_tokens)
            if state.num_computed_tokens == len(state.token_ids):
                state.token_ids.append(_COMMON_TOKEN)
        return bool(scheduled)

    def _compute_tokens(self, state: SequenceCacheState, start: int, stop: int) -> None:
        """Check the pages that computing the tokens [start, stop) reads, and record what it writes."""
        block_size = self._layout.block_size
        for table_index, table in enumerate(state.tables):
            strategy = table.strategy
            if isinstance(strategy, PagedKV):
                strategy.list_first_visible(table.block_range, start, stop)
            required = strategy.get_required_blocks(start, stop)
            for index in [*range(required.num_pinned), *range(required.start, required.stop)]:
                block = table.get_block(index)
                block_start = 0 if strategy.updates_in_place else index * block_size
                block_stop = stop if strategy.updates_in_place else (index + 1) * block_size
                for page_index, page in enumerate(block.pages):
                    content = self._pages[page, : min(_DIGEST_BYTES, table.layout.used_bytes_by_page[page_index])]
                    location = (state.scope.salt, table_index, page_index)
                    if start > block_start:
                        expected = _hash_page(location, state.token_ids[: min(start, block_stop)])
                        assert list(content) == expected[: len(content)], "a page doesn't hold the sequence's prefix"
                    if start < block_stop:
                        assert block.ref_count == 1 and block.block_hash is None, "a shared block is written"
                        content[:] = _hash_page(location, state.token_ids[: min(stop, block_stop)])[: len(content)]


def _hash_page(location: object, token_ids: list[int]) -> list[int]:
    return list(sha256(repr((location, token_ids)).encode()).digest())
