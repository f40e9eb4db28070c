"""The functions through which kernels call the `WeightFormat` of their first argument, a `PackedWeights`.

They are resolved at compile time from the type of `weights.metadata`, so a kernel contains the code of one format.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba.core import types
from numba.extending import overload

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.gemm_microkernel import get_tile_dtypes
from llama.backends.cpu.codegen.ir_values import IRValue
from llama.backends.cpu.codegen.memory_streams import StreamAddressing
from llama.backends.cpu.codegen.pointers import JIT_OPTIONS, define_intrinsic, intrinsic
from llama.backends.cpu.formats.base import WeightFormat
from llama.backends.cpu.formats.packed_weights import PackedWeights

MethodT = TypeVar("MethodT", bound=Callable[..., Any])


def _get_format(weights_type: Any) -> type[WeightFormat]:
    return WeightFormat.find_subclass(PackedWeights._make(weights_type).metadata.instance_class)


def _register_method(method: MethodT) -> MethodT:
    """Make a kernel's call to the static `method` of `WeightFormat` inline the override of its weights' format."""

    def select_override(weights: Any, *arguments: Any) -> Any:
        return getattr(_get_format(weights), method.__name__)

    overload(method, strict=False, jit_options=JIT_OPTIONS | {"forceinline": True})(select_override)
    return method


pack_activations = _register_method(WeightFormat.pack_activations)
get_compressed_blocks = _register_method(WeightFormat.get_compressed_blocks)
begin_panel = _register_method(WeightFormat.begin_panel)
finalize_sums = _register_method(WeightFormat.finalize_sums)
dequantize_group = _register_method(WeightFormat.dequantize_group)


@intrinsic
def is_compressed(typing_context: Any, weights: Any) -> Any:
    """The result is a constant, so a branch on it costs nothing."""
    has_decompressor = _get_format(weights).decompressing_tile_emitter is not None
    return define_intrinsic(types.boolean, (weights,), lambda builder, _: ir.IntType(1)(has_decompressor))


@intrinsic
def decompress(typing_context: Any, weights: Any, blocks: Any, num_weights: Any, out: Any) -> Any:
    """Decompress `num_weights` weights from `blocks` into the `StreamLayout` `out`."""

    def emit(builder: ir.IRBuilder, _: ir.Value, blocks: ir.Value, num_weights: ir.Value, out: ir.Value) -> None:
        streams = StreamAddressing(HOST, IRValue(builder, out))
        _get_format(weights).emit_decompress(IRValue(builder, blocks), IRValue(builder, num_weights), streams)

    return define_intrinsic(types.void, (weights, blocks, types.int64, out), emit)


@intrinsic
def multiply_tile(typing_context: Any, weights: Any, args: Any) -> Any:
    """Run the tile that the `GemmTileArgs` describe."""

    def emit(builder: ir.IRBuilder, _: ir.Value, args_value: ir.Value) -> None:
        _get_format(weights).tile_emitter(HOST, *get_tile_dtypes(args), IRValue(builder, args_value)).emit()

    return define_intrinsic(types.void, (weights, args), emit)


@intrinsic
def decompress_and_multiply_tile(typing_context: Any, weights: Any, blocks: Any, args: Any) -> Any:
    """Run `multiply_tile` while decompressing `blocks` into `args.panel`."""
    emitter_class = _get_format(weights).decompressing_tile_emitter

    def emit(builder: ir.IRBuilder, _: ir.Value, blocks: ir.Value, args_value: ir.Value) -> None:
        if emitter_class is not None:
            emitter_class(HOST, *get_tile_dtypes(args), IRValue(builder, args_value), IRValue(builder, blocks)).emit()

    return define_intrinsic(types.void, (weights, blocks, args), emit)
