"""The online softmax, for one row of a tile at a time.

Scores are in base 2, and those of consecutive segments are CHUNK_WORDS apart. `segments` is a (start, stop) range.
`scales` has one vector for each segment of a span's quantized keys, followed by the same for its values.

A softmax state is `state_size` floats: the weighted sum of values, padded to whole tiles, and then one vector that
starts with the maximum score and the sum of exponentials.
"""

import math

from llama.backends.cpu.codegen.microkernel import ATTENTION_VECTORS, CHUNK_WORDS
from llama.backends.cpu.codegen.pointers import Pointer, as_shorts, jit_inline, prefetch
from llama.backends.cpu.codegen.simd import (
    LANES,
    Vec,
    exp2,
    exp2_approx,
    fma,
    load,
    mask_first_lanes,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_first,
    where,
)
from llama.backends.cpu.formats.kv import is_quantized, prefetches_next_span
from llama.backends.cpu.kernels.attention_plan import SEGMENTS_PER_SPAN

TILE_WIDTH = ATTENTION_VECTORS * LANES
MIN_SCORE = -3e38
INT16_WEIGHT_SUM = 32767  # of a row's quantized weights, so that no weighted sum of values overflows
ROW_MAX, EXP_SUM = range(2)  # the fields of a state's last vector


def compute_state_size(value_dim: int) -> int:
    return math.ceil(value_dim / TILE_WIDTH) * TILE_WIDTH + LANES


@jit_inline
def get_statistics(state: Pointer, state_size: int) -> Pointer:
    return state + (state_size - LANES)


@jit_inline
def mask_scores(scores: Pointer, segments: tuple[int, int], segment_shift: int, start: int, stop: int) -> None:
    """Set the scores of the span's tokens outside [start, stop) to −∞."""
    segment, stop_segment = segments
    while segment < stop_segment:
        first_token = segment << segment_shift
        if 1 << segment_shift == LANES and start <= first_token and first_token + LANES <= stop:
            segment = stop >> segment_shift
            continue
        visible = mask_first_lanes(min(stop - first_token, 1 << segment_shift)) & ~mask_first_lanes(start - first_token)
        address = scores + segment * CHUNK_WORDS
        store(address, where(visible, load(address), splat(-math.inf)))
        segment += 1


@jit_inline
def _load_scaled_scores(kv_type: Pointer, scores: Pointer, segment: int, scales: Pointer) -> Vec:
    """A masked score may become NaN, which `maximum` and `exp2` treat like −∞."""
    values = load(scores + segment * CHUNK_WORDS)
    return values * load(scales + segment * LANES) if is_quantized(kv_type) else values


@jit_inline
def compute_max_score(kv_type: Pointer, scores: Pointer, segments: tuple[int, int], scales: Pointer) -> float:
    maxima = splat(MIN_SCORE)
    for segment in range(*segments):
        maxima = maximum(_load_scaled_scores(kv_type, scores, segment, scales), maxima)
    return reduce_max(maxima)


@jit_inline
def compute_exp_scores(
    kv_type: Pointer,
    scores: Pointer,
    segments: tuple[int, int],
    query_scale: float,
    row_max: float,
    scales: Pointer,
    prefetch_address: Pointer,
) -> tuple[float, float]:
    """Replace each score with its weight, exp2(score · query_scale − row_max), times its value's scale.

    Returns the sum of the weights without and with the value scales. It prefetches from `prefetch_address`, so that the
    memory bus is not idle.
    """
    exp_sums = splat(0)
    scaled_sums = splat(0)
    for segment in range(*segments):
        if not prefetches_next_span(kv_type):
            for line in range(2):
                prefetch(prefetch_address + (2 * segment + line) * LANES)
        exponents = fma(_load_scaled_scores(kv_type, scores, segment, scales), splat(query_scale), splat(-row_max))
        weights = exp2_approx(exponents) if is_quantized(kv_type) else exp2(exponents)
        exp_sums = exp_sums + weights
        if is_quantized(kv_type):
            weights = weights * load(scales + (SEGMENTS_PER_SPAN + segment) * LANES)
            scaled_sums = scaled_sums + weights
        store(scores + segment * CHUNK_WORDS, weights)
    return reduce_sum(exp_sums), reduce_sum(scaled_sums)


@jit_inline
def quantize_weights(weights: Pointer, segments: tuple[int, int], weight_sum: float) -> float:
    """Convert `weights` to int16 in place, and return their scale."""
    factor = splat(INT16_WEIGHT_SUM / weight_sum)
    for segment in range(*segments):
        store(as_shorts(weights + segment * CHUNK_WORDS), load(weights + segment * CHUNK_WORDS) * factor)
    return weight_sum * (1 / INT16_WEIGHT_SUM)


@jit_inline
def clear_softmax_state(state: Pointer, state_size: int) -> None:
    for i in range(0, state_size, LANES):
        store(state + i, splat(0))
    get_statistics(state, state_size)[ROW_MAX] = MIN_SCORE


@jit_inline
def set_softmax_state(
    state: Pointer, state_size: int, values: Pointer, stride: int, scale: float, row_max: float, exp_sum: float
) -> None:
    """Equivalent to `clear_softmax_state` followed by `merge_softmax_state`, but it doesn't read `state`."""
    for vector in range(state_size // LANES - 1):
        store(state + vector * LANES, load(values + vector * stride) * splat(scale))
    statistics = get_statistics(state, state_size)
    statistics[ROW_MAX] = row_max
    statistics[EXP_SUM] = exp_sum


@jit_inline
def merge_softmax_state(
    state: Pointer, state_size: int, values: Pointer, stride: int, scale: float, row_max: float, exp_sum: float
) -> None:
    """Merge one KV chunk into `state`. Its weighted sum is `values` · `scale`, in vectors that are `stride` apart."""
    statistics = get_statistics(state, state_size)
    new_max = max(statistics[ROW_MAX], row_max)
    rescale_factor = exp2(splat(-abs(row_max - statistics[ROW_MAX])))  # for the side with the lower maximum
    state_is_lower = -int(row_max > statistics[ROW_MAX])  # as a lane mask, to avoid a branch
    state_factor = where(state_is_lower, rescale_factor, splat(1))
    chunk_factor = where(state_is_lower, splat(1), rescale_factor)
    for vector in range(state_size // LANES - 1):
        address = state + vector * LANES
        store(address, fma(load(address), state_factor, load(values + vector * stride) * splat(scale) * chunk_factor))
    store(statistics, fma(splat(statistics[EXP_SUM]), state_factor, splat(exp_sum) * chunk_factor))
    statistics[ROW_MAX] = new_max


@jit_inline
def finalize_softmax(state: Pointer, state_size: int, value_dim: int, out: Pointer) -> None:
    factor = splat(1 / get_statistics(state, state_size)[EXP_SUM])
    for i in range(0, value_dim, LANES):
        store_first(out + i, load(state + i) * factor, value_dim - i)
