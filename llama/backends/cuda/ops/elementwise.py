"""RMS normalization and elementwise functions, as kernels of their own."""

from typing import Literal

import torch
from torch import Tensor
from triton import next_power_of_2

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.kernels.elementwise import elementwise_kernel, rms_norm_kernel, soft_cap_kernel
from llama.backends.op_specs import NormSpec
from llama.config import Activation

TILE_SIZE = 1024  # the elements that one program processes, unless a norm's group is larger


class CudaNorm(PreparedOp[NormSpec]):
    def __init__(self, device: CudaDevice, spec: NormSpec) -> None:
        self.spec = spec
        self._device = device

    def run(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        spec = self.spec
        num_rows, width = x.shape
        out = x.new_empty(x.shape, dtype=out_dtype)
        group_size = width // spec.num_groups
        padded_group_size = next_power_of_2(group_size)
        tile_rows = max(1, TILE_SIZE // padded_group_size)
        grid = (ceil_div(num_rows, tile_rows), spec.num_groups)
        constants = (width, x.stride(0), group_size, float(spec.eps), spec.eps_outside, tile_rows, padded_group_size)
        self._device.launch(rms_norm_kernel, grid, out, x, spec.weight, num_rows, *constants, num_warps=8)
        return out


def apply_elementwise(
    device: CudaDevice,
    function: Activation | Literal["add", "multiply", "identity"],
    x: Tensor,
    y: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return function(x) or function(x, y), by default in the inputs' promoted dtype. `y` may have one column.

    The result has as many rows as the shorter input, since a constant has more rows than the batch.
    """
    num_rows, width = x.shape
    y_strides: tuple[int, ...] = (0, 0)
    promoted_dtype = x.dtype
    if y is not None:
        num_rows = min(num_rows, len(y))
        y_strides = y.expand(-1, width).stride()
        promoted_dtype = torch.promote_types(x.dtype, y.dtype)
    out = x.new_empty(num_rows, width, dtype=out_dtype or promoted_dtype)
    tile_columns = min(TILE_SIZE, next_power_of_2(width))
    tile_rows = TILE_SIZE // tile_columns
    grid = (ceil_div(num_rows, tile_rows), ceil_div(width, tile_columns))
    constants = (function, width, x.stride(0), *y_strides, tile_rows, tile_columns)
    device.launch(elementwise_kernel, grid, out, x, y, num_rows, *constants)
    return out


def apply_soft_cap(device: CudaDevice, x: Tensor, cap: float) -> None:
    """Replace the contiguous float32 `x` with cap · tanh(x / cap)."""
    device.launch(soft_cap_kernel, (ceil_div(x.numel(), TILE_SIZE),), x, x.numel(), float(cap), TILE_SIZE)
