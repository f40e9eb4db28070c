"""Flags the sequences that have a NaN or an infinity.

GEMMs, elementwise kernels, convolutions and recurrences propagate non-finite inputs to their outputs (integer
operands through their scales), and the residual stream keeps them. So checks are needed only where a value would be
lost: before keys, values and queries are rounded, before the rows without logits are dropped, and before the
sampler clamps the logits.
"""

from typing import NamedTuple

import numpy as np

from llama.backends.cpu.codegen.pointers import Pointer, ceil_div, jit_inline
from llama.backends.cpu.codegen.simd import (
    LANES,
    compare_ge,
    compute_max_magnitude,
    load,
    load_first,
    mask_first_lanes,
    splat,
)
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, BatchMetadata, MatrixView, get_row

FLOAT32_MAX = float(np.finfo(np.float32).max)
TOKENS_PER_TASK = 16


class CheckRowsArgs(NamedTuple):
    x: MatrixView  # one row for each token of the batch
    width: int


@jit_inline
def check_range(batch: BatchMetadata, token_index: int, x: Pointer, count: int, limit: float) -> None:
    """Flag the sequence of `token_index` if any of the `count` floats at `x` is NaN or exceeds ±`limit`."""
    tail_start = count & -LANES
    magnitudes = splat(0)
    for i in range(0, tail_start, LANES):
        magnitudes = compute_max_magnitude(load(x + i), magnitudes)
    if tail_start < count:
        magnitudes = compute_max_magnitude(load_first(x + tail_start, count - tail_start), magnitudes)
    if compare_ge(splat(limit), magnitudes) != mask_first_lanes(LANES):
        batch.non_finite_flags[batch.sequence_indices[token_index]] = 1


def check_rows(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return ceil_div(batch.num_tokens, TOKENS_PER_TASK)
    for token_index in range(task * TOKENS_PER_TASK, min(batch.num_tokens, (task + 1) * TOKENS_PER_TASK)):
        check_range(batch, token_index, get_row(args.x, token_index), args.width, FLOAT32_MAX)
    return 0
