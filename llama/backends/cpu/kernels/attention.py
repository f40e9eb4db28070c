"""Paged attention over the work items of an `AttentionPlan`. A query is one head of one token."""

from typing import NamedTuple

from cache.common.math import ceil_div
from llama.backends.cpu.codegen.microkernel import ATTENTION_VECTORS, CHUNK_WORDS, TILE_ROWS
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_floats,
    as_longs,
    get_address,
    jit_function,
    jit_inline,
    prefetch,
)
from llama.backends.cpu.codegen.reductions import compute_dot_product
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES
from llama.backends.cpu.formats.kv import has_separate_scales, has_transform
from llama.backends.cpu.kernels.attention_plan import (
    FIRST_KV_CHUNK,
    FIRST_SPAN,
    HAS_LOGITS,
    IS_PARTIAL,
    ITEM_FIELDS,
    MAX_ITEM_QUERIES,
    NUM_ITEMS,
    NUM_SPLITS,
    SEGMENTS_PER_SPAN,
    SPLIT_FIELDS,
    SPLIT_NUM_KV_CHUNKS,
    SPLIT_TOKEN,
    STOP_KV_CHUNK,
    TOKENS_LENGTH,
    TOKENS_START,
    AttentionPlan,
    count_sink_chunks,
    get_segment_shift,
    get_span_size,
)
from llama.backends.cpu.kernels.attention_tile import (
    FIRST_SEGMENT,
    KEYS,
    PREFETCH_DISTANCE,
    SCALES,
    SPAN_TABLE_SIZE,
    STOP_SEGMENT,
    TILE_LAYOUT,
    VALUES,
    TileScratch,
    accumulate_values,
    compute_scores,
    compute_weights,
    get_tile_scratch,
    pack_query,
)
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_first_visible, get_position, get_row
from llama.backends.cpu.kernels.kv_layout import AttentionShape, KVLayerLayout, locate_slot
from llama.backends.cpu.kernels.kv_transform import KVTransformArgs, get_key_mean, transform_output
from llama.backends.cpu.kernels.latent import LatentValues, prepare_values
from llama.backends.cpu.kernels.softmax import (
    EXP_SUM,
    ROW_MAX,
    clear_softmax_state,
    compute_state_size,
    finalize_softmax,
    get_statistics,
    merge_softmax_state,
    set_softmax_state,
)

#: A task builds the first span table of the next task, which the same thread usually runs. These fields record the
#: index of that task and the address of its table.
PREPARED_TASK, PREPARED_TABLE, LOOKAHEAD_FIELDS = range(3)


class AttentionOffsets(NamedTuple):
    lookahead: int
    span_table: int
    next_span_table: int
    tile: int
    weighted_values: int
    packed_queries: int
    local_states: int
    # These have one entry for each query of a work item.
    positions: int
    first_visible: int
    state_addresses: int
    query_scales: int
    query_addresses: int


