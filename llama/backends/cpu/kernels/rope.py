"""The rotary position embedding. Its angles are computed once in a step, for all layers of a strategy."""

import math
from typing import NamedTuple

from llama.backends.cpu.codegen.pointers import Pointer, get_address, jit_function
from llama.backends.cpu.codegen.simd import LANES, fma, load, splat, store_first
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_first_visible, get_position, get_row
from llama.backends.cpu.kernels.kv_layout import AttentionShape


class RopeArgs(NamedTuple):
    shape: AttentionShape
    inv_freq: Pointer  # float64 [num_pairs]
    num_pairs: int
    scale: float
    for_sinks: int  # whether to use the position that a query has if the sinks directly precede its visible range
    out: MatrixView  # [num_tokens, 2 · num_pairs]: the cosines, and then the sines


def compute_rope_angles(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_tokens)
    position = get_position(batch, task)
    if args.for_sinks:
        position += args.shape.num_sinks - get_first_visible(batch, args.shape.strategy_index, task)
    num_pairs = args.num_pairs
    out = get_row(args.out, task)
    for pair in range(num_pairs):
        out[pair] = args.scale * math.cos(position * args.inv_freq[pair])
        out[num_pairs + pair] = args.scale * math.sin(position * args.inv_freq[pair])
    return 0


@jit_function
def apply_rope(x: Pointer, head_dim: int, angles: MatrixView, token_index: int, scale: float, out: Pointer) -> None:
    """Rotate one head and multiply it by `scale`. If `angles` is null, only multiply it."""
    if not get_address(angles.data):
        for i in range(0, head_dim, LANES):
            store_first(out + i, load(x + i) * splat(scale), head_dim - i)
        return
    num_pairs = head_dim // 2
    cos_sin = get_row(angles, token_index)
    for i in range(0, num_pairs, LANES):
        cos = load(cos_sin + i) * splat(scale)
        sin = load(cos_sin + num_pairs + i) * splat(scale)
        first = load(x + i)
        second = load(x + num_pairs + i)
        store_first(out + i, first * cos - second * sin, num_pairs - i)
        store_first(out + num_pairs + i, fma(second, cos, first * sin), num_pairs - i)
