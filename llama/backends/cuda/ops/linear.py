"""A linear layer's weights on the device, and the choice of kernel for each number of rows."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from triton import next_power_of_2

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.cuda.device import CudaDevice, iter_pipeline_sizes
from llama.backends.cuda.formats import Int4WeightFormat, WeightFormat
from llama.backends.cuda.kernels.linear import (
    GemmConstants,
    GemmTileConfig,
    gemm_epilogue_kernel,
    gemm_kernel,
    gemv_kernel,
)
from llama.backends.cuda.ops.elementwise import CudaNorm, apply_elementwise
from llama.backends.op_specs import LinearSpec
from llama.backends.quantized_weights import Int4Weight, map_rows

MAX_GEMV_ROWS = 2  # with more, tensor cores are faster
MAX_TRITON_GEMM_ROWS = 64  # with more, cuBLAS is faster
EPILOGUE_TILE_SIZE = 4096
MIN_TILE_INPUTS = 32
MAX_PIPELINE_BYTES = 200_000  # of shared memory; the value that the tiles were tuned with on an H100


class CudaLinear(PreparedOp[LinearSpec]):
    def __init__(self, device: CudaDevice, spec: LinearSpec, weight_format: WeightFormat) -> None:
        weight = spec.weight
        out_features, in_features = weight.shape
        self.dtype = spec.dtype  # of the inputs
        self.output_dtype = torch.float32 if spec.has_float32_output else spec.dtype
        self.bias = spec.bias
        if spec.gate:
            weight = map_rows(weight, interleave_halves)
            self.bias = None if spec.bias is None else interleave_halves(spec.bias)
        if isinstance(weight, Int4Weight):
            weight_format = Int4WeightFormat()
            self.weight = weight_format.pack_quantized(weight)
        else:
            self.weight = weight_format.pack(weight.contiguous())
        self.in_features = in_features
        # Tiles are chosen by this tensor's shape and dtype. 4-bit codes are dequantized in registers, so they take the
        # smaller tiles of unquantized weights.
        tile_dtype = spec.dtype if self.weight.values.dtype == torch.uint8 else self.weight.values.dtype
        self._tiled_weight = torch.empty(weight.shape, dtype=tile_dtype, device="meta")
        self.weights = (*self.weight, self.bias, spec.norm.weight if spec.norm else None)
        self._device = device
        self._format = weight_format
        self._norm = CudaNorm(device, spec.norm) if spec.norm else None
        self._constants = GemmConstants(
            out_features=out_features,
            in_features=in_features,
            x_stride=in_features,
            gate=spec.gate,
            scale=float(spec.scale),
            norm_eps=spec.norm.eps if spec.norm else 0.0,
            norm_eps_outside=spec.norm.eps_outside if spec.norm else False,
        )
        self.output_width = self._constants.output_width

    def run(self, x: Tensor, out: Tensor, accumulate: bool) -> None:
        """Write the result to the contiguous `out` [len(x), output_width], or add it if `accumulate` is set."""
        uses_gemv = len(x) <= MAX_GEMV_ROWS
        fused_norm_weight = None
        if self._norm and uses_gemv and self._norm.spec.num_groups == 1:
            fused_norm_weight = self._norm.spec.weight
        elif self._norm:
            x = self._norm.run(x, self.dtype)
        elif not uses_gemv and x.dtype != self.dtype:
            x = apply_elementwise(self._device, "identity", x, out_dtype=self.dtype)
        constants = replace(self._constants, x_stride=x.stride(0), accumulate=accumulate)
        if uses_gemv:
            self._run_gemv(x, out, fused_norm_weight, constants)
        elif not self._format.supports_cublas or should_use_triton_gemm(self._device, self.weight.values, len(x)):
            self._run_triton_gemm(x, out, constants)
        else:
            self._run_cublas_gemm(x, out, constants)

    def _run_gemv(self, x: Tensor, out: Tensor, norm_weight: Tensor | None, constants: GemmConstants) -> None:
        tile = choose_gemv_tile(self._device, self._tiled_weight, is_gated=constants.gate is not None)
        tile = replace(tile, num_rows=len(x))
        grid = (ceil_div(constants.out_features, tile.num_outputs),)
        args = (out, x, *self.weight, self.bias, norm_weight, constants, tile)
        self._device.launch(gemv_kernel, grid, *args, num_warps=tile.num_warps)

    def _run_triton_gemm(self, x: Tensor, out: Tensor, constants: GemmConstants) -> None:
        def launch_gemm(tile: GemmTileConfig) -> None:
            grid = (ceil_div(len(x), tile.num_rows), ceil_div(constants.out_features, tile.num_outputs))
            args = (out, x, *self.weight, self.bias, len(x), constants, tile)
            self._device.launch(gemm_kernel, grid, *args, num_warps=tile.num_warps, num_stages=tile.num_stages)

        preferred = choose_gemm_tile(self._device, self._tiled_weight, x)
        self._device.launch_first_fit(launch_gemm, iter_smaller_gemm_tiles(preferred))

    def _run_cublas_gemm(self, x: Tensor, out: Tensor, constants: GemmConstants) -> None:
        if constants.gate is None and self.bias is None:
            self._device.run_cublas_gemm(x, self.weight.values, out, constants.scale, constants.accumulate)
            return
        product = x.new_empty(len(x), constants.out_features, dtype=self.output_dtype)
        self._device.run_cublas_gemm(x, self.weight.values, product)
        num_outputs = min(1024, next_power_of_2(constants.out_features))
        tile = GemmTileConfig(num_rows=EPILOGUE_TILE_SIZE // num_outputs, num_outputs=num_outputs, num_inputs=0)
        grid = (ceil_div(constants.out_features, num_outputs), ceil_div(len(x), tile.num_rows))
        self._device.launch(gemm_epilogue_kernel, grid, out, product, self.bias, len(x), constants, tile)


def should_use_triton_gemm(device: CudaDevice, weight: Tensor, num_rows: int) -> bool:
    """cuBLAS also splits the inputs between programs (split-K), which a weight with few outputs needs for occupancy."""
    return weight.dtype != torch.float32 and num_rows <= MAX_TRITON_GEMM_ROWS and len(weight) >= 24 * device.num_sms


def choose_gemv_tile(device: CudaDevice, weight: Tensor, is_gated: bool) -> GemmTileConfig:
    """The sizes here and in `choose_gemm_tile` were tuned by timing whole steps on an H100."""
    out_features, in_features = weight.shape
    padded_inputs = max(16, next_power_of_2(in_features))
    if padded_inputs <= 256:
        num_outputs = min(64, max(4, next_power_of_2(out_features // (8 * device.num_sms))))
        return GemmTileConfig(num_outputs=num_outputs, num_inputs=padded_inputs, num_warps=1)
    if out_features < 2 * device.num_sms:
        return GemmTileConfig(
            num_outputs=2 if is_gated else 1,
            num_inputs=min(padded_inputs, 4096),
            num_warps=min(8, padded_inputs // 256),
        )
    if padded_inputs <= 2048:
        return GemmTileConfig(
            num_outputs=8 if is_gated else 4,
            num_inputs=min(padded_inputs, 2048 // weight.itemsize),
            num_warps=min(4, padded_inputs // 256),
        )
    if padded_inputs == 4096 and out_features <= in_features:
        return GemmTileConfig(num_outputs=4, num_inputs=2048, num_warps=8)
    num_warps = 8 if padded_inputs > 4096 and weight.dtype == torch.int8 else 4
    return GemmTileConfig(num_outputs=4, num_inputs=4096, num_warps=num_warps)


def choose_gemm_tile(device: CudaDevice, weight: Tensor, x: Tensor) -> GemmTileConfig:
    num_rows = max(16, next_power_of_2(len(x)))
    if x.dtype == torch.float32:
        tile = GemmTileConfig(num_rows=32, num_outputs=64, num_inputs=32, num_stages=2)
    elif num_rows > 512:
        tile = GemmTileConfig(num_rows=128, num_outputs=128, num_inputs=64, num_warps=8, num_stages=3)
    elif num_rows > 64:
        tile = GemmTileConfig(num_rows=128, num_outputs=64, num_inputs=128, num_stages=4)
    elif weight.dtype == torch.int8 and num_rows == 16:
        tile = GemmTileConfig(num_rows=num_rows, num_outputs=32, num_inputs=512, num_warps=2, num_stages=4)
    elif weight.dtype == torch.int8:
        tile = GemmTileConfig(num_rows=num_rows, num_outputs=64, num_inputs=256, num_stages=4)
    else:
        tile = GemmTileConfig(num_rows=num_rows, num_outputs=64, num_inputs=128, num_stages=8 if num_rows == 16 else 6)
    num_inputs = min(tile.num_inputs, max(MIN_TILE_INPUTS, next_power_of_2(x.shape[1])))
    stage_bytes = num_inputs * (tile.num_rows * x.itemsize + tile.num_outputs * weight.itemsize)
    max_stages = min(MAX_PIPELINE_BYTES, device.max_shared_bytes) // stage_bytes
    return replace(tile, num_inputs=num_inputs, num_stages=min(tile.num_stages, max_stages))


def iter_smaller_gemm_tiles(tile: GemmTileConfig) -> Iterator[GemmTileConfig]:
    """Yield `tile`, then tiles that use less shared memory."""
    for num_stages, num_inputs in iter_pipeline_sizes(tile.num_stages, tile.num_inputs, MIN_TILE_INPUTS):
        yield replace(tile, num_stages=num_stages, num_inputs=num_inputs)


def interleave_halves(tensor: Tensor, dim: int = 0) -> Tensor:
    return torch.stack(tensor.chunk(2, dim), dim + 1).flatten(dim, dim + 1)
