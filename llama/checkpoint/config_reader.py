"""Typed access to the values of a config.json."""

from collections.abc import Collection, Mapping
from typing import Any

from cache.common.errors import UserError

MAX_LAYERS = 4096
MAX_SIZE = 2**31 - 1


class ConfigReader:
    """Each `get_*` method treats null as absent, and raises `UserError` naming a missing or invalid key."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def apply_defaults(self, defaults: dict[str, Any]) -> "ConfigReader":
        """Return a reader in which `defaults` supplies the absent keys. An explicit null stays null."""
        return ConfigReader(defaults | self.values)

    def apply_aliases(self, aliases: dict[str, str]) -> "ConfigReader":
        """Return a reader in which the value of each key of `aliases`, unless null, overrides that of its target."""
        overrides = {key: self.values[alias] for alias, key in aliases.items() if self.values.get(alias) is not None}
        return ConfigReader(self.values | overrides)

    def get_typed(self, key: str, types: Any, description: str, default: Any = None) -> Any:
        """Return a value that is an instance of `types`, which `description` names in the error message."""
        value = self.values.get(key)
        if value is None:
            value = default
        if value is None:
            raise UserError(f"{key} is missing")
        if not isinstance(value, types) or (isinstance(value, bool) and types is not bool):
            raise UserError(f"{key} must be {description}, not {value!r}")
        return value

    def get_int(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = MAX_SIZE) -> int:
        value: int = self.get_typed(key, int, "an integer", default)
        if not minimum <= value <= maximum:
            raise UserError(f"{key} must be from {minimum} to {maximum:,}, not {value}")
        return value

    def get_float(self, key: str, default: float | None = None) -> float:
        """Return a positive, finite number."""
        value = self.get_typed(key, (int, float), "a number", default)
        if not 0 < value < 1e300:
            raise UserError(f"{key} must be positive and finite, not {value}")
        return float(value)

    def get_optional_int(self, key: str) -> int | None:
        """Return a positive integer, or None if the value is null or zero."""
        return self.get_int(key, default=0, minimum=0) or None

    def get_int_list(self, key: str, default: list[int]) -> list[int]:
        values: list[int] = self.get_typed(key, list, "a list of integers", default)
        if not all(isinstance(value, int) for value in values):
            raise UserError(f"{key} must be a list of integers, not {values!r}")
        return values

    def get_section(self, key: str) -> "ConfigReader":
        """Return a reader of the object at `key`, which is empty if that is absent."""
        return ConfigReader(self.get_typed(key, dict, "an object", {}))

    def get_bool(self, key: str, default: bool = False) -> bool:
        return bool(self.get_typed(key, bool, "true or false", default))

    def get_choice(self, key: str, choices: Collection[str], default: str) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise UserError(f"{key} {value!r} is not supported; these are: {', '.join(choices)}")
        return value

    def get_num_layers(self, key: str = "num_hidden_layers") -> int:
        return self.get_int(key, maximum=MAX_LAYERS)

    def get_layer_types(self, key: str, choices: Mapping[str, Any], default: list[str]) -> list[str]:
        """Return one of the keys of `choices` for each layer. `default` also gives the number of layers."""
        types: list[str] = self.get_typed(key, list, "a list", default)
        if len(types) != len(default) or not all(isinstance(name, str) and name in choices for name in types):
            raise UserError(f"{key} must give each of the {len(default)} layers one of {', '.join(sorted(choices))}")
        return types

    def get_eos_token_ids(self) -> tuple[int, ...]:
        value = self.values.get("eos_token_id")
        if value is None:
            return ()
        token_ids = value if isinstance(value, list) else [value]
        if not all(type(token_id) is int for token_id in token_ids):
            raise UserError(f"eos_token_id must be an id or a list of ids, not {value!r}")
        return tuple(token_ids)

    def get_common_fields(self) -> dict[str, Any]:
        """Return the fields of `ModelConfig` whose keys are the same in every family."""
        dtype = self.values.get("dtype") or self.values.get("torch_dtype")
        return {
            "vocab_size": self.get_int("vocab_size"),
            "hidden_size": self.get_int("hidden_size"),
            "tie_word_embeddings": self.get_bool("tie_word_embeddings"),
            "dtype": dtype if dtype in ("bfloat16", "float16") else "float32",
            "eos_token_ids": self.get_eos_token_ids(),
        }
