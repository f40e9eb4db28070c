"""The input and the result of one engine step, as flat host arrays that every back end reads."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_TOP_LOGPROBS = 20

#: The columns of `Batch.sequences`. Each strategy adds two, from `get_table_column` on: the offset of the sequence's
#: block table in `Batch.pages`, and the number of expired blocks that the table omits. Block b is table entry b if it
#: is pinned, and otherwise entry b − num_expired; a recurrent state is entry 0. An entry is `BlockLayout.num_pages`
#: page numbers.
FIRST_TOKEN, NUM_TOKENS, FIRST_POSITION, TABLES = range(4)


def get_table_column(strategy_index: int) -> int:
    return TABLES + 2 * strategy_index


#: Describes one row of logits. The order of operations is: log-probabilities, adjustments, mask, temperature, top-k,
#: top-p (over the tokens that top-k kept), min-p. All ties at a threshold are kept; greedy takes the lowest id.
SAMPLING_PARAMS_DTYPE = np.dtype(
    [
        ("seed", np.int64),  # differs for every token of a request
        ("token_index", np.int32),  # into `Batch.token_ids`, ascending: the token whose logits these are
        ("target", np.int32),  # the id to score instead of sampling, or −1 to sample
        ("vocab_size", np.int32),  # ids from this one on are never sampled
        ("num_logprobs", np.int32),  # the alternatives to return; −1 skips log-probabilities altogether
        ("first_adjustment", np.int32),  # into `Batch.logit_adjustments`
        ("num_adjustments", np.int32),
        ("mask_index", np.int32),  # into `Batch.token_masks`, or −1
        ("top_k", np.int32),  # 0 keeps all tokens
        ("temperature", np.float32),  # 0 is greedy
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("padding", np.int32),  # makes the size a multiple of 8 bytes
    ]
)

#: logit ← (logit / penalty if logit > 0 else logit · penalty) + bias. A row of logits adjusts an id at most once.
LOGIT_ADJUSTMENT_DTYPE = np.dtype([("id", np.int32), ("penalty", np.float32), ("bias", np.float32)])

#: A sampled or scored token. Log-probabilities precede all adjustments, and the most likely alternative is first.
SAMPLE_DTYPE = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("top_ids", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)

# Kernels read these records as arrays of 32-bit words.
SAMPLING_PARAMS_WORDS = SAMPLING_PARAMS_DTYPE.itemsize // 4
LOGIT_ADJUSTMENT_WORDS = LOGIT_ADJUSTMENT_DTYPE.itemsize // 4
SAMPLE_WORDS = SAMPLE_DTYPE.itemsize // 4


def get_word_offset(record: np.dtype, field: str) -> int:
    """Return the offset of `field` within `record`, in 32-bit words."""
    assert record.fields
    return record.fields[field][1] // 4


@dataclass(slots=True, kw_only=True)
class Batch:
    #: int32 [num_tokens]. Where steps overlap, ~i stands for the token that the previous step sampled from logit row i.
    token_ids: np.ndarray
    #: int32 [num_sequences, TABLES + 2 · num_strategies], in the order of their tokens.
    sequences: np.ndarray
    #: int32 [num_strategies, num_tokens]. The query at position p attends to the positions [0, num_sinks) of its
    #: strategy and [first_visible, p], none of them after p. Within a sequence it never decreases, it is at least
    #: num_sinks, and all those positions are in the block table. It is zero for a recurrent state.
    first_visible: np.ndarray
    pages: np.ndarray  # int32: all block tables, concatenated
    page_copies: list[tuple[int, int]]  # (source, destination) pages to copy, in this order, before the step
    sampling_params: np.ndarray  # SAMPLING_PARAMS_DTYPE [num_logit_rows], which may be empty
    logit_adjustments: np.ndarray  # LOGIT_ADJUSTMENT_DTYPE
    token_masks: list[np.ndarray]  # each is int32 [⌈vocab_size / 32⌉], and a set bit allows the id


class BatchResult(NamedTuple):
    samples: np.ndarray  # SAMPLE_DTYPE [num_logit_rows]; every token is a valid id, even in a non-finite sequence
    #: The indices into `Batch.sequences` of those whose hidden states or logits had a NaN or an infinity in this step.
    #: Their samples, and the state that the step wrote for them, are invalid. Other sequences are not affected.
    non_finite_sequences: list[int]


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    """The sizes of the steps that a back end runs."""

    max_num_batched_tokens: int
    max_num_logit_rows: int  # which also bounds the number of running sequences
    max_prefill_tokens: int  # for each waiting prompt, in a step that also decodes
    overlaps_steps: bool  # whether a step can be launched before the previous step's samples are read
    #: A step of this many tokens takes little longer than a step of one, so draft tokens may fill it.
    speculative_token_budget: int = 0
    #: A draft is this much shorter than its n-gram match, on processors where a rejected token is expensive.
    draft_length_reduction: int = 0
