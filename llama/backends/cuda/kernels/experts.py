"""A mixture of experts: routing, grouping by expert, matrix multiplications for the selected experts, and their sum.

An assignment is one of a row's `top_k` selections, and has the index row · top_k + rank. A row's assignments are in
ascending order of expert. Those of a padding row have the expert −1, so that they read no weights.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from llama.backends.cuda.kernels.common import (
    INFINITY,
    apply_activation,
    launch_dependents,
    load_int64,
    wait_for_dependencies,
)
from llama.backends.cuda.kernels.linear import multiply_tile, multiply_vectors


@dataclass(frozen=True, kw_only=True)
class RouterConstants:
    """A `RoutingConfig`, with the experts arranged as [groups, experts in a group] and padded to powers of two."""

    top_k: int
    uses_softmax: bool
    normalizes: bool
    num_groups: int
    padded_num_groups: int
    group_size: int
    padded_group_size: int
    top_groups: int
    num_group_scores: int


@triton.jit
def _select_largest(values: tensor, index: tensor, COUNT: constexpr) -> tensor:
    """Return the mask of the `COUNT` largest `values`. Among equal values, the lowest `index` is selected."""
    is_selected = index < 0
    for _ in range(COUNT):
        is_next = index == tl.min(tl.where(values == tl.max(values), index, 1 << 30))
        is_selected |= is_next
        values = tl.where(is_next, -INFINITY, values)
    return is_selected


@triton.jit
def _exclude_groups(scores: tensor, ROUTER: constexpr) -> tensor:
    """Set `scores` [groups, experts in a group] to −∞ outside the best groups."""
    group_scores, best_index = tl.max(scores, 1, return_indices=True)
    if ROUTER.num_group_scores == 2:
        is_best = tl.arange(0, ROUTER.padded_group_size)[None, :] == best_index[:, None]
        group_scores += tl.max(tl.where(is_best, -INFINITY, scores), 1)
    is_selected = _select_largest(group_scores, tl.arange(0, ROUTER.padded_num_groups), ROUTER.top_groups)
    return tl.where(is_selected[:, None], scores, -INFINITY)


@triton.jit
def route_kernel(
    assigned_experts: tensor,
    assigned_weights: tensor,
    router_logits: tensor,
    selection_bias: tensor,
    expert_scales: tensor,
    header: tensor,
    NUM_ROWS_FIELD: constexpr,
    LOGITS_STRIDE: constexpr,
    ROUTER: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program writes one row's assignments. A non-finite logit makes the weights NaN, and the experts stay valid."""
    launch_dependents(USE_PDL)
    row = tl.program_id(0)
    index = tl.arange(0, ROUTER.padded_num_groups * ROUTER.padded_group_size)
    group = index // ROUTER.padded_group_size
    index_in_group = index % ROUTER.padded_group_size
    expert = group * ROUTER.group_size + index_in_group
    mask = (group < ROUTER.num_groups) & (index_in_group < ROUTER.group_size)
    scales = tl.load(expert_scales + expert, mask, 0)
    bias = 0.0 if selection_bias is None else tl.load(selection_bias + expert, mask, 0)
    is_in_batch = row < load_int64(header, NUM_ROWS_FIELD)
    wait_for_dependencies(USE_PDL)

    logits = tl.load(router_logits + row * LOGITS_STRIDE + expert, mask, 0).to(tl.float32)
    is_finite = tl.min((tl.abs(logits) < INFINITY).to(tl.int32)) == 1
    logits = tl.where(mask, tl.where(is_finite, logits, 0.0), -INFINITY)
    if ROUTER.uses_softmax:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = apply_activation(logits, "sigmoid")
    biased_scores = tl.where(mask, scores + bias, -INFINITY)
    if ROUTER.num_groups > 1:
        groups = tl.reshape(biased_scores, ROUTER.padded_num_groups, ROUTER.padded_group_size)
        biased_scores = tl.ravel(_exclude_groups(groups, ROUTER))
    is_selected = _select_largest(biased_scores, index, ROUTER.top_k)
    if ROUTER.normalizes:
        scores /= tl.sum(tl.where(is_selected, scores, 0.0)) + 1e-20
    assignment = row * ROUTER.top_k + tl.cumsum(is_selected.to(tl.int32), 0) - 1
    tl.store(assigned_experts + assignment, tl.where(is_in_batch, expert, -1), is_selected)
    tl.store(assigned_weights + assignment, tl.where(is_finite, scores * scales, float("nan")), is_selected)


