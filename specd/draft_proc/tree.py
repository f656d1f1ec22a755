"""The draft tree of one sequence. It includes lookup, and knows the two kinds of proposer in `proposers.base`.

The nodes are native data, which the kernels traverse and grow by lookup. A `DraftNode` is created only for a node that
Python asks for, so a step with lookup alone creates none but the root.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from specd.backends.jit.structs import create_pointer
from specd.draft_proc.calibration import AcceptanceCalibrator, Prior
from specd.draft_proc.kernels.calibration import MAX_LOGIT
from specd.draft_proc.kernels.loader import load_kernels
from specd.draft_proc.kernels.lookup import MAX_CANDIDATES
from specd.draft_proc.kernels.ngram_index import reserve_tokens
from specd.draft_proc.kernels.nodes import LOOKUP_SOURCE_ID, NO_NODE, NodeData, TreeData
from specd.draft_proc.kernels.nodes import MIN_PATH_PROB as MIN_PATH_PROB
from specd.draft_proc.kernels.traversal import Selection, Traversal
from specd.draft_proc.lookup import Lookup
from specd.ipc.messages import ACCEPTED, DraftRequest, OpenSequence, Proposal, VerifyResult
from specd.sampling.grammar_matcher import GrammarMatcher

if TYPE_CHECKING:
    from specd.draft_proc.proposers.base import BatchedProposer, NodeProposer

INITIAL_NODE_CAPACITY = 64
FORCED_TOKEN_PRIOR = Prior(("grammar",), MAX_LOGIT)  # for the only token that the grammar allows


def _expose_field(name: str) -> Any:
    return property(attrgetter(f"_data.{name}"), lambda node, value: setattr(node._data, name, value))


class DraftNode:
    """One draft token or, at the root, the last committed token. Its probabilities are valid while it is in a tree."""

    # The highest estimate of lookup, a node proposer or the grammar; 0 if there is none.
    node_proposer_prob: float = _expose_field("node_proposer_prob")
    batched_proposer_prob: float = _expose_field("batched_proposer_prob")  # the latest, which overrides the above
    acceptance_prob: float = _expose_field("acceptance_prob")  # given its parent's; normalized over the siblings
    path_prob: float = _expose_field("path_prob")  # that it and its ancestors are accepted, as of the last traversal
    covered_prob: float = _expose_field("covered_prob")  # the sum of its children's `node_proposer_prob`, at most 1
    is_visited: bool = _expose_field("is_visited")  # lookup and the node proposers have added their children
    is_expanded: bool = _expose_field("is_expanded")  # a batched proposer has added its children

    def __init__(
        self, token_id: int, parent: "DraftNode | None", sequence_length: int, data: NodeData | None = None
    ) -> None:
        self.token_id = token_id
        self.parent = parent
        self.sequence_length = sequence_length  # from the start of the prompt to this token, inclusive
        self.proposer_states: dict[object, Any] = {}  # by proposer, for its own use
        self.drafted_ahead = False  # it was expanded while the target verified
        self._data = data or NodeData()
        self._tree: DraftTree | None = None
        self._index = NO_NODE

    @property
    def children(self) -> dict[int, "DraftNode"]:
        """A new dictionary by token id."""
        children = {}
        index = self._data.first_child_index
        while self._tree and index != NO_NODE:
            child = self._tree._nodes.get(index) or self._tree._create_node(index, self)
            children[child.token_id] = child
            index = child._data.next_sibling_index
        return children

    @property
    def draft_token_ids(self) -> list[int]:
        """The tokens from the root's child down to this node."""
        token_ids = []
        node = self
        while node.parent:
            token_ids.append(node.token_id)
            node = node.parent
        return token_ids[::-1]


