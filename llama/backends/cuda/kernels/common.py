"""Functions that the kernels share: programmatic dependent launch (PDL), and reading the batch metadata.

With PDL, on Hopper and newer GPUs, a kernel starts while the previous kernels still run. Until it calls
`wait_for_dependencies`, it must write nothing, and may read only memory that no earlier kernel of the step writes
(weights, the batch metadata, and the state of earlier steps). At least one of its programs must wait, because the next
kernel waits only for this one.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from llama.backends.batch import get_word_offset
from llama.backends.cuda import batch_metadata

LOG2_E = constexpr(1.4426950408889634)
INFINITY = constexpr(float("inf"))
_WORKLIST_HEADER_WORDS = constexpr(batch_metadata.WORKLIST_HEADER_WORDS)
_ITEM_WORDS = constexpr(batch_metadata.ITEM_WORDS)
_ITEM_FIRST_VISIBLE = constexpr(batch_metadata.ITEM_FIRST_VISIBLE)
_ITEM_NUM_EXPIRED = constexpr(batch_metadata.ITEM_NUM_EXPIRED)


def to_triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def get_field_offset(record: np.dtype, field: str) -> constexpr:
    """Return `get_word_offset` as a constant that kernels can use."""
    return constexpr(get_word_offset(record, field))


@triton.jit
def launch_dependents(USE_PDL: constexpr) -> None:
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_dependencies(USE_PDL: constexpr) -> None:
    if USE_PDL:
        gdc_wait()


@triton.jit
def load_int64(words: tensor, index: constexpr) -> tensor:
    return tl.load(words.to(tl.pointer_type(tl.int64)) + index)


@triton.jit
def load_cache_pointer(worklist: tensor, DTYPE: constexpr) -> tensor:
    """The cache's address is data, so that the graphs can be captured and measured before the cache is allocated."""
    return tl.multiple_of(load_int64(worklist, 1).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _locate_item(worklist: tensor, index: tensor) -> tensor:
    return worklist + _WORKLIST_HEADER_WORDS + index * _ITEM_WORDS


@triton.jit
def load_item(worklist: tensor, index: tensor) -> tl.tuple:
    """Return the item's (first_token, num_tokens, first_position, block_table, part_index, num_parts)."""
    item = _locate_item(worklist, index)
    first_token = tl.load(item)
    num_tokens = tl.load(item + 1)
    first_position = tl.load(item + 2)
    block_table = worklist + tl.load(item + 3)
    return first_token, num_tokens, first_position, block_table, tl.load(item + 5), tl.load(item + 6)


@triton.jit
def load_num_expired(worklist: tensor, index: tensor) -> tensor:
    """Return the number of blocks that the item's block table omits."""
    return tl.load(_locate_item(worklist, index) + _ITEM_NUM_EXPIRED)


@triton.jit
def load_first_visible(worklist: tensor, index: tensor) -> tensor:
    """Return `Batch.first_visible` for the first token of the item's sequence."""
    return tl.load(_locate_item(worklist, index) + _ITEM_FIRST_VISIBLE)


@triton.jit
def compute_inverse_rms(mean_square: tensor, EPS: constexpr, EPS_OUTSIDE: constexpr) -> tensor:
    return 1 / (tl.sqrt(mean_square) + EPS) if EPS_OUTSIDE else tl.rsqrt(mean_square + EPS)


@triton.jit
def apply_activation(x: tensor, FUNCTION: constexpr) -> tensor:
    """Apply an `Activation`, "softplus" or "identity" to the float32 `x`. A NaN always reaches the result."""
    if FUNCTION == "silu":
        x = x / (1 + tl.exp(-x))
    elif FUNCTION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)  # `tl.maximum` would discard a NaN
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u), and the constant is 2 · √(2 / π)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif FUNCTION == "softplus":
        x = tl.where(x > 20, x, tl.log(1 + tl.exp(tl.minimum(x, 20, tl.PropagateNan.ALL))))
    else:
        tl.static_assert(FUNCTION == "identity")
    return x
