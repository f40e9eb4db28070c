"""A sequence's sampling state: its seed, penalties, logit bias and grammar. The back end does the sampling."""

import random
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256

import numpy as np

from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE
from server.engine.grammar import GrammarMatcher
from server.engine.messages import SamplingParams

TOKEN_SEED_STRIDE = 0x1E3779B97F4A7C15
MIN_TEMPERATURE = 1e-6  # below this, sampling in float32 is greedy anyway
MAX_TEMPERATURE = 1e30
SUPPRESSING_BIAS = -1e32  # still finite after the division by `MIN_TEMPERATURE`


def build_bias_adjustments(logit_bias: dict[int, float]) -> np.ndarray:
    """Return LOGIT_ADJUSTMENT_DTYPE records for `logit_bias`, sorted by id."""
    return np.array([(token_id, 1, bias) for token_id, bias in sorted(logit_bias.items())], LOGIT_ADJUSTMENT_DTYPE)


def add_prompt_penalties(bias_adjustments: np.ndarray, prompt: list[int], repetition_penalty: float) -> np.ndarray:
    """Return `bias_adjustments` with `repetition_penalty` applied to every token of `prompt`, sorted by id."""
    if repetition_penalty == 1:
        return bias_adjustments
    return _set_adjustments(bias_adjustments, np.unique(prompt), "penalty", repetition_penalty)


def suppress_tokens(adjustments: np.ndarray, token_ids: frozenset[int]) -> np.ndarray:
    """Return `adjustments` with a bias that keeps `token_ids` from being sampled."""
    return _set_adjustments(adjustments, np.fromiter(token_ids, np.int32), "bias", SUPPRESSING_BIAS)


def _set_adjustments(adjustments: np.ndarray, token_ids: np.ndarray, field: str, value: float) -> np.ndarray:
    """Return a sorted copy of `adjustments` in which `field` is `value` for each of `token_ids`."""
    ids = np.union1d(token_ids, adjustments["id"])
    merged = np.zeros(len(ids), LOGIT_ADJUSTMENT_DTYPE)
    merged["id"] = ids
    merged["penalty"] = 1
    merged[ids.searchsorted(adjustments["id"])] = adjustments
    merged[field][ids.searchsorted(token_ids)] = value
    return merged


class SamplingState:
    def __init__(
        self,
        params: SamplingParams,
        get_initial_adjustments: Callable[[], np.ndarray],
        create_matcher: Callable[[], GrammarMatcher] | None,
    ) -> None:
        """Both functions are first called when the sequence samples, so a waiting sequence costs no time or memory.

        `get_initial_adjustments` returns records sorted by id, which other sequences share and nothing writes.
        """
        self.params = params
        is_greedy = params.temperature < MIN_TEMPERATURE or params.top_k == 1
        self.temperature = 0 if is_greedy else min(params.temperature, MAX_TEMPERATURE)
        self.top_k = min(params.top_k, 2**31 - 1)
        self._has_penalties = (
            bool(params.presence_penalty or params.frequency_penalty) or params.repetition_penalty != 1
        )
        #: Whether the host must know each token before the next one can be sampled.
        self.needs_previous_token = self._has_penalties or create_matcher is not None
        seed = random.getrandbits(64) if params.seed is None else params.seed
        self._seed = int.from_bytes(sha256(str(seed).encode()).digest()[:8])
        self._get_initial_adjustments = get_initial_adjustments
        self._create_matcher = create_matcher
        self._buffer = np.empty(0, LOGIT_ADJUSTMENT_DTYPE)  # after the first penalty, `adjustments` is its prefix
        self._adjustment_indices: dict[int, int] = {}  # by generated token id
        self._suppressed_adjustments: np.ndarray | None = None

    @cached_property
    def matcher(self) -> GrammarMatcher | None:
        return self._create_matcher() if self._create_matcher else None

    @cached_property
    def adjustments(self) -> np.ndarray:
        """The LOGIT_ADJUSTMENT_DTYPE records for the next token."""
        return self._get_initial_adjustments()

    def get_suppressed_adjustments(self, token_ids: frozenset[int]) -> np.ndarray:
        """Return `adjustments` for a token that must not be one of `token_ids`, which are the same in every call."""
        if self._suppressed_adjustments is None or self._has_penalties:
            self._suppressed_adjustments = suppress_tokens(self.adjustments, token_ids)
        return self._suppressed_adjustments

    def get_seed(self, index: int) -> int:
        """Return the seed for the completion's token at `index`, which doesn't depend on the batch."""
        return (self._seed + index * TOKEN_SEED_STRIDE) % 2**63

    def accept_token(self, token_id: int) -> None:
        """Update the penalties and the grammar. Raises `UserError` if the grammar fails."""
        if self._has_penalties:
            penalty = self.params.frequency_penalty
            if token_id not in self._adjustment_indices:
                penalty += self.params.presence_penalty
                self._adjustment_indices[token_id] = self._find_or_add_adjustment(token_id)
            adjustment = self.adjustments[self._adjustment_indices[token_id]]
            adjustment["penalty"] = self.params.repetition_penalty
            adjustment["bias"] -= penalty
        if self.matcher:
            self.matcher.accept_token(token_id)

    def _find_or_add_adjustment(self, token_id: int) -> int:
        """Return the index of `token_id` in `adjustments`, which this sequence may write from then on."""
        size = len(self.adjustments)
        if size >= len(self._buffer):
            self._buffer = np.concatenate([self.adjustments, np.empty(max(64, size // 4), LOGIT_ADJUSTMENT_DTYPE)])
        initial_ids = self._get_initial_adjustments()["id"]
        index = bisect_left(initial_ids, token_id)
        if index == len(initial_ids) or initial_ids[index] != token_id:
            index = size
            self._buffer[index] = (token_id, 1, 0)
            size += 1
        self.adjustments = self._buffer[:size]
        return index
