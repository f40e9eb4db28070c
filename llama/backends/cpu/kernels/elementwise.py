"""Elementwise kernels, with one task for each row. A non-finite input always gives a non-finite output."""

from typing import NamedTuple

from llama.backends.cpu.codegen.pointers import Pointer, jit_inline
from llama.backends.cpu.codegen.simd import LANES, Vec, fma, gelu, gelu_tanh, load, maximum, sigmoid, silu, splat, store
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_row
from llama.config import Activation

SILU, GELU, GELU_TANH, RELU2, SIGMOID = range(5)
ACTIVATION_CODES: dict[Activation, int] = {
    "silu": SILU,
    "gelu": GELU,
    "gelu_tanh": GELU_TANH,
    "relu2": RELU2,
    "sigmoid": SIGMOID,
}


class ActivationArgs(NamedTuple):
    function: int  # from ACTIVATION_CODES
    x: MatrixView
    out: MatrixView
    width: int
    is_logit_rows: int


class SoftCapArgs(NamedTuple):
    logits: MatrixView
    width: int
    soft_cap: float


class BinaryArgs(NamedTuple):
    x: MatrixView
    y: MatrixView
    out: MatrixView
    width: int
    is_logit_rows: int


@jit_inline
def _evaluate_activation(function: int, x: Vec) -> Vec:
    if function == SILU:
        return silu(x)
    if function == GELU:
        return gelu(x)
    if function == GELU_TANH:
        return gelu_tanh(x)
    if function == RELU2:
        rectified = maximum(x, splat(0))
        return rectified * rectified
    return sigmoid(x)


def apply_activation(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_logit_rows if args.is_logit_rows else batch.num_tokens)
    for i in range(0, args.width, LANES):
        x = load(get_row(args.x, task) + i)
        # x · 0 is NaN for a non-finite x, which a saturating function would hide.
        store(get_row(args.out, task) + i, fma(x, splat(0), _evaluate_activation(args.function, x)))
    return 0


def cap_logits(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """Replace each logit with soft_cap · tanh(logit / soft_cap), using tanh(u) = 2 · sigmoid(2u) − 1."""
    args = args_pointer[0]
    if task == COUNT_TASKS:
        return int(batch_pointer[0].num_logit_rows)
    logits = get_row(args.logits, task)
    for i in range(0, args.width, LANES):
        x = load(logits + i)
        capped = fma(sigmoid(x * splat(2 / args.soft_cap)), splat(2 * args.soft_cap), splat(-args.soft_cap))
        store(logits + i, fma(x, splat(0), capped))
    return 0


def scale_rows(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """Multiply each row of x by the one element in the same row of y."""
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_logit_rows if args.is_logit_rows else batch.num_tokens)
    factor = splat(get_row(args.y, task)[0])
    for i in range(0, args.width, LANES):
        store(get_row(args.out, task) + i, load(get_row(args.x, task) + i) * factor)
    return 0


def multiply(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_logit_rows if args.is_logit_rows else batch.num_tokens)
    for i in range(0, args.width, LANES):
        store(get_row(args.out, task) + i, load(get_row(args.x, task) + i) * load(get_row(args.y, task) + i))
    return 0


def add(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_logit_rows if args.is_logit_rows else batch.num_tokens)
    for i in range(0, args.width, LANES):
        store(get_row(args.out, task) + i, load(get_row(args.x, task) + i) + load(get_row(args.y, task) + i))
    return 0
