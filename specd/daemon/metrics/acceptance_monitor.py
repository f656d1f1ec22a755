"""Detects when speculative decoding has given no speedup for a while, and reports the reason."""

import logging

from specd.ipc.messages import SequenceOutput

WINDOW_STEPS = 200  # evaluated together. A step counts once for each of its sequences with speculation enabled.
MIN_ACCEPTED_TOKENS_PER_STEP = 0.02
MIN_VERIFY_STEP_FRACTION = 0.1  # up to this fraction of steps with draft tokens, speculation counts as paused
MIN_DRAFT_MODEL_STEP_FRACTION = 0.3  # below this fraction of steps with a draft pass, the model counts as disabled

LOW_ACCEPTANCE_NOTE = "Speculation has recently given no speedup: the target accepted almost no draft tokens."
PAUSED_NOTE = "Speculation is paused: at the recent load and on those texts, verifying drafts cost more than it saved."
DRAFT_MODEL_DISABLED_NOTE = (
    "The draft model is mostly disabled, since it takes more time than it saves. Draft tokens come from n-gram lookup."
)

log = logging.getLogger("specd.drafting")


class AcceptanceMonitor:
    """`note` is the reason for low acceptance in the last complete window, or None."""

    def __init__(self, has_draft_model: bool) -> None:
        self.note: str | None = None
        self._has_draft_model = has_draft_model
        self._logged_notes: set[str] = set()
        self._reset_window()

    def record_output(self, output: SequenceOutput, draft_model_ran: bool) -> None:
        self._step_count += 1
        self._num_accepted_tokens += output.num_accepted_tokens
        if output.num_draft_tokens:
            self._verify_step_count += 1
        if draft_model_ran:
            self._draft_model_step_count += 1
        has_recovered = self._num_accepted_tokens >= MIN_ACCEPTED_TOKENS_PER_STEP * WINDOW_STEPS
        if has_recovered and self.note != DRAFT_MODEL_DISABLED_NOTE:
            self.note = None
        if self._step_count == WINDOW_STEPS:
            self.note = self._evaluate_window()
            self._reset_window()
            self._log_note()

    def _reset_window(self) -> None:
        self._step_count = 0
        self._verify_step_count = 0
        self._draft_model_step_count = 0
        self._num_accepted_tokens = 0

    def _evaluate_window(self) -> str | None:
        accepted_tokens_per_step = self._num_accepted_tokens / WINDOW_STEPS
        if accepted_tokens_per_step < MIN_ACCEPTED_TOKENS_PER_STEP:
            is_paused = self._verify_step_count / WINDOW_STEPS <= MIN_VERIFY_STEP_FRACTION
            return PAUSED_NOTE if is_paused else LOW_ACCEPTANCE_NOTE
        is_lookup_sufficient = accepted_tokens_per_step > 1  # the output is a copy, so no model is needed
        is_model_disabled = self._draft_model_step_count / WINDOW_STEPS < MIN_DRAFT_MODEL_STEP_FRACTION
        if self._has_draft_model and is_model_disabled and not is_lookup_sufficient:
            return DRAFT_MODEL_DISABLED_NOTE
        return None

    def _log_note(self) -> None:
        """Log each note only once, since the conditions alternate with the load."""
        if self.note and self.note not in self._logged_notes:
            self._logged_notes.add(self.note)
            log.warning("%s specd status shows whether that persists.", self.note)
