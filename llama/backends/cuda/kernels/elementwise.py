"""RMS normalization, activation functions, and elementwise sums and products. All of them compute in float32.

An input may be a slice of columns, so it has a row stride. Outputs are contiguous. A NaN always reaches the output.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.cuda.kernels.common import (
    apply_activation,
    compute_inverse_rms,
    launch_dependents,
    wait_for_dependencies,
)


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    out: tensor,
    x: tensor,
    weight: tensor,
    num_rows: tensor,
    WIDTH: constexpr,
    X_STRIDE: constexpr,
    GROUP_SIZE: constexpr,
    EPS: constexpr,
    EPS_OUTSIDE: constexpr,
    TILE_ROWS: constexpr,
    PADDED_GROUP_SIZE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program normalizes one group of `GROUP_SIZE` columns in `TILE_ROWS` rows."""
    launch_dependents(USE_PDL)
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    offset = tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    column = tl.program_id(1) * GROUP_SIZE + offset
    mask = (row < num_rows) & (offset < GROUP_SIZE)
    gain = tl.load(weight + column, offset < GROUP_SIZE).to(tl.float32)
    wait_for_dependencies(USE_PDL)
    values = tl.load(x + row * X_STRIDE + column, mask, 0).to(tl.float32)
    values *= compute_inverse_rms(tl.sum(values * values, 1, keep_dims=True) / GROUP_SIZE, EPS, EPS_OUTSIDE) * gain
    tl.store(out + row * WIDTH + column, values, mask)


@triton.jit
def _apply_function(x: tensor, y: tensor, FUNCTION: constexpr) -> tensor:
    if FUNCTION == "add":
        x = x + y
    elif FUNCTION == "multiply":
        x = x * y
    else:
        x = apply_activation(x, FUNCTION)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def elementwise_kernel(
    out: tensor,
    x: tensor,
    y: tensor,
    num_rows: tensor,
    FUNCTION: constexpr,
    WIDTH: constexpr,
    X_STRIDE: constexpr,
    Y_STRIDE: constexpr,
    Y_COLUMN_STRIDE: constexpr,
    TILE_ROWS: constexpr,
    TILE_COLUMNS: constexpr,
    USE_PDL: constexpr,
) -> None:
    """out ← FUNCTION(x, y). `y` is None for a function of one argument. A stride of 0 broadcasts it."""
    launch_dependents(USE_PDL)
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    wait_for_dependencies(USE_PDL)
    x_values = tl.load(x + row * X_STRIDE + column, mask, 0).to(tl.float32)
    y_values = x_values
    if y is not None:
        y_values = tl.load(y + row * Y_STRIDE + column * Y_COLUMN_STRIDE, mask, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, _apply_function(x_values, y_values, FUNCTION), mask)


@triton.jit(do_not_specialize=["size"])
def soft_cap_kernel(x: tensor, size: tensor, CAP: constexpr, TILE_SIZE: constexpr, USE_PDL: constexpr) -> None:
    """x ← CAP · tanh(x / CAP), for `size` contiguous floats. An infinity becomes NaN, so that it is still detected."""
    launch_dependents(USE_PDL)
    index = tl.program_id(0) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    wait_for_dependencies(USE_PDL)
    values = tl.load(x + index, index < size, 0)
    tanh = 2 * apply_activation(values * (2 / CAP), "sigmoid") - 1
    tl.store(x + index, CAP * tanh + 0 * values, index < size)
