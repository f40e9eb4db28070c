"""Samples without sorting: top-k and top-p each find a threshold by bisection, over a shrinking list of candidates."""

import math
from typing import Any, NamedTuple

import numpy as np

from llama.backends.batch import (
    LOGIT_ADJUSTMENT_DTYPE,
    LOGIT_ADJUSTMENT_WORDS,
    SAMPLE_DTYPE,
    SAMPLE_WORDS,
    SAMPLING_PARAMS_DTYPE,
    SAMPLING_PARAMS_WORDS,
    get_word_offset,
)
from llama.backends.cpu.codegen.pointers import (
    Pointer,
    as_floats,
    as_ints,
    as_longs,
    ceil_div,
    jit_function,
    jit_inline,
)
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import (
    LANES,
    LOG2_E,
    Vec,
    compare_ge,
    count_lanes,
    exp2,
    find_first_lane,
    load,
    mask_first_lanes,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where,
)
from llama.backends.cpu.kernels.batch_metadata import (
    COUNT_TASKS,
    BatchMetadata,
    MatrixView,
    get_logit_token_index,
    get_row,
)
from llama.backends.cpu.kernels.non_finite import FLOAT32_MAX, check_range

SEED = get_word_offset(SAMPLING_PARAMS_DTYPE, "seed")
TARGET = get_word_offset(SAMPLING_PARAMS_DTYPE, "target")
VOCAB_SIZE = get_word_offset(SAMPLING_PARAMS_DTYPE, "vocab_size")
NUM_LOGPROBS = get_word_offset(SAMPLING_PARAMS_DTYPE, "num_logprobs")
FIRST_ADJUSTMENT = get_word_offset(SAMPLING_PARAMS_DTYPE, "first_adjustment")
NUM_ADJUSTMENTS = get_word_offset(SAMPLING_PARAMS_DTYPE, "num_adjustments")
MASK_INDEX = get_word_offset(SAMPLING_PARAMS_DTYPE, "mask_index")
TOP_K = get_word_offset(SAMPLING_PARAMS_DTYPE, "top_k")
TEMPERATURE = get_word_offset(SAMPLING_PARAMS_DTYPE, "temperature")
TOP_P = get_word_offset(SAMPLING_PARAMS_DTYPE, "top_p")
MIN_P = get_word_offset(SAMPLING_PARAMS_DTYPE, "min_p")

ADJUSTED_ID = get_word_offset(LOGIT_ADJUSTMENT_DTYPE, "id")
PENALTY = get_word_offset(LOGIT_ADJUSTMENT_DTYPE, "penalty")
BIAS = get_word_offset(LOGIT_ADJUSTMENT_DTYPE, "bias")

TOKEN = get_word_offset(SAMPLE_DTYPE, "token")
LOGPROB = get_word_offset(SAMPLE_DTYPE, "logprob")
TOP_IDS = get_word_offset(SAMPLE_DTYPE, "top_ids")
TOP_LOGPROBS = get_word_offset(SAMPLE_DTYPE, "top_logprobs")

MAX_LOGIT = 1e38
UNDERFLOW_EXPONENT = 87.0  # exp(−x) underflows in float32 beyond this


class Candidates(NamedTuple):
    """Parallel arrays, padded to a whole vector with scores of −∞."""

    scores: Pointer
    weights: Pointer
    ids: Pointer  # valid after `_filter_candidates`; until then, a candidate's id is its index


class SamplerOffsets(NamedTuple):
    scores: int
    weights: int
    ids: int


def reserve_sampler_scratch(layout: ScratchLayout, vocab_size: int) -> SamplerOffsets:
    padded_size = vocab_size + 2 * LANES
    return SamplerOffsets(
        scores=layout.reserve(padded_size),
        weights=layout.reserve(padded_size),
        ids=layout.reserve(padded_size, "int32"),
    )


class SamplerArgs(NamedTuple):
    logits: MatrixView
    vocab_size: int  # the width of `logits`
    samples: Pointer  # SAMPLE_DTYPE [num_logit_rows], as int32 words
    offsets: SamplerOffsets


@jit_inline
def _load_clamped(logits: Pointer, start: int, count: int) -> Vec:
    """Load the vector at `start`, clamped to ±MAX_LOGIT, with −∞ for the ids from `count` on."""
    values = minimum(maximum(load(logits + start), splat(-MAX_LOGIT)), splat(MAX_LOGIT))
    return values if count - start >= LANES else where(mask_first_lanes(count - start), values, splat(-math.inf))


@jit_function
def _find_max(scores: Pointer, count: int) -> float:
    maxima = splat(-math.inf)
    for i in range(0, count, LANES):
        maxima = maximum(load(scores + i), maxima)
    return reduce_max(maxima)


