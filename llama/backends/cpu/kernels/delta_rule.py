"""The gated delta rule. It updates the cache in place, so a 16-bit state is rounded after every token.

A unit of state is [key_dim][16 value columns]. It stays in L1 for a block of tokens, and each token takes one pass over
it: the pass that updates S also computes Sᵀ·q, and Sᵀ·k for the next token. The first token of a block takes an extra
pass for Sᵀ·k, which sums in the same order, so the result doesn't depend on where a block or a step begins.
"""

import math
from typing import NamedTuple

from llama.backends.batch import FIRST_POSITION, FIRST_TOKEN, NUM_TOKENS
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.pointers import Pointer, jit_function, jit_inline, prefetch, prefetch_for_write
from llama.backends.cpu.codegen.reductions import sum_squares
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import (
    LANES,
    LOG2_E,
    Vec,
    exp2,
    fma,
    load,
    load_first,
    sigmoid,
    softplus,
    splat,
    store,
    store_first,
)
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, MatrixView, get_row, get_sequence_fields
from llama.backends.cpu.kernels.state_layout import (
    FIRST_CHANNEL,
    NUM_CHANNELS,
    UNIT_FIELDS,
    StateLayout,
    build_state_layout,
    locate_unit,
)
from llama.backends.op_specs import DeltaRuleSpec

BLOCK_TOKENS = 64  # their normalized queries and keys stay in L2 while the units of a head read them
L2_NORM_EPS = 1e-6


class DeltaRuleConstants(NamedTuple):
    layout: StateLayout  # its depth is key_dim
    num_key_heads: int
    num_value_heads: int
    A: Pointer  # [num_value_heads], times log₂e
    dt_bias: Pointer  # [num_value_heads]


def pack_delta_rule(allocator: BumpAllocator, spec: DeltaRuleSpec) -> DeltaRuleConstants:
    return DeltaRuleConstants(
        layout=build_state_layout(allocator, spec.cache, "ssm", spec.num_value_heads, spec.value_dim),
        num_key_heads=spec.num_key_heads,
        num_value_heads=spec.num_value_heads,
        A=allocator.copy_tensor(spec.A * LOG2_E),
        dt_bias=allocator.copy_tensor(spec.dt_bias),
    )


class DeltaRuleOffsets(NamedTuple):
    """Each buffer has one entry for each token of a block."""

    decays: int
    betas: int
    queries: int
    keys: int


def reserve_delta_rule_scratch(layout: ScratchLayout, key_dim: int) -> DeltaRuleOffsets:
    return DeltaRuleOffsets(
        decays=layout.reserve(BLOCK_TOKENS),
        betas=layout.reserve(BLOCK_TOKENS),
        queries=layout.reserve(BLOCK_TOKENS * key_dim + LANES),
        keys=layout.reserve(BLOCK_TOKENS * key_dim + LANES),
    )


class DeltaRuleArgs(NamedTuple):
    constants: DeltaRuleConstants
    q: MatrixView
    k: MatrixView
    v: MatrixView
    a: MatrixView
    b: MatrixView
    out: MatrixView
    offsets: DeltaRuleOffsets


@jit_function
def _normalize_rows(x: MatrixView, column: int, width: int, tokens: range, scale: float, out: Pointer) -> None:
    """Write `width` columns of each token's row to `out`, divided by their L2 norm and multiplied by `scale`."""
    for token in tokens:
        row = get_row(x, token) + column
        factor = splat(scale / math.sqrt(sum_squares(row, width) + L2_NORM_EPS))
        for i in range(0, width, LANES):
            prefetch(row + (4 * x.stride + i))
            store(out + i, load(row + i) * factor)
        out = out + width


@jit_inline
def _compute_gates(args: DeltaRuleArgs, head: int, tokens: range, decays: Pointer, betas: Pointer) -> None:
    for token in tokens:
        decays[token - tokens.start] = get_row(args.a, token)[head]
        betas[token - tokens.start] = get_row(args.b, token)[head]
    num_tokens = tokens.stop - tokens.start
    for i in range(0, num_tokens, LANES):
        a = load_first(decays + i, num_tokens - i)
        b = load_first(betas + i, num_tokens - i)
        decay = exp2(softplus(a + splat(args.constants.dt_bias[head])) * splat(args.constants.A[head]))
        # x · 0 is NaN for a non-finite x, which the saturating functions would hide.
        store(decays + i, fma(a, splat(0), decay))
        store(betas + i, fma(b, splat(0), sigmoid(b)))


