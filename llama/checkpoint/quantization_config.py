"""Parses the `quantization_config` of a checkpoint that is to be served."""

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config.quantization import QuantizationConfig

BIT_WIDTHS = (2, 4, 8)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


def parse_quantization_config(reader: ConfigReader) -> QuantizationConfig:
    """Raises `UserError` that names the key of an unsupported method or layout."""
    method = reader.get_choice("quant_method", ("awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8"), "")
    if method == "awq":
        return _parse_awq(reader)
    if method == "gptq":
        return _parse_gptq(reader)
    if method == "compressed-tensors":
        return _parse_compressed_tensors(reader)
    return QuantizationConfig(method="fp8", group_shapes=_parse_block_shapes(reader, "weight_block_size"))


def _parse_awq(reader: ConfigReader) -> QuantizationConfig:
    layout = str(reader.values.get("version") or reader.values.get("format") or "gemm").lower()
    if layout != "gemm" or reader.values.get("backend") == "llm-awq":
        raise UserError(f"of AWQ's layouts only AutoAWQ's gemm is supported, and version is {layout!r}")
    return QuantizationConfig(
        method="awq", bit_widths=(_get_bits(reader, "bits", (4,)),), group_shapes=_parse_group_shapes(reader)
    )


def _parse_gptq(reader: ConfigReader) -> QuantizationConfig:
    key = "checkpoint_format" if reader.values.get("checkpoint_format") else "format"
    layout = reader.get_choice(key, ("gptq", "gptq_v2"), "gptq")
    if reader.get_bool("is_marlin_format"):
        raise UserError("is_marlin_format is not supported")
    num_bits = _get_bits(reader, "bits", BIT_WIDTHS)
    return QuantizationConfig(
        method="gptq" if layout == "gptq" else "gptq_v2",
        bit_widths=BIT_WIDTHS if reader.values.get("dynamic") else (num_bits,),  # which overrides some modules' bits
        group_shapes=_parse_group_shapes(reader),
    )


def _parse_compressed_tensors(reader: ConfigReader) -> QuantizationConfig:
    reader.get_choice("format", ("dense", *_COMPRESSED_FORMATS), "")
    reader.get_section("sparsity_config").get_choice("format", ("dense",), "dense")
    if reader.values.get("transform_config"):
        raise UserError("transform_config is not supported")
    bit_widths = set()
    group_shapes: tuple[tuple[int, int], ...] = ()
    groups = reader.get_section("config_groups")
    for name in groups.values:
        weights = groups.get_section(name).get_section("weights")
        if weights.values:
            is_float = weights.get_choice("type", ("int", "float"), "int") == "float"
            weights.get_choice("strategy", ("tensor", "channel", "group", "block"), "tensor")
            bit_widths.add(_get_bits(weights, "num_bits", (8,) if is_float else BIT_WIDTHS))
            group_shapes += _parse_group_shapes(weights) + _parse_block_shapes(weights, "block_structure")
    return QuantizationConfig(
        method="compressed-tensors", bit_widths=tuple(sorted(bit_widths)), group_shapes=group_shapes
    )


def _get_bits(reader: ConfigReader, key: str, choices: tuple[int, ...]) -> int:
    num_bits = reader.get_int(key)
    if num_bits not in choices:
        raise UserError(f"{key} {num_bits} is not supported; these are: {', '.join(map(str, choices))}")
    return num_bits


def _parse_group_shapes(reader: ConfigReader) -> tuple[tuple[int, int], ...]:
    group_size = reader.get_int("group_size", default=-1, minimum=-1)
    return ((1, group_size),) if group_size > 0 else ()


def _parse_block_shapes(reader: ConfigReader, key: str) -> tuple[tuple[int, int], ...]:
    sizes = reader.get_int_list(key, [])
    if not sizes:
        return ()
    if len(sizes) != 2 or min(sizes) < 1:
        raise UserError(f"{key} must be two positive integers, not {sizes!r}")
    return ((sizes[0], sizes[1]),)
