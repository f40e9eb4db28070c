"""Finds a sequence's recurrent state in the paged cache. A unit of state is [depth][16 channels]."""

from typing import NamedTuple

import torch

from cache.strategies import StateKind
from llama.backends.batch import get_table_column
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.pointers import Address, Pointer, cast_like, get_element_bytes, jit_inline
from llama.backends.cpu.codegen.simd import LANES
from llama.backends.cpu.kernels.batch_metadata import BatchMetadata
from llama.backends.op_specs import LayerCacheRef

#: The fields of a unit: its location in a block, its range of channels, and the column of its group in B and C.
PAGE_INDEX, BYTE_OFFSET, FIRST_CHANNEL, NUM_CHANNELS, GROUP_COLUMN, UNIT_FIELDS = range(6)
MAX_UNITS_PER_TASK = 16
TASK_STATE_BYTES = 16 << 10  # so that a task's state stays in L1


class StateLayout(NamedTuple):
    """The location of one kind of state of one layer."""

    state_type: Pointer  # null, with the state's element type
    table_column: int  # in `BatchMetadata.sequences`
    units: Pointer  # int64 [num_units, UNIT_FIELDS]
    num_units: int
    units_per_task: int
    depth: int


def build_state_layout(
    allocator: BumpAllocator, cache: LayerCacheRef, kind: StateKind, num_groups: int, group_size: int
) -> StateLayout:
    """Return the layout of a state that has `num_groups` groups of `group_size` channels."""
    component_layout = cache.block_layout.components[kind]
    unit_bytes = component_layout.component.unit_bytes
    dtype = cache.block_layout.strategy.dtype
    depth = unit_bytes // LANES // get_element_bytes(dtype)
    units: list[tuple[int, ...]] = []
    for group in range(num_groups):
        for start in range(0, group_size, LANES):
            location = component_layout.locate(cache.layer_index, len(units))
            units.append((*location, group * group_size + start, min(LANES, group_size - start), group * depth))
    return StateLayout(
        state_type=Address(0, dtype),
        table_column=get_table_column(cache.strategy_index),
        units=allocator.copy_tensor(torch.tensor(units), torch.int64),
        num_units=len(units),
        units_per_task=max(2, min(MAX_UNITS_PER_TASK, TASK_STATE_BYTES // unit_bytes)),
        depth=depth,
    )


@jit_inline
def locate_unit(layout: StateLayout, batch: BatchMetadata, sequence_fields: Pointer, index: int) -> Pointer:
    unit = layout.units + index * UNIT_FIELDS
    page = batch.pages[sequence_fields[layout.table_column] + unit[PAGE_INDEX]]
    return cast_like(layout.state_type, batch.cache + page * batch.page_bytes + unit[BYTE_OFFSET])
