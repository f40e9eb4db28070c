"""Decides how many pages the cache gets, and rejects weights or budgets that don't fit in memory."""

import math
from typing import NamedTuple

from cache.common.dtypes import ELEMENT_BYTES
from cache.common.errors import UserError
from cache.common.units import format_size
from cache.layout import CacheLayout
from llama.cache_config import CacheConfig
from llama.config import ModelConfig
from llama.models import count_parameters
from llama.options import ModelOptions
from llama.system_resources import describe_process_memory_limits


class BudgetFractions(NamedTuple):
    """Fractions of the memory that the weights and the workspace leave."""

    default: float
    maximum: float  # the cache grows to this if one sequence of the maximum context needs it


BUDGET_FRACTIONS = {
    "cpu": BudgetFractions(default=0.25, maximum=0.8),
    "cuda": BudgetFractions(default=0.95, maximum=1.0),
}
MAX_PAGES = 2**31 - 1
INT4_WEIGHT_BITS = 4.5  # with a 16-bit scale for each 32 weights. The embedding and the head are int8
AFFINE_INT4_WEIGHT_BITS = 6  # with a float32 scale and offset instead


def compute_num_pages(cache_config: CacheConfig, options: ModelOptions, device_type: str, free_bytes: int) -> int:
    """Return the pages of `--cache-budget`, or of the default budget. `free_bytes` excludes weights and workspace."""
    layout = cache_config.layout
    budget_bytes = options.cache_budget
    if budget_bytes is None:
        share = options.host_share if device_type == "cpu" else 1
        fractions = BUDGET_FRACTIONS[device_type]
        context_bytes = min(
            _compute_peak_bytes(layout, cache_config.max_context), fractions.maximum * share * free_bytes
        )
        budget_bytes = int(max(fractions.default * share * free_bytes, context_bytes))
        if budget_bytes < _compute_peak_bytes(layout, 1):
            raise UserError(
                f"out of memory: the weights and workspace leave {format_bytes(free_bytes)}, too little for one cache "
                f"block{describe_process_memory_limits()}"
            )
    elif budget_bytes > free_bytes:
        raise UserError(
            f"--cache-budget needs {format_bytes(budget_bytes)}, and the weights and workspace leave "
            f"{format_bytes(free_bytes)}{describe_process_memory_limits()}"
        )
    return min(budget_bytes // layout.page_bytes, MAX_PAGES)


def check_min_budget(budget_bytes: int, layout: CacheLayout) -> None:
    min_bytes = _compute_peak_bytes(layout, 1)
    if budget_bytes < min_bytes:
        raise UserError(
            f"a --cache-budget of {format_bytes(budget_bytes)} is too small: one block takes {format_bytes(min_bytes)}"
        )


def estimate_weights_bytes(config: ModelConfig, weights_format: str) -> int:
    """Return the size of the weights in `weights_format`, which is a dtype or a value of `--weights`."""
    num_parameters = count_parameters(config)
    if weights_format != "int4":
        return num_parameters * ELEMENT_BYTES[weights_format]
    shapes = [spec.shape for spec in config.list_tensors().values()]
    num_int8_parameters = sum(math.prod(shape) for shape in shapes if shape[:1] == (config.vocab_size,))
    return num_int8_parameters + math.ceil((num_parameters - num_int8_parameters) * INT4_WEIGHT_BITS / 8)


def check_weights_fit(config: ModelConfig, options: ModelOptions, dtype: str, free_bytes: int) -> None:
    """Raise `UserError` if the weights exceed `free_bytes` in `dtype`, or in the format that `options` selects."""
    weights_bytes = estimate_weights_bytes(config, dtype if options.weights == "auto" else options.weights)
    if weights_bytes > free_bytes:
        raise UserError(
            f"the weights need {format_bytes(weights_bytes)}, and {format_bytes(free_bytes)} of memory are free"
            + describe_process_memory_limits()
        )


def format_bytes(num_bytes: int) -> str:
    return f"{num_bytes:,} bytes ({format_size(num_bytes)})"


def _compute_peak_bytes(layout: CacheLayout, num_tokens: int) -> int:
    return layout.count_peak_pages(num_tokens) * layout.page_bytes
