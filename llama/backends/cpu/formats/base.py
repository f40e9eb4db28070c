"""The interface of a weight format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.cpu_features import CpuFeatures
from llama.backends.cpu.codegen.gemm_microkernel import GemmTileEmitter
from llama.backends.cpu.codegen.ir_values import IRValue
from llama.backends.cpu.codegen.memory_streams import StreamAddressing
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE
from llama.backends.cpu.codegen.pointers import Pointer
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import Vec
from llama.backends.cpu.formats.activation_packing import Group, load_group, round_row
from llama.backends.cpu.formats.packed_weights import PackedWeights, get_group_address, get_streams
from llama.backends.quantized_weights import Int4Weight


@dataclass(frozen=True, kw_only=True)
class ActivationFormat:
    """What a GEMM converts its float32 inputs to, and which kernel multiplies them."""

    dtype: str
    bytes_per_input: int  # in the scratch buffers, counting every copy
    uses_amx: bool = False
    is_split: bool = False  # the rounding error is a second operand, which doubles the bits; only with AMX


class RowBlock(NamedTuple):
    """The rows that a thread of the vector GEMM has packed together."""

    num_rows: int
    scratch: Pointer  # the thread's own
    offsets: Any  # the result of `WeightFormat.reserve_scratch`


class TileRow(NamedTuple):
    """The destination of one packed row."""

    x_type: Pointer  # null. Its element type is `ActivationFormat.dtype`
    tile: Pointer
    row: int  # within the tile
    index_in_block: int


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A way to store a weight matrix, and to multiply it by activations in the format `activations`.

    The instance methods run in Python, at load. The static methods from `pack_activations` on are compiled by Numba,
    and kernels call them through `formats.dispatch`. Their defaults are those of uncompressed floats.
    """

    activations: ActivationFormat

    #: The named tuple in `PackedWeights.metadata`. Each format needs its own, even an empty one.
    metadata_class: ClassVar[type]
    #: The inner loop over uncompressed weights.
    tile_emitter: ClassVar[Callable[..., GemmTileEmitter]] = GemmTileEmitter
    #: A compressed format's inner loop for the first tile. The other tiles read the weights that it decompressed.
    decompressing_tile_emitter: ClassVar[Callable[..., GemmTileEmitter] | None] = None

    _by_metadata_class: ClassVar[dict[type, type["WeightFormat"]]] = {}

    def __init_subclass__(cls) -> None:
        if cls._by_metadata_class.setdefault(cls.metadata_class, cls) is not cls:
            raise TypeError(f"{cls.__name__} needs its own metadata_class, not {cls.metadata_class.__name__}")

    @classmethod
    def find_subclass(cls, metadata_class: type) -> type["WeightFormat"]:
        return cls._by_metadata_class[metadata_class]

    def supports_cpu(self, cpu: CpuFeatures) -> bool:
        return True

    @abstractmethod
    def try_pack_weights(self, allocator: BumpAllocator, weight: Tensor) -> PackedWeights | None:
        """Pack `weight` [num_outputs, num_inputs]. Returns None, and allocates nothing, if its values don't suit."""

    def try_pack_quantized(self, allocator: BumpAllocator, weight: Int4Weight) -> PackedWeights | None:
        """Pack `weight` without loss. Returns None, and allocates nothing, if the format can't hold it."""
        return None

    def reserve_scratch(self, layout: ScratchLayout, weights: PackedWeights, block_rows: int) -> tuple[int, ...]:
        """Reserve the format's own buffers for a block of up to `block_rows` rows, and return their offsets."""
        return ()

    @staticmethod
    def emit_decompress(blocks: IRValue, num_weights: IRValue, out: StreamAddressing) -> None:
        """Emit the decompression of `num_weights` weights from `blocks`, the result of `get_compressed_blocks`."""
        return None

    @staticmethod
    def pack_activations(weights: PackedWeights, block: RowBlock, x: Pointer, buffer: Pointer, out: TileRow) -> None:
        """Convert the float32 row `x` and store it in `out`. The rows of `block` arrive in order.

        `buffer` has space for one row, padded to whole groups, and may be `x`. The AMX kernel does not call this.
        """
        round_row(out.x_type, x, weights.num_inputs, out.tile, out.row)

    @staticmethod
    def get_compressed_blocks(weights: PackedWeights, panel: int, group: int, keeps_output: bool) -> Any:
        """Return the decompressor's input from `group` on. If `keeps_output` is false, its output is read only once."""
        return get_streams(weights, get_group_address(weights, panel, group))

    @staticmethod
    def begin_panel(weights: PackedWeights, block: RowBlock, panel: int, prefetch_address: Pointer) -> int:
        """Run before the tiles of `panel`. Returns the bytes prefetched from each stream at `prefetch_address`."""
        return 0

    @staticmethod
    def finalize_sums(
        weights: PackedWeights, block: RowBlock, panel: int, row: int, first: Vec, second: Vec
    ) -> tuple[Vec, Vec]:
        """Return the products of `row` of `block` and the two halves of `panel`, given the sums of its tile."""
        return first, second

    @staticmethod
    def dequantize_group(weights: PackedWeights, panel: int, lane: int, group: int, raw: Pointer) -> tuple[Group, Any]:
        """Return one group of the weights of output `lane` of `panel`, as values and a float32 that multiplies them.

        `raw` holds the 64 decompressed elements. It has space for 64 float32 values, and may be overwritten.
        """
        return load_group(raw, GROUP_SIZE), np.float32(1)
