"""Judges each row of a comparison, and recommends one: the smallest state whose quality is within the limits."""

from typing import Any, NamedTuple

Row = dict[str, Any]  # an element of the report's "strategies"

MAX_KL = 0.01  # nats per token
MIN_RETRIEVAL_RATIO = 0.9  # of the passkeys that the as-trained row retrieves
MIN_INFORMATIVE_RETRIEVAL = 0.5  # if the as-trained row retrieves a smaller fraction, the test can't show a loss


class Verdict(NamedTuple):
    is_acceptable: bool
    reason: str


def get_as_trained_row(rows: list[Row]) -> Row:
    return next(row for row in rows if row["as_trained"])


def get_peak_bytes(row: Row) -> int:
    """Return the most that one sequence holds on its way to the greatest measured length."""
    return int(row["memory"][-1]["peak_bytes"])


def is_retrieval_informative(as_trained: Row) -> bool:
    retrieval = as_trained["retrieval"]
    return retrieval is not None and retrieval["retrieved"] >= MIN_INFORMATIVE_RETRIEVAL * retrieval["total"]


def judge_row(row: Row, as_trained: Row) -> Verdict:
    """A row that changes the model's output is acceptable only if measurements show that its loss is small."""
    if not row["usable"]:
        return Verdict(False, "these weights can't use it; it needs a model that was trained this way")
    if row is as_trained:
        return Verdict(True, "as trained")
    if row["quality"] is None:
        return Verdict(False, "its quality was not measured")
    losses = []
    if is_retrieval_informative(as_trained):
        num_retrieved = row["retrieval"]["retrieved"]
        num_expected = as_trained["retrieval"]["retrieved"]
        if num_retrieved < MIN_RETRIEVAL_RATIO * num_expected:
            total = row["retrieval"]["total"]
            losses.append(f"it retrieves {num_retrieved} of {total} passkeys, against {num_expected} as trained")
    elif row["dropped_tokens"] > as_trained["dropped_tokens"]:
        losses.append("it drops tokens, and no passkey test shows what that costs")
    if not row["quality"]["kl"] <= MAX_KL:
        losses.append(f"its KL of {row['quality']['kl']:.2g} is above {MAX_KL}")
    if losses:
        return Verdict(False, "; ".join(losses))
    return Verdict(True, "within the quality limits")


def recommend_strategy(rows: list[Row]) -> dict[str, str]:
    """Set "acceptable" and "verdict" in `rows`, and return the report's "recommendation"."""
    as_trained = get_as_trained_row(rows)
    for row in rows:
        row["acceptable"], row["verdict"] = judge_row(row, as_trained)
    acceptable_rows = [row for row in rows if row["acceptable"]]
    best = min(acceptable_rows, key=lambda row: (get_peak_bytes(row), row is not as_trained))
    reason = _explain_choice(best, as_trained) + _describe_smaller_row(rows, best, as_trained)
    return {"name": best["name"], "reason": reason, "command": best["command"]}


def _describe_smaller_row(rows: list[Row], best: Row, as_trained: Row) -> str:
    """Name the smallest row that keeps the passkeys, if it is smaller than `best` and so fails only on its KL."""
    if not is_retrieval_informative(as_trained):
        return ""
    min_retrieved = MIN_RETRIEVAL_RATIO * as_trained["retrieval"]["retrieved"]
    measured_rows = [row for row in rows if row["usable"] and row["quality"] and row["retrieval"]]
    smallest = min(
        [best, *(row for row in measured_rows if row["retrieval"]["retrieved"] >= min_retrieved)], key=get_peak_bytes
    )
    if smallest is best:
        return ""
    return (
        f" The smallest row that keeps {MIN_RETRIEVAL_RATIO:.0%} of the passkeys is {smallest['label']}: it fits "
        f"{get_peak_bytes(as_trained) / get_peak_bytes(smallest):.1f} times as many sequences as the model as trained, "
        f"with a KL of {smallest['quality']['kl']:.1e}."
    )


def _explain_choice(best: Row, as_trained: Row) -> str:
    if best is as_trained:
        return "It is the model as trained, and no strategy with a smaller state was shown to keep its quality."
    ratio = get_peak_bytes(best) / get_peak_bytes(as_trained)
    text = (
        f"At {best['memory'][-1]['length']:,} tokens, a sequence takes {ratio:.0%} of the bytes that it takes as "
        f"trained, with a KL of {best['quality']['kl']:.1e}."
    )
    if is_retrieval_informative(as_trained):
        retrieval = best["retrieval"]
        num_expected = as_trained["retrieval"]["retrieved"]
        text += f" It retrieves {retrieval['retrieved']} of {retrieval['total']} passkeys"
        text += f", against {num_expected} as trained."
    return text
