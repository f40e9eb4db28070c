"""Fits `StepTimes` to measured steps, by non-negative least squares on their relative errors."""

from collections.abc import Sequence

import numpy as np

from server.tools.profile.steps import TimedStep
from server.tools.simulate.latency_profile import Curve, StepTimes

TOKEN_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048, 4096, 8192)
LOGIT_ROW_KNOTS = (0, 1, 8, 32, 128)
#: A step that takes this many times its prediction was interrupted, or compiled a kernel.
OUTLIER_RATIO = 3.0
NUM_REWEIGHTINGS = 2
MIN_STEP_SECONDS = 1e-6


def fit_step_times(steps: Sequence[TimedStep]) -> StepTimes:
    """Both curves are non-decreasing, since each segment has its own non-negative slope."""
    num_tokens, _, num_logit_rows, state_bytes, attention_flops = np.array([step.work for step in steps], float).T
    seconds = np.array([step.seconds for step in steps])
    token_knots = _select_knots(TOKEN_KNOTS, num_tokens)
    row_knots = _select_knots(LOGIT_ROW_KNOTS, num_logit_rows)
    features = np.column_stack(
        [
            np.ones(len(steps)),
            state_bytes,
            attention_flops,
            _split_into_segments(num_tokens, token_knots),
            _split_into_segments(num_logit_rows, row_knots),
        ]
    )
    coefficients = solve_nonnegative(features / seconds[:, None], np.ones(len(steps)))
    # Weights from the measured times favor the fast steps, so they are replaced by weights from the predicted times.
    for _ in range(NUM_REWEIGHTINGS):
        predicted = np.maximum(features @ coefficients, MIN_STEP_SECONDS)
        is_kept = seconds < OUTLIER_RATIO * predicted
        coefficients = solve_nonnegative((features / predicted[:, None])[is_kept], (seconds / predicted)[is_kept])

    intercept, per_byte, per_flop = coefficients[:3].tolist()
    token_slopes, row_slopes = np.split(coefficients[3:], [len(token_knots) - 1])
    return StepTimes(
        tokens=_build_curve(token_knots, token_slopes, max(MIN_STEP_SECONDS, intercept)),
        logit_rows=_build_curve(row_knots, row_slopes, 0.0),
        seconds_per_state_byte=per_byte,
        seconds_per_attention_flop=per_flop,
    )


def compute_median_error(step_times: StepTimes, steps: Sequence[TimedStep]) -> float:
    return float(np.median([abs(step_times.predict_seconds(step.work) / step.seconds - 1) for step in steps]))


def solve_nonnegative(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve by least squares, and drop the feature with the most negative coefficient until there is none."""
    norms = np.linalg.norm(features, axis=0)
    is_used = norms > 0
    while True:
        coefficients = np.zeros(len(norms))
        coefficients[is_used] = np.linalg.lstsq(features[:, is_used] / norms[is_used], targets)[0]
        if coefficients.min() >= 0:
            return np.divide(coefficients, norms, where=is_used, out=coefficients)
        is_used[coefficients.argmin()] = False


def _select_knots(knots: Sequence[int], counts: np.ndarray) -> list[int]:
    """End the curve at the largest of the measured `counts`, with a last segment that is not much shorter."""
    last = max(int(counts.max()), knots[0] + 1)
    return [knots[0], *(knot for knot in knots[1:] if 1.2 * knot < last), last]


def _split_into_segments(counts: np.ndarray, knots: list[int]) -> np.ndarray:
    """Return [len(counts), len(knots) − 1]: how much of each segment lies below each count."""
    return np.clip(counts[:, None] - np.array(knots[:-1]), 0, np.diff(knots))


def _build_curve(knots: list[int], slopes: np.ndarray, first_seconds: float) -> Curve:
    seconds = first_seconds + np.concatenate([[0], np.cumsum(slopes * np.diff(knots))])
    return Curve(counts=knots, seconds=seconds.tolist())