@jit_function
def _bound_top_scores(scores: Pointer, count: int, top_k: int) -> tuple[float, float]:
    """Return a close lower bound of the `top_k`-th score, and the maximum score.

    The bound is the smallest maximum of at least `top_k` disjoint subsets.
    """
    lower_bounds = splat(math.inf)
    upper_bounds = splat(-math.inf)
    num_subsets = ceil_div(top_k, LANES) * LANES
    for start in range(0, num_subsets, LANES):
        maxima = splat(-math.inf)
        for i in range(start, count, num_subsets):
            maxima = maximum(load(scores + i), maxima)
        lower_bounds = minimum(maxima, lower_bounds)
        upper_bounds = maximum(maxima, upper_bounds)
    return -reduce_max(splat(0) - lower_bounds), reduce_max(upper_bounds)


@jit_function
def _compute_top_logprobs(logits: Pointer, vocab_size: int, params: Pointer, scores: Pointer, result: Pointer) -> float:
    """Write the most likely tokens to `result`, and return the log-sum-exp of `logits`. It overwrites `scores`."""
    for i in range(0, vocab_size, LANES):
        store(scores + i, _load_clamped(logits, i, vocab_size))
    max_score = _find_max(scores, vocab_size)
    exp_sums = splat(0)
    for i in range(0, vocab_size, LANES):
        exp_sums = exp_sums + exp2((load(scores + i) - splat(max_score)) * splat(LOG2_E))
    log_sum_exp = max_score + math.log(float(reduce_sum(exp_sums)))

    num_logprobs = params[NUM_LOGPROBS]
    if num_logprobs == 0:
        return log_sum_exp
    top_ids = result + TOP_IDS
    top_scores = as_floats(result) + TOP_LOGPROBS
    for rank in range(num_logprobs):
        top_ids[rank] = 0
        top_scores[rank] = -math.inf
    for i in range(0, params[VOCAB_SIZE], LANES):
        lanes = compare_ge(load(scores + i), splat(top_scores[num_logprobs - 1]))
        lanes &= mask_first_lanes(params[VOCAB_SIZE] - i)
        while lanes:
            token_id = i + find_first_lane(lanes)
            lanes &= lanes - 1
            rank = num_logprobs
            while rank and scores[token_id] > top_scores[rank - 1]:
                rank -= 1
                if rank + 1 < num_logprobs:
                    top_ids[rank + 1] = top_ids[rank]
                    top_scores[rank + 1] = top_scores[rank]
                top_ids[rank] = token_id
                top_scores[rank] = scores[token_id]
    for rank in range(num_logprobs):
        top_scores[rank] -= log_sum_exp
    return log_sum_exp


