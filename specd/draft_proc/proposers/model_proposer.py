"""What draft models and draft heads share. Each step is one forward pass over the most probable nodes of all trees."""

import itertools
import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from specd.backends.protocol import Backend, Span
from specd.draft_proc.calibration import Prior, compute_logit
from specd.draft_proc.proposers.base import BatchedProposer, ProposerContext
from specd.draft_proc.proposers.model_sequence import ModelSequence, TopTokens
from specd.draft_proc.proposers.step_latency import StepLatencyModel
from specd.draft_proc.tree import MIN_PATH_PROB, DraftNode, DraftTree
from specd.ipc.messages import DraftRequest, OpenSequence
from specd.utils.moving_average import ExponentialMovingAverage
from specd.worker.prefix_cache import PrefixCache

NodeBatch = dict[ModelSequence[Any], list[DraftNode]]  # the nodes that one step expands

# In replays of recorded outputs, other values of these two gave no more tokens per second.
BEST_CHILD_PROB = 0.75  # the expected acceptance probability of the best child of an unexpanded node
CONTINUATION_FACTOR = 1.5  # multiplies the gain of a draft token, since further ones can follow it

EXPANSION_SECONDS = 50e-6  # of Python for each node of a step, which limits the nodes beside a fast target

AMORTIZATION_TOKEN_COUNT = 64  # the cost of prefill is amortized over at most this many output tokens
TOKENS_PER_STEP = 3  # the assumed number of output tokens in one step of the target

# The recall is the fraction of the tokens that the node proposers miss which are among the model's top tokens.
PRIOR_RECALL = 0.85  # that of a good model
PRIOR_RECALL_WEIGHT = 1.0  # as a number of missed tokens
DECAY = 0.998  # of the measurements, for each request, so that a disabled model is tried again

MIN_AHEAD_GAIN = 0.02  # tokens
SLOWDOWN_DECAY = DECAY**4  # for each request, so that drafting ahead is tried again after a high slowdown
UNLISTED_TOKEN_PROB = 0.003  # the model's assumed probability of a token that is not among its top tokens


