"""Counts tokens, steps and latencies. Results, the log, the status report and Prometheus all read these counts."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specd.api.results import Result
from specd.daemon.metrics.draft_counter import DraftCounter
from specd.errors import Error
from specd.ipc.messages import FINISH_LENGTH, FINISH_STOP, SequenceOutput, StepOutput

RECENT_STEP_COUNT = 100  # the window of the acceptance rate and the throughput in the status report
SECONDS_BUCKETS = [factor * 10.0**exponent for exponent in range(-3, 4) for factor in (1, 2, 5)]
TOKEN_BUCKETS = [factor * 10**exponent for exponent in range(6) for factor in (1, 2, 5)]
FINISH_ABORT = "abort"
FINISH_ERROR = "error"


class Histogram:
    """`counts[i]` is the number of values up to `upper_bounds[i]` and in no earlier bucket. The last is unbounded."""

    def __init__(self, upper_bounds: Sequence[float]) -> None:
        self.upper_bounds = upper_bounds
        self.counts = [0] * (len(upper_bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.upper_bounds, value)] += 1
        self.sum += value


class ModelStats:
    """The cumulative counts under one served model name."""

    def __init__(self) -> None:
        self.created_timestamp = time.time()
        self.num_prompt_tokens = 0  # of the requests that produced a token
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.num_drafts = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self.draft_counter = DraftCounter()
        self.finished_counts = dict.fromkeys((FINISH_STOP, FINISH_LENGTH, FINISH_ABORT, FINISH_ERROR), 0)
        self.queue_seconds = Histogram(SECONDS_BUCKETS)
        self.prefill_seconds = Histogram(SECONDS_BUCKETS)
        self.first_token_seconds = Histogram(SECONDS_BUCKETS)
        self.inter_token_seconds = Histogram(SECONDS_BUCKETS)
        self.decode_seconds = Histogram(SECONDS_BUCKETS)
        self.seconds_per_output_token = Histogram(SECONDS_BUCKETS)
        self.end_to_end_seconds = Histogram(SECONDS_BUCKETS)
        self.prompt_lengths = Histogram(TOKEN_BUCKETS)
        self.output_lengths = Histogram(TOKEN_BUCKETS)

    def add_tokens(self, num_output_tokens: int, num_draft_tokens: int, num_accepted_tokens: int) -> None:
        """Count the tokens of one sequence in one step."""
        self.num_output_tokens += num_output_tokens
        if num_draft_tokens:
            self.num_drafts += 1
        self.num_draft_tokens += num_draft_tokens
        self.num_accepted_tokens += num_accepted_tokens

    def add_prefill(self, result: Result) -> None:
        """Count the prompt of `result`, which has just received its first token."""
        self.num_prompt_tokens += result.prompt_tokens
        self.num_cached_tokens += result.stats.cached_tokens
        self.queue_seconds.observe(result.stats.queue_seconds)
        self.prefill_seconds.observe(result.stats.prefill_seconds)
        self.first_token_seconds.observe(result.stats.first_token_seconds)

    def add_outcome(self, outcome: Result | Error | None, elapsed_seconds: float) -> None:
        if not isinstance(outcome, Result):
            self.finished_counts[FINISH_ABORT if outcome is None else FINISH_ERROR] += 1
            return
        self.finished_counts[FINISH_LENGTH if outcome.finish_reason == FINISH_LENGTH else FINISH_STOP] += 1
        self.end_to_end_seconds.observe(elapsed_seconds)
        self.decode_seconds.observe(outcome.stats.decode_seconds)
        self.prompt_lengths.observe(outcome.prompt_tokens)
        self.output_lengths.observe(len(outcome.token_ids))
        if outcome.stats.tokens_per_second:
            self.seconds_per_output_token.observe(1 / outcome.stats.tokens_per_second)


@dataclass(slots=True)
class StepStats:
    """The counts of one step, summed over its sequences."""

    num_output_tokens: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    seconds: float = 0.0


class EngineStats:
    """Everything that the daemon has counted since it started.

    A reload can change the served model name, which is a Prometheus label, so `by_model_name` keeps the names apart.
    """

    def __init__(self, model_name: str) -> None:
        self.by_model_name: dict[str, ModelStats] = {}
        self.select_model(model_name)
        self._step_count = 0
        self._proposal_count = 0
        self._drafted_ahead_count = 0
        self._step_seconds = {"target": 0.0, "draft": 0.0, "other": 0.0}
        self._request_seconds = {"queue": 0.0, "prefill": 0.0, "decode": 0.0}  # of completed requests
        self._current_step = StepStats()
        self._recent_steps: deque[StepStats] = deque(maxlen=RECENT_STEP_COUNT)
        self._previous_step_end_time: float | None = None  # None after the target has been idle

    def select_model(self, model_name: str) -> None:
        """Count under `model_name` from now on."""
        self._model_stats = self.by_model_name.setdefault(model_name, ModelStats())

    def record_output(self, result: Result, output: SequenceOutput, num_output_tokens: int) -> None:
        """Count `output` in `result.stats` and in the totals.

        Only its first `num_output_tokens` tokens count. The others follow a stop string, and are not in `result`.
        """
        num_accepted_tokens = min(output.num_accepted_tokens, num_output_tokens)
        result.stats.rounds += 1
        result.stats.drafted += output.num_draft_tokens
        result.stats.accepted += num_accepted_tokens
        if result.stats.rounds == 1:
            result.stats.cached_tokens = output.num_cached_tokens
        self._model_stats.add_tokens(num_output_tokens, output.num_draft_tokens, num_accepted_tokens)
        self._model_stats.draft_counter.record_outcomes(result.stats, output.draft_outcomes, num_output_tokens)
        self._current_step.num_output_tokens += num_output_tokens
        self._current_step.num_draft_tokens += output.num_draft_tokens
        self._current_step.num_accepted_tokens += num_accepted_tokens

    def record_prefill(self, result: Result, queue_seconds: float, elapsed_seconds: float) -> None:
        """Time the first output of `result`, after `record_output`. `elapsed_seconds` is since the request arrived."""
        result.stats.queue_seconds = queue_seconds
        result.stats.prefill_seconds = elapsed_seconds - queue_seconds
        result.stats.first_token_seconds = elapsed_seconds
        self._model_stats.add_prefill(result)

    def record_decode(self, result: Result, inter_token_seconds: float, elapsed_seconds: float) -> None:
        """Time a later output of `result`, which came `inter_token_seconds` after the previous one."""
        result.stats.decode_seconds = elapsed_seconds - result.stats.first_token_seconds
        result.stats.tokens_per_second = (len(result.token_ids) - 1) / result.stats.decode_seconds
        self._model_stats.inter_token_seconds.observe(inter_token_seconds)

    def record_step(self, step: StepOutput, has_more_work: bool) -> None:
        """Count `step`, with the outputs recorded since the previous step.

        With `has_more_work`, the time until the next step starts counts towards that step.
        """
        self._step_count += 1
        self._proposal_count += step.proposal_count
        self._drafted_ahead_count += step.drafted_ahead_count

        seconds = step.end_time - (self._previous_step_end_time or step.start_time)
        self._previous_step_end_time = step.end_time if has_more_work else None
        target_seconds = step.target_pass.end_time - step.target_pass.start_time
        # The target did not wait for the part of a draft pass that ran before the step.
        draft_seconds = sum(
            max(0, timing.end_time - max(timing.start_time, step.start_time)) for timing in step.draft_passes
        )
        self._step_seconds["target"] += target_seconds
        self._step_seconds["draft"] += draft_seconds
        self._step_seconds["other"] += seconds - target_seconds - draft_seconds

        self._current_step.seconds = seconds
        self._recent_steps.append(self._current_step)
        self._current_step = StepStats()

    def record_idle(self) -> None:
        """Exclude the time until the next step starts, since the target has no work or is down."""
        self._previous_step_end_time = None

    def record_outcome(self, outcome: Result | Error | None, elapsed_seconds: float) -> None:
        """Count a request that ended `elapsed_seconds` after its arrival. `outcome` is None if it was cancelled."""
        self._model_stats.add_outcome(outcome, elapsed_seconds)
        if isinstance(outcome, Result):
            self._request_seconds["queue"] += outcome.stats.queue_seconds
            self._request_seconds["prefill"] += outcome.stats.prefill_seconds
            self._request_seconds["decode"] += outcome.stats.decode_seconds

    def get_status(self) -> dict[str, Any]:
        """Return the statistics fields of the status report."""
        num_output_tokens = sum(step.num_output_tokens for step in self._recent_steps)
        num_draft_tokens = sum(step.num_draft_tokens for step in self._recent_steps)
        num_accepted_tokens = sum(step.num_accepted_tokens for step in self._recent_steps)
        seconds = sum(step.seconds for step in self._recent_steps)
        return {
            "acceptance": num_accepted_tokens / num_draft_tokens if num_draft_tokens else None,
            "tokens_per_second": num_output_tokens / seconds if seconds else None,
            "totals": self._get_totals(),
            "seconds": dict(self._step_seconds),
            "request_seconds": dict(self._request_seconds),
        }

    def _get_totals(self) -> dict[str, int]:
        models = self.by_model_name.values()
        finished_counts = [model.finished_counts for model in models]
        return {
            "requests": sum(sum(counts.values()) for counts in finished_counts),
            "tokens": sum(model.num_output_tokens for model in models),
            "rounds": self._step_count,
            "drafted": sum(model.num_draft_tokens for model in models),
            "accepted": sum(model.num_accepted_tokens for model in models),
            "verdicts": self._proposal_count,
            "hits": self._drafted_ahead_count,
            "completed": sum(counts[FINISH_STOP] + counts[FINISH_LENGTH] for counts in finished_counts),
        }
