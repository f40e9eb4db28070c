"""Finds strategy classes by name, and parses their options."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, get_type_hints

import msgspec

from cache.common.errors import UserError
from cache.strategies.full_attention import PagedKV
from cache.strategies.recurrent_state import RecurrentState

ENTRY_POINT_GROUP = "stateserve.cache_strategies"
RESERVED_NAMES = ("auto", "hybrid")  # the checkpoint's own strategies, and their label for a hybrid model

BUILTIN_STRATEGIES = {
    name: EntryPoint(name=name, value=f"cache.strategies:{class_name}", group=ENTRY_POINT_GROUP)
    for name, class_name in {
        "mha": "MultiHeadKV",
        "gqa": "PagedKV",
        "window": "SlidingWindow",
        "latent": "LatentKV",
        "ssm": "RecurrentState",
    }.items()
}

StrategyClass = type[PagedKV] | type[RecurrentState]


@cache
def find_entry_points() -> dict[str, EntryPoint]:
    """A plug-in can't replace a built-in strategy or take a reserved name."""
    found = dict(BUILTIN_STRATEGIES)
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name):
        if entry_point.name not in RESERVED_NAMES:
            found.setdefault(entry_point.name, entry_point)
    return found


def list_strategy_names() -> list[str]:
    """Return the names of the built-in strategies, then those of the installed plug-ins."""
    return list(find_entry_points())


def load_strategy_class(name: str) -> StrategyClass:
    """Import the strategy that is registered as `name`. No other plug-in is imported."""
    entry_point = BUILTIN_STRATEGIES.get(name) or find_entry_points().get(name)
    if entry_point is None:
        raise UserError(f"--cache {name} is not a registered strategy; use auto, {', '.join(list_strategy_names())}")
    try:
        strategy_class = entry_point.load()
    except Exception as error:  # importing a plug-in runs its code
        raise UserError(f"--cache {name}: can't load {entry_point.value}: {type(error).__name__}: {error}") from error
    if not (isinstance(strategy_class, type) and issubclass(strategy_class, (PagedKV, RecurrentState))):
        raise UserError(
            f"--cache {name}: {entry_point.value} must subclass PagedKV, the CacheStrategy that attention layers "
            "read, or RecurrentState, the one that SSM layers read"
        )
    return strategy_class


def get_option_fields(strategy_class: StrategyClass) -> dict[str, Field[Any]]:
    """Return the options of a strategy: the dataclass fields that it adds to its built-in base class."""
    base_class = PagedKV if issubclass(strategy_class, PagedKV) else RecurrentState
    shape_names = {field.name for field in fields(base_class)}
    return {field.name: field for field in fields(strategy_class) if field.init and field.name not in shape_names}


def parse_strategy_options(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `values`, which may be strings, to the annotated types of the options of the strategy `name`."""
    strategy_class = load_strategy_class(name)
    option_fields = get_option_fields(strategy_class)
    if unknown := sorted(values.keys() - option_fields.keys()):
        known = f"its options are {', '.join(option_fields)}" if option_fields else "it has no options"
        raise UserError(f"--cache-option {unknown[0]} is not an option of --cache {name}; {known}")
    types = get_type_hints(strategy_class)
    options = {}
    for key, field in option_fields.items():
        if key in values:
            try:
                options[key] = msgspec.convert(values[key], types[key], strict=False)
            except msgspec.ValidationError as error:
                raise UserError(f"--cache-option {key}={values[key]} is invalid: {error}") from None
        elif field.default is MISSING and field.default_factory is MISSING:
            raise UserError(f"--cache {name} needs --cache-option {key}=VALUE")
    return options
