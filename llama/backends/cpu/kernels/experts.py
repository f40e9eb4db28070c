"""The kernels around the grouped GEMMs of a mixture of experts: routing, grouping by expert, and the weighted sum.

An assignment is one of a token's `top_k` experts. The grouped GEMMs have one row for each, sorted by expert.
"""

import math
from typing import NamedTuple

from llama.backends.cpu.codegen.pointers import Pointer, as_ints, ceil_div, jit_function, jit_inline
from llama.backends.cpu.codegen.simd import (
    LANES,
    LOG2_E,
    Vec,
    compare_ge,
    exp2,
    find_first_lane,
    fma,
    load,
    load_first,
    mask_first_lanes,
    maximum,
    reduce_max,
    reduce_sum,
    sigmoid,
    splat,
    store,
    where,
)
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS, BatchMetadata, MatrixView, get_row
from llama.backends.cpu.kernels.gemm_common import BLOCK_FIRST_ROW, BLOCK_MATRIX, BLOCK_NUM_ROWS, BLOCK_WORDS, RowGroups

WEIGHT_SUM_EPS = 1e-20


class Assignments(NamedTuple):
    """The arrays are [token][top_k], with each token's experts in ascending order."""

    top_k: int
    is_logit_rows: int
    experts: Pointer  # int32
    weights: Pointer
    rows: Pointer  # int32: the row in the grouped GEMMs


class RouterConstants(NamedTuple):
    """See `RoutingConfig` and `ExpertsSpec`."""

    num_experts: int
    uses_softmax: int
    normalizes: int
    num_groups: int
    top_groups: int
    num_group_scores: int
    selection_bias: Pointer
    expert_scales: Pointer


class RouterScratchOffsets(NamedTuple):
    """Each buffer has space for `num_experts` floats."""

    scores: int
    biased_scores: int
    candidates: int  # the biased scores of the experts that can still be selected, and −∞ for the others
    group_scores: int


class RouteArgs(NamedTuple):
    router: RouterConstants
    logits: MatrixView
    assignments: Assignments
    offsets: RouterScratchOffsets


class GroupArgs(NamedTuple):
    assignments: Assignments
    groups: RowGroups
    num_experts: int
    block_rows: int  # the maximum


class CombineArgs(NamedTuple):
    assignments: Assignments
    expert_outputs: MatrixView
    out: MatrixView
    width: int


@jit_inline
def _count_tokens(assignments: Assignments, batch: BatchMetadata) -> int:
    return batch.num_logit_rows if assignments.is_logit_rows else batch.num_tokens


@jit_inline
def _load_padded(values: Pointer, count: int) -> Vec:
    """Load a vector, with −∞ in its lanes from `count` on."""
    return where(mask_first_lanes(count), load(values), splat(-math.inf))


@jit_function
def _find_maximum(values: Pointer, count: int) -> int:
    """Return the lowest index of the maximum of `count` values, none of which is NaN."""
    maxima = splat(-math.inf)
    for start in range(0, count, LANES):
        maxima = maximum(_load_padded(values + start, count - start), maxima)
    threshold = splat(reduce_max(maxima))
    for start in range(0, count, LANES):
        lane_mask = compare_ge(_load_padded(values + start, count - start), threshold)
        if lane_mask:
            return int(start + find_first_lane(lane_mask))
    return 0


@jit_inline
def _compute_scores(router: RouterConstants, logits: Pointer, scores: Pointer) -> None:
    count = router.num_experts
    if not router.uses_softmax:
        for start in range(0, count, LANES):
            store(scores + start, sigmoid(load_first(logits + start, count - start)))
        return
    max_logit = splat(logits[_find_maximum(logits, count)])
    sums = splat(0)
    for start in range(0, count, LANES):
        powers = exp2((_load_padded(logits + start, count - start) - max_logit) * splat(LOG2_E))
        store(scores + start, powers)
        sums = sums + powers
    total = splat(reduce_sum(sums))
    for start in range(0, count, LANES):
        store(scores + start, load(scores + start) / total)


@jit_inline
def _keep_top_groups(router: RouterConstants, offsets: RouterScratchOffsets, scratch: Pointer) -> None:
    """Set the candidates outside the `top_groups` best groups to −∞."""
    candidates = scratch + offsets.candidates
    biased_scores = scratch + offsets.biased_scores
    group_scores = scratch + offsets.group_scores
    group_size = router.num_experts // router.num_groups
    for group in range(router.num_groups):
        members = candidates + group * group_size
        group_scores[group] = 0
        for _ in range(min(router.num_group_scores, group_size)):
            best_member = _find_maximum(members, group_size)
            group_scores[group] += members[best_member]
            members[best_member] = -math.inf
    for start in range(0, router.num_experts, LANES):
        store(candidates + start, splat(-math.inf))
    for _ in range(router.top_groups):
        group = _find_maximum(group_scores, router.num_groups)
        group_scores[group] = -math.inf
        for expert in range(group * group_size, (group + 1) * group_size):
            candidates[expert] = biased_scores[expert]


