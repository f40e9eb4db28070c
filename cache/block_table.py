"""The blocks that one sequence references."""

from array import array
from typing import NamedTuple

from cache.block_hash import BlockHashChain
from cache.block_pool import Block
from cache.layout import BlockLayout, CacheLayout
from cache.prefix_tree import NodeKind, PrefixMatch
from cache.strategies.base import BlockRange

NO_BLOCKS = BlockRange(num_pinned=0, start=0, stop=0)


class CacheScope(NamedTuple):
    """How a request uses the prefix cache."""

    salt: bytes = b""  # sequences share blocks only if their salts are equal
    tenant: bytes = b""  # who may delete the blocks, and is charged for retention. Equal salts imply equal tenants
    retention_seconds: float = 0.0


class BlockTable:
    """One strategy's blocks for one sequence: the pinned blocks, followed by those from `block_range.start` on."""

    def __init__(self, layout: BlockLayout) -> None:
        self.layout = layout
        self.strategy = layout.strategy
        self.block_range = NO_BLOCKS
        self.blocks: list[Block] = []
        self.pages = array("i")  # the blocks' pages in order, as the kernels read them

    def append(self, block: Block) -> None:
        self.blocks.append(block)
        self.pages.extend(block.pages)

    def remove(self, start: int, stop: int) -> list[Block]:
        """Remove and return the table entries [start, stop)."""
        removed = self.blocks[start:stop]
        del self.blocks[start:stop]
        del self.pages[start * self.layout.num_pages : stop * self.layout.num_pages]
        return removed

    def get_block(self, index: int) -> Block:
        """Return the block with this index in the sequence, which must be within `block_range`."""
        return self.blocks[self._get_entry(index)]

    def set_block(self, index: int, block: Block) -> None:
        entry = self._get_entry(index)
        self.blocks[entry] = block
        self.pages[entry * len(block.pages) : (entry + 1) * len(block.pages)] = array("i", block.pages)

    def _get_entry(self, index: int) -> int:
        return index if index < self.block_range.num_pinned else index - self.block_range.num_expired

    @property
    def needs_copy_on_write(self) -> bool:
        """Whether the next token would overwrite a recurrent state that is cached or shared."""
        return self.strategy.updates_in_place and any(
            block.block_hash is not None or block.ref_count > 1 for block in self.blocks
        )

    @property
    def shares_recurrent_state(self) -> bool:
        """Whether another sequence references this table's recurrent state, so that the copy can't be skipped."""
        return self.needs_copy_on_write and self.blocks[0].ref_count > 1


class SequenceCacheState:
    """A sequence's block tables, one for each strategy, and its position in the prefix cache."""

    def __init__(
        self, layout: CacheLayout, token_ids: list[int], scope: CacheScope, prompt_hashes: BlockHashChain | None = None
    ) -> None:
        """The caller keeps `token_ids` and appends generated tokens to it.

        Sequences with the same prompt and salt may share `prompt_hashes`, so that the prompt is hashed once.
        """
        self.token_ids = token_ids
        self.num_prompt_tokens = len(token_ids)
        self.num_computed_tokens = 0
        self.tables = [BlockTable(block) for block in layout.blocks]
        self.scope = scope
        self.hash_chain = BlockHashChain(scope.salt, layout.block_size)
        self.is_cacheable = True  # whether the blocks that it computes enter the prefix cache
        #: The lengths, in blocks, at which the sequence leaves a resume point, other than its final one.
        self.resume_points: dict[int, NodeKind] = {}
        self.num_resumable_blocks = 0  # the latest length, in blocks, at which it could leave one
        self.history_match: PrefixMatch | None = None  # set at its first admission
        self._block_size = layout.block_size
        self._prompt_hashes = prompt_hashes

    @property
    def num_pages(self) -> int:
        return sum(len(table.pages) for table in self.tables)

    def list_lookup_hashes(self) -> list[bytes]:
        """Return the hashes that a hit can cover. It never has the last token, since computing that yields logits."""
        self.hash_blocks(len(self.token_ids))
        return self.hash_chain.hashes[: (len(self.token_ids) - 1) // self._block_size]

    def hash_blocks(self, num_tokens: int) -> None:
        """Extend `hash_chain` over at least the full blocks among the first `num_tokens` tokens."""
        if self._prompt_hashes is not None:
            self._prompt_hashes.extend(self.token_ids, self.num_prompt_tokens)
            self.hash_chain.hashes = self._prompt_hashes.hashes.copy()
            self._prompt_hashes = None
        self.hash_chain.extend(self.token_ids, num_tokens)