class ModelProposer(BatchedProposer):
    name: str  # in buckets and statistics
    _continuation_factor = CONTINUATION_FACTOR
    _tokens_per_node = 1  # in the span that expands the node
    _prefill_token_cost = 1.0  # the latency of a prefill token, relative to that of a node's token

    def __init__(self, backend: Backend, context: ProposerContext) -> None:
        self._backend = backend
        self._limits = backend.limits
        self._clock = context.clock
        self._prefix_cache = PrefixCache(backend)
        self._sequences: dict[int, ModelSequence[Any]] = {}
        # Slightly exceeding the memory-bound size was faster than stopping at it.
        self._step_token_count = 3 * backend.limits.memory_bound_tokens // 2
        self._latency_model = StepLatencyModel(context.warm_pass_seconds, self._step_token_count)
        self._missed_token_count = 0.0  # output tokens that no node proposer had, after a node that the model expanded
        self._recalled_token_count = 0.0  # those of them that the model proposed
        self._slowdown = ExponentialMovingAverage(0.0)  # of a step that runs beside the target, as a fraction
        self._min_expansion_prob = 0.0  # a node with a lower path probability gains less than EXPANSION_SECONDS

    @abstractmethod
    def _create_sequence(self, tree: DraftTree, message: OpenSequence) -> ModelSequence[Any]:
        """Return the state of a new sequence, with a slot from `_prefix_cache`."""

    def open_sequence(self, tree: DraftTree, message: OpenSequence) -> None:
        self._sequences[tree.sequence_id] = self._create_sequence(tree, message)

    def close_sequence(self, tree: DraftTree) -> None:
        sequence = self._sequences.pop(tree.sequence_id)
        self._prefix_cache.free(sequence.slot)

    def commit_path(self, tree: DraftTree, path: Sequence[DraftNode]) -> None:
        self._sequences[tree.sequence_id].commit_path(path)
        for node, child in itertools.pairwise(path):
            if node.is_expanded and not child.node_proposer_prob:
                self._missed_token_count += 1
                if child.batched_proposer_prob:
                    self._recalled_token_count += 1

    def begin_request(self, request: DraftRequest) -> None:
        self._missed_token_count *= DECAY
        self._recalled_token_count *= DECAY
        self._slowdown.value *= SLOWDOWN_DECAY
        self._latency_model.apply_idle_discount()
        self._min_expansion_prob = EXPANSION_SECONDS / request.seconds_per_token

    def try_step(self, request: DraftRequest, min_path_prob: float, deadline: float) -> bool:
        batch = self._choose_batch(request, min_path_prob, deadline)
        return bool(batch) and self._run_step(batch, is_ahead=False)

    def _choose_batch(self, request: DraftRequest, min_path_prob: float, deadline: float) -> NodeBatch:
        """Return the nodes of the next step, or none if it would cost more than it gains or end after `deadline`."""
        verify_results = {self._sequences[result.sequence_id]: result for result in request.verify_results}
        max_depths = {sequence: result.max_draft_tokens - 1 for sequence, result in verify_results.items()}
        batch: NodeBatch = {}
        saved_seconds = 0.0
        min_expansion_prob = max(min_path_prob, self._min_expansion_prob)
        for sequence, nodes in self._select_nodes(max_depths, request.supports_trees, min_expansion_prob).items():
            gain_seconds = request.seconds_per_token * sum(self._estimate_gain(node, min_path_prob) for node in nodes)
            prefill_seconds = self._amortize_prefill(sequence, verify_results[sequence].num_remaining_tokens)
            if gain_seconds > prefill_seconds:
                batch[sequence] = nodes
                saved_seconds += gain_seconds - prefill_seconds
        step_seconds = self._latency_model.estimate_step_seconds(self._tokens_per_node * sum(map(len, batch.values())))
        return batch if saved_seconds > step_seconds and self._clock() + step_seconds < deadline else {}

    def try_step_ahead(self, deadline: float) -> bool:
        """Expand the most probable nodes, which are also the most probable next roots.

        If both workers share a memory bus, a step slows the target about as much as it is slowed itself. It saves a
        later step about as often as it gains a token. So the gain must exceed the slowdown.
        """
        has_time = self._clock() + self._latency_model.estimate_step_seconds(1) < deadline
        sequences = [sequence for sequence in self._sequences.values() if has_time or sequence.num_prefill_tokens]
        max_depths = dict.fromkeys(sequences, self._limits.max_context)
        batch = self._select_nodes(max_depths, branching=True, min_path_prob=self._min_expansion_prob)
        gain = sum(self._estimate_gain(node, 0.0) for nodes in batch.values() for node in nodes)
        # Prefill is needed in any case, so its slowdown is no reason to skip it.
        is_prefill = any(sequence.num_prefill_tokens > self._step_token_count for sequence in batch)
        min_gain = MIN_AHEAD_GAIN if is_prefill else max(MIN_AHEAD_GAIN, self._slowdown.value)
        return gain > min_gain and self._run_step(batch, is_ahead=True)

    def _select_nodes(
        self, max_depths: Mapping[ModelSequence[Any], int], branching: bool, min_path_prob: float
    ) -> NodeBatch:
        """Divide the tokens of one step evenly among the sequences in `max_depths`, with at least one for each."""
        max_count = self._get_max_node_count(len(max_depths))
        batch: NodeBatch = {}
        for sequence, max_depth in max_depths.items():
            if nodes := sequence.select_nodes(max_count, branching, max_depth, min_path_prob):
                batch[sequence] = nodes
        return batch

    def _get_max_node_count(self, sequence_count: int) -> int:
        """Return how many nodes each of `sequence_count` sequences may have in one step."""
        token_count = min(self._step_token_count, self._limits.max_logits_rows or self._step_token_count)
        return min(self._limits.max_span_tokens, max(1, token_count // max(1, sequence_count)))

    @property
    def _recall(self) -> float:
        recalled_count = self._recalled_token_count + PRIOR_RECALL_WEIGHT * PRIOR_RECALL
        return recalled_count / (self._missed_token_count + PRIOR_RECALL_WEIGHT)

    def _estimate_gain(self, node: DraftNode, min_path_prob: float) -> float:
        """Return the expected number of output tokens that expanding `node` adds, almost 0 within a reliable copy."""
        recall_gain = self._estimate_recall_gain(node, min_path_prob / BEST_CHILD_PROB)
        return self._recall * (1 - node.covered_prob) * recall_gain

    def _estimate_recall_gain(self, node: DraftNode, min_parent_prob: float) -> float:
        """Return the gain of recalling the token after `node`. Only path probability above `min_parent_prob` counts."""
        return self._continuation_factor * max(0.0, node.path_prob - min_parent_prob)

    def _amortize_prefill(self, sequence: ModelSequence[Any], num_remaining_tokens: int) -> float:
        """Return the seconds of the remaining prefill of `sequence` that are charged to the current request."""
        fraction = min(1.0, TOKENS_PER_STEP / min(AMORTIZATION_TOKEN_COUNT, num_remaining_tokens))
        prefill_seconds = self._latency_model.estimate_prefill_seconds(sequence.num_prefill_tokens)
        return fraction * self._prefill_token_cost * prefill_seconds

    def _run_step(self, batch: NodeBatch, is_ahead: bool) -> bool:
        """Run one forward pass, and expand the nodes of `batch` that fit in it. Return False if out of KV cache."""
        start_time = self._clock()
        prefill_sequence = next((sequence for sequence in batch if sequence.needs_full_prefill), None)
        if prefill_sequence:  # the prefill graph takes one sequence at a time
            batch = {prefill_sequence: batch[prefill_sequence]}
        spans = self._build_spans(batch)
        if not spans:
            return False
        logits_output = self._backend.forward(spans)
        first_row = 0
        for (sequence, nodes), span in zip(batch.items(), spans, strict=False):
            for node, top_tokens in sequence.iterate_predictions(span, nodes, logits_output, first_row):
                self._expand_node(sequence.tree, node, top_tokens, is_ahead)
            first_row += span.num_logits
        if not prefill_sequence:
            self._record_latency(self._count_tokens(spans), self._clock() - start_time, is_ahead)
        return True

    def _build_spans(self, batch: NodeBatch) -> list[Span]:
        """Return the spans of the first sequences of `batch` whose logits fit, or none if out of KV cache."""
        max_tokens = min(self._limits.max_span_tokens, self._limits.max_batched_tokens // len(batch))
        self._prefix_cache.take_snapshots()
        spans = [sequence.build_span(nodes, max_tokens) for sequence, nodes in batch.items()]
        if max_row_count := self._limits.max_logits_rows:  # a node of a block head, or a translated one, has several
            row_counts = list(itertools.accumulate(span.num_logits for span in spans))
            del spans[bisect_right(row_counts, max(max_row_count, len(spans))) :]
        return spans if self._prefix_cache.evict_to_fit(spans) else []

    def _expand_node(self, tree: DraftTree, node: DraftNode, top_tokens: TopTokens, is_ahead: bool) -> None:
        tree.expand_node(node, self, _compute_priors(self.name, node, top_tokens, tree.is_sampled))
        node.drafted_ahead = is_ahead

    def _count_tokens(self, spans: Sequence[Span]) -> int:
        """Return the size of a step on `spans`, for the latency model."""
        return sum(span.num_scheduled_tokens for span in spans)

    def _record_latency(self, token_count: int, seconds: float, is_ahead: bool) -> None:
        if not is_ahead:
            self._latency_model.record_step(token_count, seconds)
        elif token_count <= self._step_token_count:
            slowdown = seconds / self._latency_model.estimate_step_seconds(token_count) - 1
            self._slowdown.add(min(1.0, slowdown))


def _compute_priors(name: str, node: DraftNode, top_tokens: TopTokens, is_sampled: bool) -> dict[int, Prior]:
    """Return a prior for the model's `top_tokens` after `node`, and for each other child of `node`.

    Each combines the model's probability with the node proposers': for the same token, and for their best other one.
    The coefficients are a logistic fit to outputs of SmolLM2-1.7B, drafted by SmolLM2-135M and n-gram lookup. The
    calibrator adapts them to other models.
    """
    children = node.children
    proposed_probs = {token_id: prob for token_id, child in children.items() if (prob := child.node_proposer_prob)}
    model_probs = {
        token_id: prob
        for rank, (token_id, prob) in enumerate(top_tokens)
        if rank == 0 or prob * node.path_prob > MIN_PATH_PROB
    }
    second_prob, best_prob = sorted([0.0, 0.0, *proposed_probs.values()])[-2:]
    priors = {}
    for rank, token_id in enumerate(model_probs | children):
        model_prob = model_probs.get(token_id, UNLISTED_TOKEN_PROB)
        agreeing_prob = proposed_probs.get(token_id, 0.0)
        logit = 0.95 * compute_logit(model_prob) + 0.2 * (rank == 0) + 0.4 * (agreeing_prob > 0) - 0.1
        if proposed_probs:
            opposing_prob = second_prob if agreeing_prob == best_prob else best_prob
            logit += 0.15 * math.log((1 - opposing_prob) / (1 - agreeing_prob))
        bucket = (name, is_sampled, int(4 * model_prob), rank > 0, math.ceil(2 * agreeing_prob))
        priors[token_id] = Prior(bucket, logit)
    return priors