@triton.jit(do_not_specialize=["num_rows"])
def group_by_expert_kernel(
    grouped_assignments: tensor,
    counts: tensor,
    assigned_experts: tensor,
    num_rows: tensor,
    TOP_K: constexpr,
    TILE_SIZE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program lists one expert's assignments in `grouped_assignments` [num_experts, num_rows], and counts them."""
    launch_dependents(USE_PDL)
    expert = tl.program_id(0)
    count = tl.full([], 0, tl.int32)
    wait_for_dependencies(USE_PDL)
    for start in range(0, num_rows * TOP_K, TILE_SIZE):
        assignment = start + tl.arange(0, TILE_SIZE)
        is_match = tl.load(assigned_experts + assignment, assignment < num_rows * TOP_K, -1) == expert
        offset = count + tl.cumsum(is_match.to(tl.int32), 0) - 1
        tl.store(grouped_assignments + expert * num_rows + offset, assignment, is_match)
        count += tl.sum(is_match.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def expert_gemv_kernel(
    out: tensor,
    x: tensor,
    weight: tensor,
    weight_scales: tensor,
    assigned_experts: tensor,
    ASSIGNMENTS_PER_INPUT: constexpr,
    GEMM: constexpr,
    TILE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """`out` has a row for each assignment, and `x` has one for every `ASSIGNMENTS_PER_INPUT`."""
    launch_dependents(USE_PDL)
    assignment = tl.program_id(1)
    wait_for_dependencies(USE_PDL)
    first_weight_row = tl.load(assigned_experts + assignment).to(tl.int64) * GEMM.out_features
    if first_weight_row < 0:
        return
    if weight_scales is not None:
        weight_scales += first_weight_row
    out += assignment * GEMM.output_width
    x += assignment // ASSIGNMENTS_PER_INPUT * GEMM.x_stride
    multiply_vectors(out, x, weight + first_weight_row * GEMM.in_features, weight_scales, None, None, GEMM, TILE, False)


@triton.jit(do_not_specialize=["num_rows", "num_assignments"])
def expert_gemm_kernel(
    out: tensor,
    x: tensor,
    weight: tensor,
    weight_scales: tensor,
    grouped_assignments: tensor,
    counts: tensor,
    num_rows: tensor,
    num_assignments: tensor,
    NUM_EXPERTS: constexpr,
    PADDED_NUM_EXPERTS: constexpr,
    ASSIGNMENTS_PER_INPUT: constexpr,
    GEMM: constexpr,
    TILE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """Like `expert_gemv_kernel`, for a tile of one expert's assignments. The grid has enough tiles for any routing."""
    launch_dependents(USE_PDL)
    tile_index = tl.program_id(1)
    experts = tl.arange(0, PADDED_NUM_EXPERTS)
    wait_for_dependencies(USE_PDL)
    num_tiles = (tl.load(counts + experts, experts < NUM_EXPERTS, 0) + TILE.num_rows - 1) // TILE.num_rows
    is_earlier = tl.cumsum(num_tiles, 0) <= tile_index
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= NUM_EXPERTS:
        return
    offset = (tile_index - tl.sum(tl.where(is_earlier, num_tiles, 0))) * TILE.num_rows + tl.arange(0, TILE.num_rows)
    count = tl.load(counts + expert)
    assignment = tl.load(grouped_assignments + expert * num_rows + tl.minimum(offset, count - 1))
    output_rows = tl.where(offset < count, assignment, num_assignments)
    tile = (assignment // ASSIGNMENTS_PER_INPUT, output_rows, tl.program_id(0) * TILE.num_outputs)
    first_weight_row = expert.to(tl.int64) * GEMM.out_features
    if weight_scales is not None:
        weight_scales += first_weight_row
    weight += first_weight_row * GEMM.in_features
    multiply_tile(out, x, weight, weight_scales, None, tile, num_assignments, GEMM, TILE, False)


@triton.jit
def combine_experts_kernel(
    out: tensor,
    expert_outputs: tensor,
    assigned_weights: tensor,
    TOP_K: constexpr,
    WIDTH: constexpr,
    TILE_SIZE: constexpr,
    USE_PDL: constexpr,
) -> None:
    """A program computes some columns of the weighted sum over one row's assignments."""
    launch_dependents(USE_PDL)
    row = tl.program_id(0)
    column = tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    total = tl.zeros([TILE_SIZE], tl.float32)
    wait_for_dependencies(USE_PDL)
    for rank in tl.static_range(TOP_K):
        assignment = row * TOP_K + rank
        values = tl.load(expert_outputs + assignment * WIDTH + column, column < WIDTH, 0).to(tl.float32)
        total += values * tl.load(assigned_weights + assignment)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
