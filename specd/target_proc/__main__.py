"""The main loop of the target process: handle the daemon's messages, run a step, and send its output."""

from concurrent.futures import Future

from specd.checkpoint.fingerprint import compute_weights_digest
from specd.errors import Error
from specd.ipc.channel import Channel
from specd.ipc.messages import (
    AddRequest,
    CancelSequence,
    ConnectDraft,
    DraftAddress,
    LoadTarget,
    SequenceAborted,
    WorkerReady,
)
from specd.sampling.grammar_matcher import GrammarMatcher, compile_grammar_async
from specd.sampling.grammar_tokenizer import register_snapshot
from specd.target_proc.cost_model import CostModel
from specd.target_proc.draft_client import DraftClient
from specd.target_proc.engine_core import EngineCore
from specd.target_proc.scheduler import Scheduler
from specd.worker.bootstrap import connect_to_daemon, load_model, report_loading
from specd.worker.polling import is_on_device
from specd.worker.timed_backend import TimedBackend

GRAMMAR_POLL_SECONDS = 0.002  # between checks for a compiled grammar, while no sequence is running


class TargetLoop:
    """Connects an EngineCore to the daemon and the draft process."""

    def __init__(self, daemon: Channel, backend: TimedBackend, load_message: LoadTarget) -> None:
        self._daemon = daemon
        self._supports_trees = backend.limits.supports_trees
        self._scheduler = Scheduler(backend, load_message.max_draft_tokens)
        self._has_idle_cores = is_on_device(load_message.model_spec, backend)
        cost_model = CostModel(backend.limits, backend.warm_pass_seconds, self._has_idle_cores)
        taps_states = bool(load_message.model_spec.tapped_layers)
        self._core = EngineCore(backend, self._scheduler, cost_model, daemon.send, taps_states=taps_states)
        self._awaiting_grammar: dict[int, tuple[AddRequest, Future[GrammarMatcher]]] = {}  # by sequence id

    def run(self) -> None:
        while True:
            self._add_compiled_requests()
            if not self._scheduler.sequences:
                self._core.report_last_step()
            message = self._daemon.receive(timeout_seconds=self._get_poll_timeout())
            if message is not None:
                self._handle_message(message)
            elif self._scheduler.sequences:
                self._core.step()

    def _get_poll_timeout(self) -> float | None:
        if self._scheduler.sequences:
            return 0
        return GRAMMAR_POLL_SECONDS if self._awaiting_grammar else None

    def _handle_message(self, message: AddRequest | CancelSequence | ConnectDraft) -> None:
        match message:
            case AddRequest():
                self._add_request(message)
            case CancelSequence():
                self._cancel_sequence(message.sequence_id)
            case ConnectDraft():
                self._connect_draft(message.address)

    def _add_request(self, request: AddRequest) -> None:
        if not request.grammar:
            self._scheduler.add_request(request)
            return
        token_ids = request.prompt_token_ids + request.output_token_ids
        future = compile_grammar_async(request.grammar, len(request.prompt_token_ids), token_ids, request.client_id)
        self._awaiting_grammar[request.sequence_id] = (request, future)

    def _add_compiled_requests(self) -> None:
        """Schedule the requests whose grammar has been compiled, and abort those for which that failed."""
        for request, future in list(self._awaiting_grammar.values()):
            if not future.done():
                continue
            del self._awaiting_grammar[request.sequence_id]
            try:
                self._scheduler.add_request(request, future.result())
            except Error as error:
                self._daemon.send(SequenceAborted(request.sequence_id, str(error)))

    def _cancel_sequence(self, sequence_id: int) -> None:
        if sequence_id in self._awaiting_grammar:
            _, future = self._awaiting_grammar.pop(sequence_id)
            future.cancel()
        else:
            self._scheduler.remove_sequence(sequence_id)

    def _connect_draft(self, address: DraftAddress | None) -> None:
        if self._core.draft_client:
            self._core.draft_client.close()
        self._core.draft_client = DraftClient(address, self._supports_trees, self._has_idle_cores) if address else None


def main() -> None:
    daemon, load_message = connect_to_daemon()
    model_spec = load_message.model_spec
    backend = load_model(daemon, model_spec)
    with report_loading(daemon, model_spec.name) as report_progress:
        weights_digest = compute_weights_digest(model_spec.checkpoint, report_progress)
    register_snapshot(model_spec.path, dict(load_message.small_files))
    daemon.send(WorkerReady(backend.max_pass_seconds, weights_digest))
    TargetLoop(daemon, backend, load_message).run()


if __name__ == "__main__":
    main()
