"""Matrix multiplications with fused norms and epilogues. A gated weight has its g and u rows interleaved."""

from dataclasses import dataclass
from typing import Literal

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.cuda.kernels.common import (
    apply_activation,
    compute_inverse_rms,
    launch_dependents,
    wait_for_dependencies,
)
from llama.backends.cuda.kernels.int4 import load_int4_tile
from llama.backends.op_specs import FusedGate


@dataclass(frozen=True, kw_only=True)
class GemmConstants:
    out_features: int  # before the gate
    in_features: int
    x_stride: int
    gate: FusedGate | Literal["relu2"] | None = None
    scale: float = 1.0
    accumulate: bool = False  # add the result to the values in `out`
    norm_eps: float = 0.0
    norm_eps_outside: bool = False

    @property
    def outputs_per_column(self) -> int:
        return 1 if self.gate in (None, "relu2") else 2

    @property
    def output_width(self) -> int:
        return self.out_features // self.outputs_per_column


@dataclass(frozen=True, kw_only=True)
class GemmTileConfig:
    num_rows: int = 1
    num_outputs: int
    num_inputs: int
    num_warps: int = 4
    num_stages: int = 1


@triton.jit
def _list_weight_rows(first_output: tensor, GEMM: constexpr, TILE: constexpr) -> tensor:
    """Return the indices of the tile's rows. Those past the end repeat the last row, so that loads need no mask."""
    return tl.minimum(first_output + tl.arange(0, TILE.num_outputs), GEMM.out_features - 1).to(tl.int64)


@triton.jit
def _load_per_output(
    values: tensor, first_output: tensor, DEFAULT: constexpr, GEMM: constexpr, TILE: constexpr
) -> tensor:
    """Return the tile's part of `values` [out_features], or `DEFAULT` if `values` is None."""
    output = first_output + tl.arange(0, TILE.num_outputs)[None, :]
    return DEFAULT if values is None else tl.load(values + output, output < GEMM.out_features).to(tl.float32)


@triton.jit
def _apply_epilogue(
    y: tensor, out: tensor, row: tensor, num_rows: tensor, first_output: tensor, GEMM: constexpr
) -> None:
    """Gate, scale and store y [tile rows, tile outputs]."""
    tile_width: constexpr = y.shape[1] // GEMM.outputs_per_column
    if GEMM.outputs_per_column == 2:
        g, u = tl.split(tl.reshape(y, y.shape[0], tile_width, 2))
        if GEMM.gate == "silu_of_product":
            y = apply_activation(g * u, "silu")
        elif GEMM.gate == "silu_and_mul":
            y = apply_activation(g, "silu") * u
        else:
            y = apply_activation(g, "gelu_tanh") * u
    elif GEMM.gate == "relu2":
        y = apply_activation(y, "relu2")
    first_column = first_output // GEMM.outputs_per_column
    column = tl.multiple_of(first_column + tl.arange(0, tile_width)[None, :], [1, tile_width])
    destination = out + row * GEMM.output_width + column
    mask = (row < num_rows) & (column < GEMM.output_width)
    if not GEMM.accumulate:
        tl.store(destination, y * GEMM.scale, mask)
    elif y.shape[0] == 1:
        tl.atomic_add(destination, y * GEMM.scale, mask, sem="relaxed")  # uncontended; it avoids a load's latency
    else:
        tl.store(destination, tl.load(destination, mask) + y * GEMM.scale, mask)