@jit_inline
def _select_experts(candidates: Pointer, num_experts: int, top_k: int, experts: Pointer) -> None:
    """Write the indices of the `top_k` highest `candidates` to `experts`, in ascending order."""
    for num_selected in range(top_k):
        expert = _find_maximum(candidates, num_experts)
        candidates[expert] = -math.inf
        index = num_selected
        while index > 0 and experts[index - 1] > expert:
            experts[index] = experts[index - 1]
            index -= 1
        experts[index] = expert


@jit_inline
def _is_finite(values: Pointer, count: int) -> bool:
    sums = splat(0)
    for start in range(0, count, LANES):
        sums = fma(load_first(values + start, count - start), splat(0), sums)
    return bool(reduce_sum(sums) == 0)


def route_tokens(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """Each task writes the experts and the weights of one token's assignments."""
    args = args_pointer[0]
    if task == COUNT_TASKS:
        return _count_tokens(args.assignments, batch_pointer[0])
    router = args.router
    top_k = args.assignments.top_k
    experts = args.assignments.experts + task * top_k
    weights = args.assignments.weights + task * top_k
    logits = get_row(args.logits, task)
    if not _is_finite(logits, router.num_experts):
        for index in range(top_k):
            experts[index] = index
            weights[index] = math.nan
        return 0

    scores = scratch + args.offsets.scores
    _compute_scores(router, logits, scores)
    for start in range(0, router.num_experts, LANES):
        biased_scores = load(scores + start) + load(router.selection_bias + start)
        store(scratch + (args.offsets.biased_scores + start), biased_scores)
        store(scratch + (args.offsets.candidates + start), biased_scores)
    if router.num_groups > 1:
        _keep_top_groups(router, args.offsets, scratch)
    _select_experts(scratch + args.offsets.candidates, router.num_experts, top_k, experts)

    divisor = 1.0
    if router.normalizes:
        divisor = WEIGHT_SUM_EPS
        for index in range(top_k):
            divisor += scores[experts[index]]
    for index in range(top_k):
        weights[index] = scores[experts[index]] / divisor * router.expert_scales[experts[index]]
    return 0


def group_assignments(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """One task sorts the assignments by expert with a counting sort, and divides each expert's rows into blocks.

    `scratch` has space for `num_experts` int32 values.
    """
    if task == COUNT_TASKS:
        return 1
    args = args_pointer[0]
    assignments = args.assignments
    num_assignments = _count_tokens(assignments, batch_pointer[0]) * assignments.top_k
    counters = as_ints(scratch)  # first each expert's number of rows, and then its next unassigned row
    for expert in range(args.num_experts):
        counters[expert] = 0
    for index in range(num_assignments):
        counters[assignments.experts[index]] += 1

    first_row = 0
    num_blocks = 0
    for expert in range(args.num_experts):
        num_rows = counters[expert]
        counters[expert] = first_row
        for num_remaining_blocks in range(ceil_div(num_rows, args.block_rows), 0, -1):
            num_block_rows = num_rows // num_remaining_blocks
            fields = args.groups.blocks + num_blocks * BLOCK_WORDS
            fields[BLOCK_MATRIX] = expert
            fields[BLOCK_FIRST_ROW] = first_row
            fields[BLOCK_NUM_ROWS] = num_block_rows
            first_row += num_block_rows
            num_rows -= num_block_rows
            num_blocks += 1
    args.groups.num_blocks[0] = num_blocks

    for index in range(num_assignments):
        expert = assignments.experts[index]
        row = counters[expert]
        counters[expert] = row + 1
        assignments.rows[index] = row
        args.groups.input_rows[row] = index // assignments.top_k
    return 0


def combine_experts(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """Each task writes the weighted sum of one token's expert outputs."""
    args = args_pointer[0]
    assignments = args.assignments
    if task == COUNT_TASKS:
        return _count_tokens(assignments, batch_pointer[0])
    for start in range(0, args.width, LANES):
        sums = splat(0)
        for index in range(task * assignments.top_k, (task + 1) * assignments.top_k):
            outputs = load(get_row(args.expert_outputs, assignments.rows[index]) + start)
            sums = fma(outputs, splat(assignments.weights[index]), sums)
        store(get_row(args.out, task) + start, sums)
    return 0
