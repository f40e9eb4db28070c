"""The table that maps a weight's dtype, the options and the CPU's features to a `WeightFormat`."""

from collections.abc import Callable
from dataclasses import dataclass

from llama.backends.cpu.codegen.cpu_features import HOST, CpuFeatures
from llama.backends.cpu.formats.base import ActivationFormat, WeightFormat
from llama.backends.cpu.formats.compressed import CompressedFormat
from llama.backends.cpu.formats.int4.format import AffineInt4Format, Int4Format
from llama.backends.cpu.formats.int8 import HadamardInt8Format
from llama.backends.cpu.formats.int16.format import Int16Format
from llama.backends.cpu.formats.plain import PlainFormat
from llama.backends.op_specs import Precision
from llama.options import ModelOptions

MIN_WEIGHTS_TO_ROUND = 1 << 17  # for a smaller matrix, rounding the inputs to 16 bits saves no significant time

FLOAT32 = ActivationFormat(dtype="float32", bytes_per_input=4)
BFLOAT16 = ActivationFormat(dtype="bfloat16", bytes_per_input=2)
INT16 = ActivationFormat(dtype="int16", bytes_per_input=6)  # the outliers need a float32 copy
INT8 = ActivationFormat(dtype="int8", bytes_per_input=1)
AMX_BFLOAT16 = ActivationFormat(dtype="bfloat16", bytes_per_input=2, uses_amx=True)
AMX_SPLIT_BFLOAT16 = ActivationFormat(dtype="bfloat16", bytes_per_input=4, uses_amx=True, is_split=True)
AMX_SPLIT_INT8 = ActivationFormat(dtype="int8", bytes_per_input=2, uses_amx=True, is_split=True)


@dataclass(frozen=True, kw_only=True)
class FormatQuery:
    cpu: CpuFeatures
    allows_split: bool  # the inputs may be rounded to two operands, with 16 significant bits together
    allows_int16: bool  # they may be rounded to int16
    allows_bfloat16: bool  # they may be rounded to bfloat16


@dataclass(frozen=True, kw_only=True)
class FormatRule:
    dtypes: tuple[str, ...]  # of the weight, or the value of `--weights` if it is to be quantized
    condition: Callable[[FormatQuery], bool] = lambda query: True
    formats: tuple[WeightFormat, ...]


#: The rules are in order of preference, and so are the formats within each.
FORMAT_TABLE = (
    FormatRule(
        dtypes=("int4",),
        formats=(Int4Format(INT8), AffineInt4Format(INT8)),
    ),
    FormatRule(
        dtypes=("int8",),
        condition=lambda query: query.cpu.has_amx,
        formats=(HadamardInt8Format(AMX_SPLIT_INT8),),
    ),
    FormatRule(
        dtypes=("int8",),
        formats=(HadamardInt8Format(INT8),),
    ),
    FormatRule(
        dtypes=("bfloat16",),
        condition=lambda query: query.cpu.has_amx and query.allows_bfloat16,
        formats=(CompressedFormat(AMX_BFLOAT16), PlainFormat(AMX_BFLOAT16)),
    ),
    FormatRule(
        dtypes=("bfloat16",),
        condition=lambda query: query.cpu.has_amx and query.allows_split,
        formats=(CompressedFormat(AMX_SPLIT_BFLOAT16), PlainFormat(AMX_SPLIT_BFLOAT16)),
    ),
    FormatRule(
        dtypes=("bfloat16",),
        condition=lambda query: query.cpu.has_fast_bfloat16_dot and query.allows_bfloat16,
        formats=(CompressedFormat(BFLOAT16), PlainFormat(BFLOAT16)),
    ),
    FormatRule(
        dtypes=("bfloat16",),
        condition=lambda query: query.cpu.uses_int16_gemm and query.allows_int16,
        formats=(Int16Format(INT16),),
    ),
    FormatRule(
        dtypes=("bfloat16",),
        formats=(CompressedFormat(FLOAT32),),
    ),
    FormatRule(
        dtypes=("bfloat16", "float16", "float32"),
        formats=(PlainFormat(FLOAT32),),
    ),
)


def find_formats(
    dtype: str,
    options: ModelOptions,
    *,
    is_recurrent: bool,
    precision: Precision = "default",
    has_token_rows: bool = False,
    num_weights: int = MIN_WEIGHTS_TO_ROUND,
    cpu: CpuFeatures = HOST,
) -> list[WeightFormat]:
    """Return the formats for a weight of `dtype`, best first. `is_recurrent` is whether the model has SSM layers.

    `has_token_rows` is whether the weight is the embedding or the head.
    """
    if options.weights != "auto" and precision != "exact" and dtype != "int4":
        # As in llama.cpp's Q4_0 files, the matrices with a row for each token keep more bits.
        dtype = "int8" if has_token_rows else options.weights
    allows_split = options.kv_dtype != "float32"
    # A recurrence can amplify the rounding error of its inputs without bound.
    allows_int16 = allows_split and not is_recurrent and num_weights >= MIN_WEIGHTS_TO_ROUND
    query = FormatQuery(
        cpu=cpu,
        allows_split=allows_split,
        allows_int16=allows_int16,
        allows_bfloat16=allows_int16 and precision == "default",
    )
    rules = [rule for rule in FORMAT_TABLE if dtype in rule.dtypes and rule.condition(query)]
    return [weight_format for rule in rules for weight_format in rule.formats if weight_format.supports_cpu(cpu)]
