"""Latency targets, and the search for the highest request rate that meets them."""

import math
from dataclasses import dataclass
from typing import Any

RATE_TOLERANCE = 1.05  # the search ends when a rate that fails is within this factor of one that passes
MAX_TRIALS = 12


@dataclass(frozen=True, kw_only=True)
class LatencySLO:
    """Limits on TTFT and TPOT, in seconds. The field names are report keys."""

    first_token: float = 1.0
    between_tokens: float = 0.05

    def is_met(self, first_token: float | None, between_tokens: float | None) -> bool:
        """An output of one token has no TPOT."""
        return (first_token or 0) <= self.first_token and (between_tokens or 0) <= self.between_tokens

    def describe(self) -> str:
        return f"a TTFT within {self.first_token:g} s and a TPOT within {self.between_tokens:g} s"


class RateSearch:
    """Doubles or halves the rate until one passes and one fails, and then bisects between the two.

    The caller runs a trial at `next_rate` and passes its result to `record_trial`, until `next_rate` is None.
    """

    def __init__(self, initial_rate: float, slo: LatencySLO) -> None:
        self.next_rate: float | None = initial_rate
        self._slo = slo
        self._passed_rate: float | None = None
        self._failed_rate: float | None = None
        self._trials: list[dict[str, Any]] = []

    def record_trial(self, result: dict[str, Any], has_failures: bool, is_rate_independent: bool) -> None:
        """A trial passes if the p95 latencies of `result` meet the targets, and no request failed.

        `is_rate_independent` says that if it fails, a lower rate would fail too, as when its requests never overlapped.
        """
        rate = self.next_rate
        assert rate is not None
        ttft = result["first_token"]["p95"]
        tpot = result["between_tokens"]["p95"]
        has_passed = not has_failures and self._slo.is_met(ttft, tpot)
        self._trials.append({"rate": rate, "passed": has_passed, "first_token_p95": ttft, "between_tokens_p95": tpot})
        if has_passed:
            self._passed_rate = rate
        else:
            self._failed_rate = rate

        self.next_rate = None
        if len(self._trials) == MAX_TRIALS:
            return
        if self._failed_rate is None:
            self.next_rate = rate * 2
        elif self._passed_rate is None:
            self.next_rate = None if is_rate_independent else rate / 2
        elif self._failed_rate > RATE_TOLERANCE * self._passed_rate:
            self.next_rate = math.sqrt(self._passed_rate * self._failed_rate)

    def summarize(self) -> dict[str, Any]:
        """Return a report's `max_rate`, which is None if no trial passed, and its `rate_trials`."""
        return {"max_rate": self._passed_rate, "rate_trials": self._trials}


def format_max_rate(summary: dict[str, Any]) -> str:
    """Format the result of `RateSearch.summarize`."""
    max_rate = summary["max_rate"]
    if max_rate is None:
        return "none"
    text = f"{max_rate:,.0f}" if max_rate >= 100 else f"{max_rate:.3g}"
    return f"≥ {text}" if all(trial["passed"] for trial in summary["rate_trials"]) else text
