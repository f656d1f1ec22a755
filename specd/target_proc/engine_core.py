"""The speculative decoding algorithm of the target process, one step at a time."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from specd.backends.protocol import ForwardOutput
from specd.ipc.messages import DraftResponse, SequenceAborted, SequenceOutput, StepOutput
from specd.target_proc.batch import ScheduledSequence, SchedulerOutput
from specd.target_proc.cost_model import CostModel
from specd.target_proc.draft_client import DraftClient
from specd.target_proc.model_runner import ModelRunner
from specd.target_proc.scheduler import Scheduler
from specd.worker.draft_budget import DraftBudget
from specd.worker.timed_backend import TimedBackend


@dataclass(slots=True)
class _FinishedStep:
    scheduler_output: SchedulerOutput
    draft_budget: DraftBudget
    draft: DraftResponse | None
    outputs: list[SequenceOutput | SequenceAborted]
    start_time: float
    draft_end_time: float
    end_time: float
    is_draft_overdue: bool


class EngineCore:
    """Runs steps over the sequences of `scheduler`. Without a `draft_client`, they are plain decoding steps.

    With a pipelined backend, whatever the next pass does not depend on is done while a pass runs. So `send_output` gets
    the output of a decode step during the following step, or from `report_last_step`.
    """

    def __init__(
        self,
        backend: TimedBackend,
        scheduler: Scheduler,
        cost_model: CostModel,
        send_output: Callable[[StepOutput], None],
        clock: Callable[[], float] = time.monotonic,
        taps_states: bool = False,
    ) -> None:
        self.draft_client: DraftClient | None = None
        self._backend = backend
        self._scheduler = scheduler
        self._model_runner = ModelRunner(backend, taps_states)
        self._cost_model = cost_model
        self._send_output = send_output
        self._clock = clock
        self._unreported_step: _FinishedStep | None = None
        # The next step's budget, if it was computed during the last pass, with the limits that it is valid for.
        self._prepared_budget: tuple[tuple[int, int], DraftBudget] | None = None

    def step(self) -> None:
        """Run one step for the scheduled sequences: propose, verify, commit."""
        start_time = self._clock()
        scheduler_output = self._scheduler.schedule()
        draft_budget = self._take_draft_budget(scheduler_output)
        draft = self.draft_client.request_proposals(scheduler_output, draft_budget) if self.draft_client else None
        draft_end_time = self._clock()

        batch = self._scheduler.build_batch(scheduler_output, draft.proposals if draft else (), draft_budget.costs)
        outputs = self._model_runner.verify_batch(batch, self._run_forward_pass(scheduler_output, batch))
        self._scheduler.update(batch, outputs)

        is_draft_overdue = self.draft_client is not None and self.draft_client.is_response_pending
        self._unreported_step = _FinishedStep(
            scheduler_output, draft_budget, draft, outputs, start_time, draft_end_time, self._clock(), is_draft_overdue
        )
        if not (self._backend.is_pipelined and scheduler_output.is_decode_only):  # a first token waits for no draft
            self.report_last_step()

    def report_last_step(self) -> None:
        """Send the output of the last step and update the cost model, unless that is done."""
        step, self._unreported_step = self._unreported_step, None
        if step is None:
            return
        (target_pass,) = self._backend.drain_pass_timings()
        step_output = StepOutput(
            outputs=tuple(step.outputs),
            start_time=step.start_time,
            draft_end_time=step.draft_end_time,
            end_time=step.end_time,
            target_pass=target_pass,
            draft_passes=step.draft.draft_passes if step.draft else (),
            proposal_count=len(step.draft.proposals) if step.draft else 0,
            drafted_ahead_count=step.draft.drafted_ahead_count if step.draft else 0,
            draft_overdue=step.is_draft_overdue,
        )
        # The latency of prefill says little about that of decode, and a preempted sequence was not in the pass.
        if step.scheduler_output.is_decode_only and len(step.outputs) == len(step.scheduler_output.decoding):
            self._record_cost(step, step_output)
        self._send_output(step_output)

    def _run_forward_pass(self, scheduler_output: SchedulerOutput, batch: list[ScheduledSequence]) -> ForwardOutput:
        spans = [scheduled.span for scheduled in batch]
        if not self._backend.is_pipelined:
            return self._backend.forward(spans)
        pending_pass = self._backend.launch_forward(spans)
        self.report_last_step()
        if self.draft_client:
            self.draft_client.send_committed_tokens(scheduler_output)
        if scheduler_output.is_decode_only:
            self._prepared_budget = self._get_budget_limits(scheduler_output), self._compute_budget(scheduler_output)
        return pending_pass.wait()

    def _take_draft_budget(self, scheduler_output: SchedulerOutput) -> DraftBudget:
        prepared, self._prepared_budget = self._prepared_budget, None
        if prepared:
            (prepared_count, prepared_max_tokens), draft_budget = prepared
            sequence_count, max_draft_tokens = self._get_budget_limits(scheduler_output)
            if sequence_count == prepared_count and max_draft_tokens <= prepared_max_tokens:
                return draft_budget
        return self._compute_budget(scheduler_output)

    def _compute_budget(self, scheduler_output: SchedulerOutput) -> DraftBudget:
        sequence_count, max_draft_tokens = self._get_budget_limits(scheduler_output)
        return self._cost_model.get_draft_budget(
            sequence_count=sequence_count,
            num_context_tokens=sum(len(sequence.token_ids) for sequence in scheduler_output.decoding),
            max_draft_tokens=max_draft_tokens,
        )

    def _get_budget_limits(self, scheduler_output: SchedulerOutput) -> tuple[int, int]:
        """Return the number of decoding sequences, and the maximum number of draft tokens over all of them."""
        max_draft_tokens = sum(scheduler_output.max_draft_tokens.values()) if self.draft_client else 0
        return len(scheduler_output.decoding), max_draft_tokens

    def _record_cost(self, step: _FinishedStep, step_output: StepOutput) -> None:
        sequence_count = len(step.scheduler_output.decoding)
        token_count = sum(len(output.token_ids) if isinstance(output, SequenceOutput) else 1 for output in step.outputs)
        if step.draft:
            self._cost_model.record_draft(step_output, step.draft_budget, sequence_count, token_count)
        step_seconds = step.end_time - step.start_time
        self._cost_model.record_step(sequence_count, step_output.target_pass, step_seconds, token_count)
