"""Copies the activations of the tokens that are sampled or scored."""

from typing import NamedTuple

from llama.backends.cpu.codegen.pointers import Pointer
from llama.backends.cpu.codegen.simd import LANES, load, store
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_logit_token_index, get_row


class GatherArgs(NamedTuple):
    x: MatrixView  # [num_tokens, width]
    out: MatrixView  # [num_logit_rows, width]
    width: int


def gather_logit_rows(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    args = args_pointer[0]
    batch = batch_pointer[0]
    if task == COUNT_TASKS:
        return int(batch.num_logit_rows)
    source = get_row(args.x, get_logit_token_index(batch, task))
    out = get_row(args.out, task)
    for i in range(0, args.width, LANES):
        store(out + i, load(source + i))
    return 0
