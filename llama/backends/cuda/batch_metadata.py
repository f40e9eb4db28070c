"""A batch as the kernels read it: one int32 array on the device, laid out for the graph that will run it.

    header │ token ids │ positions │ sampling params │ first visible │ worklists │ block tables │ page copies
    └───────────────────── sizes that depend only on the bucket ─────────────────┘

Logit adjustments, token masks, samples and non-finite flags have no useful size limit or are accessed only once, so
they stay in pinned host memory. The header has their addresses.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.batch import (
    FIRST_POSITION,
    FIRST_TOKEN,
    NUM_TOKENS,
    SAMPLE_WORDS,
    SAMPLING_PARAMS_WORDS,
    Batch,
    get_table_column,
)
from llama.backends.cuda.device import CudaDevice


class HeaderField(IntEnum):
    """Indices into the header, whose elements are int64."""

    NUM_TOKENS = 0
    NUM_LOGIT_ROWS = 1
    SAMPLES = 2
    NON_FINITE_FLAGS = 3
    LOGIT_ADJUSTMENTS = 4
    TOKEN_MASKS = 5
    WORDS_PER_MASK = 6


#: A worklist starts with two int64 values: its number of items, and the cache's address.
WORKLIST_HEADER_WORDS = 4
#: An item's words start with its sequence's first token, number of tokens and first position. `ITEM_BLOCK_TABLE` is an
#: offset from the start of the worklist, and `ITEM_FIRST_VISIBLE` is that of the sequence's first token.
ITEM_BLOCK_TABLE, ITEM_NUM_EXPIRED, ITEM_PART_INDEX, ITEM_NUM_PARTS, ITEM_FIRST_VISIBLE = range(3, 8)
ITEM_WORDS = 8
SECTION_ALIGNMENT_WORDS = 4  # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes

#: Each size of prefill has a bucket for this many sequences, and one for as many as it has tokens.
SMALL_BATCH_SEQUENCES = 16


class GraphBucket(NamedTuple):
    """The size that a batch is padded to. Without prefill, each sequence has one token and one logit row."""

    has_prefill: bool
    num_tokens: int
    num_sequences: int  # which is also the number of logit rows


class WorkItems(NamedTuple):
    """Arrays with one element for each item of a worklist."""

    sequence_indices: np.ndarray
    part_indices: np.ndarray
    num_parts: np.ndarray  # of the item's sequence


@dataclass(frozen=True, kw_only=True)
class Worklist(ABC):
    """Divides a batch's sequences into the parts that one kernel's programs process."""

    strategy_index: int

    @abstractmethod
    def get_capacity(self, bucket: GraphBucket) -> int:
        """Return the maximum number of items for a batch that fits `bucket`."""

    @abstractmethod
    def count_parts(self, batch: Batch) -> np.ndarray:
        """Return the number of parts of each sequence. It is zero for those that another kernel processes."""

    def list_items(self, batch: Batch) -> WorkItems:
        num_parts = self.count_parts(batch)
        return WorkItems(
            sequence_indices=np.arange(len(num_parts)).repeat(num_parts),
            part_indices=_concat_ranges(0, num_parts),
            num_parts=num_parts.repeat(num_parts),
        )


@dataclass(frozen=True, kw_only=True)
class DecodeWorklist(Worklist):
    """One item for each sequence that has one token."""

    def get_capacity(self, bucket: GraphBucket) -> int:
        return bucket.num_sequences

    def count_parts(self, batch: Batch) -> np.ndarray:
        return (batch.sequences[:, NUM_TOKENS] == 1).astype(np.int32)


@dataclass(frozen=True, kw_only=True)
class SplitKVWorklist(Worklist):
    """Splits the visible keys of the sequences that have one token into about `target_num_splits` equal parts."""

    target_num_splits: int  # for the whole batch
    min_split_keys: int
    max_splits: int  # for one sequence

    def get_capacity(self, bucket: GraphBucket) -> int:
        return min(bucket.num_sequences + self.target_num_splits, bucket.num_sequences * self.max_splits)

    def count_parts(self, batch: Batch) -> np.ndarray:
        sequences = batch.sequences
        first_visible = batch.first_visible[self.strategy_index][sequences[:, FIRST_TOKEN]]
        first_key = first_visible - first_visible % self.min_split_keys  # the kernel starts at a tile boundary
        num_keys = np.where(sequences[:, NUM_TOKENS] == 1, np.maximum(sequences[:, FIRST_POSITION] - first_key, 1), 0)
        split_keys = max(self.min_split_keys, ceil_div(int(num_keys.sum()), self.target_num_splits))
        return np.minimum(-(-num_keys // split_keys), self.max_splits)


@dataclass(frozen=True, kw_only=True)
class SplitKVReduceWorklist(Worklist):
    """One item for each sequence that `splits` divides. Its part index is the index of its first item in `splits`."""

    splits: SplitKVWorklist

    def get_capacity(self, bucket: GraphBucket) -> int:
        return bucket.num_sequences

    def count_parts(self, batch: Batch) -> np.ndarray:
        return self.splits.count_parts(batch)

    def list_items(self, batch: Batch) -> WorkItems:
        num_splits = self.count_parts(batch)
        (indices,) = (num_splits > 1).nonzero()
        first_splits = num_splits.cumsum() - num_splits
        return WorkItems(sequence_indices=indices, part_indices=first_splits[indices], num_parts=num_splits[indices])


@dataclass(frozen=True, kw_only=True)
class PrefillWorklist(Worklist):
    """Divides each sequence that has several tokens into tiles of `tile_tokens`."""

    tile_tokens: int

    def get_capacity(self, bucket: GraphBucket) -> int:
        return bucket.num_tokens // self.tile_tokens + bucket.num_sequences if bucket.has_prefill else 0

    def count_parts(self, batch: Batch) -> np.ndarray:
        num_tokens = batch.sequences[:, NUM_TOKENS]
        return np.where(num_tokens > 1, -(-num_tokens // self.tile_tokens), 0)


class StagingBuffers(NamedTuple):
    """Pinned host memory, which must stay allocated until its step has finished."""

    metadata: Tensor  # the contents of the device's array
    page_copies_offset: int  # into `metadata`
    samples: Tensor
    non_finite_flags: Tensor  # int32 [num_tokens]; the kernels set 1 for a token with a NaN or an infinity
    adjustments_and_masks: Tensor | None


class BatchLayout:
    """The offset of each section of the array, in words, for one bucket."""

    def __init__(self, bucket: GraphBucket, worklists: Sequence[Worklist]) -> None:
        self.bucket = bucket
        self.num_fixed_words = 0
        self.header = self._reserve_section(2 * len(HeaderField))
        self.token_ids = self._reserve_section(bucket.num_tokens)
        self.positions = self._reserve_section(bucket.num_tokens)
        self.sampling_params = self._reserve_section(bucket.num_sequences * SAMPLING_PARAMS_WORDS)
        strategy_indices = sorted({worklist.strategy_index for worklist in worklists})
        self.first_visible = {index: self._reserve_section(bucket.num_tokens) for index in strategy_indices}
        self.worklists = {
            worklist: self._reserve_section(WORKLIST_HEADER_WORDS + capacity * ITEM_WORDS)
            for worklist in worklists
            if (capacity := worklist.get_capacity(bucket))
        }

    def _reserve_section(self, num_words: int) -> int:
        offset = self.num_fixed_words
        self.num_fixed_words += ceil_div(num_words, SECTION_ALIGNMENT_WORDS) * SECTION_ALIGNMENT_WORDS
        return offset

    def pack_batch(self, batch: Batch, cache_address: int, device: CudaDevice) -> StagingBuffers:
        num_tokens = len(batch.token_ids)
        num_logit_rows = len(batch.sampling_params)
        page_copies_offset = self.num_fixed_words + len(batch.pages)
        metadata = device.allocate_pinned(page_copies_offset + 2 * len(batch.page_copies))
        samples = device.allocate_pinned(max(1, num_logit_rows) * SAMPLE_WORDS)
        non_finite_flags = device.allocate_pinned(num_tokens)
        non_finite_flags.numpy().fill(0)

        header = np.zeros(len(HeaderField), np.int64)
        header[HeaderField.NUM_TOKENS] = num_tokens
        header[HeaderField.NUM_LOGIT_ROWS] = num_logit_rows
        header[HeaderField.SAMPLES] = samples.data_ptr()
        header[HeaderField.NON_FINITE_FLAGS] = non_finite_flags.data_ptr()
        adjustments_and_masks = None
        if len(batch.logit_adjustments) or batch.token_masks:
            arrays = [batch.logit_adjustments.view(np.int32), *batch.token_masks]
            adjustments_and_masks = device.allocate_pinned(sum(map(len, arrays)))
            np.concatenate(arrays, out=adjustments_and_masks.numpy())
            header[HeaderField.LOGIT_ADJUSTMENTS] = adjustments_and_masks.data_ptr()
            header[HeaderField.TOKEN_MASKS] = adjustments_and_masks.data_ptr() + batch.logit_adjustments.nbytes
            header[HeaderField.WORDS_PER_MASK] = len(arrays[-1])

        words = metadata.numpy()
        for offset, values in (
            (self.header, header.view(np.int32)),
            (self.token_ids, batch.token_ids),
            (self.positions, _concat_ranges(batch.sequences[:, FIRST_POSITION], batch.sequences[:, NUM_TOKENS])),
            (self.sampling_params, batch.sampling_params.view(np.int32)),
            *((offset, batch.first_visible[index]) for index, offset in self.first_visible.items()),
            (self.num_fixed_words, batch.pages),
        ):
            words[offset : offset + len(values)] = values
        for worklist, offset in self.worklists.items():
            _write_worklist(worklist, batch, words[offset : self.num_fixed_words], cache_address)
        if batch.page_copies:
            words[page_copies_offset:].reshape(-1, 2)[:] = batch.page_copies
        return StagingBuffers(
            metadata=metadata,
            page_copies_offset=page_copies_offset,
            samples=samples,
            non_finite_flags=non_finite_flags,
            adjustments_and_masks=adjustments_and_masks,
        )


class GraphInputs:
    """Views of the device's array `metadata`, each from the start of one section of `layout`."""

    def __init__(self, layout: BatchLayout, metadata: Tensor) -> None:
        self.bucket = layout.bucket
        self.header = metadata[layout.header :]
        self.token_ids = metadata[layout.token_ids :]
        self.positions = metadata[layout.positions :]
        self.sampling_params = metadata[layout.sampling_params :]
        self.first_visible = {index: metadata[offset:] for index, offset in layout.first_visible.items()}
        self.worklists = {worklist: metadata[offset:] for worklist, offset in layout.worklists.items()}


