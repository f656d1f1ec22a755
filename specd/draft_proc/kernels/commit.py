"""Applies the result of a forward pass to a draft tree."""

from specd.backends.jit.declarations import library_function
from specd.draft_proc.kernels.history import add_to_history
from specd.draft_proc.kernels.ngram_index import append_token
from specd.draft_proc.kernels.nodes import NO_NODE, TreeData, get_or_add_child, record_outcome, try_visit_node
from specd.draft_proc.kernels.recycling import compute_keys, recycle_tokens
from specd.ipc.messages import ACCEPTED, NOT_VERIFIED


@library_function
def learn_from_proposal(tree: TreeData) -> None:
    """Record the outcomes of `tree.acceptance_mask`, and recycle `tree.top_tokens`."""
    proposal = tree.proposal
    for index in range(min(len(proposal), len(tree.acceptance_mask))):
        if tree.acceptance_mask[index] != NOT_VERIFIED:
            record_outcome(tree, tree.nodes[proposal[index].node_index], tree.acceptance_mask[index] == ACCEPTED)
    start = 0
    for row in range(min(1 + len(proposal), len(tree.top_token_counts))):
        node = tree.nodes[proposal[row - 1].node_index if row else tree.root_index]
        state = node.lookup_state
        end = start + tree.top_token_counts[row]
        if start < end and node.is_visited and not state.is_long_copy:
            compute_keys(tree.lookup.recycler, state.context, node.sequence_length, state.matches)
            recycle_tokens(tree.lookup.recycler, tree.top_tokens, start, end)
        start = end


@library_function
def advance_root(tree: TreeData) -> int:
    """Move the root down along `tree.new_token_ids`, and record the outcomes of the nodes' children.

    Return the number of committed tokens. It stops at a root that Python must visit or allocate a child for.
    """
    for position in range(len(tree.new_token_ids)):
        if not try_visit_node(tree, tree.root_index) or not tree.nodes.count_free_items():
            return position
        token_id = tree.new_token_ids[position]
        root = tree.nodes[tree.root_index]
        child_index = root.first_child_index
        while child_index != NO_NODE:
            child = tree.nodes[child_index]
            record_outcome(tree, child, child.token_id == token_id)
            child_index = child.next_sibling_index
        append_token(tree.lookup.index, token_id, root.lookup_state.matches)
        add_to_history(tree.lookup.history, root.lookup_state.context, token_id)
        tree.root_index = get_or_add_child(tree, tree.root_index, token_id)
        tree.nodes[tree.root_index].path_prob = 1.0
    return len(tree.new_token_ids)


@library_function
def mark_subtree(tree: TreeData) -> None:
    """Number the nodes of the root's subtree consecutively in `new_index`, which is NO_NODE for all others."""
    nodes = tree.nodes
    for node in nodes:
        node.new_index = NO_NODE
    nodes[tree.root_index].new_index = count = 0
    for node in nodes:
        if node.new_index != NO_NODE:
            node.new_index = count
            count += 1
            child_index = node.first_child_index
            while child_index != NO_NODE:
                nodes[child_index].new_index = 0
                child_index = nodes[child_index].next_sibling_index


@library_function
def compact_subtree(tree: TreeData) -> None:
    """Move each node to the `new_index` from `mark_subtree`, and remove the others."""
    nodes = tree.nodes
    root = nodes[tree.root_index]
    root.parent_index = root.next_sibling_index = NO_NODE
    for node in nodes:
        if node.parent_index != NO_NODE:
            node.parent_index = nodes[node.parent_index].new_index
        if node.first_child_index != NO_NODE:
            node.first_child_index = nodes[node.first_child_index].new_index
        if node.next_sibling_index != NO_NODE:
            node.next_sibling_index = nodes[node.next_sibling_index].new_index
    count = 0
    for node in nodes:
        if node.new_index != NO_NODE:
            nodes[count] = node
            count += 1
    nodes.resize(count)
    tree.root_index = 0
