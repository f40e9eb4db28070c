"""Applies a `KVTransform` to one head's vector."""

from typing import NamedTuple

import torch

from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.pointers import Address, Pointer, jit_function, jit_inline
from llama.backends.cpu.codegen.simd import LANES, fma, load, splat, store, store_first
from llama.backends.cpu.formats.kv_packing import VALUE_FIELDS
from llama.backends.cpu.kernels.softmax import EXP_SUM, TILE_WIDTH, compute_state_size, get_statistics
from llama.backends.op_specs import KVTransform


class KVTransformArgs(NamedTuple):
    """The fields of a `KVTransform`. The pointers are null for a format that has none."""

    key_means: Pointer = Address(0, "bfloat16")
    num_ranges: int = 0
    range_shift: int = 0
    query: Pointer = Address(0, "bfloat16")
    key: Pointer = Address(0, "bfloat16")
    value: Pointer = Address(0, "bfloat16")
    output: Pointer = Address(0, "bfloat16")  # it has a row for each weighted value of a softmax state


def pack_kv_transform(allocator: BumpAllocator, transform: KVTransform | None) -> KVTransformArgs:
    if transform is None:
        return KVTransformArgs()
    # P·V writes field f of 16 consecutive int16 values to vector f of a tile. Lanes past a value's end get zero rows.
    num_kv_heads, num_ranges, head_dim = transform.key_means.shape
    elements = torch.arange(head_dim)
    rows = elements // TILE_WIDTH * TILE_WIDTH + elements % VALUE_FIELDS * LANES + elements // VALUE_FIELDS % LANES
    output = transform.output.new_zeros(num_kv_heads, compute_state_size(head_dim) - LANES, head_dim)
    output[:, rows] = transform.output
    return KVTransformArgs(
        key_means=allocator.copy_tensor(transform.key_means, torch.bfloat16),
        num_ranges=num_ranges,
        range_shift=transform.range_shift,
        query=allocator.copy_tensor(transform.query, torch.bfloat16),
        key=allocator.copy_tensor(transform.key, torch.bfloat16),
        value=allocator.copy_tensor(transform.value, torch.bfloat16),
        output=allocator.copy_tensor(output, torch.bfloat16),
    )


@jit_function
def _multiply_vector(x: Pointer, matrix: Pointer, num_rows: int, num_columns: int, scale: float, out: Pointer) -> None:
    """Write `scale` · `x` · `matrix` to `out`, which must not overlap `x`."""
    for column in range(0, num_columns, 4 * LANES):
        sums = (splat(0), splat(0), splat(0), splat(0))
        for row in range(num_rows):
            factor = splat(x[row])
            weights = matrix + (row * num_columns + column)
            sums = (
                fma(load(weights), factor, sums[0]),
                fma(load(weights + LANES), factor, sums[1]),
                fma(load(weights + 2 * LANES), factor, sums[2]),
                fma(load(weights + 3 * LANES), factor, sums[3]),
            )
        for vector in range(4):
            start = column + vector * LANES
            store_first(out + start, sums[vector] * splat(scale), num_columns - start)


@jit_inline
def transform_vector(matrices: Pointer, kv_head: int, x: Pointer, head_dim: int, out: Pointer) -> None:
    """Multiply `x` by the matrix of `kv_head`. `out` must not overlap `x`."""
    _multiply_vector(x, matrices + kv_head * head_dim * head_dim, head_dim, head_dim, 1.0, out)


@jit_inline
def transform_query(transform: KVTransformArgs, kv_head: int, query: Pointer, head_dim: int, buffer: Pointer) -> None:
    """It works in place. `buffer` holds `head_dim` floats, rounded up to whole vectors."""
    for i in range(0, head_dim, LANES):
        store(buffer + i, load(query + i))
    transform_vector(transform.query, kv_head, buffer, head_dim, query)


@jit_inline
def get_key_mean(transform: KVTransformArgs, kv_head: int, position: int, head_dim: int) -> Pointer:
    index = min(position >> transform.range_shift, transform.num_ranges - 1)
    return transform.key_means + (kv_head * transform.num_ranges + index) * head_dim


@jit_inline
def transform_key(
    transform: KVTransformArgs, kv_head: int, position: int, key: Pointer, head_dim: int, buffer: Pointer
) -> None:
    """It works in place, like `transform_query`."""
    transform_vector(transform.key, kv_head, key, head_dim, buffer)
    mean = get_key_mean(transform, kv_head, position, head_dim)
    for i in range(0, head_dim, LANES):
        store_first(key + i, load(buffer + i) - load(mean + i), head_dim - i)


@jit_inline
def transform_output(
    transform: KVTransformArgs, kv_head: int, state: Pointer, state_size: int, head_dim: int, out: Pointer
) -> None:
    """Normalize the weighted values of the softmax `state`, and write them to `out` in the model's basis."""
    num_rows = state_size - LANES
    scale = 1 / get_statistics(state, state_size)[EXP_SUM]
    _multiply_vector(state, transform.output + kv_head * num_rows * head_dim, num_rows, head_dim, scale, out)
