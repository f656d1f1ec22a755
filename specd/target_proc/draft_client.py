"""The target's connection to one draft process. A slow, dead or faulty draft process costs the target only time."""

import logging
import time
from collections.abc import Callable

import msgspec

from specd.ipc.channel import Channel, poll_channels
from specd.ipc.codec import MalformedMessageError
from specd.ipc.messages import (
    CloseSequence,
    CommitTokens,
    DraftAddress,
    DraftRequest,
    DraftResponse,
    OpenSequence,
    VerifyResult,
)
from specd.target_proc.batch import SchedulerOutput
from specd.target_proc.sequence import Sequence
from specd.worker.draft_budget import DraftBudget
from specd.worker.polling import MAX_POLLING_SECONDS

MIN_TIMEOUT_SECONDS = 0.25  # so that a draft process that is only waiting for a core does not time out
MAX_TIMEOUT_PASSES = 12  # in target forward passes: well below the daemon's threshold for a hung target


class DraftClient:
    def __init__(
        self,
        address: DraftAddress,
        supports_trees: bool,
        has_idle_cores: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.is_response_pending = False
        self._channel = Channel(address.endpoint)
        self._epoch = address.epoch
        self._supports_trees = supports_trees
        self._has_idle_cores = has_idle_cores
        self._is_polling = False
        self._clock = clock
        self._step_id = 0
        self._num_sent_tokens: dict[int, int] = {}  # by the id of each sequence that is open in the draft process

    def request_proposals(self, scheduler_output: SchedulerOutput, draft_budget: DraftBudget) -> DraftResponse | None:
        """Return the draft for the scheduled sequences, or None if none is needed or it does not arrive in time.

        While an earlier request has no response, this sends nothing and does not wait.
        """
        if self.is_response_pending:
            self._wait_for_response(timeout_seconds=0)  # a late response is discarded
        if self.is_response_pending:
            return None
        max_draft_tokens = scheduler_output.max_draft_tokens
        self._sync_open_sequences(scheduler_output.admitted)
        if len(draft_budget.costs) == 1 or not any(max_draft_tokens.values()):
            return None

        verify_results = [
            self._create_verify_result(sequence, count, sequence.unsent_states.drain_states())
            for sequence, count in max_draft_tokens.items()
            if count
        ]
        # Each accepted draft token saves at most one forward pass.
        max_saved_seconds = draft_budget.pass_seconds * min(max(max_draft_tokens.values()), MAX_TIMEOUT_PASSES)
        self._step_id += 1
        self.is_response_pending = True
        request = DraftRequest(
            step_id=self._step_id,
            epoch=self._epoch,
            verify_results=tuple(verify_results),
            supports_trees=self._supports_trees,
            costs=draft_budget.costs,
            seconds_per_token=draft_budget.seconds_per_token,
            pass_seconds=draft_budget.pass_seconds,
            time_limit_seconds=max_saved_seconds / 2,
            has_idle_cores=self._has_idle_cores,
        )
        self._channel.send(request)
        return self._wait_for_response(max(max_saved_seconds, MIN_TIMEOUT_SECONDS))

    def send_committed_tokens(self, scheduler_output: SchedulerOutput) -> None:
        """Send the tokens that no request has sent, so that the next request does not wait for them to be indexed."""
        if self.is_response_pending:
            return
        verify_results = [
            self._create_verify_result(sequence, count)
            for sequence, count in scheduler_output.max_draft_tokens.items()
            if count and self._num_sent_tokens[sequence.sequence_id] < len(sequence.token_ids)
        ]
        if verify_results:
            self._channel.send(CommitTokens(tuple(verify_results)))

    def close(self) -> None:
        self._channel.close()

    def _sync_open_sequences(self, admitted: list[Sequence]) -> None:
        """Open and close sequences in the draft process, so that exactly those of `admitted` that can use it are open.

        They are opened before their prefill, so that a draft model on separate cores can prefill concurrently.
        """
        sequences = {sequence.sequence_id: sequence for sequence in admitted if _can_use_draft(sequence)}
        if sequences.keys() == self._num_sent_tokens.keys():
            return
        for sequence_id in self._num_sent_tokens.keys() - sequences.keys():
            self._channel.send(CloseSequence(sequence_id))
            del self._num_sent_tokens[sequence_id]
        for sequence in sequences.values():
            if sequence.sequence_id not in self._num_sent_tokens:
                self._channel.send(_create_open_message(sequence))
                self._num_sent_tokens[sequence.sequence_id] = len(sequence.token_ids)

    def _create_verify_result(
        self, sequence: Sequence, max_draft_tokens: int, hidden_states: tuple[tuple[int, bytes], ...] = ()
    ) -> VerifyResult:
        """Return the tokens of `sequence` that the draft process lacks, and count them as sent."""
        position = self._num_sent_tokens[sequence.sequence_id]
        self._num_sent_tokens[sequence.sequence_id] = len(sequence.token_ids)
        return VerifyResult(
            sequence_id=sequence.sequence_id,
            position=position,
            token_ids=tuple(sequence.token_ids[position:]),
            acceptance_mask=sequence.acceptance_mask,
            max_draft_tokens=max_draft_tokens,
            num_remaining_tokens=sequence.num_remaining_tokens,
            top_tokens=sequence.top_tokens,
            hidden_states=hidden_states,
        )

    def _wait_for_response(self, timeout_seconds: float) -> DraftResponse | None:
        """Return the response to the last request, or None after `timeout_seconds`. Other messages are dropped."""
        deadline = self._clock() + timeout_seconds
        if self._is_polling:
            poll_channels([self._channel], block=False, polling_seconds=min(timeout_seconds, MAX_POLLING_SECONDS))
        while True:
            try:
                message = self._channel.receive(deadline - self._clock())
            except MalformedMessageError as error:
                logging.warning("Dropped a malformed message from the draft process: %s", error)
                message = _recover_empty_response(error.data)
            if isinstance(message, DraftResponse) and (message.step_id, message.epoch) == (self._step_id, self._epoch):
                self.is_response_pending = False
                self._is_polling = message.allows_polling
                return message
            if self._clock() >= deadline:
                return None


class _DraftResponseHeader(msgspec.Struct):
    """The fields that identify a DraftResponse."""

    type: str
    step_id: int
    epoch: int


def _recover_empty_response(data: bytes) -> DraftResponse | None:
    """Return a response without proposals if `data` is a DraftResponse with a valid header.

    The draft process responds once to each request, so ignoring a malformed response would end drafting permanently.
    """
    try:
        header = msgspec.msgpack.decode(data, type=_DraftResponseHeader)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return DraftResponse(header.step_id, header.epoch, ()) if header.type == DraftResponse.__name__ else None


def _can_use_draft(sequence: Sequence) -> bool:
    """Return whether `sequence` has space for a draft token and a bonus token, after the token that prefill yields."""
    remaining_count = sequence.num_remaining_tokens if sequence.request.speculation else 0
    return remaining_count >= 3 or (remaining_count == 2 and sequence.is_decoding)


def _create_open_message(sequence: Sequence) -> OpenSequence:
    request = sequence.request
    return OpenSequence(
        sequence_id=sequence.sequence_id,
        token_ids=tuple(sequence.token_ids),
        sampling_params=request.sampling_params,
        cache_salt=request.cache_salt,
        reference_token_ids=request.reference_token_ids,
        grammar=request.grammar,
        client_id=request.client_id,
        draft_prompt_token_ids=request.draft_prompt_token_ids,
    )
