"""Reads a checkpoint's config, and computes the sizes of its weights and its state."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cache.common.dtypes import ELEMENT_BYTES
from cache.common.errors import UserError
from llama.cache_config import CacheConfig, build_cache_config
from llama.checkpoint.config_reader import ConfigReader
from llama.checkpoint.download import read_json
from llama.checkpoint.gguf_names import is_gguf
from llama.config import ModelConfig
from llama.memory_budget import AFFINE_INT4_WEIGHT_BITS, INT4_WEIGHT_BITS, estimate_weights_bytes
from llama.models import count_active_parameters, count_parameters, read_config
from llama.models.state_only import parse_state_only_config
from llama.options import ModelOptions
from llama.planning.quantization import UnknownQuantizationError, compute_quantized_bytes, parse_quantization


@dataclass(frozen=True, kw_only=True)
class ModelFootprint:
    """The weights are those of the language model: vision towers and multi-token prediction heads are not counted."""

    cache_config: CacheConfig
    weights_bytes: int
    weights_format: str
    num_parameters: int
    num_active_parameters: int  # that compute one token; fewer than `num_parameters` in a mixture of experts
    unsupported_reason: str | None  # why `serve` rejects the checkpoint


def estimate_footprint(path: Path, options: ModelOptions) -> ModelFootprint:
    """`path` is a checkpoint's directory, a GGUF file or a config file. Raises `UserError` if it has no formula."""
    file = path / "config.json" if path.is_dir() else path
    values = {} if is_gguf(file) else read_json(file)
    config = _read_any_config(path, file, values)
    unsupported_reason = config.unsupported_reason
    quantization_values = _find_quantization(file, values)
    if quantization_values and not config.quantization and not unsupported_reason:
        unsupported_reason = "checkpoints that ModelOpt quantized are not supported"
    try:
        weights_bytes, weights_format = _compute_weights_size(config, options, quantization_values)
    except UserError as error:
        raise UserError(f"{file}: quantization_config: {error}") from None
    if is_gguf(file) and options.weights == "auto":
        weights_bytes, weights_format = _compute_gguf_size(file, config)
    return ModelFootprint(
        cache_config=build_cache_config(replace(config, unsupported_reason=None), options),
        weights_bytes=weights_bytes,
        weights_format=weights_format,
        num_parameters=count_parameters(config),
        num_active_parameters=count_active_parameters(config),
        unsupported_reason=unsupported_reason and unsupported_reason.removeprefix(f"{file}: "),
    )


def _read_any_config(path: Path, file: Path, values: dict[str, Any]) -> ModelConfig:
    """Return the config as the server reads it, or else the state-only description of `values`."""
    try:
        return read_config(path)
    except UserError:
        try:
            config = parse_state_only_config(values)
        except UserError as error:
            raise UserError(f"{file}: {error}") from None
        if config is None:
            raise
        return config


def _find_quantization(file: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Return the quantization settings of the config `file`, whose content is `values`, or an empty dict."""
    reader = ConfigReader(values)
    for section in (reader, reader.get_section("text_config")):
        if quantization_values := section.get_section("quantization_config").values:
            return quantization_values
    modelopt_file = file.with_name(file.name.removesuffix("config.json") + "hf_quant_config.json")
    if modelopt_file.exists():
        return ConfigReader(read_json(modelopt_file)).get_section("quantization").values
    return {}


def _compute_gguf_size(path: Path, config: ModelConfig) -> tuple[int, str]:
    """Return the bytes and the formats of the weights as served: 4-bit matrices repacked, and others widened."""
    from llama.checkpoint.gguf_file import read_gguf  # other checkpoints don't need the gguf package

    file = read_gguf(path)
    int4_tensors = [tensor for name, tensor in file.tensors.items() if file.is_served_in_int4(name)]
    num_widened = count_parameters(config) - sum(math.prod(tensor.shape) for tensor in int4_tensors)
    num_int4_bits = sum(
        math.prod(tensor.shape) * (INT4_WEIGHT_BITS if tensor.ggml_type.name == "Q4_0" else AFFINE_INT4_WEIGHT_BITS)
        for tensor in int4_tensors
    )
    num_bytes = math.ceil(num_int4_bits / 8) + num_widened * ELEMENT_BYTES[config.dtype]
    return num_bytes, " and ".join([*sorted({tensor.ggml_type.name for tensor in int4_tensors}), config.dtype])


def _compute_weights_size(
    config: ModelConfig, options: ModelOptions, quantization_values: dict[str, Any]
) -> tuple[int, str]:
    """Return the bytes of the weights and the name of their format: that of --weights, or else the stored one."""
    if options.weights != "auto" or not quantization_values:
        dtype = config.dtype if options.weights == "auto" else options.weights
        return estimate_weights_bytes(config, dtype), dtype
    try:
        quantization = parse_quantization(quantization_values, config.module_names.head)
    except UnknownQuantizationError as error:
        return count_parameters(config) * ELEMENT_BYTES["bfloat16"], f"at most, in 16 bits: {error}"
    return compute_quantized_bytes(config, quantization), quantization.name
