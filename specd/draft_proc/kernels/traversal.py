"""Best-first traversal of draft trees, which grows them by lookup, and selects the nodes to propose."""

from typing import Annotated

from specd.backends.jit.declarations import Int32, library_function
from specd.backends.jit.structs import HeapList, InlineList, Pointer, Struct, native_struct
from specd.draft_proc.kernels.nodes import MIN_PATH_PROB, NO_NODE, NodeData, TreeData, try_visit_node

MAX_FRONTIER_NODES = round(1 / MIN_PATH_PROB)  # since at most one of them is accepted


@native_struct
class FrontierNode(Struct):
    node_index: Int32
    run_length: Int32  # consecutive draft tokens, up to this one, without a batched proposer
    path_prob: float


@native_struct
class Traversal(Struct):
    tree: Pointer[TreeData]
    branching: bool  # otherwise it follows only the most probable child of each node
    max_depth: int
    min_path_prob: float
    current: FrontierNode  # its children are not in the frontier yet
    frontier: Annotated[InlineList[FrontierNode], MAX_FRONTIER_NODES]  # the next node is last


@native_struct
class Selection(Struct):
    traversals: HeapList[Traversal]  # a proposal has at most `max_depth` tokens
    costs: HeapList[float]
    path_probs: HeapList[float]  # of the selected nodes


@library_function
def start_traversal(
    traversal: Traversal, tree: TreeData, branching: bool, max_depth: int, min_path_prob: float
) -> None:
    """Make the root, which must be visited, the current node. The caller must keep `tree` alive."""
    traversal.tree = tree
    traversal.branching = branching
    traversal.max_depth = max_depth
    traversal.min_path_prob = min_path_prob
    traversal.current.node_index = tree.root_index
    traversal.current.run_length = 0
    traversal.current.path_prob = 1.0
    traversal.frontier.resize(0)


@library_function
def advance_traversal(traversal: Traversal) -> int:
    """Move to the next node, and return its index or NO_NODE. It is visited unless Python must do that."""
    _push_children(traversal)
    if not len(traversal.frontier):
        return NO_NODE
    node_index: int = _pop_node(traversal)
    try_visit_node(traversal.tree, node_index)
    return node_index


@library_function
def select_nodes(selection: Selection, is_resumed: bool) -> int:
    """Fill the trees' proposals in descending order of path probability, while that is at least half of its cost.

    Return -1 at the end, or the index of a traversal whose current node Python must visit before the call is resumed.
    """
    traversals, costs, path_probs = selection.traversals, selection.costs, selection.path_probs
    if not is_resumed:
        path_probs.resize(0)
        for traversal in traversals:
            traversal.tree.proposal.resize(0)
            start_traversal(traversal, traversal.tree, traversal.branching, traversal.max_depth, 0.0)
    for count in range(len(path_probs), len(costs) - 1):
        best_index = -1
        best_prob = 0.0
        for index in range(len(traversals)):
            traversal = traversals[index]
            if len(traversal.tree.proposal) < traversal.max_depth:
                _push_children(traversal)
                frontier = traversal.frontier
                if len(frontier) and frontier[len(frontier) - 1].path_prob > best_prob:
                    best_index, best_prob = index, frontier[len(frontier) - 1].path_prob
        if best_index < 0 or 2 * best_prob < costs[count + 1] - costs[count]:
            break
        path_probs.resize(count + 1)
        path_probs[count] = best_prob
        tree = traversals[best_index].tree
        node_index = _pop_node(traversals[best_index])
        _propose_node(tree, node_index)
        if not try_visit_node(tree, node_index):
            return best_index
    return -1


@library_function
def _pop_node(traversal: Traversal) -> int:
    last_index = len(traversal.frontier) - 1
    traversal.current = traversal.frontier[last_index]
    traversal.frontier.resize(last_index)
    node_index: int = traversal.current.node_index
    return node_index


@library_function
def _push_children(traversal: Traversal) -> None:
    """Add the children of the current node to the frontier, unless that is done."""
    tree, current = traversal.tree, traversal.current
    if current.node_index == NO_NODE:
        return
    node = tree.nodes[current.node_index]
    current.node_index = NO_NODE
    if node.sequence_length - tree.nodes[tree.root_index].sequence_length >= traversal.max_depth:
        return
    child_index = node.first_child_index if traversal.branching else _find_best_child(tree, node)
    while child_index != NO_NODE:
        child = tree.nodes[child_index]
        child.path_prob = current.path_prob * child.acceptance_prob
        run_length = 0 if child.batched_proposer_prob else current.run_length + 1
        if child.path_prob > max(traversal.min_path_prob, MIN_PATH_PROB) and not 0 < tree.max_run_length < run_length:
            _push_node(traversal.frontier, child_index, run_length, child.path_prob)
        child_index = child.next_sibling_index if traversal.branching else NO_NODE


@library_function
def _push_node(frontier: InlineList[FrontierNode], node_index: int, run_length: int, path_prob: float) -> None:
    index = len(frontier)
    frontier.resize(index + 1)
    while index and frontier[index - 1].path_prob >= path_prob:
        frontier[index] = frontier[index - 1]
        index -= 1
    frontier[index].node_index = node_index
    frontier[index].run_length = run_length
    frontier[index].path_prob = path_prob


@library_function
def _find_best_child(tree: TreeData, node: NodeData) -> int:
    best_index: int = node.first_child_index
    child_index = best_index
    while child_index != NO_NODE:
        if tree.nodes[child_index].acceptance_prob > tree.nodes[best_index].acceptance_prob:
            best_index = child_index
        child_index = tree.nodes[child_index].next_sibling_index
    return best_index


@library_function
def _propose_node(tree: TreeData, node_index: int) -> None:
    node = tree.nodes[node_index]
    node.new_index = len(tree.proposal)
    token = tree.proposal.add_item()
    token.node_index = node_index
    token.token_id = node.token_id
    token.parent_index = NO_NODE if node.parent_index == tree.root_index else tree.nodes[node.parent_index].new_index
    token.acceptance_prob = node.acceptance_prob
    best_prob = 0.0
    for estimate in node.estimates:
        if estimate.acceptance_prob > best_prob:
            token.bucket_index, best_prob = estimate.bucket_index, estimate.acceptance_prob
