"""A draft model on a device. It launches each pass before it reads the previous one, so Python overlaps the device.

A pass then includes placeholders: nodes for the top tokens of the previous pass, which only the device knows yet.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from specd.backends.pipelining import PendingPass, decode_token_reference, encode_token_reference
from specd.backends.protocol import Backend, Span
from specd.draft_proc.proposers.base import ProposerContext
from specd.draft_proc.proposers.draft_sequence import DraftSequence
from specd.draft_proc.proposers.model_proposer import ModelProposer, NodeBatch
from specd.draft_proc.proposers.model_sequence import ModelSequence, TopTokens
from specd.draft_proc.tree import MIN_PATH_PROB, DraftNode
from specd.ipc.messages import DraftRequest

INITIAL_RANK_PROBS = (0.7, 0.1, 0.03, 0.01)  # the acceptance probability of the model's top token of each rank
RANK_PROB_WINDOW = 64  # in passes


@dataclass(slots=True)
class _Row:
    """A row of logits. `node` is a placeholder until the previous pass is read, and then None if it is of no use."""

    sequence: DraftSequence
    node: DraftNode | None


@dataclass(slots=True)
class _LaunchedStep:
    pending_pass: PendingPass
    spans: list[Span]
    rows: list[_Row]
    start_time: float


class PipelinedModelProposer(ModelProposer):
    """Its sequences are DraftSequences. Once `try_step` returns False, the device is free for the target."""

    # The passes are short enough to reach the depth at which a further one gains nothing. In simulations of chains and
    # of trees, this gave 2% to 8% more tokens per second than the default.
    _continuation_factor = 0.9

    def __init__(self, backend: Backend, context: ProposerContext) -> None:
        super().__init__(backend, context)
        assert context.pipelined_backend
        self._pipelined_backend = context.pipelined_backend
        self._rank_probs = list(INITIAL_RANK_PROBS)
        self._is_pipelined = False  # for the current request
        self._launched_step: _LaunchedStep | None = None
        self._last_end_time = 0.0

    def begin_request(self, request: DraftRequest) -> None:
        super().begin_request(request)
        sequences = [cast(DraftSequence, self._sequences[result.sequence_id]) for result in request.verify_results]
        self._is_pipelined = all(sequence.supports_references for sequence in sequences)

    def try_step(self, request: DraftRequest, min_path_prob: float, deadline: float) -> bool:
        """Launch the next pass if it is expected to gain, and then read the previous one."""
        if not self._is_pipelined:
            return super().try_step(request, min_path_prob, deadline)
        previous_step = self._launched_step
        batch = self._choose_batch(request, min_path_prob, deadline)
        self._launched_step = self._launch_step(batch) if batch else None
        if previous_step:
            self._finish_step(previous_step)
        return bool(previous_step or self._launched_step)

    def _select_nodes(
        self, max_depths: Mapping[ModelSequence[Any], int], branching: bool, min_path_prob: float
    ) -> NodeBatch:
        """Add a placeholder for each probable child of the nodes that are being computed."""
        batch = super()._select_nodes(max_depths, branching, min_path_prob)
        max_count = self._get_max_node_count(len(max_depths))
        min_path_prob = max(min_path_prob, MIN_PATH_PROB)
        rank_probs = self._rank_probs if branching else self._rank_probs[:1]
        for row_index, row in enumerate(self._launched_step.rows if self._launched_step else ()):
            sequence, parent = row.sequence, row.node
            if parent is None or parent.sequence_length - sequence.tree.root.sequence_length >= max_depths[sequence]:
                continue
            uncovered_prob = parent.path_prob * (1 - parent.covered_prob)
            for rank, rank_prob in enumerate(rank_probs):
                path_prob = uncovered_prob * rank_prob
                if path_prob <= min_path_prob or len(batch.get(sequence, ())) >= min(
                    max_count, sequence.free_node_count
                ):
                    break
                placeholder = DraftNode(encode_token_reference(row_index, rank), parent, parent.sequence_length + 1)
                placeholder.path_prob = path_prob
                batch.setdefault(sequence, []).append(placeholder)
        return batch

    def _launch_step(self, batch: NodeBatch) -> _LaunchedStep | None:
        """Start a pass on the nodes of `batch` that fit in it. Return None if out of KV cache."""
        start_time = self._clock()
        spans = self._build_spans(batch)
        if not spans:
            return None
        pending_pass = self._pipelined_backend.launch_forward(spans)
        rows = [
            _Row(sequence, node)
            for (sequence, nodes), span in zip(cast(dict[DraftSequence, Any], batch).items(), spans, strict=False)
            for node in sequence.record_span(span, nodes)
        ]
        return _LaunchedStep(pending_pass, spans, rows, start_time)

    def _finish_step(self, step: _LaunchedStep) -> None:
        """Wait for the pass of `step`, expand its nodes, and replace the placeholders of the next pass."""
        logits_output = step.pending_pass.wait()
        top_tokens_by_row: list[TopTokens] = []
        for row_index, row in enumerate(step.rows):
            top_tokens: TopTokens = ()
            if row.node:
                top_tokens = row.sequence.predict_top_tokens(logits_output, row_index, row.node)
                self._expand_node(row.sequence.tree, row.node, top_tokens, is_ahead=False)
            top_tokens_by_row.append(top_tokens)
        if step.rows and step.rows[0].node:
            self._update_rank_probs(step.rows[0].node, top_tokens_by_row[0])

        for row in self._launched_step.rows if self._launched_step else ():
            if row.node and row.node.token_id < 0:
                row_index, rank = decode_token_reference(row.node.token_id)
                top_tokens = top_tokens_by_row[row_index]
                token_id = top_tokens[rank][0] if rank < len(top_tokens) else None
                row.node = row.sequence.replace_placeholder(row.node, token_id)

        start_time = max(step.start_time, self._last_end_time)
        self._last_end_time = self._clock()
        self._latency_model.record_step(self._count_tokens(step.spans), self._last_end_time - start_time)

    def _update_rank_probs(self, node: DraftNode, top_tokens: TopTokens) -> None:
        children = node.children
        for rank, (token_id, _) in enumerate(top_tokens):
            child = children.get(token_id)
            acceptance_prob = child.acceptance_prob if child else 0.0
            self._rank_probs[rank] += (acceptance_prob - self._rank_probs[rank]) / RANK_PROB_WINDOW
