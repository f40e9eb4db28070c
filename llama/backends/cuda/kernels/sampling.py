"""Sampling without sorting, in three kernels: `adjust_logits_kernel`, `reduce_chunks_kernel` and `sample_kernel`.

The vocabulary is divided into chunks of `CHUNK_SIZE` ids, and each chunk is reduced to its maximum logit and its total
weight. Sampling selects a chunk and then an id within it, each by the Gumbel-max trick with noise from the row's seed.
Top-k reads only the chunks that can contain one of the k ids. Top-p is rejection sampling: it samples again among the
logits above the last sample, until the sample is in the nucleus.

Parameters that several functions share:
    params         one logit row's record of SAMPLING_PARAMS_DTYPE
    chunk_stats    [3, padded_num_chunks] for each logit row: the maxima, the weights, and a list of candidate chunks
    candidates     (row_logits, vocab_size, chunk_list, num_listed_chunks)
    sampling_args  (max_logit, temperature, seed)
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.batch import (
    LOGIT_ADJUSTMENT_DTYPE,
    LOGIT_ADJUSTMENT_WORDS,
    SAMPLE_DTYPE,
    SAMPLE_WORDS,
    SAMPLING_PARAMS_DTYPE,
    SAMPLING_PARAMS_WORDS,
)
from llama.backends.cuda.batch_metadata import HeaderField
from llama.backends.cuda.kernels.common import (
    INFINITY,
    get_field_offset,
    launch_dependents,
    load_int64,
    wait_for_dependencies,
)

CHUNK_SIZE = constexpr(32)  # the bits in one word of a token mask
_MAX_LOGIT = constexpr(1e38)  # replaces +∞, and its negative replaces NaN
_MAX_ATTEMPTS = constexpr(128)  # each halves the remaining weight on average, unless no logit is finite
_ADJUSTMENT_TILE_SIZE = constexpr(1024)

_NUM_LOGIT_ROWS = constexpr(HeaderField.NUM_LOGIT_ROWS.value)
_SAMPLES = constexpr(HeaderField.SAMPLES.value)
_LOGIT_ADJUSTMENTS = constexpr(HeaderField.LOGIT_ADJUSTMENTS.value)
_TOKEN_MASKS = constexpr(HeaderField.TOKEN_MASKS.value)
_WORDS_PER_MASK = constexpr(HeaderField.WORDS_PER_MASK.value)

_PARAMS_WORDS = constexpr(SAMPLING_PARAMS_WORDS)
_TARGET = get_field_offset(SAMPLING_PARAMS_DTYPE, "target")
_VOCAB_SIZE = get_field_offset(SAMPLING_PARAMS_DTYPE, "vocab_size")
_NUM_LOGPROBS = get_field_offset(SAMPLING_PARAMS_DTYPE, "num_logprobs")
_FIRST_ADJUSTMENT = get_field_offset(SAMPLING_PARAMS_DTYPE, "first_adjustment")
_NUM_ADJUSTMENTS = get_field_offset(SAMPLING_PARAMS_DTYPE, "num_adjustments")
_MASK_INDEX = get_field_offset(SAMPLING_PARAMS_DTYPE, "mask_index")
_TOP_K = get_field_offset(SAMPLING_PARAMS_DTYPE, "top_k")
_TEMPERATURE = get_field_offset(SAMPLING_PARAMS_DTYPE, "temperature")
_TOP_P = get_field_offset(SAMPLING_PARAMS_DTYPE, "top_p")
_MIN_P = get_field_offset(SAMPLING_PARAMS_DTYPE, "min_p")

_ADJUSTMENT_WORDS = constexpr(LOGIT_ADJUSTMENT_WORDS)
_PENALTY = get_field_offset(LOGIT_ADJUSTMENT_DTYPE, "penalty")
_BIAS = get_field_offset(LOGIT_ADJUSTMENT_DTYPE, "bias")

_SAMPLE_WORDS = constexpr(SAMPLE_WORDS)
_LOGPROB = get_field_offset(SAMPLE_DTYPE, "logprob")
_TOP_IDS = get_field_offset(SAMPLE_DTYPE, "top_ids")
_TOP_LOGPROBS = get_field_offset(SAMPLE_DTYPE, "top_logprobs")


@dataclass(frozen=True, kw_only=True)
class SamplerConstants:
    size: int  # of a row of logits
    num_chunks: int
    padded_num_chunks: int
    tile_chunks: int  # the chunks that a program loads at once


@triton.jit
def _as_floats(words: tensor) -> tensor:
    return words.to(tl.pointer_type(tl.float32))


@triton.jit
def _load_host_pointer(header: tensor, FIELD: constexpr) -> tensor:
    return load_int64(header, FIELD).to(tl.pointer_type(tl.int32))


@triton.jit
def _load_chunks(row_logits: tensor, chunks: tensor, vocab_size: tensor, VOCAB: constexpr) -> tensor:
    """Return the logits [len(chunks), CHUNK_SIZE], with −∞ for the ids from `vocab_size` on."""
    ids = chunks[:, None] * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)[None, :]
    x = tl.load(row_logits + ids, ids < VOCAB.size, 0)
    return tl.where(ids < vocab_size, tl.where(x == x, tl.minimum(x, _MAX_LOGIT), -_MAX_LOGIT), -INFINITY)


@triton.jit
def _load_chunk(row_logits: tensor, chunk: tensor, vocab_size: tensor, VOCAB: constexpr) -> tensor:
    return tl.reshape(_load_chunks(row_logits, chunk + tl.arange(0, 1), vocab_size, VOCAB), CHUNK_SIZE)


@triton.jit
def _locate_adjustments(header: tensor, params: tensor, start: tensor) -> tl.tuple:
    """Return pointers to a tile of the row's logit adjustments, and their mask."""
    index = start + tl.arange(0, _ADJUSTMENT_TILE_SIZE)
    adjustments = _load_host_pointer(header, _LOGIT_ADJUSTMENTS)
    records = adjustments + (tl.load(params + _FIRST_ADJUSTMENT) + index) * _ADJUSTMENT_WORDS
    return records, index < tl.load(params + _NUM_ADJUSTMENTS)


