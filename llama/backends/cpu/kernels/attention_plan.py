"""Divides a step's attention into work items, once for all layers of a strategy.

A segment is the tokens of one block that fit one vector, and a span is 16 segments at a fixed position. A query's KV
chunks are the spans of its sinks, followed by the spans of its visible range. Each KV chunk yields a softmax state, and
the states are merged in order. So the result is bit-identical whether one task processes all of a query's KV chunks,
or several tasks write partial results for `attention.merge_partials` (split-KV). Split-KV lets threads share one long
sequence, and lets sequences with a common prefix read it once.
"""

from typing import NamedTuple

from llama.backends.batch import FIRST_POSITION, FIRST_TOKEN, NUM_TOKENS
from llama.backends.cpu.codegen.pointers import Pointer, as_ints, ceil_div, jit_inline
from llama.backends.cpu.kernels.batch_metadata import (
    COUNT_TASKS,
    BatchMetadata,
    get_first_visible,
    get_logit_token_index,
    get_position,
    get_sequence_fields,
)
from llama.backends.cpu.kernels.kv_layout import AttentionShape, get_block_pages

SEGMENTS_PER_SPAN = 16
MAX_ITEM_QUERIES = 48  # tokens times the query heads of one KV head
MAX_SPLIT_TOKENS = 8  # of one sequence; more tokens make enough work items without split-KV

#: The fields of `AttentionPlan.counts`.
NUM_ITEMS, NUM_SPLITS, NUM_ITEM_TOKENS, COUNT_FIELDS = range(4)
#: The fields of a work item: its range of `AttentionPlan.item_tokens`, its range of KV chunks, the span of its first
#: KV chunk after the sinks, whether it writes partial results, and whether any of its tokens may have a logit row.
TOKENS_START, TOKENS_LENGTH, FIRST_KV_CHUNK, STOP_KV_CHUNK, FIRST_SPAN, IS_PARTIAL, HAS_LOGITS, ITEM_FIELDS = range(8)
#: The fields of a split token: its index, its number of KV chunks, its FIRST_SPAN, and the first of the consecutive
#: tokens for which those two were computed together.
SPLIT_TOKEN, SPLIT_NUM_KV_CHUNKS, SPLIT_FIRST_SPAN, SPLIT_GROUP, SPLIT_FIELDS = range(5)

NO_SOURCE = -1


class AttentionPlan(NamedTuple):
    """The arrays are int32, and `plan_attention` writes them in each step."""

    shape: AttentionShape
    counts: Pointer  # [COUNT_FIELDS]
    items: Pointer  # [num_items, ITEM_FIELDS]
    item_tokens: Pointer  # token indices, ascending within an item
    splits: Pointer  # [num_splits, SPLIT_FIELDS]
    first_partials: Pointer  # [num_tokens]: the index of a split token's first partial result
    max_num_partials: int


class PlanArgs(NamedTuple):
    plan: AttentionPlan
    sources_offset: int  # of int32 [num_splits] in the scratch buffer


@jit_inline
def get_segment_shift(shape: AttentionShape) -> int:
    """Return log₂ of the number of tokens in a segment."""
    return min(shape.block_shift, 4)


@jit_inline
def get_span_size(shape: AttentionShape) -> int:
    return SEGMENTS_PER_SPAN << get_segment_shift(shape)


@jit_inline
def count_sink_chunks(shape: AttentionShape) -> int:
    return ceil_div(shape.num_sinks, get_span_size(shape))


@jit_inline
def _append_item(plan: AttentionPlan, num_tokens: int) -> Pointer:
    """Append a work item for the next `num_tokens` entries of `item_tokens`. The caller sets its other fields."""
    item = plan.items + plan.counts[NUM_ITEMS] * ITEM_FIELDS
    item[TOKENS_START] = plan.counts[NUM_ITEM_TOKENS]
    item[TOKENS_LENGTH] = num_tokens
    plan.counts[NUM_ITEMS] += 1
    plan.counts[NUM_ITEM_TOKENS] += num_tokens
    return item


