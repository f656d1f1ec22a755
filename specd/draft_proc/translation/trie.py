"""The draft model's own tree of tokens, and the target tokens that it implies after a given text.

The tree may spell one text in several ways, and the text may end within one of its tokens.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from specd.draft_proc.translation.byte_tokenizer import ByteTokenizer

UNLISTED_TOKEN_PROB = 0.01  # of a token that the text requires, and that is not among the model's top tokens
MIN_TOKEN_PROB = 0.01  # less probable predictions are not translated
# The weight of a continuation that the target's tokenizer merges with the previous token. The target would usually
# have generated the merged token instead.
MERGED_WEIGHT = 0.03


class TrieNode:
    __slots__ = ("children", "data", "parent", "prob", "token_id")

    def __init__(self, token_id: int, data: bytes, parent: "TrieNode | None") -> None:
        self.token_id = token_id
        self.data = data
        self.parent = parent
        self.prob = UNLISTED_TOKEN_PROB  # the model's probability of this token after its parent
        self.children: dict[bytes, TrieNode] = {}  # by data

    def get_path(self) -> list["TrieNode"]:
        """Return the nodes from the root to this one, inclusive."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]


class Cover(NamedTuple):
    """A path that spells a text and then `excess`, which is a part of its last token."""

    path_prob: float
    node: TrieNode
    excess: bytes


class TokenTrie:
    """Each text is relative to the end of `root`."""

    def __init__(self, root_token_id: int, target: ByteTokenizer, draft: ByteTokenizer) -> None:
        self.root = TrieNode(root_token_id, b"", None)
        self._target = target
        self._draft = draft

    def add_predictions(self, node: TrieNode, predictions: Iterable[tuple[bytes, float]]) -> None:
        """Add the model's most probable tokens after `node`, as pairs of bytes and probability."""
        for data, prob in predictions:
            if data and prob >= MIN_TOKEN_PROB:
                self._get_or_add_child(node, data).prob = prob

    def find_covers(self, text: bytes) -> list[Cover]:
        covers = []
        stack = [(1.0, self.root, 0)]
        while stack:
            path_prob, node, end = stack.pop()
            if end >= len(text):
                covers.append(Cover(path_prob, node, node.data[len(node.data) - (end - len(text)) :]))
                continue
            for data, child in node.children.items():
                if data[0] == text[end] and data.startswith(text[end : end + len(data)]):
                    stack.append((path_prob * child.prob, child, end + len(data)))
        return covers

    def add_text(self, text: bytes) -> TrieNode:
        """Return the end of the most probable path that spells exactly `text`. If there is none, tokenize `text`."""
        if exact_covers := [cover for cover in self.find_covers(text) if not cover.excess]:
            return max(exact_covers, key=lambda cover: cover.path_prob).node
        # Many tokenizers split newlines differently at the end of a text than before a word.
        tokens = self._draft.split_bytes(text + b"a") if text.endswith(b"\n") else ()
        node = self.root
        for data in tokens[:-1] if tokens[-1:] == (b"a",) else self._draft.split_bytes(text):
            node = self._get_or_add_child(node, data)
        return node

    def translate_covers(self, covers: Iterable[Cover], last_token: bytes) -> dict[bytes, float]:
        """Return the next target token's distribution after the text of `covers`, which ends with `last_token`."""
        weights: dict[bytes, float] = defaultdict(float)
        total_weight = merged_weight = 0.0
        for path_prob, node, excess in covers:
            total_weight += path_prob
            continuations = [(path_prob * child.prob, child, data) for data, child in node.children.items()]
            for weight, child, data in [(path_prob, node, excess)] if excess else continuations:
                if not self._has_boundary(last_token, data):
                    merged_weight += (1 - MERGED_WEIGHT) * weight
                    weight *= MERGED_WEIGHT
                for token, prob in self._predict_first_token(child, data).items():
                    weights[token] += weight * prob
        kept_weight = max(total_weight - merged_weight, sum(weights.values()))  # unlisted tokens may be counted twice
        return {token: weight / kept_weight for token, weight in weights.items()}

    def _predict_first_token(self, node: TrieNode, text: bytes) -> dict[bytes, float]:
        """Return the distribution of the first target token of `text`, which ends with `node`, and what follows it."""
        tokens = (text,) if text in self._target.token_ids else self._target.split_bytes(text)
        if not node.children or not self._target.is_token_prefix(text):
            return {tokens[0]: 1.0}
        probs: dict[bytes, float] = defaultdict(float)
        for data, child in node.children.items():
            for token, prob in self._predict_first_token(child, text + data).items():
                probs[token] += child.prob * prob
        # The model's other tokens extend the first token as often as its top tokens do, but to unknown tokens.
        probs[tokens[0]] /= sum(child.prob for child in node.children.values())
        return probs

    def _has_boundary(self, first: bytes, second: bytes) -> bool:
        """Return whether the target's tokenizer splits between `first` and `second`."""
        return len(first) in accumulate(map(len, self._target.split_bytes(first + second)), initial=0)

    def _get_or_add_child(self, node: TrieNode, data: bytes) -> TrieNode:
        if data not in node.children:
            node.children[data] = TrieNode(self._draft.token_ids.get(data, 0), data, node)
        return node.children[data]
