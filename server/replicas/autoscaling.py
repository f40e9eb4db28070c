"""The autoscaling policy. Ray's controller calls it, and applies the delays and the bounds."""

from typing import Any

from ray.serve.config import AutoscalingContext

TARGET_CACHE_USAGE = 0.75  # the active fraction of each replica's cache budget


def compute_target_replicas(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Return the number of replicas and the policy's state, which is empty.

    `context.aggregated_metrics` has each replica's `record_autoscaling_stats`, averaged over the look-back period.
    """
    stats = context.aggregated_metrics or {}
    num_replicas = context.current_num_replicas
    if not num_replicas or len(stats.get("usage", ())) < num_replicas:  # a new replica has not reported yet
        return context.target_num_replicas, {}
    num_running = sum(stats["running"].values())
    num_waiting = sum(stats["waiting"].values())
    if num_waiting >= num_replicas:
        # While a queue persists, `num_running` is the capacity of the current replicas.
        target_for_queue = num_replicas * (num_running + num_waiting) / max(1, num_running)
    else:
        target_for_queue = num_replicas - 1
    target_for_cache = sum(stats["usage"].values()) / TARGET_CACHE_USAGE
    return max(target_for_queue, target_for_cache), {}
