"""Decides which reusable state is evicted: that with the least expected saving for each byte.

State is retained in units of resume points. A resume point is a prefix at which every strategy has the blocks that it
requires: all earlier blocks under full attention, the last few in a window, and a snapshot of a recurrent state. Blocks
that no resume point requires are not retained, and the pool evicts those first. When it has none left, the policy
drops the resume point with the lowest value:

    hit density · share of its hits that no deeper point would serve · tokens that it saves / pages that only it retains
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cache.block_pool import Block, BlockPool
from cache.block_table import SequenceCacheState
from cache.layout import CacheLayout
from cache.prefix_tree import NodeKind, PrefixMatch, PrefixNode, PrefixTree
from cache.retention import select_protected
from cache.reuse_model import (
    COMPLETION,
    EXTENSION,
    NEW_PROMPT,
    NO_INTERVAL,
    Features,
    ReuseModel,
    quantize_length,
    quantize_use_count,
)

#: All values are computed again after as many requests as this fraction of the resume points. So a request costs a
#: constant number of evaluations and heap operations, amortized.
REBUILD_FRACTION = 1 / 64
#: Each turn adds nodes to a chat, so one long chat would otherwise displace all that the reuse model has observed.
MAX_INTERVALS_PER_REQUEST = 32

#: The prior probability that a request which passes a resume point can use no deeper one.
PRIOR_RESUME_SHARE = 0.3
SUPERSEDED_RESUME_SHARE = 0.001
MAX_SHARE_SAMPLES = 256  # the length of the moving average


class _Rank(NamedTuple):
    """The lowest is dropped first."""

    is_protected: bool
    value: float
    last_use: int
    negated_depth: int


class EvictionPolicy:
    def __init__(self, pool: BlockPool, layout: CacheLayout, clock: Callable[[], float]) -> None:
        """`clock` returns seconds, and is used only for retention."""
        self._pool = pool
        self._layout = layout
        self._clock = clock
        self._tree = PrefixTree()
        self._reuse_model = ReuseModel()
        self._num_tokens_seen = 0  # the reuse model's clock
        self._pages_per_block = sum(block.num_pages for block in layout.growing_blocks)
        self._resume_shares: dict[tuple[NodeKind, int, bool], tuple[float, int]] = {}  # the mean, and its samples

        self._points: dict[PrefixNode, int] = {}  # each resume point, with the serial of its valid heap entry
        self._changed_points: dict[PrefixNode, None] = {}
        self._heap: list[tuple[_Rank, int, PrefixNode]] = []
        self._serials = itertools.count()
        self._unprotected: set[PrefixNode] = set()  # points whose retention exceeds their tenant's cap
        self._num_requests_since_rebuild = math.inf
        self._holds: dict[object, list[Block]] = {}  # by owner

    def record_request(self, state: SequenceCacheState) -> PrefixMatch:
        """Record that a new request uses the known part of its prompt."""
        self._num_tokens_seen += state.num_prompt_tokens
        self._num_requests_since_rebuild += 1
        path = self._find_path(state, (state.num_prompt_tokens - 1) // self._layout.block_size)
        deepest_point = next((node for node in reversed(path) if node.was_resume_point), None)
        for distance, node in enumerate(reversed(path)):
            if node.was_resume_point and node.children and self._layout.bounded_blocks:
                self._record_resume_share(node, is_deepest=node is deepest_point)
            node.use_count += 1
            features = node.features._replace(
                previous_interval=quantize_length(self._num_tokens_seen - node.last_use),
                usage=quantize_use_count(node.use_count),
                prompt_length=quantize_length(state.num_prompt_tokens),
            )
            node.last_use = self._num_tokens_seen
            self._reuse_model.close_interval(node.interval, node.last_use)
            node.features = features
            node.interval = NO_INTERVAL
            if distance < MAX_INTERVALS_PER_REQUEST or node is path[0]:
                self._open_interval(node, features)
            if node.blocks is None:
                self._tree.add_to_history(node)
            self._mark_changed(node)
        if deepest_point:
            deepest_point.num_resumes += 1
        self._tree.prune()
        return PrefixMatch(
            num_known=path[-1].stop if path else 0, num_resumable=deepest_point.stop if deepest_point else 0
        )

    def add_resume_point(self, state: SequenceCacheState, num_blocks: int, kind: NodeKind) -> None:
        """Retain what a hit on the sequence's first `num_blocks` blocks requires, if all of that is cached."""
        hashes = state.hash_chain.hashes
        path = self._find_path(state, num_blocks)
        parent = path[-1] if path else self._tree.get_root(state.scope.tenant)
        if parent.stop < num_blocks:
            node = self._tree.add_child(parent, hashes, num_blocks)
            node.kind = kind
            node.last_use = self._num_tokens_seen
            self._open_interval(node, self._describe_new_node(state, kind))
            self._tree.add_to_history(node)
            path.append(node)
        if not path:
            return
        cached = self._pool.cached_blocks
        new_nodes = [node for node in path if node.blocks is None]
        try:
            resume_blocks = [
                cached[layout][hashes[index]]
                for layout in self._layout.bounded_blocks
                for index in layout.list_required_indices(num_blocks)
            ]
            new_blocks = [self._list_growing_blocks(node, hashes) for node in new_nodes]
        except KeyError:
            return

        for node, blocks in zip(new_nodes, new_blocks, strict=True):
            assert node.parent
            node.blocks = blocks
            node.parent.retained_children[node] = None
            self._tree.remove_from_history(node)
            self._pool.retain(itertools.chain.from_iterable(blocks))
            if not self._layout.bounded_blocks:
                self._set_resume_blocks(node, [])
        self._set_resume_blocks(path[-1], resume_blocks)
        self._mark_changed(_find_previous_point(path[-1]))

    def record_release(self, state: SequenceCacheState, num_blocks: int) -> None:
        """Restart the ages of the sequence's first `num_blocks` blocks, and apply its retention to them."""
        num_generated = max(0, state.num_computed_tokens - state.num_prompt_tokens)
        self._num_tokens_seen += num_generated
        expiry = self._clock() + state.scope.retention_seconds
        for node in self._find_path(state, num_blocks):
            node.last_use = self._num_tokens_seen
            node.features = node.features._replace(completion_length=quantize_length(num_generated))
            self._reuse_model.update_interval(node.interval, node.features, node.last_use, node.num_blocks)
            if state.scope.retention_seconds:
                node.expiry = max(node.expiry, expiry)
            self._mark_changed(node)

    def hold(self, owner: object, blocks: list[Block]) -> None:
        """Retain blocks that a request in progress may need. They are dropped only after every resume point."""
        self._pool.retain(blocks)
        self._holds.setdefault(owner, []).extend(blocks)

    def release_hold(self, owner: object) -> list[Block]:
        blocks = self._holds.pop(owner, [])
        self._pool.unretain(reversed(blocks))
        return blocks

    def drop_lowest(self) -> None:
        """Stop retaining the resume point with the lowest rank or, if there is none, the oldest hold."""
        if not self._points:
            self.release_hold(next(iter(self._holds)))
            return
        now = self._clock()
        if self._num_requests_since_rebuild > REBUILD_FRACTION * len(self._points):
            self._rebuild_heap(now)
        for node in self._changed_points:
            self._push(node, self._rank(node, now))
        self._changed_points.clear()
        while True:
            rank, serial, node = heapq.heappop(self._heap)
            if self._points.get(node) != serial:
                continue
            current_rank = self._rank(node, now)  # it rises when a neighbor is dropped
            if current_rank <= rank:
                self._drop(node)
                return
            self._push(node, current_rank)

    def forget_prefix(self, state: SequenceCacheState, first_block: int) -> None:
        """Remove the sequence's blocks from `first_block` on, and every continuation of them, from the history."""
        self._find_path(state, first_block)  # splits the node that contains `first_block`
        path = self._find_path(state, min(first_block + 1, len(state.hash_chain.hashes)))
        if path and path[-1].start == first_block:
            self._forget_subtrees([path[-1]])

    def forget_tenant(self, tenant: bytes) -> None:
        self._forget_subtrees(list(self._tree.get_root(tenant).children.values()))

    def _forget_subtrees(self, roots: Iterable[PrefixNode]) -> None:
        for root in roots:
            for node in list(root.iter_subtree()):
                if node.resume_blocks is not None:
                    self._drop(node)
            self._tree.remove_subtree(root)

    def _find_path(self, state: SequenceCacheState, num_blocks: int) -> list[PrefixNode]:
        """Return the nodes of the known part of the sequence's first `num_blocks` blocks, split where that ends."""
        path, num_known = self._tree.match_prefix(state.scope.tenant, state.hash_chain.hashes, num_blocks)
        if path and path[-1].stop > num_known:
            tail = path[-1]
            head = self._tree.split(tail, num_known)
            self._reuse_model.update_interval(tail.interval, tail.features, tail.last_use, tail.num_blocks)
            self._open_interval(head, tail.features)
            if not self._layout.bounded_blocks:  # a hit can end at any block
                head.was_resume_point = tail.was_resume_point
                if head.blocks is not None:
                    self._set_resume_blocks(head, [])
            path[-1] = head
        return path

    def _list_growing_blocks(self, node: PrefixNode, hashes: list[bytes]) -> list[tuple[Block, ...]]:
        """Raises `KeyError` if one of them is not cached."""
        hashes = hashes[node.start : node.stop]
        columns = [map(self._pool.cached_blocks[layout].__getitem__, hashes) for layout in self._layout.growing_blocks]
        return list(zip(*columns, strict=True))

    def _describe_new_node(self, state: SequenceCacheState, kind: NodeKind) -> Features:
        assert state.history_match
        usage = NEW_PROMPT
        if kind == "completion":
            usage = COMPLETION
        elif 2 * state.history_match.num_known * self._layout.block_size > state.num_prompt_tokens:
            usage = EXTENSION
        return Features(usage=usage, prompt_length=quantize_length(state.num_prompt_tokens))

    def _open_interval(self, node: PrefixNode, features: Features) -> None:
        node.features = features
        node.interval = self._reuse_model.open_interval(features, node.last_use, node.num_blocks)

    def _record_resume_share(self, node: PrefixNode, is_deepest: bool) -> None:
        share, num_samples = self._get_resume_share(node)
        num_samples = min(num_samples + 1, MAX_SHARE_SAMPLES)
        self._resume_shares[_get_share_key(node)] = (share + (is_deepest - share) / num_samples, num_samples)

    def _get_resume_share(self, node: PrefixNode) -> tuple[float, int]:
        prior = SUPERSEDED_RESUME_SHARE if _is_superseded(node) else PRIOR_RESUME_SHARE
        return self._resume_shares.get(_get_share_key(node), (prior, 1))

    def _set_resume_blocks(self, node: PrefixNode, blocks: list[Block]) -> None:
        self._pool.retain(blocks)
        self._pool.unretain(node.resume_blocks or ())
        node.resume_blocks = blocks
        node.was_resume_point = True
        self._points[node] = -1
        self._mark_changed(node)

    def _mark_changed(self, node: PrefixNode) -> None:
        if node in self._points:
            self._changed_points[node] = None

    def _push(self, node: PrefixNode, rank: _Rank) -> None:
        self._points[node] = next(self._serials)
        heapq.heappush(self._heap, (rank, self._points[node], node))

    def _rebuild_heap(self, now: float) -> None:
        self._num_requests_since_rebuild = 0
        self._reuse_model.refresh(self._num_tokens_seen)
        claims: defaultdict[bytes, list[tuple[PrefixNode, int]]] = defaultdict(list)
        unexpired = [node for node in self._points if _has_retention(node, now)]
        for node in sorted(unexpired, key=lambda node: (-node.last_use, node.stop)):
            num_pages = (node.stop - _find_previous_point(node).stop) * self._pages_per_block
            num_pages += sum(block.layout.num_pages // block.num_retainers for block in node.resume_blocks or ())
            claims[node.tenant].append((node, num_pages))
        self._unprotected = set(unexpired) - select_protected(claims, self._pool.num_pages)
        self._heap.clear()
        self._changed_points = dict.fromkeys(self._points)

    def _rank(self, node: PrefixNode, now: float) -> _Rank:
        assert node.resume_blocks is not None
        saved_blocks = node.stop - _find_previous_point(node).stop
        num_pages = sum(block.layout.num_pages for block in node.resume_blocks if block.num_retainers == 1)
        if not node.retained_children:
            num_pages += saved_blocks * self._pages_per_block
        value = math.inf
        if num_pages:
            density = self._reuse_model.get_hit_density(node.features, self._num_tokens_seen - node.last_use)
            value = density * self._compute_exclusive_share(node) * (saved_blocks / num_pages)
        is_protected = _has_retention(node, now) and node not in self._unprotected
        return _Rank(is_protected or not num_pages, value, node.last_use, -node.stop)

    def _compute_exclusive_share(self, node: PrefixNode) -> float:
        """Return the share of the node's reuses that no deeper resume point would serve."""
        if not node.retained_children:
            return 1
        deeper_share = 1 - self._get_resume_share(node)[0]
        while len(node.retained_children) == 1:
            [node] = node.retained_children
            if node.resume_blocks is not None:
                break
            if node.was_resume_point:
                deeper_share *= 1 - self._get_resume_share(node)[0]
        return 1 - deeper_share

    def _drop(self, node: PrefixNode) -> None:
        """The blocks stay cached until the pool needs their pages, which it takes from the prefix's end first."""
        assert node.resume_blocks is not None
        self._pool.unretain(node.resume_blocks)
        node.resume_blocks = None
        del self._points[node]
        self._changed_points.pop(node, None)
        previous_point = _find_previous_point(node)
        while node.parent and node.resume_blocks is None and not node.retained_children:
            assert node.blocks is not None
            self._pool.unretain(itertools.chain.from_iterable(reversed(node.blocks)))
            node.blocks = None
            del node.parent.retained_children[node]
            self._tree.add_to_history(node)
            node = node.parent
        self._mark_changed(previous_point)


def _find_previous_point(node: PrefixNode) -> PrefixNode:
    """Return the nearest ancestor that is a resume point, or the root."""
    assert node.parent
    node = node.parent
    while node.parent and node.resume_blocks is None:
        node = node.parent
    return node


def _get_share_key(node: PrefixNode) -> tuple[NodeKind, int, bool]:
    return node.kind, min(node.num_resumes, 2), node.use_count > 1


def _is_superseded(node: PrefixNode) -> bool:
    """Whether the node ends an earlier turn of a chat, which has since been continued."""
    return node.kind != "branch" and node.use_count > 1 and node.num_resumes < 2


def _has_retention(node: PrefixNode, now: float) -> bool:
    """The snapshots and windows of earlier turns are not protected."""
    return node.expiry > now and not (node.resume_blocks and node.retained_children and _is_superseded(node))
