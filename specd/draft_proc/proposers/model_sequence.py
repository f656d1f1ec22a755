"""One sequence in the KV cache of a draft model or head: its committed tokens, then the computed nodes of a tree."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from specd.backends.protocol import ROOT_INDEX, Backend, LogitsOutput, Span
from specd.backends.selection import SelectionQuery
from specd.draft_proc.tree import DraftNode, DraftTree
from specd.errors import RequestError
from specd.sampling.params import SamplingParams
from specd.sampling.sampler import Sampler, TokenMask
from specd.worker.prefix_cache import Slot

MAX_COMPUTED_NODES = 128

TopTokens = Sequence[tuple[int, float]]  # pairs of token id and probability, the most probable first


class TokenNode(Protocol):
    """A node of a tree of the model's own tokens. The root has no parent."""

    token_id: int
    parent: Any


NodeT = TypeVar("NodeT", bound=TokenNode)


class ModelSequence(ABC, Generic[NodeT]):
    """`ModelProposer` calls the public methods, with nodes of `tree`. The model computes nodes of type NodeT.

    The last of `slot.token_ids` is the root of the latter.
    """

    def __init__(self, backend: Backend, slot: Slot, tree: DraftTree, sampling_params: SamplingParams) -> None:
        self.slot = slot
        self.tree = tree
        self._backend = backend
        self._limits = backend.limits
        self._sampler = Sampler(sampling_params, tree.token_ids)
        self._computed_nodes: dict[NodeT, int] = {}  # each with its offset in the KV cache, where the root's is 0
        self._queried_masks: dict[DraftNode, TokenMask] = {}  # of the last `_list_queries`

    @property
    def num_prefill_tokens(self) -> int:
        """The number of tokens before the root that are not computed yet."""
        return len(self.slot.token_ids) - 1 - self.slot.num_computed_tokens

    @property
    def needs_full_prefill(self) -> bool:
        """Whether the next forward pass is the backend's prefill graph, on all committed tokens."""
        if self._computed_nodes:
            return False
        return self._limits.prefers_full_prefill(self.slot.num_computed_tokens, len(self.slot.token_ids))

    @abstractmethod
    def select_nodes(self, max_count: int, branching: bool, max_depth: int, min_path_prob: float) -> list[DraftNode]:
        """Return up to `max_count` of the most probable nodes that a step would expand, each after its parent."""

    @abstractmethod
    def build_span(self, nodes: Sequence[DraftNode], max_tokens: int) -> Span:
        """Return the span that expands `nodes`, the last result of `select_nodes`, cut to `max_tokens`."""

    @abstractmethod
    def iterate_predictions(
        self, span: Span, nodes: Sequence[DraftNode], logits_output: LogitsOutput, first_row: int
    ) -> Iterator[tuple[DraftNode, TopTokens]]:
        """Record that `span` is computed, with logits from `first_row`, and yield nodes with their top tokens.

        The caller expands each node before it takes the next, so a later node may be a new child of an earlier one.
        """

    @abstractmethod
    def commit_path(self, path: Sequence[DraftNode]) -> None:
        """Record that the root of `tree` has moved from `path[0]` to `path[-1]`."""

    @property
    def free_node_count(self) -> int:
        """The number of further nodes that the slot can hold."""
        max_count = min(MAX_COMPUTED_NODES, self._limits.max_tree_tokens or MAX_COMPUTED_NODES)
        capacity = min(max_count, self._limits.max_context + 1 - len(self.slot.token_ids))
        return max(0, capacity - len(self._computed_nodes))

    def _build_tree_span(self, nodes: Sequence[NodeT], max_tokens: int) -> Span:
        """Return a span of the remaining prefill tokens and then `nodes`, cut to `max_tokens`. Nodes get logits."""
        slot = self.slot
        if self.needs_full_prefill:
            slot.num_computed_tokens = 0
            max_tokens = len(slot.token_ids)
        start = slot.num_computed_tokens
        root_position = len(slot.token_ids) - 1
        prefill_end = slot.limit_prefill_end(min(start + max_tokens, root_position))
        prefill_token_ids = slot.token_ids[start:prefill_end]
        num_prefill_tokens = len(prefill_token_ids)
        nodes = nodes[: max_tokens - num_prefill_tokens] if prefill_end == root_position else []
        commit_length = slot.limit_commit_length(prefill_end)
        computed_count = len(self._computed_nodes)
        if not self._limits.supports_trees:
            token_ids = self._replace_unknown_tokens(prefill_token_ids + [node.token_id for node in nodes])
            return Span(slot.index, start + computed_count, token_ids, None, len(nodes), commit_length=commit_length)

        queries = self._plan_queries(nodes)
        node_indices = {node: index for index, node in enumerate([*self._computed_nodes, *nodes], num_prefill_tokens)}
        last_prefill_index = num_prefill_tokens - 1  # ROOT_INDEX if there is nothing to prefill
        parent_indices = list(range(ROOT_INDEX, last_prefill_index))
        parent_indices += [node_indices[node.parent] if node.parent else last_prefill_index for node in node_indices]
        token_ids = self._replace_unknown_tokens(prefill_token_ids + [node.token_id for node in node_indices])
        return Span(
            slot.index, start, token_ids, parent_indices, len(nodes), computed_count, commit_length, None, queries
        )

    def record_span(self, span: Span, nodes: Sequence[NodeT]) -> Sequence[NodeT]:
        """Record that the backend has computed `span`, which was built for `nodes`. Return those that it includes."""
        self.slot.num_computed_tokens += span.num_scheduled_tokens - span.num_logits
        for node in nodes[: span.num_logits]:
            self._computed_nodes[node] = len(self._computed_nodes)
        return nodes[: span.num_logits]

    def _move_root(self, path: Sequence[NodeT]) -> None:
        """Keep the KV cache of the nodes on `path`, which ends at the new root, and of that root's subtree."""
        slot = self.slot
        slot.token_ids += [node.token_id for node in path[1:]]
        committed_nodes = [node for node in path[:-1] if node in self._computed_nodes]
        subtree_nodes: dict[NodeT, int] = {}
        for node in self._computed_nodes:
            if node is path[-1] or node.parent in subtree_nodes:
                subtree_nodes[node] = len(subtree_nodes)
        kept_offsets = [self._computed_nodes[node] for node in (*committed_nodes, *subtree_nodes)]
        self._backend.compact_tree(slot.index, slot.num_computed_tokens, kept_offsets)
        slot.num_computed_tokens += len(committed_nodes)
        self._computed_nodes = subtree_nodes

    def _keep_branch(self, branch: Iterable[NodeT]) -> None:
        """Discard the computed nodes that have left `branch`, for a KV cache that holds one chain."""
        kept_nodes: dict[NodeT, int] = {}
        for computed_node, branch_node in zip(self._computed_nodes, branch, strict=False):
            if computed_node is not branch_node:
                break
            kept_nodes[computed_node] = len(kept_nodes)
        self._computed_nodes = kept_nodes

    def predict_top_tokens(self, logits_output: LogitsOutput, row: int, node: DraftNode) -> TopTokens:
        """Return the most probable tokens after `node`, whose logits are in `row`."""
        draft_token_ids = node.draft_token_ids
        try:
            allowed_mask = self._queried_masks.pop(node, None)
            if allowed_mask is None:
                allowed_mask = self._compute_allowed_mask(draft_token_ids)
            return self._sampler.predict_top_tokens(logits_output, row, draft_token_ids, allowed_mask)
        except (FloatingPointError, RequestError):  # the logits are not finite, or the grammar allows no token
            return []

    def _plan_queries(self, nodes: Sequence[NodeT]) -> Callable[[int], list[SelectionQuery | None]] | None:
        """Return `Span.list_queries` for the rows of `nodes`."""
        return partial(self._list_queries, nodes) if self._sampler.needs_queries or self.tree.grammar_matcher else None

    def _list_queries(self, nodes: Sequence[Any], vocab_size: int) -> list[SelectionQuery | None]:
        """Return the query of `predict_top_tokens` for each of `nodes`, which by default are those of `tree`."""
        self._queried_masks = {}
        return [self._make_query(node, vocab_size) for node in nodes]

    def _make_query(self, node: DraftNode, vocab_size: int) -> SelectionQuery | None:
        draft_token_ids = node.draft_token_ids
        try:
            self._queried_masks[node] = self._compute_allowed_mask(draft_token_ids)
        except RequestError:
            return None
        return self._sampler.make_query(vocab_size, draft_token_ids, self._queried_masks[node])

    def _compute_allowed_mask(self, draft_token_ids: list[int]) -> TokenMask:
        matcher = self.tree.grammar_matcher
        return matcher.compute_allowed_mask(draft_token_ids) if matcher else None

    def _replace_unknown_tokens(self, token_ids: list[int]) -> list[int]:
        """Replace each id beyond the draft model's vocabulary with 0. The target's vocabulary may be larger."""
        return [token_id if token_id < self._limits.vocab_size else 0 for token_id in token_ids]
