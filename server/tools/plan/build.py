"""Computes the result of `stateserve plan`, from the same strategies that the allocator and the metrics use."""

import logging
from contextlib import suppress
from dataclasses import MISSING, replace
from typing import Any, get_args

from cache.capacity import compute_formula_bytes, compute_formula_bytes_by_kind, find_first_length_above
from cache.common.errors import UserError
from cache.strategies import PagedKV
from cache.strategies.registry import (
    BUILTIN_STRATEGIES,
    RESERVED_NAMES,
    get_option_fields,
    list_strategy_names,
    load_strategy_class,
)
from llama.cache_config import MAX_CONTEXT, CacheConfig, build_alternative_configs, build_cache_config
from llama.checkpoint.download import fetch_checkpoint
from llama.config import ModelConfig
from llama.models.state_only import remove_indexers
from llama.options import KVDtype, ModelOptions
from llama.planning.as_trained import find_as_trained
from llama.planning.footprint import estimate_footprint
from llama.planning.memory import DeviceType, compute_default_budget, estimate_workspace_bytes

logger = logging.getLogger(__name__)

SPARSE_NAME = "sparse"  # the row of a model with its indexer's keys
MAX_DECREASE_SEARCH_TOKENS = 32_768
KV_DTYPES = [dtype for dtype in get_args(KVDtype) if dtype not in ("auto", "bfloat16")]  # those have float16's size

Plan = dict[str, Any]  # the content of `plan --json` for one model


def build_model_plan(
    model: str, options: ModelOptions, lengths: list[int], memory_bytes: int | None, device_type: DeviceType
) -> Plan:
    """Plan a hub name, a directory or a config file. If `memory_bytes` is set, it determines the budget."""
    default_options = replace(options, cache="auto", cache_options={}, kv_heads=None)
    footprint = estimate_footprint(fetch_checkpoint(model), default_options)
    config = footprint.cache_config.trained_config
    plan: Plan = {
        "model": model,
        "unsupported_reason": footprint.unsupported_reason,
        "parameters": footprint.num_parameters,
        "weights_bytes": footprint.weights_bytes,
        "weights_format": footprint.weights_format,
        "trained_context": config.trained_context,
    }
    if memory_bytes is not None:
        workspace_bytes = estimate_workspace_bytes(footprint, device_type, memory_bytes)
        free_bytes = memory_bytes - footprint.weights_bytes - workspace_bytes
        options = replace(options, cache_budget=compute_default_budget(footprint, device_type, free_bytes))
        plan |= {"memory_bytes": memory_bytes, "workspace_bytes": workspace_bytes}
    return plan | build_state_plan(config, options, lengths)


def build_state_plan(config: ModelConfig, options: ModelOptions, lengths: list[int]) -> Plan:
    """Plan the built-in strategies, the selected one and the other plug-ins, and the default one in each KV dtype."""
    if options.cache_options:  # reject invalid ones even if no row uses that strategy
        build_cache_config(config, replace(options, kv_heads=None, random_weights=True))
    elif options.cache in BUILTIN_STRATEGIES:
        options = replace(options, cache="auto")  # it is listed anyway, if the model supports it
    dense_config = remove_indexers(config)  # the other strategies need no indexer
    cache_configs = build_alternative_configs(dense_config, options)
    default_options = replace(options, cache="auto", cache_options={}, kv_heads=None)
    default_config = build_cache_config(config, default_options)
    as_trained = find_as_trained(cache_configs, default_config) or ("auto" if dense_config == config else SPARSE_NAME)
    cache_configs.setdefault(as_trained, default_config)
    entries = {
        name: _build_entry(cache_config, lengths, options.cache_budget) for name, cache_config in cache_configs.items()
    }
    for name in list_strategy_names():
        if name in BUILTIN_STRATEGIES or name in cache_configs:
            continue
        try:
            if _is_usable_without_options(name, config):
                cache_config = build_alternative_configs(dense_config, replace(options, cache=name, cache_options={}))[
                    name
                ]
                entries[name] = _build_entry(cache_config, lengths, options.cache_budget)
                cache_configs[name] = cache_config
        except Exception as error:  # this runs the code of a plug-in that the user didn't select
            reason = str(error) if isinstance(error, UserError) else repr(error)
            logger.warning("warning: skipping the cache strategy %r: %s", name, reason)

    plan: Plan = {"as_trained": as_trained, "strategies": entries, "kv_dtypes": {}}
    kv_dtypes = KV_DTYPES if config.kv_mixers else []
    for dtype in kv_dtypes:
        with suppress(UserError):  # not every kind of attention can be stored in every dtype
            cache_config = build_cache_config(config, replace(default_options, kv_dtype=dtype))
            plan["kv_dtypes"][dtype] = _build_entry(cache_config, lengths, options.cache_budget)
    if options.cache_budget is not None:
        plan["cache_budget"] = options.cache_budget
    return plan | _find_crossovers(cache_configs)


def _is_usable_without_options(name: str, config: ModelConfig) -> bool:
    """Return whether the strategy `name` suits the model, and needs no --cache-option."""
    strategy_class = load_strategy_class(name)
    if issubclass(strategy_class, PagedKV) and not config.kv_mixers:
        return False
    return all(
        key in ("window", "sinks") or field.default is not MISSING or field.default_factory is not MISSING
        for key, field in get_option_fields(strategy_class).items()
    )


def _build_entry(cache_config: CacheConfig, lengths: list[int], budget_bytes: int | None) -> dict[str, Any]:
    layout = cache_config.layout
    strategies = layout.strategies
    entry: dict[str, Any] = {
        "formula": " + ".join(strategy.format_formula() for strategy in strategies),
        "bytes": {str(length): compute_formula_bytes(strategies, length) for length in lengths},
        "bytes_by_kind": {str(length): compute_formula_bytes_by_kind(strategies, [length]) for length in lengths},
        "peak_bytes": {str(length): layout.count_peak_pages(length) * layout.page_bytes for length in lengths},
    }
    if budget_bytes is not None:
        entry["max_sequences"] = {str(length): layout.compute_max_sequences(budget_bytes, length) for length in lengths}
    return entry


def _find_crossovers(cache_configs: dict[str, CacheConfig]) -> dict[str, Any]:
    """Compare each strategy's formula with the constant SSM state.

    `ssm_smaller_from` has the first length at which the state is smaller, or None. A plug-in's formula may decrease
    again, so `ssm_smaller_until` has the last length of that interval, for the plug-ins where one is found.
    """
    state_bytes = compute_formula_bytes(cache_configs["ssm"].layout.strategies, 1)
    first_lengths = {}
    last_lengths = {}
    for name, cache_config in cache_configs.items():
        if name == "ssm":
            continue
        strategies = cache_config.layout.strategies
        first_length = find_first_length_above(strategies, state_bytes, MAX_CONTEXT)
        first_lengths[name] = first_length
        if first_length is None or not is_plugin(name):
            continue
        for length in range(first_length, first_length + MAX_DECREASE_SEARCH_TOKENS):
            if compute_formula_bytes(strategies, length + 1) <= state_bytes:
                last_lengths[name] = length
                break
    return {"ssm_smaller_from": first_lengths, "ssm_smaller_until": last_lengths}


def is_plugin(name: str) -> bool:
    return name not in (SPARSE_NAME, *RESERVED_NAMES, *BUILTIN_STRATEGIES)
