"""Keeps a draft tree for each open sequence in sync with the target, and responds to its draft requests."""

from collections.abc import Sequence
from concurrent.futures import Future

from specd.draft_proc.calibration import AcceptanceCalibrator
from specd.draft_proc.lookup import Lookup
from specd.draft_proc.proposers.base import BatchedProposer, NodeProposer, ProposerContext
from specd.draft_proc.proposers.registry import create_proposers
from specd.draft_proc.tree import DraftTree, NodeSelector
from specd.ipc.messages import DraftRequest, DraftResponse, OpenSequence, VerifyResult
from specd.sampling.grammar_matcher import GrammarMatcher, compile_grammar_async
from specd.worker.draft_budget import compute_min_path_prob

# Python visits a node only if the gain, in proportion to its path probability, exceeds the latency.
VISIT_SECONDS = 25e-6
VISIT_GAIN = 0.3  # tokens
MAX_VISIT_THRESHOLD = 0.1  # a more probable node may be in a copy, which gains several tokens


class DraftWorker:
    """The logic of the draft process, without its sockets. It runs lookup and the proposers of the registry."""

    def __init__(self, context: ProposerContext) -> None:
        self._config = context.config
        self._clock = context.clock
        self._proposers = create_proposers(context)
        self._node_proposers = [proposer for proposer in self._proposers if isinstance(proposer, NodeProposer)]
        self._batched_proposers = [proposer for proposer in self._proposers if isinstance(proposer, BatchedProposer)]
        self._calibrator = AcceptanceCalibrator()
        self._lookup = Lookup(self._config.ngram_min_match, has_model=bool(context.backend or context.head_backend))
        # These two are by sequence id.
        self._trees: dict[int, DraftTree] = {}
        self._grammar_futures: dict[int, Future[GrammarMatcher]] = {}
        self._next_request_time = 0.0  # an estimate

    def open_sequence(self, message: OpenSequence) -> None:
        sequence_id = message.sequence_id
        tree = self._trees[sequence_id] = DraftTree(
            message,
            self._lookup,
            self._node_proposers,
            self._batched_proposers,
            self._calibrator,
            max_node_proposer_tokens=self._config.ngram_max_tokens,
        )
        for proposer in self._proposers:
            proposer.open_sequence(tree, message)
        if message.grammar:
            self._grammar_futures[sequence_id] = compile_grammar_async(
                message.grammar, message.sampling_params.num_prompt_tokens, message.token_ids, message.client_id
            )

    def close_sequence(self, sequence_id: int) -> None:
        tree = self._trees.pop(sequence_id)
        if future := self._grammar_futures.pop(sequence_id, None):
            future.cancel()
        for proposer in self._proposers:
            proposer.close_sequence(tree)
        tree.close()

    def close_all_sequences(self) -> None:
        for sequence_id in list(self._trees):
            self.close_sequence(sequence_id)

    def handle_draft_request(self, request: DraftRequest) -> DraftResponse:
        """Commit the verified tokens, grow the trees, and return one proposal for each of `request.verify_results`."""
        deadline = self._clock() + request.time_limit_seconds
        self._lookup.begin_request(request)
        for proposer in self._node_proposers:
            proposer.begin_request(request)
        self.commit_tokens(request.verify_results)
        trees = [self._trees[result.sequence_id] for result in request.verify_results]
        for tree in trees:
            tree.limit_python_visits(min(MAX_VISIT_THRESHOLD, VISIT_SECONDS / (VISIT_GAIN * request.seconds_per_token)))
        drafted_ahead_count = sum(tree.root.drafted_ahead for tree in trees)
        self._grow_trees(trees, request, deadline)
        self._next_request_time = self._clock() + request.pass_seconds
        proposals = tuple(tree.build_proposal() for tree in trees)
        return DraftResponse(request.step_id, request.epoch, proposals, drafted_ahead_count)

    def commit_tokens(self, verify_results: Sequence[VerifyResult]) -> None:
        """Learn from `verify_results`, and move the root of each tree."""
        if self._grammar_futures:
            self._attach_grammar_matchers()
        for result in verify_results:
            self._trees[result.sequence_id].commit_result(result)

    def run_deferred_updates(self) -> None:
        """Call this once a message is handled and any response is sent."""
        for proposer in self._proposers:
            proposer.run_deferred_updates()

    def draft_ahead(self) -> bool:
        """Run one step of a batched proposer while the target verifies. Return False if none has work to do."""
        return any(proposer.try_step_ahead(self._next_request_time) for proposer in self._batched_proposers)

    def _attach_grammar_matchers(self) -> None:
        """Give each newly compiled matcher to its tree. Until then, or after a failure, drafts are unconstrained."""
        compiled_ids = [sequence_id for sequence_id, future in self._grammar_futures.items() if future.done()]
        for sequence_id in compiled_ids:
            future = self._grammar_futures.pop(sequence_id)
            if not future.exception():
                self._trees[sequence_id].attach_grammar_matcher(future.result())

    def _grow_trees(self, trees: Sequence[DraftTree], request: DraftRequest, deadline: float) -> None:
        """Let each batched proposer step for as long as it chooses to, and select the nodes to propose."""
        selector = NodeSelector(trees, request)
        path_probs = selector.select_nodes()
        for proposer in self._batched_proposers:
            proposer.begin_request(request)
            while proposer.try_step(request, compute_min_path_prob(path_probs, request.costs), deadline):
                path_probs = selector.select_nodes()
