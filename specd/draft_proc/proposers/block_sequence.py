"""A sequence of a block head (DFlash, DSpark), which predicts several positions after the root in one forward pass."""

import itertools
from collections.abc import Iterator, Sequence

from specd.backends.logits_scanner import LogitsScanner
from specd.backends.protocol import LogitsOutput, Span
from specd.backends.selection import SelectionQuery
from specd.draft_proc.proposers.head_sequence import HeadSequence
from specd.draft_proc.proposers.model_sequence import TopTokens
from specd.draft_proc.tree import DraftNode
from specd.models.heads.config import BlockConfig

MAX_EXPANDED_RANK = 24  # a node is expanded if it is among this many most probable nodes of its tree


class BlockSequence(HeadSequence):
    """A step selects only the root. Its logits for each depth then expand the most probable nodes of that depth."""

    _traversal: tuple[bool, int, float]  # the arguments of `iterate_best_first`, as of the last `select_nodes`

    @property
    def _block(self) -> BlockConfig:
        assert self._head.config.block
        return self._head.config.block

    def select_nodes(self, max_count: int, branching: bool, max_depth: int, min_path_prob: float) -> list[DraftNode]:
        self._traversal = (branching, min(max_depth, self._block.draft_token_count - 1), min_path_prob)
        is_within_context = len(self.slot.token_ids) + self._block.size <= self._limits.max_context
        return [self.tree.root] if self.has_root_row and is_within_context and not self._computed_nodes else []

    def build_span(self, nodes: Sequence[DraftNode], max_tokens: int) -> Span:
        """Return the context rows that are not computed yet, and then the block if all of it fits in `max_tokens`."""
        block = self._block
        start = self.slot.num_computed_tokens
        context_count = min(len(self._pending_positions), max_tokens)
        token_ids = [0] * context_count  # a context row has only a state
        num_logits = 0
        if nodes and context_count + block.size <= max_tokens:
            token_ids += self._replace_unknown_tokens([nodes[0].token_id]) + [block.mask_token_id] * (block.size - 1)
            num_logits = block.draft_token_count
        states = self._project_pending_states(context_count) if context_count else None
        queries = self._list_depth_queries if self._predicts_by_depth else None
        return Span(self.slot.index, start, token_ids, None, num_logits, hidden_states=states, list_queries=queries)

    def iterate_predictions(
        self, span: Span, nodes: Sequence[DraftNode], logits_output: LogitsOutput, first_row: int
    ) -> Iterator[tuple[DraftNode, TopTokens]]:
        context_count = len(span.token_ids) - (self._block.size if span.num_logits else 0)
        self.slot.num_computed_tokens += context_count
        del self._pending_positions[:context_count]
        while span.num_logits and (parents := self._find_unexpanded_nodes()):
            rows = [first_row + node.sequence_length - self.tree.root.sequence_length for node in parents]
            parent_logits = logits_output
            if self._block.markov:
                token_ids = self._replace_unknown_tokens([node.token_id for node in parents])
                parent_logits = self._head.add_markov_term(rows, token_ids)
                rows = list(range(len(parents)))
                self._prefetch_predictions(parent_logits, parents)
            for row, node in zip(rows, parents, strict=True):
                self._computed_nodes[node] = len(self._computed_nodes)
                yield node, self.predict_top_tokens(parent_logits, row, node)

    @property
    def _predicts_by_depth(self) -> bool:
        """Whether all nodes of one depth have the same query and logits."""
        return self._sampler.predicts_without_logits and not self._block.markov

    def _list_depth_queries(self, vocab_size: int) -> list[SelectionQuery | None]:
        return [self._sampler.make_query(vocab_size, [0] * depth) for depth in range(self._block.draft_token_count)]

    def _prefetch_predictions(self, logits_output: LogitsOutput, nodes: Sequence[DraftNode]) -> None:
        """Run the queries of `nodes`, which have one row each, together if the logits are on a device."""
        selector = logits_output.scanner
        if not isinstance(selector, LogitsScanner):
            queries = {row: query for row, query in enumerate(self._list_queries(nodes, selector.vocab_size)) if query}
            if queries:
                selector.prefetch_rows(queries)

    def _find_unexpanded_nodes(self) -> list[DraftNode]:
        """Return the expandable ones among the most probable nodes."""
        nodes = itertools.islice(self.tree.iterate_best_first(*self._traversal), MAX_EXPANDED_RANK)
        return list(filter(self._is_expandable, nodes))
