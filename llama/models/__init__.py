"""The model families, one in each file. Only `base`, which runs them, imports torch."""

from llama.models.registry import count_active_parameters, count_parameters, parse_config, read_config

__all__ = ["count_active_parameters", "count_parameters", "parse_config", "read_config"]
