"""The statistics that reports give for each latency."""

from collections.abc import Sequence

import numpy as np

PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def compute_percentiles(values: Sequence[float] | np.ndarray) -> dict[str, float | None]:
    """Return the mean and `PERCENTILES`, each of which is None if there are no `values`."""
    keys = ("mean", *PERCENTILES)
    if len(values) == 0:
        return dict.fromkeys(keys)
    percentiles = np.percentile(values, list(PERCENTILES.values())).tolist()
    return dict(zip(keys, [float(np.mean(values)), *percentiles], strict=True))
