"""Linearizes the nodes of a span into the steps of the recurrence kernel, which holds one state in registers.

A step is one integer: a record id, a row, and flags. It applies the token of that record to the state.
"""

from specd.backends.native.recurrent_cache import SpanNodes
from specd.backends.protocol import ROOT_INDEX

RESTORE = 1  # first reload the committed state
OUTPUT = 2  # write the output of the row
ADVANCE = 4  # keep the state after the token, rather than the one before it
COMMIT = 8  # then store the state as the committed one
ROW_SHIFT = 4
RECORD_SHIFT = 24


def list_steps(nodes: SpanNodes) -> list[int]:
    """Return steps that commit the first nodes, and then visit the other rows in depth-first order."""
    records, commit_count, computed_count = nodes.records, nodes.commit_count, nodes.computed_count
    row_offset = nodes.first_row - computed_count
    steps = [record << RECORD_SHIFT | ADVANCE for record in records[: min(commit_count, computed_count)]]
    steps += [
        records[node] << RECORD_SHIFT | (node + row_offset) << ROW_SHIFT | OUTPUT | ADVANCE
        for node in range(computed_count, commit_count)
    ]
    if steps:
        steps[-1] |= COMMIT

    paths: dict[int, tuple[int, ...]] = {}  # by node: its uncommitted ancestors and itself
    scheduled_children: dict[tuple[int, ...], list[int]] = {}  # by the path of their parent
    for node in range(commit_count, len(records)):
        parent_path = paths.get(nodes.parents[node], ())
        paths[node] = (*parent_path, node)
        if node >= computed_count:
            scheduled_children.setdefault(parent_path, []).append(node)

    state_path: tuple[int, ...] = ()  # the uncommitted nodes that have advanced the state
    last_node = ROOT_INDEX
    for path, children in sorted(scheduled_children.items()):
        if path[:-1] == state_path and path[-1:] == (last_node,):
            steps[-1] |= ADVANCE
        elif path[: len(state_path)] == state_path:
            steps += [records[node] << RECORD_SHIFT | ADVANCE for node in path[len(state_path) :]]
        else:
            steps += [records[node] << RECORD_SHIFT | ADVANCE for node in path]
            steps[-len(path)] |= RESTORE
        state_path = path
        last_node = children[0]  # its subtree is the next, so it runs last, and may then advance the state
        steps += [records[node] << RECORD_SHIFT | (node + row_offset) << ROW_SHIFT | OUTPUT for node in children[::-1]]
    return steps