@jit_inline
def _identify_source(shape: AttentionShape, batch: BatchMetadata, split: Pointer, kv_chunk: int) -> int:
    """Return an id that split tokens have in common only if one work item can read `kv_chunk` for all of them.

    For a token that sees the whole span, it is the span's last page, which identifies the prefix across sequences.
    """
    if kv_chunk >= split[SPLIT_NUM_KV_CHUNKS]:
        return NO_SOURCE
    token = split[SPLIT_TOKEN]
    if kv_chunk >= count_sink_chunks(shape):
        first = (split[SPLIT_FIRST_SPAN] + kv_chunk - count_sink_chunks(shape)) * get_span_size(shape)
        last = first + get_span_size(shape) - 1
        if get_first_visible(batch, shape.strategy_index, token) <= first and last <= get_position(batch, token):
            return int(get_block_pages(shape, batch, batch.sequence_indices[token], last)[0])
    return int(NO_SOURCE - 1 - split[SPLIT_GROUP])


@jit_inline
def _append_partial_items(
    plan: AttentionPlan, batch: BatchMetadata, kv_chunk: int, max_item_tokens: int, sources: Pointer
) -> None:
    """Group the split tokens that read the same keys in `kv_chunk` into work items."""
    num_splits = plan.counts[NUM_SPLITS]
    for index in range(num_splits):
        sources[index] = _identify_source(plan.shape, batch, plan.splits + index * SPLIT_FIELDS, kv_chunk)
    for index in range(num_splits):
        source = sources[index]
        if source == NO_SOURCE:
            continue
        tokens = plan.item_tokens + plan.counts[NUM_ITEM_TOKENS]
        num_tokens = 0
        for other in range(index, num_splits):
            if sources[other] == source and num_tokens < max_item_tokens:
                tokens[num_tokens] = plan.splits[other * SPLIT_FIELDS + SPLIT_TOKEN]
                sources[other] = NO_SOURCE
                num_tokens += 1
        item = _append_item(plan, num_tokens)
        item[FIRST_KV_CHUNK] = kv_chunk
        item[STOP_KV_CHUNK] = kv_chunk + 1
        item[FIRST_SPAN] = plan.splits[index * SPLIT_FIELDS + SPLIT_FIRST_SPAN]
        item[IS_PARTIAL] = True
        item[HAS_LOGITS] = True


def plan_attention(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return 1
    plan = args.plan
    shape = plan.shape
    max_item_tokens = max(1, MAX_ITEM_QUERIES // (shape.num_heads // shape.num_kv_heads))
    for field in range(COUNT_FIELDS):
        plan.counts[field] = 0
    num_partials = 0
    max_split_chunks = 0
    logit_row = 0
    for sequence_index in range(batch.num_sequences):
        fields = get_sequence_fields(batch, sequence_index)
        for offset in range(0, fields[NUM_TOKENS], max_item_tokens):
            start = fields[FIRST_TOKEN] + offset
            num_tokens = min(max_item_tokens, fields[NUM_TOKENS] - offset)
            first_span = get_first_visible(batch, shape.strategy_index, start) // get_span_size(shape)
            last_span = (fields[FIRST_POSITION] + offset + num_tokens - 1) // get_span_size(shape)
            num_kv_chunks = count_sink_chunks(shape) + max(0, last_span + 1 - first_span)

            has_capacity = num_partials + num_tokens * num_kv_chunks <= plan.max_num_partials
            if fields[NUM_TOKENS] <= MAX_SPLIT_TOKENS and num_kv_chunks > 1 and has_capacity:
                for token in range(start, start + num_tokens):
                    split = plan.splits + plan.counts[NUM_SPLITS] * SPLIT_FIELDS
                    split[SPLIT_TOKEN] = token
                    split[SPLIT_NUM_KV_CHUNKS] = num_kv_chunks
                    split[SPLIT_FIRST_SPAN] = first_span
                    split[SPLIT_GROUP] = start
                    plan.counts[NUM_SPLITS] += 1
                    plan.first_partials[token] = num_partials
                    num_partials += num_kv_chunks
                max_split_chunks = max(max_split_chunks, num_kv_chunks)
                continue

            while logit_row < batch.num_logit_rows and get_logit_token_index(batch, logit_row) < start:
                logit_row += 1
            item = _append_item(plan, num_tokens)
            item[FIRST_KV_CHUNK] = 0
            item[STOP_KV_CHUNK] = num_kv_chunks
            item[FIRST_SPAN] = first_span
            item[IS_PARTIAL] = False
            item[HAS_LOGITS] = (
                logit_row < batch.num_logit_rows and get_logit_token_index(batch, logit_row) < start + num_tokens
            )
            for index in range(num_tokens):
                plan.item_tokens[item[TOKENS_START] + index] = start + index

    for kv_chunk in range(max_split_chunks):
        _append_partial_items(plan, batch, kv_chunk, max_item_tokens, as_ints(scratch + args.sources_offset))
    return 0
