"""The draft process's event loop. On the target's cores, it computes only between a request and its response."""

import gc
import time

from msgspec.structs import replace

from specd.draft_proc.draft_worker import DraftWorker
from specd.draft_proc.kernels.loader import prepare_kernels
from specd.draft_proc.proposers.base import ProposerContext
from specd.draft_proc.translation.vocabulary_map import load_vocabulary_map
from specd.ipc.channel import Channel, poll_channels
from specd.ipc.messages import (
    CloseSequence,
    CommitTokens,
    ConnectTarget,
    DraftRequest,
    LoadDraft,
    OpenSequence,
    Ping,
    WorkerReady,
)
from specd.worker.bootstrap import connect_to_daemon, load_model, report_loading
from specd.worker.polling import MAX_POLLING_SECONDS, has_spare_cores, is_on_device
from specd.worker.timed_backend import TimedBackend, TimedHeadBackend

# The kernel often wakes ZeroMQ's I/O threads and the target on the sender's core, which must then be free for them.
DELIVERY_SECONDS = 0.0003
MAX_DELIVERY_FRACTION = 0.1  # of the target's pass, in which the deferred updates must end too


class DraftProcess:
    """Connects a DraftWorker to the daemon and to the current target."""

    def __init__(self, daemon: Channel, load_message: LoadDraft) -> None:
        self._daemon = daemon
        self._target: Channel | None = None
        self._epoch = 0
        self._drafts_ahead = load_message.draft_ahead
        self._backend: TimedBackend | None = None
        self._allows_polling = has_spare_cores()
        self._is_polling = False
        self._polling_end_time = 0.0
        context = ProposerContext(load_message.proposer_config)
        if model_spec := load_message.model_spec:
            self._backend = load_model(daemon, model_spec)
            self._allows_polling &= is_on_device(model_spec, self._backend)
            vocabulary_map = None
            if target := load_message.target_tokenizer:
                with report_loading(daemon, model_spec.name):
                    vocabulary_map = load_vocabulary_map(target.open_checkpoint(), model_spec.checkpoint)
            head_backend = self._backend if isinstance(self._backend, TimedHeadBackend) else None
            context = ProposerContext(
                load_message.proposer_config,
                None if head_backend else self._backend,
                self._backend.warm_pass_seconds,
                head_backend=head_backend,
                truncates_prompt=not is_on_device(model_spec, self._backend) and not load_message.draft_ahead,
                vocabulary_map=vocabulary_map,
                pipelined_backend=self._backend if self._backend.is_pipelined else None,
            )
        with report_loading(daemon, "n-gram lookup") as report_progress:
            prepare_kernels(report_progress)
        self._worker = DraftWorker(context)
        gc.freeze()  # no collection in a step traverses the libraries' objects

    def run_forever(self) -> None:
        self._daemon.send(WorkerReady(self._backend.max_pass_seconds if self._backend else 0.0))
        has_work_ahead = False
        while True:
            channels = [self._daemon, self._target] if self._target else [self._daemon]
            polling_seconds = 0.0 if has_work_ahead else self._polling_end_time - time.monotonic()
            channel = poll_channels(channels, not has_work_ahead, polling_seconds)
            if channel:
                self._handle_message(channel)
                has_work_ahead = self._drafts_ahead
            else:
                has_work_ahead = self._worker.draft_ahead()

    def _handle_message(self, channel: Channel) -> None:
        message = channel.receive()
        match message:
            case ConnectTarget():
                if self._target:
                    self._target.close()
                self._worker.close_all_sequences()
                self._target = Channel(message.address.endpoint, bind=True)
                self._epoch = message.address.epoch
            case Ping():
                self._daemon.send(message)
            case OpenSequence():
                self._worker.open_sequence(message)
            case CloseSequence():
                self._worker.close_sequence(message.sequence_id)
            case CommitTokens():
                self._worker.commit_tokens(message.verify_results)
                self._worker.run_deferred_updates()
                self._extend_polling()
            case DraftRequest() if message.epoch == self._epoch:
                response = self._worker.handle_draft_request(message)
                draft_passes = self._backend.drain_pass_timings() if self._backend else ()
                self._is_polling = self._allows_polling and message.has_idle_cores
                channel.send(replace(response, draft_passes=draft_passes, allows_polling=self._is_polling))
                if message.has_idle_cores:
                    time.sleep(min(DELIVERY_SECONDS, MAX_DELIVERY_FRACTION * message.pass_seconds))
                self._worker.run_deferred_updates()
                self._extend_polling()

    def _extend_polling(self) -> None:
        """Busy-wait for the message that follows the target's current forward pass."""
        if self._is_polling:
            self._polling_end_time = time.monotonic() + MAX_POLLING_SECONDS


def main() -> None:
    daemon, load_message = connect_to_daemon()
    DraftProcess(daemon, load_message).run_forever()


if __name__ == "__main__":
    main()
