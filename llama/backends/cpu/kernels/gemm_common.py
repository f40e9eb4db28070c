"""What the two GEMM kernels share: the division into tasks, the fused RMS norm, and the epilogue."""

from typing import Any, NamedTuple

from llama.backends.cpu.codegen.microkernel import PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import (
    Address,
    Pointer,
    ceil_div,
    get_address,
    jit_inline,
    prefetch,
    prefetch_for_write,
)
from llama.backends.cpu.codegen.simd import LANES, Vec, fma, gelu_tanh, load, silu, splat, store
from llama.backends.cpu.formats.packed_weights import PackedWeights
from llama.backends.cpu.kernels.batch_metadata import BatchMetadata, MatrixView, get_row
from llama.backends.cpu.kernels.rms_norm import RMSNormArgs, apply_rms_norm
from llama.backends.op_specs import FusedGate

NO_GATE, SILU_AND_MUL, SILU_OF_PRODUCT, GELU_TANH_AND_MUL = range(4)
GATE_CODES: dict[FusedGate | None, int] = {
    None: NO_GATE,
    "silu_and_mul": SILU_AND_MUL,
    "silu_of_product": SILU_OF_PRODUCT,
    "gelu_tanh_and_mul": GELU_TANH_AND_MUL,
}


class GemmBlocking(NamedTuple):
    block_rows: int  # are packed together, and stay in the cache while the panels are streamed
    min_thread_rows: int  # with fewer rows, it is not worth it for a thread to read all the weights
    offsets: Any  # the kernel's named tuple of scratch offsets


#: The columns of `RowGroups.blocks`.
BLOCK_MATRIX, BLOCK_FIRST_ROW, BLOCK_NUM_ROWS, BLOCK_WORDS = range(4)


class RowGroups(NamedTuple):
    """In a grouped GEMM, each block of rows has its own weight matrix. An earlier kernel writes these int32 arrays."""

    num_blocks: Pointer  # [1]. Nothing may overwrite it during the step, because a late thread still counts the tasks
    blocks: Pointer  # [num_blocks, BLOCK_WORDS]; null in a GEMM that is not grouped
    input_rows: Pointer  # the row of x for each row of the output; null if they are the same


NO_ROW_GROUPS = RowGroups._make([Address(0, "int32")] * len(RowGroups._fields))


class GemmArgs(NamedTuple):
    weights: PackedWeights  # the panels of one matrix or, in a grouped GEMM, of each matrix in turn
    panels_per_matrix: int
    groups: RowGroups
    norm: RMSNormArgs
    bias: Pointer  # in panel order; null if there is none
    gate: int
    scale: float
    x_type: Pointer  # null. x is packed as its element type
    is_split: int  # the rounding error of x is a second operand
    blocking: GemmBlocking
    panels_per_task: int
    num_threads: int
    is_logit_rows: int
    x: MatrixView
    out: MatrixView
    accumulates: int


@jit_inline
def _split_work(args: GemmArgs, batch: BatchMetadata) -> tuple[int, int, int]:
    """Return the number of rows, the number of row blocks, and the tasks per block."""
    num_rows = batch.num_logit_rows if args.is_logit_rows else batch.num_tokens
    # With enough rows, each thread gets its own, which then stay in its cache from one GEMM to the next.
    num_partitions = max(1, min(args.num_threads, num_rows // args.blocking.min_thread_rows))
    num_blocks = ceil_div(num_rows, num_partitions * args.blocking.block_rows) * num_partitions
    return num_rows, num_blocks, ceil_div(args.panels_per_matrix, args.panels_per_task)


@jit_inline
def count_tasks(args: GemmArgs, batch: BatchMetadata) -> int:
    _, num_blocks, tasks_per_block = _split_work(args, batch)
    if get_address(args.groups.blocks):
        num_blocks = args.groups.num_blocks[0]
    return num_blocks * tasks_per_block


@jit_inline
def get_task_range(args: GemmArgs, batch: BatchMetadata, task: int) -> tuple[int, int, range, int]:
    """Return the first row of `task`, its number of rows, its panels, and the first panel of their matrix."""
    num_rows, num_blocks, tasks_per_block = _split_work(args, batch)
    block, task_in_block = divmod(task, tasks_per_block)
    if get_address(args.groups.blocks):
        fields = args.groups.blocks + block * BLOCK_WORDS
        base_panel = fields[BLOCK_MATRIX] * args.panels_per_matrix
        first_row = fields[BLOCK_FIRST_ROW]
        num_block_rows = fields[BLOCK_NUM_ROWS]
    else:
        base_panel = 0
        first_row = num_rows * block // num_blocks
        num_block_rows = num_rows * (block + 1) // num_blocks - first_row
    first_panel = base_panel + task_in_block * args.panels_per_task
    panels = range(first_panel, min(base_panel + args.panels_per_matrix, first_panel + args.panels_per_task))
    return first_row, num_block_rows, panels, base_panel


@jit_inline
def get_input_row(args: GemmArgs, row: int) -> Pointer:
    """Return the row of x from which row `row` of the output is computed."""
    return get_row(args.x, args.groups.input_rows[row] if get_address(args.groups.input_rows) else row)


@jit_inline
def prepare_input_row(args: GemmArgs, row: int, buffer: Pointer) -> Pointer:
    """Return the input of `row`. If there is a norm, it is first normalized into `buffer`."""
    x = get_input_row(args, row)
    if not get_address(args.norm.weight):
        return x
    apply_rms_norm(args.norm, x, args.weights.num_inputs, buffer)
    return buffer


@jit_inline
def prefetch_for_epilogue(args: GemmArgs, num_rows: int, first_row: int, panel: int) -> None:
    """Prefetch the bias and the outputs, which may be in another core's cache. `panel` is within its matrix."""
    if get_address(args.bias):
        prefetch(args.bias + panel * PANEL_WIDTH)
        prefetch(args.bias + (panel * PANEL_WIDTH + LANES))
    width = PANEL_WIDTH if args.gate == NO_GATE else LANES
    for row in range(first_row, first_row + num_rows):
        prefetch_for_write(get_row(args.out, row) + panel * width)
        prefetch_for_write(get_row(args.out, row) + (panel * width + width - LANES))


@jit_inline
def _apply_gate(gate: int, g: Vec, u: Vec) -> Vec:
    if gate == SILU_AND_MUL:
        return silu(g) * u
    if gate == GELU_TANH_AND_MUL:
        return gelu_tanh(g) * u
    return silu(g * u)


@jit_inline
def apply_epilogue(args: GemmArgs, first: Vec, second: Vec, row: int, panel: int) -> None:
    """Apply the bias, gate, scale and residual to the sums of `row` with the two halves of `panel`, and store them.

    `panel` is the index within its matrix.
    """
    scale = splat(args.scale)
    out = get_row(args.out, row)
    if get_address(args.bias):
        first = first + load(args.bias + panel * PANEL_WIDTH)
        second = second + load(args.bias + (panel * PANEL_WIDTH + LANES))
    if args.gate != NO_GATE:
        store(out + panel * LANES, _apply_gate(args.gate, first, second) * scale)
        return
    out = out + panel * PANEL_WIDTH
    store(out, fma(first, scale, load(out) if args.accumulates else splat(0)))
    store(out + LANES, fma(second, scale, load(out + LANES) if args.accumulates else splat(0)))
