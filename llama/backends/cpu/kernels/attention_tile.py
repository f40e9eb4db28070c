"""Attention of one tile of queries to one span of keys. With a quantized cache, queries and weights are int16."""

from typing import NamedTuple

from llama.backends.cpu.codegen.microkernel import ATTENTION_VECTORS, CHUNK_WORDS, TILE_ROWS
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_floats,
    as_longs,
    as_shorts,
    cast_like,
    ceil_div,
    get_item_bytes,
    jit_inline,
)
from llama.backends.cpu.codegen.reductions import compute_l2_norm
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES, absolute, load_first, minimum, splat, store
from llama.backends.cpu.formats.kv import (
    get_interleave_factor,
    get_value_fields,
    is_quantized,
    load_scales,
    prefetches_next_span,
)
from llama.backends.cpu.formats.kv_quantization import MAX_INT16_NORM
from llama.backends.cpu.kernels.attention_microkernel import compute_pv_product, compute_qk_product
from llama.backends.cpu.kernels.attention_plan import SEGMENTS_PER_SPAN, get_segment_shift
from llama.backends.cpu.kernels.kv_layout import AttentionShape
from llama.backends.cpu.kernels.softmax import compute_exp_scores, compute_max_score, mask_scores, quantize_weights

MAX_VALUE_SCALE = 1e30
#: In segments. The order of reads is a span's keys, its values, and the next span's keys.
PREFETCH_DISTANCE = ATTENTION_VECTORS

#: A span table is int64. It has three lists with one address for each segment, which are padded for whole tiles and
#: for prefetching, and then the range of segments that is in use.
PADDED_SEGMENTS = SEGMENTS_PER_SPAN + 2 * ATTENTION_VECTORS
KEYS, VALUES, SCALES, FIRST_SEGMENT = range(0, 4 * PADDED_SEGMENTS, PADDED_SEGMENTS)
STOP_SEGMENT = FIRST_SEGMENT + 1
SPAN_TABLE_SIZE = STOP_SEGMENT + 1

# These offsets don't depend on the model, so they are compile-time constants.
TILE_LAYOUT = ScratchLayout()
_VISIBLE_STARTS = TILE_LAYOUT.reserve(TILE_ROWS, "int64")
_VISIBLE_STOPS = TILE_LAYOUT.reserve(TILE_ROWS, "int64")
_ROW_MAXIMA = TILE_LAYOUT.reserve(TILE_ROWS)
_EXP_SUMS = TILE_LAYOUT.reserve(TILE_ROWS)
_WEIGHT_SCALES = TILE_LAYOUT.reserve(TILE_ROWS)
_KV_SCALES = TILE_LAYOUT.reserve(2 * SEGMENTS_PER_SPAN * LANES)
_SCORES = TILE_LAYOUT.reserve(PADDED_SEGMENTS * CHUNK_WORDS)


class TileScratch(NamedTuple):
    """The buffers of the current tile. The first five have one entry for each of its rows."""

    visible_starts: Pointer  # with `visible_stops`, the range of the span's tokens that the row attends to
    visible_stops: Pointer
    row_maxima: Pointer
    exp_sums: Pointer
    weight_scales: Pointer
    kv_scales: Pointer  # of the span, in the layout that `softmax` describes
    scores: Pointer
    weighted_values: Pointer


@jit_inline
def get_tile_scratch(buffer: Pointer, weighted_values: Pointer) -> TileScratch:
    """`buffer` has the layout TILE_LAYOUT."""
    return TileScratch(
        visible_starts=as_longs(buffer + _VISIBLE_STARTS),
        visible_stops=as_longs(buffer + _VISIBLE_STOPS),
        row_maxima=buffer + _ROW_MAXIMA,
        exp_sums=buffer + _EXP_SUMS,
        weight_scales=buffer + _WEIGHT_SCALES,
        kv_scales=buffer + _KV_SCALES,
        scores=buffer + _SCORES,
        weighted_values=weighted_values,
    )


