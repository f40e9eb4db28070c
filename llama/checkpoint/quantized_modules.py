"""Decodes the linear modules of AWQ, GPTQ, compressed-tensors and FP8 checkpoints."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from cache.common.errors import UserError
from cache.common.math import ceil_div
from llama.backends.quantized_weights import INT4_GROUP_SIZE, Int4Weight, Weight
from llama.config.quantization import QuantizationConfig

logger = logging.getLogger(__name__)

SCALE_NAMES = ("scales", "weight_scale", "weight_scale_inv")  # in spite of its name, the last also multiplies
#: The tensors of a quantized module, other than its bias.
PARAMETER_NAMES = (
    *SCALE_NAMES,
    *("qweight", "qzeros", "g_idx"),
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
)
#: For engines that quantize activations and KV with static scales.
UNUSED_PARAMETERS = r"\.((input|output|k|v|q|kv)_(scale|zero_point)|input_scale_ub)$"
_WORD_BITS = 32
_BYTE_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that has each of its eight outputs
_CHUNK_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class _QuantizedMatrix:
    """weight[i, j] = (codes[i, j] − zero_points[i, g]) · scales[i, g], where g = group_indices[j]."""

    codes: Tensor  # [out_features, in_features]
    scales: Tensor  # float32 [out_features, num_groups]
    zero_points: Tensor  # like `scales`
    group_indices: Tensor  # int64 [in_features]
    num_bits: int


class ModuleDecoder:
    """Codes of up to 4 bits become an `Int4Weight` if each run of 32 inputs has one scale. Others are widened."""

    def __init__(self, config: QuantizationConfig, dtype: torch.dtype) -> None:
        self._config = config
        self._dtype = dtype
        self._logged_descriptions: set[str] = set()

    def decode_module(self, parameters: Mapping[str, Tensor], shape: tuple[int, ...]) -> Weight:
        """Return the weight of `shape`. `parameters` has the module's tensors, by the names in `PARAMETER_NAMES`."""
        if len(shape) != 2:
            raise UserError(f"only matrices may be quantized, and the config calls for the shape {shape}")
        if self._config.method in ("compressed-tensors", "fp8"):
            matrix = self._unpack_compressed(parameters, *shape)
        else:
            matrix = self._unpack_gptq_or_awq(parameters, *shape)
        if matrix.num_bits > 4:
            self.log_widening(f"{matrix.num_bits}-bit weights")
        elif shape[1] % INT4_GROUP_SIZE or matrix.group_indices.view(-1, INT4_GROUP_SIZE).diff().any():
            self.log_widening(f"weights whose groups are not runs of {INT4_GROUP_SIZE} inputs, as with act-order,")
        else:
            groups = matrix.group_indices[::INT4_GROUP_SIZE]
            scales = matrix.scales[:, groups]
            offsets = -scales * matrix.zero_points[:, groups]
            return Int4Weight.from_codes(matrix.codes.contiguous(), scales, offsets, self._dtype)
        weight = torch.empty(shape, dtype=self._dtype)
        for start in range(0, len(weight), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            centered = matrix.codes[rows].float() - matrix.zero_points[rows, matrix.group_indices]
            weight[rows] = centered * matrix.scales[rows, matrix.group_indices]
        return weight

    def log_widening(self, description: str) -> None:
        if description not in self._logged_descriptions:
            self._logged_descriptions.add(description)
            dtype_name = str(self._dtype).removeprefix("torch.")
            logger.info("Widening %s %s to %s", self._config.method, description, dtype_name)

    def _unpack_gptq_or_awq(
        self, parameters: Mapping[str, Tensor], num_rows: int, num_columns: int
    ) -> _QuantizedMatrix:
        """Both store transposed matrices. GPTQ packs the codes along the inputs, and AWQ along the outputs."""
        method = self._config.method
        scales = _get_scales(parameters)
        if scales.shape[1] != num_rows:
            raise UserError(f"scales has the shape {tuple(scales.shape)}, and the config calls for {num_rows} outputs")
        zero_words = _get_words(parameters, "qzeros")
        num_bits = self._find_bit_width(zero_words, (len(scales), num_rows), "qzeros")
        if method == "gptq":  # one addition for the word, since GPTQModel's subtraction borrows between its fields
            zero_words = zero_words + (2**_WORD_BITS - 1) // (2**num_bits - 1)
        words = _get_words(parameters, "qweight")
        if method == "awq":
            self._find_bit_width(words, (num_columns, num_rows), "qweight")
            codes = _unpack_awq_words(words).T
            zero_points = _unpack_awq_words(zero_words)
        else:
            self._find_bit_width(words.T, (num_rows, num_columns), "qweight", (num_bits,))
            codes = _unpack_words(words.T, num_bits)
            zero_points = _unpack_words(zero_words, num_bits)
        return _QuantizedMatrix(
            codes=codes[:num_rows, :num_columns],
            scales=scales.T,
            zero_points=zero_points[:, :num_rows].T.float(),
            group_indices=self._find_input_groups(parameters.get("g_idx"), num_columns, len(scales)),
            num_bits=num_bits,
        )

    def _unpack_compressed(self, parameters: Mapping[str, Tensor], num_rows: int, num_columns: int) -> _QuantizedMatrix:
        """The codes are packed along the inputs, with a bias of half their range, or else are int8 or float8."""
        scales = _get_scales(parameters)
        zero_points = parameters.get("weight_zero_point", torch.zeros_like(scales))
        num_bits = 8
        bias = 0
        if "weight_packed" in parameters:
            words = _get_words(parameters, "weight_packed")
            num_bits = self._find_bit_width(words, (num_rows, num_columns), "weight_packed")
            codes = _unpack_words(words, num_bits)[:, :num_columns]
            bias = 2 ** (num_bits - 1)
            if zero_points.dtype == torch.int32 and zero_points.ndim == 2:  # packed along the outputs
                zero_points = _unpack_words(zero_points.T, num_bits).T[:num_rows].float() - bias
        else:
            codes = _get_parameter(parameters, "weight")
            if codes.shape != (num_rows, num_columns) or codes.dtype not in _BYTE_DTYPES:
                raise UserError(
                    f"weight is {codes.dtype} {tuple(codes.shape)}, and the config calls for int8 or float8 in the "
                    f"shape {(num_rows, num_columns)}"
                )
        if zero_points.numel() != scales.numel():
            raise UserError(f"weight_zero_point has {zero_points.numel()} elements for {scales.numel()} scales")
        row_groups = self._list_groups(num_rows, len(scales), axis=0)
        return _QuantizedMatrix(
            codes=codes,
            scales=scales[row_groups],
            zero_points=zero_points.float().reshape(scales.shape)[row_groups] + bias,
            group_indices=self._find_input_groups(parameters.get("weight_g_idx"), num_columns, scales.shape[1]),
            num_bits=num_bits,
        )

    def _find_bit_width(
        self, words: Tensor, shape: tuple[int, int], name: str, choices: tuple[int, ...] | None = None
    ) -> int:
        """Return the bit width at which `words` holds `shape`, packed along its last axis."""
        for num_bits in choices or self._config.bit_widths:
            if words.shape == (shape[0], ceil_div(shape[1] * num_bits, _WORD_BITS)):
                return num_bits
        raise UserError(
            f"{name} has {words.numel():,} words, which don't hold the config's {shape[0]} × {shape[1]} codes"
        )

    def _find_input_groups(self, stored_indices: Tensor | None, num_columns: int, num_groups: int) -> Tensor:
        if stored_indices is None or (stored_indices == -1).all():  # the latter is compressed-tensors' placeholder
            return self._list_groups(num_columns, num_groups, axis=1)
        if stored_indices.shape != (num_columns,) or stored_indices.min() < 0 or stored_indices.max() >= num_groups:
            raise UserError(f"g_idx must give each of the {num_columns} inputs a group below {num_groups}")
        return stored_indices.long()

    def _list_groups(self, size: int, num_groups: int, axis: int) -> Tensor:
        """Return the group of each of `size` indices. Only with one of the config's sizes may the last be partial."""
        for group_size in (*(shape[axis] for shape in self._config.group_shapes), max(1, size // num_groups)):
            if ceil_div(size, group_size) == num_groups:
                return torch.arange(size) // group_size
        raise UserError(f"{num_groups} scales don't divide an axis of {size} elements into the config's groups")


def _get_parameter(parameters: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in parameters:
        raise UserError(f"its tensor {name} is missing")
    return parameters[name]


def _get_scales(parameters: Mapping[str, Tensor]) -> Tensor:
    """Return a float32 matrix. A scale for the whole tensor or for each output may be stored with fewer axes."""
    scales = next(parameters[name] for name in SCALE_NAMES if name in parameters)
    if not scales.is_floating_point() or scales.ndim > 2 or not scales.numel():
        raise UserError(f"its scales are {scales.dtype} {tuple(scales.shape)}, and must be a floating-point matrix")
    return scales.float() if scales.ndim == 2 else scales.float().view(-1, 1)


def _get_words(parameters: Mapping[str, Tensor], name: str) -> Tensor:
    words = _get_parameter(parameters, name)
    if words.dtype != torch.int32 or words.ndim != 2:
        raise UserError(f"{name} is {words.dtype} {tuple(words.shape)}, and must be an int32 matrix")
    return words


def _unpack_words(words: Tensor, num_bits: int) -> Tensor:
    """Return the fields of each row's words as uint8, the least significant first."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([octets >> shift & 2**num_bits - 1 for shift in range(0, 8, num_bits)], -1).flatten(1)


def _unpack_awq_words(words: Tensor) -> Tensor:
    return _unpack_words(words, 4).unflatten(1, (-1, len(_AWQ_ORDER)))[..., _AWQ_ORDER].flatten(1)