@triton.jit
def _convert_to_float32(w: tensor) -> tensor:
    if w.dtype == tl.int8:  # added to the mantissa of 1.5 · 2²³, since the conversion unit is slower than the memory
        return (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        return w.to(tl.float32)


@triton.jit
def _accumulate_next_row(accumulators: tl.tuple, term: tensor, NUM_ROWS: constexpr) -> tl.tuple:
    """Add `term` to the first accumulator and move that to the end, so that successive calls cycle through the rows."""
    if len(accumulators) < NUM_ROWS:
        return accumulators + (term,)  # noqa: RUF005 (Triton can't unpack)
    else:
        return accumulators[1:] + (accumulators[0] + term,)  # noqa: RUF005


@triton.jit
def multiply_vectors(
    out: tensor,
    x: tensor,
    weight: tensor,
    weight_scales: tensor,
    bias: tensor,
    norm: tensor,
    GEMM: constexpr,
    TILE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Multiply a few rows, with their norm fused. The first weights load before the wait for the previous kernels."""
    vector_size: constexpr = 8  # inputs that one thread loads at once, and sums on its own
    first_output = tl.program_id(0) * TILE.num_outputs
    k = (
        tl.arange(0, TILE.num_inputs // vector_size)[None, :, None] * vector_size
        + tl.arange(0, vector_size)[None, None, :]
    )
    flat_k = tl.max_contiguous(tl.arange(0, TILE.num_inputs), vector_size)[None, :]
    is_int4: constexpr = weight.dtype.element_ty == tl.uint8
    weight_rows = _list_weight_rows(first_output, GEMM, TILE)
    weights = (weight + weight_rows * GEMM.in_features)[:, None] + flat_k
    output_scale = 1.0 if is_int4 else _load_per_output(weight_scales, first_output, 1.0, GEMM, TILE)
    output_bias = _load_per_output(bias, first_output, 0.0, GEMM, TILE)
    dot_products = ()
    sums_of_squares = ()
    for tile_index in tl.static_range((GEMM.in_features + TILE.num_inputs - 1) // TILE.num_inputs):
        start = tile_index * TILE.num_inputs
        if is_int4:
            w = load_int4_tile(weight, weight_scales, weight_rows, start, GEMM.in_features, TILE.num_inputs)
        else:
            w = tl.load(weights + start, start + flat_k < GEMM.in_features, 0, eviction_policy="evict_first")
        if norm is not None:
            gain = tl.load(norm + start + k, start + k < GEMM.in_features, 0)
        if tile_index == 0:
            wait_for_dependencies(USE_PDL)
        w = _convert_to_float32(tl.reshape(w, TILE.num_outputs, TILE.num_inputs // vector_size, vector_size))
        for row in tl.static_range(constexpr(TILE.num_rows)):
            values = tl.load(x + row * GEMM.x_stride + start + k, start + k < GEMM.in_features, 0).to(tl.float32)
            sums_of_squares = _accumulate_next_row(sums_of_squares, tl.sum(values * values, 2), TILE.num_rows)
            products = w * (values if norm is None else values * gain.to(tl.float32))
            dot_products = _accumulate_next_row(dot_products, tl.sum(products, 2), TILE.num_rows)
    for row in tl.static_range(constexpr(TILE.num_rows)):
        y = tl.sum(dot_products[row], 1)[None, :] * output_scale
        if norm is not None:
            mean_square = tl.sum(sums_of_squares[row]) / GEMM.in_features
            y *= compute_inverse_rms(mean_square, GEMM.norm_eps, GEMM.norm_eps_outside)
        _apply_epilogue(y + output_bias, out, tl.full([1, 1], row, tl.int32), TILE.num_rows, first_output, GEMM)


@triton.jit
def gemv_kernel(
    out: tensor,
    x: tensor,
    weight: tensor,
    weight_scales: tensor,
    bias: tensor,
    norm: tensor,
    GEMM: constexpr,
    TILE: constexpr,
    USE_PDL: constexpr,
) -> None:
    launch_dependents(USE_PDL)
    multiply_vectors(out, x, weight, weight_scales, bias, norm, GEMM, TILE, USE_PDL)


@triton.jit
def multiply_tile(
    out: tensor,
    x: tensor,
    weight: tensor,
    weight_scales: tensor,
    bias: tensor,
    tile: tl.tuple,
    num_rows: tensor,
    GEMM: constexpr,
    TILE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """`tile` is (input_rows, output_rows, first_output). Output rows from `num_rows` on are not stored.

    The weights are the left operand, which tensor cores read from registers, where integers are converted.
    """
    input_rows, output_rows, first_output = tile
    k = tl.arange(0, TILE.num_inputs)
    is_int4: constexpr = weight.dtype.element_ty == tl.uint8
    weight_rows = _list_weight_rows(first_output, GEMM, TILE)
    weights = (weight + weight_rows * GEMM.in_features)[:, None] + k[None, :]
    inputs = x + input_rows[None, :] * GEMM.x_stride + k[:, None]
    output_scale = 1.0 if is_int4 else _load_per_output(weight_scales, first_output, 1.0, GEMM, TILE)
    output_bias = _load_per_output(bias, first_output, 0.0, GEMM, TILE)
    y = tl.full([TILE.num_outputs, TILE.num_rows], 0, tl.float32)
    wait_for_dependencies(USE_PDL)
    for start in range(0, GEMM.in_features, TILE.num_inputs):
        mask = (start + k < GEMM.in_features) | (GEMM.in_features % TILE.num_inputs == 0)
        values = tl.load(inputs + start, mask[:, None], 0)
        if is_int4:
            w = load_int4_tile(weight, weight_scales, weight_rows, start, GEMM.in_features, TILE.num_inputs)
        else:
            w = tl.load(weights + start, mask[None, :], 0)
        y = tl.dot(w.to(values.dtype), values, y, input_precision="tf32x3")
    _apply_epilogue(tl.trans(y) * output_scale + output_bias, out, output_rows[:, None], num_rows, first_output, GEMM)


@triton.jit(do_not_specialize=["num_rows"])
def gemm_kernel(
    out: tensor,
    x: tensor,
    weight: tensor,
    weight_scales: tensor,
    bias: tensor,
    num_rows: tensor,
    GEMM: constexpr,
    TILE: constexpr,
    USE_PDL: constexpr,
) -> None:
    launch_dependents(USE_PDL)
    rows = tl.program_id(0) * TILE.num_rows + tl.arange(0, TILE.num_rows)
    tile = (tl.minimum(rows, num_rows - 1), rows, tl.program_id(1) * TILE.num_outputs)
    multiply_tile(out, x, weight, weight_scales, bias, tile, num_rows, GEMM, TILE, USE_PDL)


@triton.jit(do_not_specialize=["num_rows"])
def gemm_epilogue_kernel(
    out: tensor, product: tensor, bias: tensor, num_rows: tensor, GEMM: constexpr, TILE: constexpr, USE_PDL: constexpr
) -> None:
    """Apply the bias and the epilogue to a `product` from cuBLAS."""
    launch_dependents(USE_PDL)
    row = tl.program_id(1) * TILE.num_rows + tl.arange(0, TILE.num_rows)[:, None]
    first_output = tl.program_id(0) * TILE.num_outputs
    output = first_output + tl.arange(0, TILE.num_outputs)[None, :]
    wait_for_dependencies(USE_PDL)
    mask = (row < num_rows) & (output < GEMM.out_features)
    y = tl.load(product + row * GEMM.out_features + output, mask, 0).to(tl.float32)
    _apply_epilogue(y + _load_per_output(bias, first_output, 0.0, GEMM, TILE), out, row, num_rows, first_output, GEMM)
