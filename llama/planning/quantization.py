"""Computes the stored size of quantized weights, from a checkpoint's `quantization_config`."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModelConfig

UNQUANTIZED_BITS = 16

#: The bits of a weight, with its share of a group's scale. Scales of whole rows or 128 × 128 blocks are negligible.
FORMAT_BITS = {
    "fp8": 8,
    "fbgemm_fp8": 8,
    "mxfp8": 8 + 8 / 32,
    "mxfp4": 4 + 8 / 32,
    "nvfp4": 4 + 8 / 16,
    "w4a16_nvfp4": 4 + 8 / 16,
}
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_LAYERS_PREFIX = re.compile(r"^[\w.]*\.(?=layers\.)")  # wrappers such as language_model differ between checkpoints
_EXPERT_SUFFIX = re.compile(r"(?<=\.experts)\..*")


class UnknownQuantizationError(UserError):
    """The stored size can't be derived from `quantization_config`."""


class Quantization(NamedTuple):
    name: str
    get_bits: Callable[[str], float | None]  # of each weight in a normalized module; None if it is not quantized


def parse_quantization(values: dict[str, Any], head_name: str) -> Quantization:
    """Parse a `quantization_config`, or the "quantization" object of ModelOpt's hf_quant_config.json."""
    reader = ConfigReader(values)
    name = str(values.get("quant_algo") or values.get("quant_method")).lower()
    if values.get("quantized_layers"):
        return Quantization(name, _parse_module_formats(reader))

    groups: list[tuple[Callable[[str], bool], float]]
    if name in FORMAT_BITS:
        groups = [(_match_any, FORMAT_BITS[name])]
    elif name in ("awq", "gptq"):
        num_bits = reader.get_int("bits", maximum=UNQUANTIZED_BITS)
        group_size = reader.get_int("group_size", minimum=-1)
        groups = [(_match_any, num_bits + ((16 + num_bits) / group_size if group_size > 0 else 0))]  # scale and zero
    elif name == "compressed-tensors":
        groups = list(map(_parse_config_group, reader.get_typed("config_groups", dict, "an object").values()))
    else:
        raise UnknownQuantizationError(f"the quantization {name!r} is unknown")
    patterns = [pattern for key in _EXCLUSION_KEYS for pattern in reader.get_typed(key, list, "a list", [])]
    is_excluded = _compile_module_patterns([head_name, *patterns])

    def get_bits(module: str) -> float | None:
        if is_excluded(module):
            return None
        return next((num_bits for is_target, num_bits in groups if is_target(module)), None)

    return Quantization(name, get_bits)


def compute_quantized_bytes(config: ModelConfig, quantization: Quantization) -> int:
    """Only the matrices of linear layers are quantized. All other tensors count with `UNQUANTIZED_BITS`."""
    total_bits = 0.0
    bits_by_module: dict[str, float] = {}
    for name, spec in config.list_tensors().items():
        num_bits: float = UNQUANTIZED_BITS
        if len(spec.shape) > 1 and not re.search(r"embed|conv|A_log|bias$", name):
            module = _normalize_module(name.removesuffix(".weight"))
            if module not in bits_by_module:
                bits_by_module[module] = quantization.get_bits(module) or UNQUANTIZED_BITS
            num_bits = bits_by_module[module]
        total_bits += num_bits * math.prod(spec.shape)
    return math.ceil(total_bits / 8)


def _normalize_module(name: str) -> str:
    """Return `name` from "layers." on. All experts of a layer are one module, since they have one format."""
    return _EXPERT_SUFFIX.sub("", _LAYERS_PREFIX.sub("", name))


def _parse_module_formats(reader: ConfigReader) -> Callable[[str], float | None]:
    bits_by_module = {}
    for module, settings in reader.get_typed("quantized_layers", dict, "an object").items():
        name = str(settings.get("quant_algo") if isinstance(settings, dict) else settings).lower()
        if name not in FORMAT_BITS:
            raise UnknownQuantizationError(f"the quantization {name!r} is unknown")
        bits_by_module[_normalize_module(module)] = FORMAT_BITS[name]
    return bits_by_module.get


def _parse_config_group(group: Any) -> tuple[Callable[[str], bool], float]:
    """Return the test for the modules of a compressed-tensors group, and their bits."""
    if not isinstance(group, dict):
        raise UserError(f"each of config_groups must be an object, not {group!r}")
    reader = ConfigReader(group)
    weights = ConfigReader(reader.get_typed("weights", dict, "an object"))
    num_bits: float = weights.get_int("num_bits", maximum=UNQUANTIZED_BITS)
    if (group_size := weights.get_int("group_size", default=-1, minimum=-1)) > 0:
        scale_bits = 8 if weights.values.get("type") == "float" else 16
        zero_point_bits = 0 if weights.get_bool("symmetric", True) else num_bits
        num_bits += (scale_bits + zero_point_bits) / group_size
    targets = reader.get_typed("targets", list, "a list", ["Linear"])
    return _match_any if "Linear" in targets else _compile_module_patterns(targets), num_bits


def _match_any(module: str) -> bool:
    return True


def _compile_module_patterns(patterns: Iterable[Any]) -> Callable[[str], bool]:
    """A pattern is "re:" and a regular expression, or a glob that matches whole components of a module's name."""
    expressions = []
    for pattern in map(str, patterns):
        if pattern.startswith("re:"):
            expression = f"^(?:{pattern.removeprefix('re:')})"
        else:
            glob = _LAYERS_PREFIX.sub("", pattern)
            expression = r"(?:^|\.)" + ".*".join(map(re.escape, glob.split("*"))) + r"(?:$|\.)"
        expressions.append(expression)
    try:
        # Pydantic's engine takes linear time, where `re` could backtrack without bound on a config's expression.
        validator = SchemaValidator(core_schema.str_schema(pattern="|".join(expressions)))
    except SchemaError:
        raise UnknownQuantizationError("the quantization's module patterns are not supported") from None
    return lambda module: validator.isinstance_python(f"model.{module}")
