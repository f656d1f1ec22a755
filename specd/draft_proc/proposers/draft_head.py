"""Proposes the top tokens of a draft head, which reads the target's hidden states."""

import itertools
from collections.abc import Sequence
from typing import cast

from specd.backends.protocol import HeadBackend, Span
from specd.draft_proc.proposers.autoregressive_sequence import AutoregressiveSequence
from specd.draft_proc.proposers.base import ProposerContext
from specd.draft_proc.proposers.block_sequence import BlockSequence
from specd.draft_proc.proposers.head_sequence import HeadSequence
from specd.draft_proc.proposers.model_proposer import ModelProposer, NodeBatch
from specd.draft_proc.proposers.state_cache import HiddenStateCache
from specd.draft_proc.proposers.step_latency import StepLatencyModel
from specd.draft_proc.tree import DraftNode, DraftTree
from specd.ipc.messages import DraftRequest, OpenSequence
from specd.models.heads.config import BlockConfig
from specd.worker.hidden_states import LAST_STATE_COUNT

# A head with a lower recall is skipped in most steps. When it is retried, it computes only the last few skipped rows.
MIN_USEFUL_RECALL = 0.1
TOLERATED_MISS_COUNT = 2
RETRY_STATE_COUNT = 4
VERIFIED_RECALL_FRACTION = 0.8  # the assumed fraction of a block head's recalled tokens that the target verifies


def create_head_proposer(context: ProposerContext) -> "HeadProposer | None":
    backend = context.head_backend
    if backend is None:
        return None
    block = backend.config.block
    return BlockHeadProposer(backend, context, block) if block else HeadProposer(backend, context)


class HeadProposer(ModelProposer):
    """Drafts with an autoregressive head."""

    _sequence_class: type[HeadSequence] = AutoregressiveSequence
    _descendant_gain_weight = 0.5  # a step on a node only makes it possible to expand its children in the next

    def __init__(self, backend: HeadBackend, context: ProposerContext) -> None:
        super().__init__(backend, context)
        self.name = backend.config.kind
        self._head = backend
        self._state_cache = HiddenStateCache()

    def begin_request(self, request: DraftRequest) -> None:
        super().begin_request(request)
        last_count = LAST_STATE_COUNT if self._is_useful else RETRY_STATE_COUNT
        for result in request.verify_results:
            cast(HeadSequence, self._sequences[result.sequence_id]).add_states(result.hidden_states, last_count)

    def try_step_ahead(self, deadline: float) -> bool:
        """Compute rows that earlier requests skipped. Drafting must wait for the target's state at the next root."""
        batch: NodeBatch = {sequence: [] for sequence in self._sequences.values() if sequence.num_prefill_tokens}
        return self._is_useful and self._run_step(batch, is_ahead=True)

    @property
    def _is_useful(self) -> bool:
        """This ignores the prior of `_recall`, which dominates for a head that is too slow to be tried often."""
        return self._recalled_token_count >= MIN_USEFUL_RECALL * (self._missed_token_count - TOLERATED_MISS_COUNT)

    def _create_sequence(self, tree: DraftTree, message: OpenSequence) -> HeadSequence:
        return self._sequence_class(self._head, self._prefix_cache, self._state_cache, tree, message)

    def _run_step(self, batch: NodeBatch, is_ahead: bool) -> bool:
        pruned_batch: NodeBatch = {}
        for sequence, nodes in cast(dict[HeadSequence, list[DraftNode]], batch).items():
            sequence.prune_rows()
            if sequence.has_root_row and (nodes or sequence.num_prefill_tokens):
                pruned_batch[sequence] = nodes
        return bool(pruned_batch) and super()._run_step(pruned_batch, is_ahead)

    def _estimate_gain(self, node: DraftNode, min_path_prob: float) -> float:
        """Include the gain below the children of `node`, which a head can reach only through `node`."""
        children = [child for child in node.children.values() if child.is_visited and child.path_prob > min_path_prob]
        descendant_gain = sum([self._estimate_gain(child, min_path_prob) for child in children])
        return super()._estimate_gain(node, min_path_prob) + self._descendant_gain_weight * descendant_gain


class BlockHeadProposer(HeadProposer):
    _sequence_class = BlockSequence
    _descendant_gain_weight = 1.0
    _prefill_token_cost = 0.15  # a context row needs only the projection, keys and values: that share of the weights

    def __init__(self, backend: HeadBackend, context: ProposerContext, block: BlockConfig) -> None:
        super().__init__(backend, context)
        self._draft_token_count = block.draft_token_count
        self._tokens_per_node = self._step_token_count = block.size
        self._latency_model = StepLatencyModel(context.warm_pass_seconds, block.size)

    def _estimate_recall_gain(self, node: DraftNode, min_parent_prob: float) -> float:
        """Sum over the block's remaining positions, which need no further step."""
        acceptance_prob = VERIFIED_RECALL_FRACTION * self._recall
        position_count = self._draft_token_count - len(node.draft_token_ids)
        excess_probs = (node.path_prob * acceptance_prob**depth - min_parent_prob for depth in range(position_count))
        return sum(itertools.takewhile(lambda excess_prob: excess_prob > 0, excess_probs))

    def _run_step(self, batch: NodeBatch, is_ahead: bool) -> bool:
        """Leave the sequences whose blocks do not fit in one forward pass to the next step."""
        max_count = max(1, self._limits.max_batched_tokens // (2 * self._tokens_per_node))  # half is for context rows
        return super()._run_step(dict(itertools.islice(batch.items(), max_count)), is_ahead)

    def _count_tokens(self, spans: Sequence[Span]) -> int:
        block_token_count = self._tokens_per_node * sum(span.num_logits > 0 for span in spans)
        context_count = super()._count_tokens(spans) - block_token_count
        return block_token_count + round(self._prefill_token_cost * context_count)