@jit_function
def _adjust_logits(logits: Pointer, batch: BatchMetadata, params: Pointer, scores: Pointer) -> None:
    """Copy `logits` to `scores`, and apply the row's penalties, biases and token mask."""
    vocab_size = params[VOCAB_SIZE]
    for i in range(0, vocab_size, LANES):
        store(scores + i, _load_clamped(logits, i, vocab_size))
    for index in range(params[FIRST_ADJUSTMENT], params[FIRST_ADJUSTMENT] + params[NUM_ADJUSTMENTS]):
        adjustment = batch.logit_adjustments + index * LOGIT_ADJUSTMENT_WORDS
        token_id = adjustment[ADJUSTED_ID]
        if token_id < vocab_size:
            logit = float(scores[token_id])
            penalty = max(as_floats(adjustment)[PENALTY], 1 / MAX_LOGIT)
            logit = (logit / penalty if logit > 0 else logit * min(penalty, MAX_LOGIT)) + as_floats(adjustment)[BIAS]
            scores[token_id] = max(-MAX_LOGIT, min(logit, MAX_LOGIT))
    if params[MASK_INDEX] >= 0:
        mask = batch.token_masks + params[MASK_INDEX] * ceil_div(vocab_size, 32)
        for i in range(0, vocab_size, LANES):
            store(scores + i, where(mask[i // 32] >> i % 32, load(scores + i), splat(-math.inf)))


@jit_function
def _filter_candidates(candidates: Candidates, count: int, has_ids: bool, threshold: float) -> int:
    """Keep the candidates whose score is at least `threshold`, in order, and return their number."""
    num_kept = 0
    for i in range(0, count, LANES):
        lanes = compare_ge(load(candidates.scores + i), splat(threshold))
        while lanes:
            index = i + find_first_lane(lanes)
            lanes &= lanes - 1
            candidates.scores[num_kept] = candidates.scores[index]
            candidates.weights[num_kept] = candidates.weights[index]
            candidates.ids[num_kept] = candidates.ids[index] if has_ids else index
            num_kept += 1
    store(candidates.scores + num_kept, splat(-math.inf))
    return num_kept


@jit_function
def _measure_candidates(candidates: Candidates, count: int, threshold: float) -> tuple[int, float]:
    """Return the number and the total weight of the candidates whose score is at least `threshold`."""
    num_kept = 0
    weight_sums = splat(0)
    for i in range(0, count, LANES):
        lanes = compare_ge(load(candidates.scores + i), splat(threshold))
        num_kept += count_lanes(lanes)
        weight_sums = weight_sums + where(lanes, load(candidates.weights + i), splat(0))
    return num_kept, reduce_sum(weight_sums)


@jit_function
def _find_threshold(
    candidates: Candidates, count: int, vocab_size: int, low: float, high: float, min_count: int, min_weight: float
) -> tuple[float, int]:
    """Return the highest threshold in [low, high] that keeps `min_count` candidates and a weight of `min_weight`.

    It may filter `candidates`, so it also returns their new number.
    """
    num_at_low = count
    num_at_high, weight = _measure_candidates(candidates, count, high)
    if num_at_high >= min_count and weight >= min_weight:
        return high, count
    while num_at_low > max(num_at_high + 1, min_count):
        middle: Any = np.float32((float(low) + float(high)) / 2)
        if not low < middle < high:
            break
        num_kept, weight = _measure_candidates(candidates, count, middle)
        if num_kept < min_count or weight < min_weight:
            high = middle
            num_at_high = num_kept
            continue
        low = middle
        num_at_low = num_kept
        if num_at_low < count // 16:
            count = _filter_candidates(candidates, count, count < vocab_size, low)
    return low, count


@jit_inline
def _generate_uniform(seed: int) -> float:
    """Hash `seed` to [0, 1) with SplitMix64's finalizer."""
    bits = np.uint64(seed)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) / 2.0**53


@jit_inline
def _sample_index(candidates: Candidates, count: int, threshold: float, seed: int) -> int:
    """Sample among the candidates whose score is at least `threshold`, in proportion to their weights."""
    weights = candidates.weights
    # Both passes compute the same float64 sums, so the search ends within the arrays however long they are.
    total_weight = 0.0
    for i in range(0, count, LANES):
        kept = where(compare_ge(load(candidates.scores + i), splat(threshold)), load(weights + i), splat(0))
        store(weights + i, kept)
        total_weight += reduce_sum(kept)
    target_weight = total_weight * _generate_uniform(seed)
    cumulative_weight = 0.0
    start = 0
    while cumulative_weight + reduce_sum(load(weights + start)) <= target_weight:
        cumulative_weight += reduce_sum(load(weights + start))
        start += LANES
    sampled_index = start
    for index in range(start, start + LANES):
        if weights[index] > 0 and cumulative_weight <= target_weight:
            sampled_index = index
            cumulative_weight += weights[index]
    return sampled_index


@jit_function
def _sample_token(candidates: Candidates, params: Pointer) -> int:
    vocab_size = int(params[VOCAB_SIZE])
    scores = candidates.scores
    top_k = params[TOP_K]
    has_small_top_k = 0 < top_k < vocab_size // 64
    lower_bound, max_score = _bound_top_scores(scores, vocab_size, top_k if has_small_top_k else 1)
    temperature = as_floats(params)[TEMPERATURE]
    if temperature == 0 or max_score == -math.inf:
        i = 0
        while not compare_ge(load(scores + i), splat(max_score)):
            i += LANES
        return int(i + find_first_lane(compare_ge(load(scores + i), splat(max_score))))

    top_p = as_floats(params)[TOP_P]
    min_p = as_floats(params)[MIN_P]
    count = vocab_size
    threshold = np.float32(max(max_score - UNDERFLOW_EXPONENT * temperature, -MAX_LOGIT))
    if has_small_top_k:
        threshold = max(threshold, lower_bound)
        count = _filter_candidates(candidates, count, False, threshold)
    for i in range(0, count, LANES):
        store(candidates.weights + i, exp2((load(scores + i) - splat(max_score)) * splat(LOG2_E / temperature)))
    if 0 < top_k < count:
        threshold, count = _find_threshold(candidates, count, vocab_size, threshold, max_score, int(top_k), 0.0)
    if top_p < 1:
        min_weight = float(top_p) * float(_measure_candidates(candidates, count, threshold)[1])
        threshold, count = _find_threshold(candidates, count, vocab_size, threshold, max_score, 1, min_weight)
    if min_p > 0:
        threshold = max(threshold, np.float32(max_score + temperature * math.log(min_p)))
    index = _sample_index(candidates, count, threshold, as_longs(params + SEED)[0])
    return int(candidates.ids[index] if count < vocab_size else index)


def sample(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """A task samples or scores one row of logits."""
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_logit_rows)
    params = batch.sampling_params + task * SAMPLING_PARAMS_WORDS
    logits = get_row(args.logits, task)
    result = args.samples + task * SAMPLE_WORDS
    candidates = Candidates(
        scores=scratch + args.offsets.scores,
        weights=scratch + args.offsets.weights,
        ids=as_ints(scratch + args.offsets.ids),
    )
    check_range(batch, get_logit_token_index(batch, task), logits, args.vocab_size, FLOAT32_MAX)
    log_sum_exp = 0.0
    if params[NUM_LOGPROBS] >= 0:
        log_sum_exp = _compute_top_logprobs(logits, args.vocab_size, params, candidates.scores, result)
    token_id = int(params[TARGET])
    if token_id < 0:
        _adjust_logits(logits, batch, params, candidates.scores)
        token_id = _sample_token(candidates, params)
    result[TOKEN] = token_id
    as_floats(result)[LOGPROB] = logits[token_id] - log_sum_exp
    return 0
