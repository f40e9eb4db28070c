"""A radix tree of the prefixes that have been computed. It outlives their blocks, and so is also the cache's history.

The tree only informs eviction and the miss reasons. A hit is always found by its full hashes, in the block pool.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cache.block_pool import Block
from cache.reuse_model import Features

DIGEST_BYTES = 8  # of each block hash
#: The limits of the nodes that retain no blocks.
MAX_HISTORY_NODES = 1 << 15
MAX_HISTORY_BLOCKS = 1 << 22

#: What ends at a node's last block. A suffix is the part of a prompt that a chat template may drop in the next turn.
NodeKind = Literal["branch", "before_suffix", "prompt", "completion"]


class PrefixMatch(NamedTuple):
    """How many blocks of a prompt earlier requests have computed, whether or not they are still cached."""

    num_known: int
    num_resumable: int  # up to the deepest node that has been a resume point


@dataclass(eq=False, slots=True, kw_only=True)
class PrefixNode:
    """The blocks [start, stop) of a prefix, which every request so far has used together."""

    parent: "PrefixNode | None" = None
    children: dict[bytes, "PrefixNode"] = field(default_factory=dict)  # by their first digests
    tenant: bytes
    start: int = 0
    stop: int = 0
    digests: bytes = b""
    kind: NodeKind = "branch"

    use_count: int = 1
    num_resumes: int = 0  # the uses in which this was the deepest resume point
    last_use: int = 0
    features: Features = field(default_factory=Features)
    interval: int = 0  # its open interval in the `ReuseModel`
    expiry: float = 0.0  # of its retention
    was_resume_point: bool = False

    #: The blocks of the strategies that keep every token, by block index, while a resume point requires them.
    blocks: list[tuple[Block, ...]] | None = None
    #: The blocks that the other strategies require at `stop`, while this node is a resume point.
    resume_blocks: list[Block] | None = None
    retained_children: dict["PrefixNode", None] = field(default_factory=dict)  # those that have `blocks`

    @property
    def num_blocks(self) -> int:
        return self.stop - self.start

    def iter_subtree(self) -> Iterator["PrefixNode"]:
        """Yield this node and its descendants, each before its children."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()


class PrefixTree:
    def __init__(self) -> None:
        self._roots: dict[bytes, PrefixNode] = {}  # by tenant
        self._history: OrderedDict[PrefixNode, int] = OrderedDict()  # each one's number of blocks, oldest first
        self._num_history_blocks = 0

    def get_root(self, tenant: bytes) -> PrefixNode:
        if tenant not in self._roots:
            self._roots[tenant] = PrefixNode(tenant=tenant, blocks=[])
        return self._roots[tenant]

    def match_prefix(self, tenant: bytes, hashes: list[bytes], num_blocks: int) -> tuple[list[PrefixNode], int]:
        """Return the nodes that share blocks with `hashes[:num_blocks]`, and the number of shared blocks.

        The last node may continue beyond them.
        """
        path: list[PrefixNode] = []
        node = self.get_root(tenant)
        while node.stop < num_blocks and (child := node.children.get(hashes[node.stop][:DIGEST_BYTES])):
            node = child
            path.append(node)
            if node.stop > num_blocks or not hashes[node.stop - 1].startswith(node.digests[-DIGEST_BYTES:]):
                return path, _find_divergence(node, hashes, num_blocks)
        return path, node.stop

    def add_child(self, parent: PrefixNode, hashes: list[bytes], stop: int) -> PrefixNode:
        digests = b"".join([block_hash[:DIGEST_BYTES] for block_hash in hashes[parent.stop : stop]])
        node = PrefixNode(parent=parent, tenant=parent.tenant, start=parent.stop, stop=stop, digests=digests)
        parent.children[digests[:DIGEST_BYTES]] = node
        return node

    def split(self, node: PrefixNode, index: int) -> PrefixNode:
        """Move the blocks of `node` before `index` to a new parent, which has the same statistics, and return that."""
        parent = node.parent
        assert parent
        num_moved = index - node.start
        head = replace(
            node,
            stop=index,
            digests=node.digests[: num_moved * DIGEST_BYTES],
            kind="branch",
            num_resumes=0,
            was_resume_point=False,
            resume_blocks=None,
            retained_children={},
        )
        node.parent = head
        node.start = index
        node.digests = node.digests[num_moved * DIGEST_BYTES :]
        head.children = {node.digests[:DIGEST_BYTES]: node}
        parent.children[head.digests[:DIGEST_BYTES]] = head
        if node.blocks is None:
            self.add_to_history(node)
            self.add_to_history(head)
            return head
        head.blocks = node.blocks[:num_moved]
        node.blocks = node.blocks[num_moved:]
        head.retained_children[node] = None
        del parent.retained_children[node]
        parent.retained_children[head] = None
        return head

    def add_to_history(self, node: PrefixNode) -> None:
        """Make `node`, which retains no blocks, the last that `prune` removes."""
        self.remove_from_history(node)
        self._history[node] = node.num_blocks
        self._num_history_blocks += node.num_blocks

    def remove_from_history(self, node: PrefixNode) -> None:
        self._num_history_blocks -= self._history.pop(node, 0)

    def prune(self) -> None:
        while len(self._history) > MAX_HISTORY_NODES or self._num_history_blocks > MAX_HISTORY_BLOCKS:
            self.remove_subtree(next(iter(self._history)))

    def remove_subtree(self, node: PrefixNode) -> None:
        """None of its nodes may retain blocks."""
        assert node.parent
        del node.parent.children[node.digests[:DIGEST_BYTES]]
        for descendant in node.iter_subtree():
            self.remove_from_history(descendant)


def _find_divergence(node: PrefixNode, hashes: list[bytes], num_blocks: int) -> int:
    """After their first difference, two hash chains differ in every block, so a binary search finds it."""

    def differs(index: int) -> bool:
        return not node.digests.startswith(hashes[index][:DIGEST_BYTES], (index - node.start) * DIGEST_BYTES)

    return node.start + bisect_left(range(node.start, min(node.stop, num_blocks)), True, key=differs)