@jit_inline
def pack_query(kv_type: Pointer, query: Pointer, head_dim: int, tiles: Pointer, tile_size: int, index: int) -> float:
    """Write `query` to row `index` of `tiles`, each of which is `tile_size` words. Returns its scale."""
    row = tiles + index // TILE_ROWS * tile_size + index % TILE_ROWS * LANES
    scale = compute_l2_norm(query, head_dim) * (1 / MAX_INT16_NORM) if is_quantized(kv_type) else 1.0
    for vector in range(ceil_div(head_dim, LANES)):
        values = load_first(query + vector * LANES, head_dim - vector * LANES)
        if is_quantized(kv_type):
            store(as_shorts(row + vector // 2 * CHUNK_WORDS) + vector % 2 * LANES, values * splat(1 / scale))
        else:
            store(row + vector * CHUNK_WORDS, values)
    return scale


@jit_inline
def _copy_scales(kv_type: Pointer, block_size: int, span: Pointer, segment: int, kv_scales: Pointer) -> None:
    """The segment may include slots that were never written, so the scales are sanitized."""
    keys = cast_like(kv_type, span[KEYS + segment])
    key_scales, value_scales = load_scales(kv_type, keys, as_floats(span[SCALES + segment]), block_size)
    # A negative key scale would turn a masked score into +∞, and an infinite value scale a zero weight into NaN.
    store(kv_scales + segment * LANES, absolute(key_scales))
    store(kv_scales + (SEGMENTS_PER_SPAN + segment) * LANES, minimum(absolute(value_scales), splat(MAX_VALUE_SCALE)))


@jit_inline
def compute_scores(
    kv_type: Pointer,
    shape: AttentionShape,
    tile: TileScratch,
    span: Pointer,
    next_span: Pointer,
    segments: tuple[int, int],
    queries: Pointer,
    num_rows: int,
    first_unread_scale: int,
) -> None:
    """Write `tile.scores`, and `tile.kv_scales` for the segments from `first_unread_scale` on."""
    start, stop = segments
    row_bytes = get_item_bytes(kv_type) << shape.block_shift
    for segment in range(start, stop, ATTENTION_VECTORS):
        if prefetches_next_span(kv_type):
            prefetch_list = next_span + (KEYS + segment)
        elif segment + PREFETCH_DISTANCE < stop:
            prefetch_list = span + (KEYS + segment + PREFETCH_DISTANCE)
        else:
            prefetch_list = span + (VALUES + start)
        keys = span + (KEYS + segment)
        scores = tile.scores + segment * CHUNK_WORDS
        compute_qk_product(kv_type, queries, num_rows, keys, prefetch_list, row_bytes, shape.head_dim, scores)
        if is_quantized(kv_type):  # while the keys are still in L1
            for index in range(max(segment, first_unread_scale), min(segment + ATTENTION_VECTORS, stop)):
                _copy_scales(kv_type, 1 << shape.block_shift, span, index, tile.kv_scales)


@jit_inline
def compute_weights(
    kv_type: Pointer,
    shape: AttentionShape,
    tile: TileScratch,
    span: Pointer,
    segments: tuple[int, int],
    query_scales: Pointer,
    num_rows: int,
) -> None:
    """Replace `tile.scores` with unnormalized attention weights, and write the statistics of each row."""
    for row in range(num_rows):
        scores = tile.scores + row * LANES
        mask_scores(scores, segments, get_segment_shift(shape), tile.visible_starts[row], tile.visible_stops[row])
    for row in range(num_rows):
        scores = tile.scores + row * LANES
        tile.row_maxima[row] = compute_max_score(kv_type, scores, segments, tile.kv_scales) * query_scales[row]
    for row in range(num_rows):
        scores = tile.scores + row * LANES
        prefetch_address = as_floats(span[VALUES + segments[0] + PREFETCH_DISTANCE + row])
        exp_sum, scaled_sum = compute_exp_scores(
            kv_type, scores, segments, query_scales[row], tile.row_maxima[row], tile.kv_scales, prefetch_address
        )
        tile.exp_sums[row] = exp_sum
        tile.weight_scales[row] = scaled_sum  # the next loop turns the sum into the scale
    for row in range(num_rows):
        if is_quantized(kv_type):
            tile.weight_scales[row] = quantize_weights(tile.scores + row * LANES, segments, tile.weight_scales[row])
        else:
            tile.weight_scales[row] = 1


@jit_inline
def accumulate_values(
    kv_type: Pointer,
    shape: AttentionShape,
    tile: TileScratch,
    span: Pointer,
    next_span: Pointer,
    first_segment: int,
    stop_token: int,
    num_rows: int,
) -> None:
    """Write `tile.weighted_values`, summed over the span's tokens from `first_segment` up to `stop_token`."""
    element_bytes = get_item_bytes(kv_type)
    segment_shift = get_segment_shift(shape)
    values = span + (VALUES + first_segment)
    prefetch_list = (
        next_span + (VALUES + first_segment) if prefetches_next_span(kv_type) else values + PREFETCH_DISTANCE
    )
    for vector in range(0, ceil_div(shape.value_dim, LANES), ATTENTION_VECTORS):
        compute_pv_product(
            kv_type,
            tile.scores + first_segment * CHUNK_WORDS,
            num_rows,
            values,
            prefetch_list,
            vector * LANES * element_bytes * get_interleave_factor(kv_type) // get_value_fields(kv_type),
            shape.value_stride * element_bytes // get_value_fields(kv_type),
            1 << segment_shift,
            stop_token - (first_segment << segment_shift),
            tile.weighted_values + vector * CHUNK_WORDS,
        )
