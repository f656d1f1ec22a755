"""Turns the measured latency and output of past steps into the draft budget of the next."""

import math

import numpy as np

from specd.backends.protocol import BackendLimits
from specd.ipc.messages import ForwardPassTiming, StepOutput
from specd.target_proc.latency_model import LatencyModel
from specd.utils.moving_average import ExponentialMovingAverage
from specd.worker.draft_budget import DraftBudget

MAX_PATH_PROB = 0.98  # no draft token has more, so draft sizes that cost more for each token are never requested
MIN_TOKEN_COST = 0.005  # so that measurement noise never makes a draft token free
ATTENTION_PARITY_TOKENS = 4000  # attention over this much context may take as long as the rest of a forward pass
HOST_SECONDS_PER_TOKEN = 12e-6  # of Python in both workers, to propose, select and verify one more draft token

# The credit, in forward passes, that pays for drafts. Accepted draft tokens and each step add to it.
CREDIT_PER_STEP = 0.02  # so drafts that gain nothing slow decoding by this fraction
# A draft process on the target's cores often stalls. One long wait then suspends lookup for at most 15 steps.
MAX_CREDIT = 16.0
MIN_CREDIT = -0.3
DEVICE_CREDIT_LIMIT = 2.0  # of both signs, beside a target on a device
MAX_STEP_DEBIT = 1.0  # beside a device, so that the draft model's prefill does not use up the credit


class CostModel:
    def __init__(self, limits: BackendLimits, single_token_seconds: float, has_idle_cores: bool = False) -> None:
        self._latency_model = LatencyModel(limits, single_token_seconds)
        self._max_token_count = limits.max_logits_rows or limits.max_batched_tokens  # of a pass without prefill
        self._step_seconds = ExponentialMovingAverage(single_token_seconds)
        self._step_output_tokens = ExponentialMovingAverage(1)
        self._num_context_tokens = 0
        self._last_num_scheduled_tokens = 1
        self._last_num_draft_tokens = 0
        self._is_probing = False
        self._has_idle_cores = has_idle_cores
        self._max_lookup_credit = DEVICE_CREDIT_LIMIT if has_idle_cores else MAX_CREDIT
        self._lookup_credit = self._max_lookup_credit
        self._model_credit = MAX_CREDIT

    def get_draft_budget(self, sequence_count: int, num_context_tokens: int, max_draft_tokens: int) -> DraftBudget:
        """Return the budget of a step that decodes `sequence_count` sequences with `num_context_tokens` in total.

        It covers at most `max_draft_tokens` over all sequences. Call this once for each step.
        """
        if sequence_count:
            self._update_context_length(num_context_tokens)
        max_draft_tokens = min(max_draft_tokens, max(0, self._max_token_count - sequence_count))
        has_credit = self._lookup_credit >= 0 and self._model_credit >= 0
        max_draft_tokens = self._limit_for_probe(max_draft_tokens) if has_credit else 0
        # By number of draft tokens.
        latencies = self._latency_model.sample_latencies(sequence_count + max_draft_tokens)[sequence_count:]
        pass_seconds = latencies[0]
        # Capped at the value for plain decoding, so that slow drafting does not justify more drafting.
        measured_seconds_per_token = self._step_seconds.value / self._step_output_tokens.value
        seconds_per_token = min(measured_seconds_per_token, pass_seconds / max(1, sequence_count))
        counts = np.arange(len(latencies))
        token_cost = max(MIN_TOKEN_COST, HOST_SECONDS_PER_TOKEN / seconds_per_token)
        costs = (latencies - pass_seconds) / seconds_per_token + token_cost * counts
        max_count = np.flatnonzero(costs <= MAX_PATH_PROB * counts)[-1]
        return DraftBudget(tuple(costs[: max_count + 1].tolist()), float(seconds_per_token), float(pass_seconds))

    def record_step(
        self, sequence_count: int, target_pass: ForwardPassTiming, step_seconds: float, num_output_tokens: int
    ) -> None:
        """Learn from a step without prefill, which decoded `sequence_count` sequences."""
        self._latency_model.record_pass(target_pass.token_count, target_pass.end_time - target_pass.start_time)
        self._last_num_scheduled_tokens = target_pass.token_count
        self._last_num_draft_tokens = target_pass.token_count - sequence_count
        self._step_seconds.add(step_seconds)
        self._step_output_tokens.add(num_output_tokens)
        self._lookup_credit = min(self._lookup_credit + CREDIT_PER_STEP, self._max_lookup_credit)
        # The gain of a step varies less with more sequences.
        max_model_credit = max(DEVICE_CREDIT_LIMIT, MAX_CREDIT / sequence_count)
        self._model_credit = min(self._model_credit + CREDIT_PER_STEP, max_model_credit)

    def record_draft(
        self, step: StepOutput, draft_budget: DraftBudget, sequence_count: int, num_output_tokens: int
    ) -> None:
        """Account for a step without prefill that waited for a draft. Drafting is suspended while it has lost time.

        On shared cores, that concerns only lookup, as a model takes far longer than the round trip. Beside a device,
        the round trip can take a tenth of a pass, and with many sequences more than the draft saves.
        """
        saved_passes = num_output_tokens / sequence_count - 1
        step_seconds = step.end_time - step.start_time
        spent_seconds = step.draft_end_time - step.start_time
        if not self._has_idle_cores:
            if not step.draft_passes:
                spent_passes = spent_seconds / (step_seconds - spent_seconds)
                self._lookup_credit = max(self._lookup_credit + saved_passes - spent_passes, MIN_CREDIT)
            return
        draft_cost = draft_budget.costs[step.target_pass.token_count - sequence_count]
        spent_seconds += min(draft_cost * draft_budget.seconds_per_token, (step_seconds - spent_seconds) / 2)
        gain = max(saved_passes - spent_seconds / (step_seconds - spent_seconds), -MAX_STEP_DEBIT)
        if step.draft_passes:
            self._model_credit = max(self._model_credit + gain, -DEVICE_CREDIT_LIMIT)
        else:
            self._lookup_credit = max(self._lookup_credit + gain, -DEVICE_CREDIT_LIMIT)

    def _update_context_length(self, num_context_tokens: int) -> None:
        """Make the latency model as uncertain as the change in context length may have changed the latency."""
        ratio = (ATTENTION_PARITY_TOKENS + num_context_tokens) / (ATTENTION_PARITY_TOKENS + self._num_context_tokens)
        self._latency_model.add_uncertainty(math.log(ratio))
        self._num_context_tokens = num_context_tokens

    def _limit_for_probe(self, max_draft_tokens: int) -> int:
        """Return `max_draft_tokens`, limited to half of the last draft if this step is to measure a smaller pass.

        Sampling the latency curve explores larger passes, but never smaller ones. No two probes are consecutive.
        """
        probe_draft_tokens = self._last_num_draft_tokens // 2
        probe_tokens = self._last_num_scheduled_tokens - self._last_num_draft_tokens + probe_draft_tokens
        is_uncertain = self._latency_model.is_ratio_uncertain(self._last_num_scheduled_tokens, probe_tokens)
        self._is_probing = is_uncertain and not self._is_probing
        return min(max_draft_tokens, probe_draft_tokens) if self._is_probing else max_draft_tokens
