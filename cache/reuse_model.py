"""Learns when prefixes are used again, and from that what keeping one is worth.

An interval runs from one use of a prefix to the next, and stays open if there is none. The intervals are fitted with a
proportional hazards model: a baseline rate of reuse at each age, times a factor for each of the prefix's features. The
rate gives the hit density: the hits that keeping the prefix yields for each unit of time, if it is kept for the best
duration. That is its Gittins index, which the LHD policy (Beckmann, Chen and Cidon, 2018) also approximates.

Time is counted in the tokens that the engine has seen, and ages are bucketed logarithmically, so nothing here has a
time scale.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

MAX_INTERVALS = 1 << 15  # older ones are forgotten, so that the estimate follows the traffic
MAX_INTERVALS_PER_FIT = 512
NO_INTERVAL = -MAX_INTERVALS - 1  # an id that has always been forgotten
BUCKETS_PER_OCTAVE = 3
NUM_BUCKETS = 32 * BUCKETS_PER_OCTAVE
AGE_UNIT_TOKENS = 64
NUM_LEVELS = 16  # of each feature

#: Every bucket has at least this many reuses for each prefix that reaches it. Without any reuse, that ranks by recency.
MIN_RATE = 0.0002
#: The weights of the priors: the first two in intervals of the mean size, and the third in reuses of such intervals.
POOLED_PRIOR_WEIGHT = 4
BASELINE_PRIOR_WEIGHT = 32
FACTOR_PRIOR_WEIGHT = 4

#: The levels of `Features.usage`. An extension is the new part of a mostly known prompt, such as a chat's latest turn.
COMPLETION, NEW_PROMPT, EXTENSION, FIRST_REUSED_LEVEL = range(4)
_REUSED_LEVEL_STARTS = (3, 4, 6, 12)  # use counts
_USAGE_PRIORS = (1, 1, 1, 2, 3, 5, 8, 12)

_BUCKET_WIDTHS = np.diff(AGE_UNIT_TOKENS * 2 ** (np.arange(NUM_BUCKETS + 1) / BUCKETS_PER_OCTAVE))


class Features(NamedTuple):
    """What is known about a prefix at its latest use, as levels below `NUM_LEVELS`."""

    previous_interval: int = 0  # selects the baseline, and is 0 at the first use
    usage: int = NEW_PROMPT
    prompt_length: int = 0
    completion_length: int = 0


def quantize_length(num_tokens: int) -> int:
    """Return a level for each power of four."""
    return min((num_tokens.bit_length() + 1) // 2, NUM_LEVELS - 1)


def quantize_use_count(use_count: int) -> int:
    """Return the level of a prefix that has been used at least twice."""
    return FIRST_REUSED_LEVEL + bisect_right(_REUSED_LEVEL_STARTS, use_count)


class ReuseModel:
    def __init__(self) -> None:
        self._num_intervals = 0
        self._next_fit = 0
        self._starts = np.zeros(MAX_INTERVALS)
        self._stops = np.zeros(MAX_INTERVALS)  # infinite while the interval is open
        self._sizes = np.zeros(MAX_INTERVALS)
        self._features = np.zeros((MAX_INTERVALS, len(Features._fields)), np.uint8)
        self._prior_factors = np.ones((len(Features._fields), NUM_LEVELS))
        self._prior_factors[Features._fields.index("usage"), : len(_USAGE_PRIORS)] = _USAGE_PRIORS
        self._factors: list[list[float]] = self._prior_factors.tolist()  # by feature and level
        self._densities: list[list[float]] = []  # by `Features.previous_interval` and bucket

    def open_interval(self, features: Features, start: int, size: int) -> int:
        """Return the id of a new interval, for a prefix of `size` blocks."""
        interval = self._num_intervals
        self._num_intervals += 1
        self._stops[interval % MAX_INTERVALS] = math.inf
        self.update_interval(interval, features, start, size)
        return interval

    def update_interval(self, interval: int, features: Features, start: int, size: int) -> None:
        if self._num_intervals - interval <= MAX_INTERVALS:
            slot = interval % MAX_INTERVALS
            self._features[slot] = features
            self._starts[slot] = start
            self._sizes[slot] = size

    def close_interval(self, interval: int, stop: int) -> None:
        if self._num_intervals - interval <= MAX_INTERVALS:
            self._stops[interval % MAX_INTERVALS] = stop

    def get_hit_density(self, features: Features, age: int) -> float:
        """Return the density as of the last `refresh`."""
        bucket = min(int(BUCKETS_PER_OCTAVE * math.log2(1 + age / AGE_UNIT_TOKENS)), NUM_BUCKETS - 1)
        factor = math.prod(map(list.__getitem__, self._factors, features))
        return factor * self._densities[features.previous_interval][bucket]

    def refresh(self, now: int) -> None:
        """Improve the fit by one iteration, if enough intervals have been added to change it."""
        if self._num_intervals < self._next_fit:
            return
        self._next_fit = self._num_intervals + min(self._num_intervals // 32, MAX_INTERVALS_PER_FIT)
        size = max(1, min(self._num_intervals, MAX_INTERVALS))
        levels = self._features[:size].T.astype(np.intp)
        ages = np.minimum(self._stops[:size], now) - self._starts[:size]
        positions = np.minimum(BUCKETS_PER_OCTAVE * np.log2(1 + ages / AGE_UNIT_TOKENS), NUM_BUCKETS - 1)
        buckets = positions.astype(np.intp)
        fractions = positions - buckets  # of its last bucket, that an interval has covered
        weights = self._sizes[:size] / max(1, self._sizes[:size].mean())
        reuses = weights * (self._stops[:size] <= now)
        factors = np.array(self._factors)
        risks = weights * np.take_along_axis(factors, levels, 1).prod(0)

        cells = levels[0] * NUM_BUCKETS + buckets
        rates = _estimate_baselines(cells, fractions, reuses, risks)
        expected = risks * (rates.cumsum(1).take(cells) - (1 - fractions) * rates.take(cells))
        for index, feature in enumerate(levels):
            observed_by_level = np.bincount(feature, reuses, NUM_LEVELS)
            expected_by_level = np.bincount(feature, expected, NUM_LEVELS) / factors[index]
            prior = self._prior_factors[index]
            fitted = (observed_by_level + FACTOR_PRIOR_WEIGHT) / (expected_by_level + FACTOR_PRIOR_WEIGHT / prior)
            expected *= (fitted / factors[index])[feature]
            factors[index] = fitted
        self._factors = factors.tolist()
        self._densities = _compute_hit_densities(rates).tolist()


def _estimate_baselines(cells: np.ndarray, fractions: np.ndarray, reuses: np.ndarray, risks: np.ndarray) -> np.ndarray:
    """Return the rates [level, bucket]. Each argument has an element for each interval, which ends in its cell."""

    def sum_by_cell(values: np.ndarray) -> np.ndarray:
        return np.bincount(cells, values, NUM_LEVELS * NUM_BUCKETS).reshape(NUM_LEVELS, NUM_BUCKETS)

    observed = sum_by_cell(reuses)
    exposures = sum_by_cell(risks)[:, ::-1].cumsum(1)[:, ::-1] - sum_by_cell(risks * (1 - fractions))
    pooled = observed.sum(0) / (exposures.sum(0) + POOLED_PRIOR_WEIGHT)
    return MIN_RATE + (observed + BASELINE_PRIOR_WEIGHT * pooled) / (exposures + BASELINE_PRIOR_WEIGHT)


def _compute_hit_densities(rates: np.ndarray) -> np.ndarray:
    """For each bucket, maximize (expected hits) / (expected time kept) over the later bucket to keep a prefix until."""
    survivals = np.exp(-rates.cumsum(1) + rates)  # at each bucket's start
    hits = -survivals * np.expm1(-rates)
    durations = hits / rates * _BUCKET_WIDTHS
    is_kept = np.triu(np.ones((NUM_BUCKETS, NUM_BUCKETS)))  # [first bucket, bucket]
    total_hits = (hits[:, None] * is_kept).cumsum(2)
    total_durations = (durations[:, None] * is_kept).cumsum(2)
    return (total_hits / np.maximum(total_durations, np.finfo(float).tiny)).max(2)
