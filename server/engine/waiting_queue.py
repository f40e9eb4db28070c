"""The sequences that hold no state, and the rules for admitting them to the cache."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from cache.manager import CacheManager
from server.engine.sequence import Sequence

HEADROOM_TOKENS = 32  # an admission must leave every running sequence capacity for this many more tokens
MAX_BYPASSES = 64  # admissions ahead of the queue's head, after which the head must be admitted first
MAX_PRIORITY_BYPASSES = 1024  # later arrivals that may be queued ahead of a sequence, so that none starves
MAX_PREFIX_CANDIDATES = 32  # waiting sequences that an admitted one is compared with, to schedule snapshots
MAX_ESTIMATED_TOKENS = 1 << 16  # prompt tokens that one step hashes to estimate prefix hits


class WaitingQueue:
    """Sequences in the order of their priority and then their arrival, after any preempted ones."""

    def __init__(self, cache: CacheManager) -> None:
        self._cache = cache
        self._sequences: deque[Sequence] = deque()
        self._unestimated: deque[Sequence] = deque()
        #: The free pages with which each sequence last failed to fit. A lookup is repeated only once there are more.
        self._failed_capacity: dict[Sequence, int] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def append(self, sequence: Sequence) -> None:
        index = len(self._sequences)
        for other in reversed(self._sequences):
            if other.request.priority <= sequence.request.priority:
                break
            if other.num_priority_bypasses == MAX_PRIORITY_BYPASSES:
                break
            other.num_priority_bypasses += 1
            index -= 1
        self._sequences.insert(index, sequence)
        self._unestimated.append(sequence)

    def prepend(self, sequence: Sequence) -> None:
        self._sequences.appendleft(sequence)
        self._unestimated.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)
        self._failed_capacity.pop(sequence, None)
        self._cache.tiers.restorer.end(sequence.cache_state)
        if sequence in self._unestimated:
            self._unestimated.remove(sequence)

    def reset_failures(self) -> None:
        """Call when a running sequence releases its blocks, which changes what the others would share."""
        self._failed_capacity.clear()

    def estimate_prefix_hits(self) -> None:
        """Look up new sequences, so that a long prompt that is mostly cached ranks as a short one."""
        num_tokens = 0
        while self._unestimated and num_tokens < MAX_ESTIMATED_TOKENS:
            sequence = self._unestimated.popleft()
            sequence.expected_hit_length = self._find_hit(sequence)
            num_tokens += len(sequence.token_ids)

    def list_candidates(self) -> list[Sequence]:
        """The sequences that are not waiting for a running one to compute their prefix, or for a tier to load it."""
        return [sequence for sequence in self._sequences if not self.is_deferred(sequence)]

    def is_deferred(self, sequence: Sequence) -> bool:
        if sequence.awaited_prefix is None:
            return self._cache.tiers.restorer.is_pending(sequence.cache_state)
        leader, length = sequence.awaited_prefix
        if leader.cache_state in self._cache.sequences and leader.num_verified_tokens < length:
            return True
        sequence.awaited_prefix = None
        return False

    def find_starved_head(self) -> Sequence | None:
        """The queue's head, if it has been bypassed `MAX_BYPASSES` times."""
        head = self._find_head()
        return head if head and head.num_bypasses >= MAX_BYPASSES else None

    def try_admit(self, sequence: Sequence, num_reserved_pages: int, leaders: Iterable[Sequence]) -> bool:
        """Give `sequence` its prefix hit and remove it from the queue, if it fits beside `num_reserved_pages`.

        If one of the `leaders` is computing more of its prefix, the sequence is deferred until that is cached.
        It is also deferred while a tier loads more of it.
        """
        capacity = self._cache.num_unreserved_pages - num_reserved_pages
        if sequence in self._failed_capacity and capacity <= self._failed_capacity[sequence]:
            return False
        hit = self._find_hit(sequence)
        sequence.expected_hit_length = hit
        length = get_reserved_length(sequence)
        if not sequence.is_scoring_prompt:
            if self._defer(sequence, hit, leaders):
                return False
            if self._cache.start_restore(sequence.cache_state, hit, length, num_reserved_pages):
                return False
        if not self._cache.admit(sequence.cache_state, hit, length, num_reserved_pages):
            self._failed_capacity[sequence] = capacity
            return False

        head = self._find_head()
        assert head is not None
        head.num_bypasses += 1
        sequence.num_bypasses = 0
        sequence.num_verified_tokens = hit
        self.remove(sequence)
        followers = (other.cache_state for other in islice(self._sequences, MAX_PREFIX_CANDIDATES))
        self._cache.schedule_branch_snapshots(sequence.cache_state, followers)
        return True

    def _find_head(self) -> Sequence | None:
        return next((sequence for sequence in self._sequences if not self.is_deferred(sequence)), None)

    def _find_hit(self, sequence: Sequence) -> int:
        return 0 if sequence.is_scoring_prompt else self._cache.find_longest_cache_hit(sequence.cache_state)

    def _defer(self, sequence: Sequence, hit: int, leaders: Iterable[Sequence]) -> bool:
        for leader in leaders:
            shared = self._cache.count_shared_tokens(sequence.cache_state, leader.cache_state)
            computed = leader.cache_state.num_computed_tokens
            if shared > max(hit, computed):
                self._cache.schedule_branch_snapshots(leader.cache_state, [sequence.cache_state])
                sequence.awaited_prefix = (leader, shared)
                return True
            # Where steps overlap, the hit may include blocks of a step that can still turn out to be non-finite.
            if min(shared, hit, computed) > leader.num_verified_tokens:
                sequence.awaited_prefix = (leader, min(shared, computed))
                return True
        return False


def get_reserved_length(sequence: Sequence) -> int:
    """The length for which an admitted sequence has pages reserved."""
    return min(len(sequence.token_ids) + HEADROOM_TOKENS, sequence.max_computed_tokens)
