"""A sequence of an autoregressive draft head (EAGLE-3, MTP), whose rows pair a token with the state before it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from specd.backends.protocol import LogitsOutput, Span
from specd.draft_proc.proposers.head_sequence import HeadSequence
from specd.draft_proc.proposers.model_sequence import TopTokens
from specd.draft_proc.tree import DraftNode


class AutoregressiveSequence(HeadSequence):
    """The root is paired with the target's state, and any other node with the head's output for its parent.

    So a node is computed in a later step than its parent, and again with the target's state once it is committed.
    """

    def select_nodes(self, max_count: int, branching: bool, max_depth: int, min_path_prob: float) -> list[DraftNode]:
        count = min(max_count if self._computed_nodes else 1, self.free_node_count) if self.has_root_row else 0
        nodes = self.tree.iterate_best_first(branching, max_depth, min_path_prob)
        return list(itertools.islice(filter(self._is_expandable, nodes), count))

    def build_span(self, nodes: Sequence[DraftNode], max_tokens: int) -> Span:
        span = self._build_tree_span(nodes, max_tokens)
        if self._computed_nodes:
            states = [node.parent.proposer_states[self] for node in nodes[: span.num_logits] if node.parent]
            return replace(span, hidden_states=np.stack(states))
        row_count = span.num_scheduled_tokens
        token_ids = [self.tree.token_ids[position + 1] for position in self._pending_positions[:row_count]]
        states = self._project_pending_states(row_count)
        return replace(span, token_ids=self._replace_unknown_tokens(token_ids), hidden_states=states)

    def iterate_predictions(
        self, span: Span, nodes: Sequence[DraftNode], logits_output: LogitsOutput, first_row: int
    ) -> Iterator[tuple[DraftNode, TopTokens]]:
        del self._pending_positions[: span.num_scheduled_tokens - span.num_logits]
        for row, node in enumerate(self.record_span(span, nodes), first_row):
            node.proposer_states[self] = self._head.get_hidden_states()[row].copy()
            yield node, self.predict_top_tokens(logits_output, row, node)

    def commit_path(self, path: Sequence[DraftNode]) -> None:
        if self._computed_nodes:  # only the old root's row has the target's state
            self.slot.num_computed_tokens += len(self._pending_positions)
            self._pending_positions = []
        super().commit_path(path)
