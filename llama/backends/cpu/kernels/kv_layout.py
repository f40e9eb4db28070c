"""Finds a token's key and value in the paged cache."""

from typing import NamedTuple

from llama.backends.cpu.codegen.pointers import Pointer, as_floats, cast_like, jit_inline
from llama.backends.cpu.formats.kv import get_interleave_factor, get_key_fields, get_value_fields
from llama.backends.cpu.formats.kv_quantization import KVSlot
from llama.backends.cpu.kernels.batch_metadata import BatchMetadata, get_sequence_fields


class AttentionShape(NamedTuple):
    """The constants that all layers of one strategy share."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a query and of a key
    value_dim: int
    value_stride: int  # the elements from one token's value to the next
    num_sinks: int
    block_shift: int  # log₂ of the block size
    num_pinned_blocks: int
    pages_per_block: int
    strategy_index: int
    table_column: int  # in `BatchMetadata.sequences`


class KVLayerLayout(NamedTuple):
    """The location of one layer within a block."""

    kv_type: Pointer  # the `KVFormat.type_tag`
    page_index: int
    byte_offset: int
    head_bytes: int


@jit_inline
def get_block_pages(shape: AttentionShape, batch: BatchMetadata, sequence_index: int, position: int) -> Pointer:
    """Return the page numbers of the block of `position`, which must be in the sequence's block table."""
    table_fields = get_sequence_fields(batch, sequence_index) + shape.table_column
    block = position >> shape.block_shift
    entry = block if block < shape.num_pinned_blocks else block - table_fields[1]
    return batch.pages + table_fields[0] + entry * shape.pages_per_block


@jit_inline
def locate_slot(
    shape: AttentionShape, layer: KVLayerLayout, batch: BatchMetadata, sequence_index: int, kv_head: int, position: int
) -> KVSlot:
    page = get_block_pages(shape, batch, sequence_index, position)[layer.page_index]
    head_start = batch.cache + page * batch.page_bytes + layer.byte_offset + kv_head * layer.head_bytes
    keys = cast_like(layer.kv_type, head_start)
    values = keys + (shape.head_dim // get_key_fields(keys) << shape.block_shift)
    value_size = shape.head_dim // get_value_fields(keys)
    token = position & ((1 << shape.block_shift) - 1)
    interleave_index = token % get_interleave_factor(keys)
    return KVSlot(
        key=keys + token * get_interleave_factor(keys),
        value=values + (token - interleave_index) * value_size + interleave_index,
        scale=as_floats(values + (value_size << shape.block_shift)) + token,
    )
