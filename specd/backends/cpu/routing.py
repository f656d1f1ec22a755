"""The kernels of a mixture of experts that select the experts, group the rows by expert, and sum the outputs.

An assignment is a row and one of its experts. The experts' matrices run over the assignments, sorted by expert. A row's
outputs are summed in the order of its router logits, so the sum is independent of the other rows.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from specd.backends.cpu.compiler import Kernel, compile_kernel
from specd.backends.cpu.isa import LANE_COUNT
from specd.backends.cpu.linear import RowGroups
from specd.backends.cpu.top_k import insert_sorted
from specd.backends.cpu.vectors import fma, load, splat, store
from specd.backends.jit.declarations import FloatPointer, IntPointer


class RoutingArgs(NamedTuple):
    expert_count: int
    experts_per_token: int
    normalizes_weights: int
    expert_scales: FloatPointer  # [expert]
    logits: FloatPointer  # [row, expert]
    logit_stride: int
    row_count: IntPointer
    selected_experts: IntPointer  # [row, rank]
    weights: FloatPointer  # [row, rank]
    sorted_indices: IntPointer  # [row, rank]; the index of each assignment among the sorted ones
    sorted_rows: IntPointer  # the row of each sorted assignment
    expert_cursors: IntPointer  # [expert]
    groups: RowGroups  # one for each selected expert
    expert_outputs: FloatPointer  # [sorted assignment, width]
    expert_output_stride: int
    outputs: FloatPointer  # [row, width]
    output_stride: int
    width: int


@cache
def get_selection_kernel() -> Kernel:
    return compile_kernel(_select_experts)


@cache
def get_grouping_kernel() -> Kernel:
    return compile_kernel(_group_assignments)


@cache
def get_combination_kernel() -> Kernel:
    return compile_kernel(_combine_outputs)


def _select_experts(args_pointer: Sequence[RoutingArgs], start: int, end: int, thread_index: int) -> None:
    """Find the experts of each row, and their weights. One work item is a row."""
    args = args_pointer[0]
    count = args.experts_per_token
    for row in range(start, end):
        logits = args.logits + row * args.logit_stride
        experts = args.selected_experts + row * count
        weights = args.weights + row * count  # logits, until the last loop converts them
        for rank in range(count):
            experts[rank] = rank
            weights[rank] = -np.inf
        checksum = np.float32(0)  # NaN if a logit is not finite, which then reaches the row's output
        for expert in range(args.expert_count):
            checksum += logits[expert] * np.float32(0)
            if logits[expert] > weights[count - 1]:
                insert_sorted(experts, weights, count, expert, logits[expert])

        max_logit = weights[0]
        total = checksum
        summed_logits = weights if args.normalizes_weights else logits
        for index in range(count if args.normalizes_weights else args.expert_count):
            total += math.exp(summed_logits[index] - max_logit)
        for rank in range(count):
            weights[rank] = math.exp(weights[rank] - max_logit) / total * args.expert_scales[experts[rank]]


def _group_assignments(args_pointer: Sequence[RoutingArgs], start: int, end: int, thread_index: int) -> None:
    """Sort the assignments by expert, with a counting sort. There is one work item."""
    args = args_pointer[0]
    groups = args.groups
    cursors = args.expert_cursors
    assignment_count = args.row_count[0] * args.experts_per_token
    for expert in range(args.expert_count):
        cursors[expert] = 0
    for assignment in range(assignment_count):
        cursors[args.selected_experts[assignment]] += 1

    group_count = 0
    first_row = 0
    for expert in range(args.expert_count):
        row_count = cursors[expert]
        if row_count:
            groups.expert_indices[group_count] = expert
            groups.first_rows[group_count] = first_row
            groups.row_counts[group_count] = row_count
            group_count += 1
            cursors[expert] = first_row
            first_row += row_count
    groups.group_count[0] = group_count

    for assignment in range(assignment_count):
        expert = args.selected_experts[assignment]
        args.sorted_indices[assignment] = cursors[expert]
        args.sorted_rows[cursors[expert]] = assignment // args.experts_per_token
        cursors[expert] += 1


def _combine_outputs(args_pointer: Sequence[RoutingArgs], start: int, end: int, thread_index: int) -> None:
    """Sum the weighted outputs of each row's experts. One work item is a row."""
    args = args_pointer[0]
    for row in range(start, end):
        output = args.outputs + row * args.output_stride
        for i in range(0, args.width, LANE_COUNT):
            store(output + i, splat(0.0))
        for assignment in range(row * args.experts_per_token, (row + 1) * args.experts_per_token):
            expert_output = args.expert_outputs + args.sorted_indices[assignment] * args.expert_output_stride
            weight = splat(args.weights[assignment])
            for i in range(0, args.width, LANE_COUNT):
                store(output + i, fma(load(expert_output + i), weight, load(output + i)))