@triton.jit
def _compute_top_logprobs(
    row_logits: tensor, chunk_stats: tensor, params: tensor, sample: tensor, VOCAB: constexpr
) -> tensor:
    """Write the most likely ids and their log-probabilities to `sample`, and return the row's log-sum-exp."""
    vocab_size = tl.load(params + _VOCAB_SIZE)
    tile = tl.arange(0, VOCAB.tile_chunks)
    running_max = tl.full([VOCAB.tile_chunks], -_MAX_LOGIT, tl.float32)
    exp_sum = tl.full([VOCAB.tile_chunks], 0, tl.float32)
    for start in range(0, VOCAB.padded_num_chunks, VOCAB.tile_chunks):
        x = _load_chunks(row_logits, start + tile, VOCAB.size, VOCAB)
        new_max = tl.maximum(running_max, tl.max(x, 1))
        exp_sum = exp_sum * tl.exp(running_max - new_max) + tl.sum(tl.exp(x - new_max[:, None]), 1)
        running_max = new_max
        tl.store(chunk_stats + start + tile, tl.max(_load_chunks(row_logits, start + tile, vocab_size, VOCAB), 1))
    max_logit = tl.max(running_max)
    log_sum_exp = max_logit + tl.log(tl.sum(exp_sum * tl.exp(running_max - max_logit)))
    tl.debug_barrier()
    chunks = tl.arange(0, VOCAB.padded_num_chunks)
    offsets = tl.arange(0, CHUNK_SIZE)
    maxima = tl.load(chunk_stats + chunks)
    last_logit = tl.full([], INFINITY, tl.float32)
    last_id = tl.full([], -1, tl.int32)
    for rank in range(tl.minimum(tl.load(params + _NUM_LOGPROBS), vocab_size)):
        chunk = tl.argmax(maxima, 0)
        values = _load_chunk(row_logits, chunk, vocab_size, VOCAB)
        ids = chunk * CHUNK_SIZE + offsets
        values = tl.where((values < last_logit) | ((values == last_logit) & (ids > last_id)), values, -INFINITY)
        last_logit = tl.max(values)
        last_id = chunk * CHUNK_SIZE + tl.argmax(values, 0)
        maxima = tl.where(chunks == chunk, tl.max(tl.where(ids == last_id, -INFINITY, values)), maxima)
        tl.store(sample + _TOP_IDS + rank, last_id)
        tl.store(_as_floats(sample + _TOP_LOGPROBS + rank), last_logit - log_sum_exp)
    return log_sum_exp


