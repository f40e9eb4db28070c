"""Finds which of several cache configs is the one that a checkpoint runs by default."""

from collections.abc import Mapping

from llama.cache_config import CacheConfig


def find_as_trained(candidates: Mapping[str, CacheConfig], default: CacheConfig) -> str | None:
    """Return the key of a candidate that stores the same state as `default`, preferring the key `default.name`.

    The name alone is not enough: "window" also names the candidate that applies --window to every layer.
    """
    matches = [name for name, candidate in candidates.items() if _describe_state(candidate) == _describe_state(default)]
    return default.name if default.name in matches else next(iter(matches), None)


def _describe_state(cache_config: CacheConfig) -> list[tuple[str, str]]:
    return [(strategy.dtype, strategy.format_formula()) for strategy in cache_config.layout.strategies]