def count_tile_words(width: int) -> int:
    """Return the size of a tile whose rows have `width` floats."""
    return (compute_state_size(width) // LANES - 1) * CHUNK_WORDS


def reserve_attention_scratch(layout: ScratchLayout, shape: AttentionShape) -> AttentionOffsets:
    max_num_queries = max(MAX_ITEM_QUERIES, shape.num_heads // shape.num_kv_heads)
    state_size = compute_state_size(shape.value_dim)
    return AttentionOffsets(
        lookahead=layout.reserve(LOOKAHEAD_FIELDS, "int64"),
        span_table=layout.reserve(SPAN_TABLE_SIZE, "int64"),
        next_span_table=layout.reserve(SPAN_TABLE_SIZE, "int64"),
        tile=layout.reserve(TILE_LAYOUT.num_floats),
        weighted_values=layout.reserve(count_tile_words(shape.value_dim)),
        packed_queries=layout.reserve(ceil_div(max_num_queries, TILE_ROWS) * count_tile_words(shape.head_dim)),
        local_states=layout.reserve(max_num_queries * state_size),
        positions=layout.reserve(max_num_queries, "int64"),
        first_visible=layout.reserve(max_num_queries, "int64"),
        state_addresses=layout.reserve(max_num_queries, "int64"),
        query_scales=layout.reserve(max_num_queries),
        query_addresses=layout.reserve(max_num_queries, "int64"),
    )


class AttentionArgs(NamedTuple):
    plan: AttentionPlan
    layer: KVLayerLayout
    transform: KVTransformArgs
    queries: MatrixView
    sink_queries: MatrixView
    partials: Pointer  # [num_partials, num_heads, state_size]
    state_size: int
    query_tile_words: int
    out: MatrixView
    only_logit_rows: int
    offsets: AttentionOffsets
    latent_values: LatentValues | tuple[()]  # empty if the cache holds the values


@jit_inline
def _get_visible_range(
    shape: AttentionShape, item: Pointer, kv_chunk: int, first_visible: int, position: int
) -> tuple[int, int, int]:
    """Return the first position of `kv_chunk`, and relative to it the start and stop of what a query attends to."""
    span_size = get_span_size(shape)
    if kv_chunk < count_sink_chunks(shape):
        span_start = kv_chunk * span_size
        return span_start, 0, min(span_size, min(shape.num_sinks, position + 1) - span_start)
    span_start = (item[FIRST_SPAN] + kv_chunk - count_sink_chunks(shape)) * span_size
    return span_start, max(0, first_visible - span_start), min(span_size, position + 1 - span_start)


@jit_function
def _build_span_table(
    args_pointer: Pointer, batch_pointer: Pointer, task: int, kv_chunk: int, table: Pointer, prefetch_list: Pointer
) -> None:
    """List the segments of `kv_chunk` that any query of `task` attends to, and copy the first keys to `prefetch_list`.

    Other segments may not be in the block table. The last key is repeated, so that a tile can start at any segment.
    """
    args = args_pointer[0]
    batch = batch_pointer[0]
    shape = args.plan.shape
    item_index, kv_head = divmod(task, shape.num_kv_heads)
    item = args.plan.items + item_index * ITEM_FIELDS
    tokens = args.plan.item_tokens + item[TOKENS_START]
    first_visible = get_first_visible(batch, shape.strategy_index, tokens[0])
    last_position = get_position(batch, tokens[item[TOKENS_LENGTH] - 1])
    span_start, start, stop = _get_visible_range(shape, item, kv_chunk, first_visible, last_position)

    segment_shift = get_segment_shift(shape)
    first_segment = start >> segment_shift
    stop_segment = ((stop - 1) >> segment_shift) + 1 if start < stop else 0
    table[FIRST_SEGMENT] = first_segment
    table[STOP_SEGMENT] = stop_segment
    sequence_index = batch.sequence_indices[tokens[0]]
    for segment in range(first_segment, stop_segment):
        slot = locate_slot(shape, args.layer, batch, sequence_index, kv_head, span_start + (segment << segment_shift))
        table[KEYS + segment] = get_address(slot.key)
        table[VALUES + segment] = get_address(slot.value)
        if has_separate_scales(slot.key):
            table[SCALES + segment] = get_address(slot.scale)
            prefetch(slot.scale)
            prefetch(slot.scale + (1 << shape.block_shift))
    if first_segment < stop_segment:
        for offset in range(ATTENTION_VECTORS):
            table[KEYS + stop_segment + offset] = table[KEYS + stop_segment - 1]
    for offset in range(PREFETCH_DISTANCE):
        prefetch_list[offset] = table[KEYS + min(first_segment, SEGMENTS_PER_SPAN) + offset]


@jit_inline
def _set_visible_ranges(
    shape: AttentionShape,
    item: Pointer,
    kv_chunk: int,
    tile: TileScratch,
    first_visible: Pointer,
    positions: Pointer,
    num_rows: int,
) -> tuple[int, int]:
    """Write each row's visible range to `tile`, and return the smallest range that contains them all."""
    tile_start = get_span_size(shape)
    tile_stop = 0
    for row in range(num_rows):
        _, start, stop = _get_visible_range(shape, item, kv_chunk, first_visible[row], positions[row])
        tile.visible_starts[row] = start
        tile.visible_stops[row] = stop
        if start < stop:
            tile_start = min(tile_start, start)
            tile_stop = max(tile_stop, stop)
    return tile_start, tile_stop


@jit_inline
def _add_mean_scores(tile: TileScratch, query_addresses: Pointer, key_mean: Pointer, size: int, num_rows: int) -> None:
    """The keys were stored without `key_mean`. It adds equally to all scores of a row, so only the maximum changes."""
    for row in range(num_rows):
        tile.row_maxima[row] += compute_dot_product(as_floats(query_addresses[row]), key_mean, size)


@jit_inline
def _update_states(tile: TileScratch, addresses: Pointer, state_size: int, num_rows: int, is_partial: int) -> None:
    """A partial result has only one KV chunk, and may be in another core's cache, so it is written but not read."""
    for row in range(num_rows):
        state = as_floats(addresses[row])
        if tile.visible_starts[row] >= tile.visible_stops[row]:
            if is_partial:
                clear_softmax_state(state, state_size)
            continue
        values = tile.weighted_values + row * LANES
        scale = tile.weight_scales[row]
        if is_partial:
            set_softmax_state(state, state_size, values, CHUNK_WORDS, scale, tile.row_maxima[row], tile.exp_sums[row])
        else:
            merge_softmax_state(state, state_size, values, CHUNK_WORDS, scale, tile.row_maxima[row], tile.exp_sums[row])


@jit_inline
def _write_output(args: AttentionArgs, state: Pointer, token: int, head: int) -> None:
    shape = args.plan.shape
    out = get_row(args.out, token) + head * shape.value_dim
    if has_transform(args.layer.kv_type):
        kv_head = head // (shape.num_heads // shape.num_kv_heads)
        transform_output(args.transform, kv_head, state, args.state_size, shape.value_dim, out)
    else:
        finalize_softmax(state, args.state_size, shape.value_dim, out)


def attend(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """A task processes one work item, for the query heads of one KV head."""
    args = args_pointer[0]
    batch = batch_pointer[0]
    plan = args.plan
    shape = plan.shape
    offsets = args.offsets
    num_tasks = plan.counts[NUM_ITEMS] * shape.num_kv_heads
    lookahead = as_longs(scratch + offsets.lookahead)
    if task == COUNT_TASKS:
        lookahead[PREPARED_TASK] = -1
        return int(num_tasks)
    item_index, kv_head = divmod(task, shape.num_kv_heads)
    item = plan.items + item_index * ITEM_FIELDS
    if args.only_logit_rows and not item[HAS_LOGITS]:
        return 0

    kv_type = args.layer.kv_type
    tokens = plan.item_tokens + item[TOKENS_START]
    group_size = shape.num_heads // shape.num_kv_heads
    first_head = kv_head * group_size
    num_queries = item[TOKENS_LENGTH] * group_size
    segment_shift = get_segment_shift(shape)
    tile_size = args.query_tile_words

    span = as_longs(scratch + offsets.span_table)
    next_span = as_longs(scratch + offsets.next_span_table)
    tile = get_tile_scratch(scratch + offsets.tile, scratch + offsets.weighted_values)
    packed_queries = scratch + offsets.packed_queries
    local_states = scratch + offsets.local_states
    positions = as_longs(scratch + offsets.positions)
    first_visible = as_longs(scratch + offsets.first_visible)
    state_addresses = as_longs(scratch + offsets.state_addresses)
    query_scales = scratch + offsets.query_scales
    query_addresses = as_longs(scratch + offsets.query_addresses)

    for query in range(num_queries):
        token = tokens[query // group_size]
        if item[IS_PARTIAL]:
            partial = plan.first_partials[token] + item[FIRST_KV_CHUNK]
            state = args.partials + (partial * shape.num_heads + first_head + query % group_size) * args.state_size
        else:
            state = local_states + query * args.state_size
            clear_softmax_state(state, args.state_size)
        positions[query] = get_position(batch, token)
        first_visible[query] = get_first_visible(batch, shape.strategy_index, token)
        state_addresses[query] = get_address(state)

    if lookahead[PREPARED_TASK] != task:
        _build_span_table(args_pointer, batch_pointer, task, item[FIRST_KV_CHUNK], span, next_span)
    elif lookahead[PREPARED_TABLE] != get_address(span):
        span, next_span = next_span, span
    for kv_chunk in range(item[FIRST_KV_CHUNK], item[STOP_KV_CHUNK]):
        if kv_chunk == item[FIRST_KV_CHUNK] or kv_chunk == count_sink_chunks(shape):
            queries = args.sink_queries if kv_chunk < count_sink_chunks(shape) else args.queries
            for query in range(num_queries):
                head = first_head + query % group_size
                source = get_row(queries, tokens[query // group_size]) + head * shape.head_dim
                query_scales[query] = pack_query(kv_type, source, shape.head_dim, packed_queries, tile_size, query)
                if has_transform(kv_type):
                    query_addresses[query] = get_address(source)

        key_mean = args.transform.key_means
        if has_transform(kv_type):
            span_start = _get_visible_range(shape, item, kv_chunk, 0, 0)[0]
            key_mean = get_key_mean(args.transform, kv_head, span_start, shape.head_dim)
            for i in range(0, shape.head_dim, LANES):
                prefetch(key_mean + i)

        prefetch_list = span + (VALUES + span[STOP_SEGMENT])  # the next keys are read after this span's last values
        if kv_chunk + 1 < item[STOP_KV_CHUNK]:
            _build_span_table(args_pointer, batch_pointer, task, kv_chunk + 1, next_span, prefetch_list)
        elif task + 1 < num_tasks:
            next_kv_chunk = plan.items[(task + 1) // shape.num_kv_heads * ITEM_FIELDS + FIRST_KV_CHUNK]
            _build_span_table(args_pointer, batch_pointer, task + 1, next_kv_chunk, next_span, prefetch_list)

        prepare_values(args.latent_values, kv_type, shape, span, scratch)
        first_unread_scale = 0
        tile_queries = packed_queries
        for query in range(0, num_queries, TILE_ROWS):
            num_rows = min(TILE_ROWS, num_queries - query)
            start, stop = _set_visible_ranges(
                shape, item, kv_chunk, tile, first_visible + query, positions + query, num_rows
            )
            if start < stop:
                segments = (start >> segment_shift, ((stop - 1) >> segment_shift) + 1)
                compute_scores(
                    kv_type, shape, tile, span, next_span, segments, tile_queries, num_rows, first_unread_scale
                )
                compute_weights(kv_type, shape, tile, span, segments, query_scales + query, num_rows)
                accumulate_values(kv_type, shape, tile, span, next_span, segments[0], stop, num_rows)
                first_unread_scale = segments[1]
                if has_transform(kv_type):
                    _add_mean_scores(tile, query_addresses + query, key_mean, shape.head_dim, num_rows)
            _update_states(tile, state_addresses + query, args.state_size, num_rows, item[IS_PARTIAL])
            tile_queries = tile_queries + tile_size
        span, next_span = next_span, span
    lookahead[PREPARED_TASK] = task + 1
    lookahead[PREPARED_TABLE] = get_address(span)

    if not item[IS_PARTIAL]:
        for query in range(num_queries):
            state = local_states + query * args.state_size
            _write_output(args, state, tokens[query // group_size], first_head + query % group_size)
    return 0


def merge_partials(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """A task merges the partial results of one head of one split token."""
    args = args_pointer[0]
    plan = args.plan
    shape = plan.shape
    if task == COUNT_TASKS:
        return int(plan.counts[NUM_SPLITS] * shape.num_heads)
    split_index, head = divmod(task, shape.num_heads)
    split = plan.splits + split_index * SPLIT_FIELDS
    token = split[SPLIT_TOKEN]
    stride = shape.num_heads * args.state_size
    partials = args.partials + (plan.first_partials[token] * stride + head * args.state_size)
    for kv_chunk in range(split[SPLIT_NUM_KV_CHUNKS]):  # other cores wrote them
        for i in range(0, args.state_size, LANES):
            prefetch(partials + (kv_chunk * stride + i))
    state = scratch + args.offsets.local_states
    clear_softmax_state(state, args.state_size)
    for kv_chunk in range(split[SPLIT_NUM_KV_CHUNKS]):
        partial = partials + kv_chunk * stride
        statistics = get_statistics(partial, args.state_size)
        merge_softmax_state(state, args.state_size, partial, LANES, 1.0, statistics[ROW_MAX], statistics[EXP_SUM])
    _write_output(args, state, token, head)
    return 0
