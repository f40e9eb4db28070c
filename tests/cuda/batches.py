"""Builds batches by hand, for tests that call an executor without an engine."""

import numpy as np

from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE, SAMPLING_PARAMS_DTYPE, Batch
from tests.utils.checkpoint import VOCAB

PAGES_PER_SEQUENCE = 16


def make_batch(token_lists, positions=None, sampled=None):
    """Return a batch for one strategy with full attention or a recurrent state.

    Sequence i starts at `positions[i]`, in its own pages. Those in `sampled` (by default, all) sample one token.
    """
    positions = positions or [0] * len(token_lists)
    sampled = range(len(token_lists)) if sampled is None else sampled
    ends = np.cumsum([len(tokens) for tokens in token_lists])
    sequences = [
        [ends[index] - len(tokens), len(tokens), positions[index], index * PAGES_PER_SEQUENCE, 0]
        for index, tokens in enumerate(token_lists)
    ]
    sampling_params = np.zeros(len(sampled), SAMPLING_PARAMS_DTYPE)
    sampling_params["token_index"] = ends[list(sampled)] - 1
    sampling_params["vocab_size"] = VOCAB
    sampling_params[["target", "mask_index", "temperature", "top_p"]] = (-1, -1, 1, 1)
    return Batch(
        token_ids=np.concatenate(token_lists).astype(np.int32),
        sequences=np.array(sequences, np.int32),
        first_visible=np.zeros((1, ends[-1]), np.int32),
        pages=np.arange(len(token_lists) * PAGES_PER_SEQUENCE, dtype=np.int32),
        page_copies=[],
        sampling_params=sampling_params,
        logit_adjustments=np.empty(0, LOGIT_ADJUSTMENT_DTYPE),
        token_masks=[],
    )
