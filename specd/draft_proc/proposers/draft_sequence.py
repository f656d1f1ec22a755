"""A sequence of a draft model with the target's tokenizer, which computes the nodes of the draft tree as they are."""

import itertools
from collections.abc import Iterator, Sequence

from specd.backends.protocol import LogitsOutput, Span
from specd.draft_proc.proposers.model_sequence import ModelSequence, TopTokens
from specd.draft_proc.tree import DraftNode


class DraftSequence(ModelSequence[DraftNode]):
    @property
    def supports_references(self) -> bool:
        """Whether the device alone can find a node's top tokens, so that a span may refer to them."""
        return self._limits.supports_trees and not self.tree.grammar_matcher and self._sampler.predicts_without_logits

    def select_nodes(self, max_count: int, branching: bool, max_depth: int, min_path_prob: float) -> list[DraftNode]:
        supports_trees = self._limits.supports_trees
        if not supports_trees:
            self._keep_branch(self.tree.iterate_best_first(False, max_depth))
        count = min(max_count, self.free_node_count)
        nodes = self.tree.iterate_best_first(branching and supports_trees, max_depth, min_path_prob)
        return list(itertools.islice((node for node in nodes if node not in self._computed_nodes), count))

    def build_span(self, nodes: Sequence[DraftNode], max_tokens: int) -> Span:
        return self._build_tree_span(nodes, max_tokens)

    def iterate_predictions(
        self, span: Span, nodes: Sequence[DraftNode], logits_output: LogitsOutput, first_row: int
    ) -> Iterator[tuple[DraftNode, TopTokens]]:
        for row, node in enumerate(self.record_span(span, nodes), first_row):
            yield node, self.predict_top_tokens(logits_output, row, node)

    def commit_path(self, path: Sequence[DraftNode]) -> None:
        self._move_root(path)

    def replace_placeholder(self, placeholder: DraftNode, token_id: int | None) -> DraftNode | None:
        """Give the KV cache of `placeholder` to its parent's child with `token_id`, and return that child.

        Return None if there is no such child, or if it was computed as well. The KV cache then stays unused.
        """
        assert placeholder.parent
        child = None if token_id is None else placeholder.parent.children.get(token_id)
        if child is None or child in self._computed_nodes:
            return None
        computed_nodes = self._computed_nodes.items()
        self._computed_nodes = {child if node is placeholder else node: offset for node, offset in computed_nodes}
        child.path_prob = placeholder.parent.path_prob * child.acceptance_prob
        return child