def _concat_ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of range(start, start + length) for each pair."""
    ends = lengths.cumsum()
    return np.arange(ends[-1]) + (starts - ends + lengths).repeat(lengths)


def _write_worklist(worklist: Worklist, batch: Batch, words: np.ndarray, cache_address: int) -> None:
    """`words` extends from the start of the worklist to the start of the block tables."""
    work = worklist.list_items(batch)
    sequences = batch.sequences[work.sequence_indices]
    table_column = get_table_column(worklist.strategy_index)
    words[:WORKLIST_HEADER_WORDS].view(np.int64)[:] = (len(sequences), cache_address)
    items = words[WORKLIST_HEADER_WORDS:][: len(sequences) * ITEM_WORDS].reshape(-1, ITEM_WORDS)
    items[:, :ITEM_PART_INDEX] = sequences[:, [FIRST_TOKEN, NUM_TOKENS, FIRST_POSITION, table_column, table_column + 1]]
    items[:, ITEM_BLOCK_TABLE] += len(words)
    items[:, ITEM_PART_INDEX] = work.part_indices
    items[:, ITEM_NUM_PARTS] = work.num_parts
    items[:, ITEM_FIRST_VISIBLE] = batch.first_visible[worklist.strategy_index][sequences[:, FIRST_TOKEN]]


def group_independent_copies(page_copies: list[tuple[int, int]]) -> list[range]:
    """Divide ordered `page_copies` into consecutive groups, within which no copy depends on another."""
    if not page_copies:
        return []
    starts = [0]
    sources: set[int] = set()
    destinations: set[int] = set()
    for index, (source, destination) in enumerate(page_copies):
        if source in destinations or destination in destinations or destination in sources:
            starts.append(index)
            sources.clear()
            destinations.clear()
        sources.add(source)
        destinations.add(destination)
    return list(map(range, starts, [*starts[1:], len(page_copies)]))
