"""Records the work of the three processes as one Chrome trace, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from specd.ipc.messages import SequenceOutput, StepOutput

DAEMON_PID = 1
TARGET_PID = 2
DRAFT_PID = 3
PROCESS_NAMES = {DAEMON_PID: "daemon", TARGET_PID: "target", DRAFT_PID: "draft"}


class TraceRecorder:
    def __init__(self) -> None:
        self._steps: list[tuple[StepOutput, float, float]] = []

    def record_step(self, step_output: StepOutput, receive_time: float, done_time: float) -> None:
        """Record a step whose output the daemon handled from `receive_time` to `done_time`."""
        self._steps.append((step_output, receive_time, done_time))

    def to_json(self) -> str:
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            for pid, name in PROCESS_NAMES.items()
        ]
        for step_output, receive_time, done_time in self._steps:
            events += self._create_worker_events(step_output)
            events.append(self._create_event(DAEMON_PID, "text and replies", receive_time, done_time))
        return json.dumps({"traceEvents": events})

    def _create_worker_events(self, step: StepOutput) -> Iterator[dict[str, Any]]:
        """Yield the events of the target and the draft process. Their names and arguments are a public format."""
        outputs = [output for output in step.outputs if isinstance(output, SequenceOutput)]
        drafted = sum(output.num_draft_tokens for output in outputs)
        accepted = sum(output.num_accepted_tokens for output in outputs)
        yield self._create_event(
            TARGET_PID, "round", step.start_time, step.end_time, drafted=drafted, accepted=accepted
        )
        if step.proposal_count:
            yield self._create_event(TARGET_PID, "wait for the draft", step.start_time, step.draft_end_time)
        start_time, end_time, token_count = step.target_pass
        yield self._create_event(TARGET_PID, "pass", start_time, end_time, rows=token_count)
        for start_time, end_time, token_count in step.draft_passes:
            name = "step" if end_time > step.start_time else "step ahead"
            yield self._create_event(DRAFT_PID, name, start_time, end_time, rows=token_count)

    def _create_event(self, pid: int, name: str, start_time: float, end_time: float, **args: int) -> dict[str, Any]:
        """Return a complete event, with times in microseconds since the start of the first step."""
        first_step, _, _ = self._steps[0]
        return {
            "ph": "X",
            "name": name,
            "pid": pid,
            "tid": pid,
            "ts": 1e6 * (start_time - first_step.start_time),
            "dur": 1e6 * (end_time - start_time),
            "args": args,
        }
