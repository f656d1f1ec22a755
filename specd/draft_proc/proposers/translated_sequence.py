"""A sequence of a draft model with another tokenizer. The model computes a trie of its own tokens for the same bytes.

The trie's root stays a few tokens behind the committed text, since further text can change how its end is tokenized.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter, itemgetter

from specd.backends.protocol import NUM_TOP_TOKENS, Backend, LogitsOutput, Span
from specd.backends.selection import SelectionQuery
from specd.draft_proc.proposers.model_sequence import ModelSequence, TopTokens
from specd.draft_proc.translation.trie import Cover, TokenTrie, TrieNode
from specd.draft_proc.translation.vocabulary_map import MappedLogitsOutput, VocabularyMap
from specd.draft_proc.tree import DraftNode, DraftTree
from specd.sampling.params import SamplingParams
from specd.sampling.sampler import TokenMask, try_get_top_tokens
from specd.worker.prefix_cache import Slot

UNCOMMITTED_TOKEN_COUNT = 2  # of the draft model's tokens for the committed text
MIN_RESCORING_PROB = 0.05  # a less probable prediction does not make the ancestors of its node change
MIN_CHILD_PROB = 0.1  # a less probable child is not expanded without a forward pass


class TranslatedSequence(ModelSequence[TrieNode]):
    def __init__(
        self,
        backend: Backend,
        slot: Slot,
        tree: DraftTree,
        sampling_params: SamplingParams,
        vocabulary_map: VocabularyMap,
    ) -> None:
        """`slot` holds the draft model's own prompt."""
        super().__init__(backend, slot, tree, sampling_params)
        self._map = vocabulary_map
        self._num_prompt_tokens = sampling_params.num_prompt_tokens
        self._trie = TokenTrie(slot.token_ids[-1], vocabulary_map.target, vocabulary_map.draft)
        self._committed_text = b""  # after the trie's root
        # The result of `select_nodes`: the trie nodes to compute, and the one that each selected node needs last.
        self._pending_nodes: dict[TrieNode, None] = {}
        self._last_nodes: dict[DraftNode, TrieNode] = {}
        self._commit_tokens(tree.token_ids[sampling_params.num_prompt_tokens :])

    def select_nodes(self, max_count: int, branching: bool, max_depth: int, min_path_prob: float) -> list[DraftNode]:
        supports_trees = self._limits.supports_trees
        self._pending_nodes = {}
        self._last_nodes = {}
        for node in self.tree.iterate_best_first(branching and supports_trees, max_depth, min_path_prob):
            if node.is_expanded:
                continue
            last_node = self._find_uncomputed_node(node)
            if last_node is None:
                continue
            path = last_node.get_path()
            if not supports_trees:
                if not self._pending_nodes:
                    self._keep_branch(path)
                elif next(reversed(self._pending_nodes)) not in path:
                    break
            new_nodes = dict.fromkeys(itertools.filterfalse(self._computed_nodes.__contains__, path))
            if len(self._pending_nodes | new_nodes) > self.free_node_count:
                break
            self._pending_nodes |= new_nodes
            self._last_nodes[node] = last_node
            if len(self._pending_nodes) >= max_count:
                break
        return list(self._last_nodes)

    def build_span(self, nodes: Sequence[DraftNode], max_tokens: int) -> Span:
        return self._build_tree_span(list(self._pending_nodes), max_tokens)

    def iterate_predictions(
        self, span: Span, nodes: Sequence[DraftNode], logits_output: LogitsOutput, first_row: int
    ) -> Iterator[tuple[DraftNode, TopTokens]]:
        mapped_output = MappedLogitsOutput(logits_output, self._map)
        owners = self._get_owners()
        for row, trie_node in enumerate(self.record_span(span, list(self._pending_nodes)), first_row):
            if trie_node in owners:
                top_tokens = self.predict_top_tokens(mapped_output, row, owners[trie_node])
            else:  # it ends within a target token, where neither the noise nor the grammar's mask applies
                top_tokens = try_get_top_tokens(mapped_output, row)
            self._trie.add_predictions(trie_node, ((self._map.token_bytes[id_], prob) for id_, prob in top_tokens))
        for node in nodes:
            if self._last_nodes[node] in self._computed_nodes:
                yield from self._translate_subtree(node, self._find_covers(node))
                for ancestor in self._iterate_changed_ancestors(node):
                    yield ancestor, self._translate_node(ancestor, self._find_covers(ancestor))

    def commit_path(self, path: Sequence[DraftNode]) -> None:
        self._commit_tokens([node.token_id for node in path[1:]])

    def _commit_tokens(self, target_token_ids: Sequence[int]) -> None:
        self._committed_text += self._decode_tokens(target_token_ids)
        path = self._trie.add_text(self._committed_text).get_path()[:-UNCOMMITTED_TOKEN_COUNT]
        if len(path) > 1:
            self._move_root(path)
            self._committed_text = self._committed_text[sum(len(node.data) for node in path[1:]) :]
            self._trie.root = path[-1]
            self._trie.root.parent = None

    def _find_uncomputed_node(self, node: DraftNode) -> TrieNode | None:
        """Return the first uncomputed trie node from the end of `node` on, along the most probable branch."""
        trie_node: TrieNode | None = self._trie.add_text(self._get_text(node))
        while trie_node in self._computed_nodes:
            trie_node = max(trie_node.children.values(), key=attrgetter("prob"), default=None)
        return trie_node

    def _translate_subtree(self, node: DraftNode, covers: list[Cover]) -> Iterator[tuple[DraftNode, TopTokens]]:
        """Yield `node` with its top tokens, and then the descendants that end within a predicted draft token."""
        yield node, self._translate_node(node, covers)
        draft_tokens = {data for cover in covers if not cover.excess for data in cover.node.children}
        for child in list(node.children.values()):
            is_draft_token = self._map.target.token_bytes[child.token_id] in draft_tokens
            if not (child.is_expanded or is_draft_token) and child.acceptance_prob > MIN_CHILD_PROB:
                child_covers = self._find_covers(child)
                if child_covers and all(cover.excess for cover in child_covers):
                    child.path_prob = node.path_prob * child.acceptance_prob
                    yield from self._translate_subtree(child, child_covers)

    def _translate_node(self, node: DraftNode, covers: list[Cover]) -> TopTokens:
        target = self._map.target
        # The prompts of the two models may end differently, so the first output token merges with nothing.
        last_token = target.token_bytes[node.token_id] if node.sequence_length > self._num_prompt_tokens else b""
        probs = self._trie.translate_covers(covers, last_token)
        top_tokens = [(target.token_ids[token], prob) for token, prob in probs.items() if token in target.token_ids]
        if matcher := self.tree.grammar_matcher:
            top_tokens = [pair for pair in top_tokens if matcher.validate_token(node.draft_token_ids, pair[0])]
        return heapq.nlargest(NUM_TOP_TOKENS, top_tokens, key=itemgetter(1))

    def _iterate_changed_ancestors(self, node: DraftNode) -> Iterator[DraftNode]:
        """Yield the ancestors after which one target token may now reach beyond the end of `node`."""
        target = self._map.target
        children = self._last_nodes[node].children.values()
        texts = [child.data[:1] for child in children if child.prob > MIN_RESCORING_PROB]
        while node.parent:
            texts = [target.token_bytes[node.token_id] + text for text in texts]
            node = node.parent
            if any(map(target.is_token_prefix, texts)):
                yield node

    def _list_queries(self, nodes: Sequence[TrieNode], vocab_size: int) -> list[SelectionQuery | None]:
        self._queried_masks = {}
        owners = self._get_owners()
        mapped_size = len(self._map.token_bytes)
        queries = [self._make_query(owners[node], mapped_size) if node in owners else None for node in nodes]
        return [query and self._map.map_query(query) for query in queries]

    def _get_owners(self) -> dict[TrieNode, DraftNode]:
        """Return the first selected node that needs each trie node last."""
        return {last_node: node for node, last_node in reversed(self._last_nodes.items())}

    def _compute_allowed_mask(self, draft_token_ids: list[int]) -> TokenMask:
        allowed_mask = super()._compute_allowed_mask(draft_token_ids)
        return None if allowed_mask is None else self._map.extend_mask(allowed_mask)

    def _find_covers(self, node: DraftNode) -> list[Cover]:
        return self._trie.find_covers(self._get_text(node))

    def _get_text(self, node: DraftNode) -> bytes:
        """Return the bytes from the trie's root to the end of `node`."""
        return self._committed_text + self._decode_tokens(node.draft_token_ids)

    def _decode_tokens(self, target_token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self._map.target.token_bytes.__getitem__, target_token_ids))