@triton.jit
def adjust_logits_kernel(
    logits: tensor,
    chunk_stats: tensor,
    log_sum_exps: tensor,
    header: tensor,
    sampling_params: tensor,
    VOCAB: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Compute the top log-probabilities, then apply the adjustments and save each original logit in `penalty`."""
    launch_dependents(USE_PDL)
    row = tl.program_id(0)
    params = sampling_params + row * _PARAMS_WORDS
    row_logits = logits + row * VOCAB.size
    is_in_batch = row < load_int64(header, _NUM_LOGIT_ROWS)
    num_logprobs = tl.load(params + _NUM_LOGPROBS)
    num_adjustments = tl.load(params + _NUM_ADJUSTMENTS)
    wait_for_dependencies(USE_PDL)
    if is_in_batch:
        if num_logprobs >= 0:
            sample = _load_host_pointer(header, _SAMPLES) + row * _SAMPLE_WORDS
            row_stats = chunk_stats + row * 3 * VOCAB.padded_num_chunks
            tl.store(log_sum_exps + row, _compute_top_logprobs(row_logits, row_stats, params, sample, VOCAB))
            tl.debug_barrier()
        for start in range(0, num_adjustments, _ADJUSTMENT_TILE_SIZE):
            records, mask = _locate_adjustments(header, params, start)
            pointers = row_logits + tl.load(records, mask, 0)
            penalty = tl.load(_as_floats(records + _PENALTY), mask, 1)
            bias = tl.load(_as_floats(records + _BIAS), mask)
            original = tl.load(pointers, mask, 0)
            tl.store(pointers, tl.where(original > 0, original / penalty, original * penalty) + bias, mask)
            tl.store(_as_floats(records + _PENALTY), original, mask)


@triton.jit
def reduce_chunks_kernel(
    logits: tensor, chunk_stats: tensor, header: tensor, sampling_params: tensor, VOCAB: constexpr, USE_PDL: constexpr
) -> None:
    """Apply the token mask, and store each chunk's maximum and its weight relative to that maximum."""
    launch_dependents(USE_PDL)
    row = tl.program_id(1)
    chunks = tl.program_id(0) * VOCAB.tile_chunks + tl.arange(0, VOCAB.tile_chunks)
    params = sampling_params + row * _PARAMS_WORDS
    row_logits = logits + row * VOCAB.size
    is_sampled = (row < load_int64(header, _NUM_LOGIT_ROWS)) & (tl.load(params + _TARGET) < 0)
    vocab_size = tl.load(params + _VOCAB_SIZE)
    mask_index = tl.load(params + _MASK_INDEX)
    temperature = tl.load(_as_floats(params + _TEMPERATURE))
    wait_for_dependencies(USE_PDL)
    if is_sampled:
        x = _load_chunks(row_logits, chunks, vocab_size, VOCAB)
        if mask_index >= 0:
            words_per_mask = load_int64(header, _WORDS_PER_MASK)
            bit = tl.arange(0, CHUNK_SIZE)[None, :]
            token_mask = _load_host_pointer(header, _TOKEN_MASKS) + mask_index * words_per_mask
            is_allowed = tl.load(token_mask + chunks, chunks < words_per_mask, 0)[:, None] >> bit & 1
            ids = chunks[:, None] * CHUNK_SIZE + bit
            x = tl.where((is_allowed != 0) & (ids < vocab_size), tl.maximum(x, -_MAX_LOGIT), -INFINITY)
            tl.store(row_logits + ids, x, ids < vocab_size)
        maxima = tl.max(x, 1)
        destination = chunk_stats + row * 3 * VOCAB.padded_num_chunks + chunks
        tl.store(destination, maxima)
        if temperature > 0:
            weights = tl.sum(tl.exp((x - tl.maximum(maxima, -_MAX_LOGIT)[:, None]) / temperature), 1)
            tl.store(destination + VOCAB.padded_num_chunks, weights)


@triton.jit
def _convert_sign_magnitude(bits: tensor) -> tensor:
    """Map a float's bits to an integer that sorts in the same order. The mapping is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _to_sort_key(x: tensor) -> tensor:
    return _convert_sign_magnitude(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _from_sort_key(key: tensor) -> tensor:
    return _convert_sign_magnitude(key.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _generate_gumbel_noise(seed: tensor, stream: tensor, ids: tensor) -> tensor:
    bits = tl.philox(seed, ids, ids * 0 + stream, ids * 0, ids * 0)[0].to(tl.uint32, bitcast=True)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _load_candidates(candidates: tl.tuple, start: tensor, VOCAB: constexpr) -> tl.tuple:
    """Return a tile of the listed chunks, and their logits."""
    row_logits, vocab_size, chunk_list, num_listed_chunks = candidates
    index = start + tl.arange(0, VOCAB.tile_chunks)
    chunks = tl.load(chunk_list + index, index < num_listed_chunks, VOCAB.num_chunks)
    return chunks, _load_chunks(row_logits, chunks, vocab_size, VOCAB)


@triton.jit
def _find_top_k_threshold(
    k: tensor, low: tensor, high: tensor, maxima: tensor, candidates: tl.tuple, VOCAB: constexpr
) -> tensor:
    """Bisect [low, high] for a threshold that keeps the `k` largest values and their ties, as `low` must.

    The values are `maxima`, or the logits of `candidates` if `maxima` is None.
    """
    low_key = _to_sort_key(low)
    high_key = _to_sort_key(high) + 1
    while high_key - low_key > 1:
        middle_key = (low_key + high_key) >> 1
        if maxima is None:
            counts = tl.full([VOCAB.tile_chunks, CHUNK_SIZE], 0, tl.int32)
            for start in range(0, candidates[3], VOCAB.tile_chunks):
                counts += (_load_candidates(candidates, start, VOCAB)[1] >= _from_sort_key(middle_key)).to(tl.int32)
            num_kept = tl.sum(counts)
        else:
            num_kept = tl.sum((maxima >= _from_sort_key(middle_key)).to(tl.int32))
        low_key = tl.where(num_kept >= k, middle_key, low_key)
        high_key = tl.where(num_kept > k, high_key, tl.where(num_kept == k, middle_key + 1, middle_key))
    return _from_sort_key(low_key)


@triton.jit
def _sample_chunk(
    candidates: tl.tuple, threshold: tensor, sampling_args: tl.tuple, attempt: tensor, VOCAB: constexpr
) -> tl.tuple:
    """Return a chunk, sampled by the weight of its logits that reach `threshold`, and the total of those weights."""
    max_logit, temperature, seed = sampling_args
    best_scores = tl.full([VOCAB.tile_chunks], -INFINITY, tl.float32)
    best_chunks = tl.full([VOCAB.tile_chunks], 0, tl.int32)
    total_weights = tl.full([VOCAB.tile_chunks], 0, tl.float32)
    for start in range(0, candidates[3], VOCAB.tile_chunks):
        chunks, x = _load_candidates(candidates, start, VOCAB)
        weights = tl.sum(tl.where(x >= threshold, tl.exp((x - max_logit) / temperature), 0), 1)
        scores = tl.log(weights) + _generate_gumbel_noise(seed, 2 * attempt, chunks)
        best_chunks = tl.where(scores > best_scores, chunks, best_chunks)
        best_scores = tl.maximum(best_scores, scores)
        total_weights += weights
    return tl.max(tl.where(best_scores == tl.max(best_scores), best_chunks, 0)), tl.sum(total_weights)


@triton.jit
def _sample_in_chunk(x: tensor, chunk: tensor, threshold: tensor, sampling_args: tl.tuple, attempt: tensor) -> tl.tuple:
    """Return an id sampled from the logits `x` of `chunk`, and its logit."""
    _max_logit, temperature, seed = sampling_args
    offsets = tl.arange(0, CHUNK_SIZE)
    scores = (x - tl.max(x)) / temperature + _generate_gumbel_noise(seed, 2 * attempt + 1, offsets)
    offset = tl.argmax(tl.where(x >= threshold, scores, -INFINITY), 0)
    return chunk * CHUNK_SIZE + offset, tl.max(tl.where(offsets == offset, x, -INFINITY))


@triton.jit
def _sample_token(row_logits: tensor, chunk_stats: tensor, maxima: tensor, params: tensor, VOCAB: constexpr) -> tensor:
    vocab_size = tl.load(params + _VOCAB_SIZE)
    top_k = tl.load(params + _TOP_K)
    top_p = tl.load(_as_floats(params + _TOP_P))
    temperature = tl.load(_as_floats(params + _TEMPERATURE))
    min_p = tl.load(_as_floats(params + _MIN_P))
    chunks = tl.arange(0, VOCAB.padded_num_chunks)
    max_logit = tl.maximum(tl.max(maxima), -_MAX_LOGIT)
    seed = load_int64(params, 0)
    sampling_args = (max_logit, temperature, seed)
    threshold = tl.full([], -_MAX_LOGIT, tl.float32)
    attempt = tl.zeros([], tl.int32)
    has_top_k = (top_k > 0) & (top_k < vocab_size)
    if has_top_k & (top_k < tl.sum((maxima >= threshold).to(tl.int32))):
        lowest_maximum = tl.min(tl.where(maxima >= threshold, maxima, max_logit))
        threshold = _find_top_k_threshold(top_k, lowest_maximum, max_logit, maxima, None, VOCAB)
    chunk_list = (chunk_stats + 2 * VOCAB.padded_num_chunks).to(tl.pointer_type(tl.int32))
    is_listed = (maxima >= threshold).to(tl.int32)
    num_listed_chunks = tl.full([], VOCAB.num_chunks, tl.int32)
    if has_top_k | (top_p < 1) | (min_p > 0):
        tl.store(chunk_list + tl.cumsum(is_listed, 0) - 1, chunks, is_listed != 0)
        num_listed_chunks = tl.sum(is_listed)
        tl.debug_barrier()
    candidates = (row_logits, vocab_size, chunk_list, num_listed_chunks)

    if has_top_k:
        threshold = _find_top_k_threshold(top_k, threshold, max_logit, None, candidates, VOCAB)
        chunk, total_weight = _sample_chunk(candidates, threshold, sampling_args, attempt, VOCAB)
    else:
        weights = tl.load(chunk_stats + VOCAB.padded_num_chunks + chunks) * tl.exp((maxima - max_logit) / temperature)
        chunk = tl.argmax(tl.log(weights) + _generate_gumbel_noise(seed, 2 * attempt, chunks), 0)
        total_weight = tl.sum(weights)
    token_id, logit = _sample_in_chunk(
        _load_chunk(row_logits, chunk, vocab_size, VOCAB), chunk, threshold, sampling_args, attempt
    )
    min_p_threshold = tl.minimum(max_logit + temperature * tl.log(min_p), max_logit)
    may_reject = (top_p < 1) | (logit < min_p_threshold)
    while may_reject & (logit < max_logit) & (attempt < _MAX_ATTEMPTS):
        attempt += 1
        next_float = _from_sort_key(_to_sort_key(tl.where(logit == 0, 1.2e-38, logit)) + 1)
        threshold = tl.maximum(min_p_threshold, next_float)
        chunk, weight_above = _sample_chunk(candidates, threshold, sampling_args, attempt, VOCAB)
        may_reject = (logit < min_p_threshold) | ((top_p < 1) & (weight_above >= top_p * total_weight))
        if may_reject:
            token_id, logit = _sample_in_chunk(
                _load_chunk(row_logits, chunk, vocab_size, VOCAB), chunk, threshold, sampling_args, attempt
            )
    return token_id


@triton.jit
def sample_kernel(
    sampled_token_ids: tensor,
    logits: tensor,
    chunk_stats: tensor,
    log_sum_exps: tensor,
    header: tensor,
    sampling_params: tensor,
    VOCAB: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Write each row's token to the host, and to `sampled_token_ids` for the next step."""
    row = tl.program_id(0)
    params = sampling_params + row * _PARAMS_WORDS
    row_logits = logits + row * VOCAB.size
    row_stats = chunk_stats + row * 3 * VOCAB.padded_num_chunks
    is_in_batch = row < load_int64(header, _NUM_LOGIT_ROWS)
    sample = _load_host_pointer(header, _SAMPLES) + row * _SAMPLE_WORDS
    token_id = tl.load(params + _TARGET)
    vocab_size = tl.load(params + _VOCAB_SIZE)
    wait_for_dependencies(USE_PDL)
    if not is_in_batch:
        return
    if token_id < 0:
        maxima = tl.load(row_stats + tl.arange(0, VOCAB.padded_num_chunks))
        if tl.load(_as_floats(params + _TEMPERATURE)) > 0:
            token_id = _sample_token(row_logits, row_stats, maxima, params, VOCAB)
        else:
            chunk = tl.argmax(maxima, 0)
            token_id = chunk * CHUNK_SIZE + tl.argmax(_load_chunk(row_logits, chunk, vocab_size, VOCAB), 0)
        token_id = tl.minimum(token_id, vocab_size - 1)  # the id must be valid even if no logit is finite
    tl.store(sampled_token_ids + row, token_id)
    tl.store(sample, token_id)
    if tl.load(params + _NUM_LOGPROBS) >= 0:
        original_logit = tl.load(row_logits + token_id)
        for start in range(0, tl.load(params + _NUM_ADJUSTMENTS), _ADJUSTMENT_TILE_SIZE):
            records, mask = _locate_adjustments(header, params, start)
            is_match = tl.load(records, mask, -1) == token_id
            if tl.max(is_match.to(tl.int32)) > 0:
                original_logit = tl.sum(tl.load(_as_floats(records + _PENALTY), is_match, 0))
        tl.store(_as_floats(sample + _LOGPROB), original_logit - tl.load(log_sum_exps + row))
