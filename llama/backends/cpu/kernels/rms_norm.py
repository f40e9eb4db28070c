"""RMS normalization, as a function that other kernels fuse and as a kernel of its own."""

import math
from typing import NamedTuple

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.pointers import Pointer, jit_function
from llama.backends.cpu.codegen.reductions import sum_squares
from llama.backends.cpu.codegen.simd import LANES, load, splat, store
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_row
from llama.backends.op_specs import NormSpec


class RMSNormArgs(NamedTuple):
    weight: Pointer  # null if there is no norm
    num_groups: int
    eps_inside: float  # of the square root
    eps_outside: float


def pack_rms_norm(allocator: BumpAllocator, spec: NormSpec | None) -> RMSNormArgs:
    if spec is None:
        return RMSNormArgs(weight=allocator.copy_tensor(None), num_groups=1, eps_inside=0.0, eps_outside=0.0)
    return RMSNormArgs(
        weight=allocator.copy_tensor(spec.weight),
        num_groups=spec.num_groups,
        eps_inside=0.0 if spec.eps_outside else float(spec.eps),
        eps_outside=float(spec.eps) if spec.eps_outside else 0.0,
    )


@jit_function
def apply_rms_norm(norm: RMSNormArgs, x: Pointer, width: int, out: Pointer) -> None:
    """Normalize the `width` floats at `x`. It may write up to 15 more floats to `out`."""
    group_size = width // norm.num_groups
    for start in range(0, width, group_size):
        mean_square = sum_squares(x + start, group_size) / group_size
        factor = splat(1 / (math.sqrt(mean_square + norm.eps_inside) + norm.eps_outside))
        for i in range(start, start + group_size, LANES):
            store(out + i, load(x + i) * factor * load(norm.weight + i))


class RMSNormKernelArgs(NamedTuple):
    norm: RMSNormArgs
    x: MatrixView
    out: MatrixView
    width: int
    is_logit_rows: int


def rms_norm(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_logit_rows if args.is_logit_rows else batch.num_tokens)
    apply_rms_norm(args.norm, get_row(args.x, task), args.width, get_row(args.out, task))
    return 0