@jit_inline
def _read_state(state: Pointer, key_dim: int, key: Pointer, prefetch_address: Pointer) -> Vec:
    """Return Sᵀ·key. Even and odd rows have separate accumulators, which hides the latency of the additions."""
    even_sums = odd_sums = splat(0)
    for n in range(0, key_dim - 1, 2):
        prefetch(prefetch_address + n // 2 * LANES)
        even_sums = fma(load(state + n * LANES), splat(key[n]), even_sums)
        odd_sums = fma(load(state + (n + 1) * LANES), splat(key[n + 1]), odd_sums)
    if key_dim % 2:
        even_sums = fma(load(state + (key_dim - 1) * LANES), splat(key[key_dim - 1]), even_sums)
    return even_sums + odd_sums


class _Update(NamedTuple):
    """S ← decay · S + key · deltaᵀ, followed by the products of the new S with `query` and `next_key`."""

    decay: Vec
    delta: Vec
    key: Pointer
    query: Pointer
    next_key: Pointer


@jit_inline
def _update_row(state: Pointer, n: int, update: _Update, sums: tuple[Vec, Vec]) -> tuple[Vec, Vec]:
    address = state + n * LANES
    store(address, fma(update.delta, splat(update.key[n]), update.decay * load(address)))
    row = load(address)
    return fma(row, splat(update.query[n]), sums[0]), fma(row, splat(update.next_key[n]), sums[1])


@jit_inline
def _update_state(state: Pointer, key_dim: int, update: _Update, prefetch_address: Pointer) -> tuple[Vec, Vec]:
    """Return the two products of `update`, summed as in `_read_state`."""
    even_sums = odd_sums = (splat(0), splat(0))
    for n in range(0, key_dim - 1, 2):
        prefetch(prefetch_address + n // 2 * LANES)
        even_sums = _update_row(state, n, update, even_sums)
        odd_sums = _update_row(state, n + 1, update, odd_sums)
    if key_dim % 2:
        even_sums = _update_row(state, key_dim - 1, update, even_sums)
    return even_sums[0] + odd_sums[0], even_sums[1] + odd_sums[1]


@jit_inline
def _process_unit(
    args: DeltaRuleArgs, unit: Pointer, state: Pointer, next_state: Pointer, tokens: range, scratch: Pointer
) -> None:
    """Apply a block of tokens to one unit. Each of the two kinds of pass prefetches half of `next_state`."""
    offsets = args.offsets
    key_dim = args.constants.layout.depth
    recalled = _read_state(state, key_dim, scratch + offsets.keys, next_state)
    for token in tokens:
        index = token - tokens.start
        value = get_row(args.v, token) + unit[FIRST_CHANNEL]
        out = get_row(args.out, token) + unit[FIRST_CHANNEL]
        prefetch(value + args.v.stride)
        prefetch_for_write(out)
        decay = splat(scratch[offsets.decays + index])
        key = scratch + (offsets.keys + index * key_dim)
        update = _Update(
            decay=decay,
            delta=(load_first(value, unit[NUM_CHANNELS]) - decay * recalled) * splat(scratch[offsets.betas + index]),
            key=key,
            query=scratch + (offsets.queries + index * key_dim),
            next_key=key + key_dim if token + 1 < tokens.stop else key,
        )
        y, recalled = _update_state(state, key_dim, update, next_state + key_dim // 2 * LANES)
        store_first(out, y, unit[NUM_CHANNELS])


def apply_delta_rule(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """A task processes one value head of one sequence."""
    args = args_pointer[0]
    batch = batch_pointer[0]
    constants = args.constants
    if task == COUNT_TASKS:
        return int(batch.num_sequences * constants.num_value_heads)
    layout = constants.layout
    offsets = args.offsets
    key_dim = layout.depth
    sequence_index, head = divmod(task, constants.num_value_heads)
    fields = get_sequence_fields(batch, sequence_index)
    key_column = head // (constants.num_value_heads // constants.num_key_heads) * key_dim
    units_per_head = layout.num_units // constants.num_value_heads
    stop_token = fields[FIRST_TOKEN] + fields[NUM_TOKENS]
    for first_token in range(fields[FIRST_TOKEN], stop_token, BLOCK_TOKENS):
        tokens = range(first_token, min(stop_token, first_token + BLOCK_TOKENS))
        _normalize_rows(args.q, key_column, key_dim, tokens, 1 / math.sqrt(key_dim), scratch + offsets.queries)
        _normalize_rows(args.k, key_column, key_dim, tokens, 1.0, scratch + offsets.keys)
        _compute_gates(args, head, tokens, scratch + offsets.decays, scratch + offsets.betas)
        for index in range(head * units_per_head, (head + 1) * units_per_head):
            state = locate_unit(layout, batch, fields, index)
            if fields[FIRST_POSITION] == 0 and first_token == fields[FIRST_TOKEN]:
                for n in range(key_dim):
                    store(state + n * LANES, splat(0))
            next_state = locate_unit(layout, batch, fields, min(index + 1, layout.num_units - 1))
            _process_unit(args, layout.units + index * UNIT_FIELDS, state, next_state, tokens, scratch)
    return 0
