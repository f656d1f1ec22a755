"""The nodes of one draft tree, and their acceptance probabilities. `specd.draft_proc.tree` is the interface."""

from typing import Annotated

from specd.backends.jit.declarations import Int32, library_function
from specd.backends.jit.structs import HeapList, InlineList, Pointer, Struct, native_struct
from specd.draft_proc.kernels.calibration import Calibration, Candidate, calibrate_logit, update_bucket
from specd.draft_proc.kernels.lookup import (
    MAX_CANDIDATES,
    LookupState,
    SequenceLookup,
    begin_child_lookup,
    begin_root_lookup,
    finish_lookup,
)
from specd.draft_proc.kernels.recycling import TopToken

MIN_PATH_PROB = 0.008  # traversal skips the nodes at or below this
NO_NODE = -1
LOOKUP_SOURCE_ID = 0
MAX_ESTIMATES = 6  # for one token; a further proposer raises its probability, but does not learn from its outcome


@native_struct
class Estimate(Struct):
    """One proposer's calibrated acceptance probability of a draft token."""

    source_id: int
    bucket_index: int
    acceptance_prob: float


@native_struct
class NodeData(Struct):
    """`DraftNode` describes the fields that it exposes. A node's index is higher than its parent's."""

    token_id: int
    sequence_length: int
    parent_index: Int32
    first_child_index: Int32
    next_sibling_index: Int32
    new_index: Int32  # in the last proposal, or after pruning
    node_proposer_prob: float
    batched_proposer_prob: float
    acceptance_prob: float
    covered_prob: float
    path_prob: float
    is_visited: bool
    is_expanded: bool
    has_outcome: bool  # the calibrator has been updated with its acceptance or rejection
    estimates: Annotated[InlineList[Estimate], MAX_ESTIMATES]
    lookup_state: LookupState  # valid once it is visited


@native_struct
class ProposedToken(Struct):
    node_index: int
    token_id: int
    parent_index: int  # in the proposal
    acceptance_prob: float
    bucket_index: int  # of its highest estimate


@native_struct
class TreeData(Struct):
    nodes: HeapList[NodeData]
    root_index: int
    calibration: Pointer[Calibration]
    lookup: SequenceLookup
    visits_in_python: bool  # there is a grammar or a node proposer
    min_visit_prob: float  # a traversal visits only a node with a higher `path_prob`
    max_run_length: int  # of consecutive draft tokens without a batched proposer; 0 is unlimited
    proposal: HeapList[ProposedToken]
    # The inputs of kernels.
    candidates: HeapList[Candidate]
    new_token_ids: HeapList[int]
    acceptance_mask: HeapList[int]
    top_token_counts: HeapList[int]  # for the root, and then for each token of the proposal
    top_tokens: HeapList[TopToken]


@library_function
def get_or_add_child(tree: TreeData, parent_index: int, token_id: int) -> int:
    """Return the index of the child with `token_id`."""
    parent = tree.nodes[parent_index]
    last_index = NO_NODE
    child_index: int = parent.first_child_index
    while child_index != NO_NODE:
        if tree.nodes[child_index].token_id == token_id:
            return child_index
        last_index = child_index
        child_index = tree.nodes[child_index].next_sibling_index
    child_index = len(tree.nodes)
    if last_index == NO_NODE:
        parent.first_child_index = child_index
    else:
        tree.nodes[last_index].next_sibling_index = child_index
    child = tree.nodes.add_item()
    child.token_id = token_id
    child.sequence_length = parent.sequence_length + 1
    child.parent_index = parent_index
    child.first_child_index = child.next_sibling_index = NO_NODE
    child.path_prob = 1.0
    return child_index


@library_function
def add_candidates(tree: TreeData, node_index: int, source_id: int, is_batched: bool) -> None:
    """Add `tree.candidates` as children of a node, or replace their earlier estimates by the same source."""
    tree.nodes[node_index].is_expanded |= is_batched
    for candidate in tree.candidates:
        prob = calibrate_logit(tree.calibration.buckets[candidate.bucket_index], candidate.logit)
        child = tree.nodes[get_or_add_child(tree, node_index, candidate.token_id)]
        if is_batched:
            child.batched_proposer_prob = prob
        elif prob > child.node_proposer_prob:
            child.node_proposer_prob = prob
        index = 0
        while index < len(child.estimates) and child.estimates[index].source_id != source_id:
            index += 1
        if index < MAX_ESTIMATES:
            estimate = child.estimates[index] if index < len(child.estimates) else child.estimates.add_item()
            estimate.source_id = source_id
            estimate.bucket_index = candidate.bucket_index
            estimate.acceptance_prob = prob
    _normalize_children(tree, tree.nodes[node_index])


@library_function
def look_up_node(tree: TreeData, node_index: int) -> None:
    """Mark a node as visited, and set `tree.candidates` to the tokens that lookup finds after it."""
    node = tree.nodes[node_index]
    node.is_visited = True
    state = node.lookup_state
    if node.parent_index == NO_NODE:
        begin_root_lookup(tree.lookup, state)
    else:
        begin_child_lookup(tree.lookup, state, tree.nodes[node.parent_index].lookup_state, node.token_id)
    min_prob = MIN_PATH_PROB / node.path_prob
    finish_lookup(tree.lookup, state, node.sequence_length, node.path_prob, min_prob, tree.candidates)


@library_function
def try_visit_node(tree: TreeData, node_index: int) -> bool:
    """Visit a node if it needs that. Return False if Python must do it, to run a proposer or to allocate nodes."""
    node = tree.nodes[node_index]
    if node.is_visited or node.path_prob <= tree.min_visit_prob:
        return True
    if tree.visits_in_python or tree.nodes.count_free_items() < MAX_CANDIDATES:
        return False
    look_up_node(tree, node_index)
    add_candidates(tree, node_index, LOOKUP_SOURCE_ID, False)
    return True


@library_function
def record_outcome(tree: TreeData, node: NodeData, is_accepted: bool) -> None:
    """Update the calibrator with each estimate of `node`, unless its outcome is already recorded."""
    if not node.has_outcome:
        node.has_outcome = True
        for estimate in node.estimates:
            update_bucket(tree.calibration.buckets[estimate.bucket_index], estimate.acceptance_prob, is_accepted)


@library_function
def _normalize_children(tree: TreeData, node: NodeData) -> None:
    """Set each child's `acceptance_prob` so that they sum to at most 1, since at most one child is accepted."""
    total_prob = covered_prob = 0.0
    child_index = node.first_child_index
    while child_index != NO_NODE:
        child = tree.nodes[child_index]
        total_prob += child.batched_proposer_prob or child.node_proposer_prob
        covered_prob += child.node_proposer_prob
        child_index = child.next_sibling_index
    node.covered_prob = min(1.0, covered_prob)
    child_index = node.first_child_index
    while child_index != NO_NODE:
        child = tree.nodes[child_index]
        child.acceptance_prob = (child.batched_proposer_prob or child.node_proposer_prob) / max(1.0, total_prob)
        child_index = child.next_sibling_index