class DraftTree:
    """The root is the last of `token_ids`, the committed tokens, which `commit_result` extends in place.

    Lookup and `node_proposers` add children to a node when a traversal first reaches it. At most
    `max_node_proposer_tokens` consecutive draft tokens may come from them alone.
    """

    def __init__(
        self,
        message: OpenSequence,
        lookup: Lookup,
        node_proposers: Sequence["NodeProposer"],
        batched_proposers: Sequence["BatchedProposer"],
        calibrator: AcceptanceCalibrator,
        max_node_proposer_tokens: int | None = None,
    ) -> None:
        self.sequence_id = message.sequence_id
        self.token_ids = list(message.token_ids)
        self.is_sampled = message.sampling_params.temperature > 0
        self.grammar_matcher: GrammarMatcher | None = None
        self._lookup = lookup
        self._node_proposers = node_proposers
        self._batched_proposers = batched_proposers
        self._calibrator = calibrator
        self._kernels = load_kernels()
        self._nodes: dict[int, DraftNode] = {}  # by index; each one's parent is here too
        self._data = data = TreeData(
            visits_in_python=bool(node_proposers), max_run_length=max_node_proposer_tokens or 0
        )
        data.calibration = create_pointer(calibrator.calibration)
        self._node_list, self._candidates = data.nodes, data.candidates  # ctypes would create these at each access
        data.candidates.reserve(MAX_CANDIDATES)
        data.nodes.reserve(INITIAL_NODE_CAPACITY)
        data.nodes.length = 1
        root = data.nodes.items[0]
        root.token_id, root.sequence_length, root.path_prob = self.token_ids[-1], len(self.token_ids), 1.0
        root.parent_index = root.first_child_index = root.next_sibling_index = NO_NODE
        self.root = self._create_node(0, None)
        lookup.open_sequence(data.lookup, message)

    def close(self) -> None:
        """Break the reference cycles, so that the index is freed at once."""
        for node in self._nodes.values():
            node._tree = None

    def attach_grammar_matcher(self, matcher: GrammarMatcher) -> None:
        matcher.accept_tokens(self.token_ids)
        self.grammar_matcher = matcher
        self._data.visits_in_python = True

    def limit_python_visits(self, min_path_prob: float) -> None:
        """With a grammar or a node proposer, let a traversal visit only the nodes above `min_path_prob`."""
        self._data.min_visit_prob = min_path_prob if self._data.visits_in_python else 0.0

    def get_last_token_ids(self, node: DraftNode, count: int) -> list[int]:
        """Return the last `count` tokens of the sequence that ends with `node`, or all of a shorter one."""
        return (self.token_ids[-count:] + node.draft_token_ids)[-count:]

    def iterate_best_first(self, branching: bool, max_depth: int, min_path_prob: float = 0.0) -> Iterator[DraftNode]:
        """Yield the root, then its descendants down to `max_depth` in descending order of `path_prob`.

        Without `branching`, follow only the most probable child of each node.
        """
        if not self.root.is_visited:
            self._visit_root()
        traversal = Traversal()
        self._kernels.start_traversal(traversal, self._data, branching, max_depth, min_path_prob)
        yield self.root
        while (index := self._kernels.advance_traversal(traversal)) != NO_NODE:
            node = self._nodes.get(index) or self._get_node(index)
            if not node._data.is_visited and node.path_prob > self._data.min_visit_prob:
                self._visit_node(node)
            yield node

    def expand_node(self, node: DraftNode, proposer: "BatchedProposer", priors: Mapping[int, Prior]) -> None:
        """Add or rescore the children of `node`, given the `priors` of a batched `proposer` by token id."""
        self._add_priors(node, proposer, priors, is_batched=True)

    def build_proposal(self) -> Proposal:
        """Return the nodes from the last call of `NodeSelector.select_nodes`."""
        if not self._data.proposal.length:
            return Proposal(self.sequence_id)
        _, token_ids, parent_indices, probs, bucket_indices = zip(*self._data.proposal.read_rows(), strict=True)
        proposers = tuple(map(self._calibrator.proposer_names.__getitem__, bucket_indices))
        return Proposal(self.sequence_id, token_ids, parent_indices, probs, proposers)

    def commit_result(self, result: VerifyResult) -> None:
        """Learn from the outcome of the last proposal, and move the root down along `result.token_ids`.

        The subtree of the new root is kept if a batched proposer has expanded it.
        """
        assert result.position == len(self.token_ids)
        self._learn_from_proposal(result)
        self._advance_root(result.token_ids)
        data = self._data
        if result.token_ids and not (root_data := self._node_list.items[data.root_index]).is_expanded:
            root_data.first_child_index = NO_NODE  # lookup has learned from the pass since it visited the node
            root_data.is_visited = False
            root_data.covered_prob = 0.0
        self._visit_root()  # while it has a parent, whose state a proposer may continue

        path = self._get_path(data.root_index) if self._batched_proposers else []
        self.root = self._nodes.get(data.root_index) or self._create_node(data.root_index, None)
        self.root.parent = None
        self.token_ids += result.token_ids
        if self.grammar_matcher:
            self.grammar_matcher.accept_tokens(self.token_ids)
        for proposer in self._batched_proposers:
            proposer.commit_path(self, path)
        self._prune_nodes()

    def _learn_from_proposal(self, result: VerifyResult) -> None:
        data = self._data
        is_last_pass = len(result.token_ids) == result.acceptance_mask.count(ACCEPTED) + 1
        top_tokens = result.top_tokens if is_last_pass else ()  # otherwise the root has moved since
        data.lookup.min_recycling_prob = self._lookup.min_recycling_prob
        recycled_tokens = top_tokens if self._lookup.min_recycling_prob < 1 else ()
        data.acceptance_mask.write_values(result.acceptance_mask)
        data.top_token_counts.write_values(list(map(len, recycled_tokens)))
        data.top_tokens.write_values(list(chain.from_iterable(chain.from_iterable(recycled_tokens))))
        self._kernels.learn_from_proposal(data)
        for proposer in self._node_proposers:
            nodes = [self.root, *(self._get_node(index) for index, *_ in data.proposal.read_rows())]
            for node, node_top_tokens in zip(nodes, top_tokens, strict=False):
                if node_top_tokens:
                    proposer.record_top_tokens(self, node, node_top_tokens)
        data.proposal.length = 0

    def _advance_root(self, token_ids: Sequence[int]) -> None:
        """Move the native root, which `self.root` follows only at the end of `commit_result`."""
        data = self._data
        reserve_tokens(data.lookup.index, len(token_ids))
        if not data.visits_in_python:
            data.new_token_ids.write_values(token_ids)
            token_ids = token_ids[self._kernels.advance_root(data) :]
        for token_id in token_ids:
            self._visit_root()
            for proposer in self._node_proposers:
                proposer.commit_token(self, self._get_node(data.root_index), token_id)
            self._reserve_nodes(1)
            data.new_token_ids.write_values([token_id])
            self._kernels.advance_root(data)

    def _prune_nodes(self) -> None:
        """Remove the nodes outside the root's subtree."""
        self._kernels.mark_subtree(self._data)
        for node in self._nodes.values():
            node._index = node._data.new_index
            if node._index == NO_NODE:
                node._tree = None
        self._nodes = {node._index: node for node in self._nodes.values() if node._tree}
        self._kernels.compact_subtree(self._data)
        self._rebind_nodes()

    def _visit_root(self) -> None:
        if not self._kernels.try_visit_node(self._data, self._data.root_index):
            self._visit_node(self._get_node(self._data.root_index))

    def _visit_node(self, node: DraftNode) -> None:
        """Add the proposed tokens that the grammar allows as children of `node`, or else the token that it forces."""
        matcher = self.grammar_matcher
        draft_token_ids = node.draft_token_ids if matcher else []
        forced_token_id = matcher.get_forced_token(draft_token_ids) if matcher else None

        def is_allowed(token_id: int) -> bool:
            return not matcher or (forced_token_id is None and matcher.validate_token(draft_token_ids, token_id))

        self._kernels.look_up_node(self._data, node._index)
        rows = self._candidates.read_rows()
        self._add_candidates(node, LOOKUP_SOURCE_ID, [value for row in rows if is_allowed(row[0]) for value in row])
        for proposer in self._node_proposers:  # even before a forced token, as it may keep state
            token_ids = enumerate(filter(is_allowed, proposer.propose_tokens(self, node)))
            priors = {token_id: proposer.compute_prior(self, node, token_id, rank) for rank, token_id in token_ids}
            self._add_priors(node, proposer, priors)
        if forced_token_id is not None:
            self._add_priors(node, matcher, {forced_token_id: FORCED_TOKEN_PRIOR})

    def _add_priors(
        self, node: DraftNode, source: object, priors: Mapping[int, Prior], is_batched: bool = False
    ) -> None:
        values: list[float] = []
        for token_id, prior in priors.items():
            values += token_id, self._calibrator.get_bucket_index(prior.bucket), prior.logit
        self._add_candidates(node, id(source), values, is_batched)

    def _add_candidates(self, node: DraftNode, source_id: int, values: list[float], is_batched: bool = False) -> None:
        """`values` has the fields of each Candidate."""
        assert node._tree is self
        if values or is_batched:
            self._candidates.write_values(values)
            self._reserve_nodes(self._candidates.length)
            self._kernels.add_candidates(self._data, node._index, source_id, is_batched)

    def _reserve_nodes(self, count: int) -> None:
        if self._node_list.reserve(self._node_list.length + count):
            self._rebind_nodes()

    def _rebind_nodes(self) -> None:
        items = self._node_list.items
        for index, node in self._nodes.items():
            node._data = items[index]

    def _create_node(self, index: int, parent: DraftNode | None) -> DraftNode:
        data = self._node_list.items[index]
        node = self._nodes[index] = DraftNode(data.token_id, parent, data.sequence_length, data)
        node._tree, node._index = self, index
        return node

    def _get_node(self, index: int) -> DraftNode:
        """Return the node at `index`, after creating it and any missing ancestors."""
        missing_indices = []
        while index not in self._nodes:
            missing_indices.append(index)
            index = self._node_list.items[index].parent_index
        node = self._nodes[index]
        for index in reversed(missing_indices):
            node = self._create_node(index, node)
        return node

    def _get_path(self, index: int) -> list[DraftNode]:
        """Return the nodes from `self.root` to `index`, inclusive."""
        path = [self._get_node(index)]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


class NodeSelector:
    """Selects the nodes that the target may choose to verify, for the `trees` of `request.verify_results`.

    A node is included while its path probability is at least half of its marginal cost.
    """

    def __init__(self, trees: Sequence[DraftTree], request: DraftRequest) -> None:
        self._trees = trees
        self._kernels = load_kernels()
        self._selection = selection = Selection()
        selection.costs.write_values(request.costs)
        selection.path_probs.reserve(len(request.costs))
        selection.traversals.reset(len(trees))
        for index, (tree, result) in enumerate(zip(trees, request.verify_results, strict=True)):
            tree._data.proposal.reserve(min(result.max_draft_tokens, len(request.costs)))
            traversal = selection.traversals.items[index]
            self._kernels.start_traversal(traversal, tree._data, request.supports_trees, result.max_draft_tokens, 0.0)

    def select_nodes(self) -> list[float]:
        """Replace the proposal of each tree, and return the path probabilities of all, in descending order."""
        index = self._kernels.select_nodes(self._selection, False)
        while index >= 0:
            tree = self._trees[index]
            tree._visit_node(tree._get_node(self._selection.traversals.items[index].current.node_index))
            index = self._kernels.select_nodes(self._selection, True)
        return self._selection.path_probs.read_values()
