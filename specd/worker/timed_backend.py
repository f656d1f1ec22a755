"""A backend wrapper that records the timing of each forward pass."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from specd.backends.pipelining import PendingPass, PipelinedBackend
from specd.backends.protocol import Backend, ForwardOutput, HeadBackend, HiddenStateBackend, Span
from specd.ipc.messages import ForwardPassTiming

MAX_RECORDED_PASSES = 1000
WARM_UP_PASS_COUNT = 2  # the first takes page faults, so it is not representative


class TimedBackend:
    """Warms up `backend`, and then forwards every call to it."""

    def __init__(self, backend: Backend, clock: Callable[[], float] = time.monotonic) -> None:
        self._backend = backend
        self._clock = clock
        self._pass_timings: deque[ForwardPassTiming] = deque(maxlen=MAX_RECORDED_PASSES)
        self._last_end_time = 0.0
        self.is_pipelined = isinstance(backend, PipelinedBackend)
        self.limits = backend.limits
        self.can_allocate = backend.can_allocate
        self.get_reusable_length = backend.get_reusable_length
        self.copy_prefix = backend.copy_prefix
        self.compact_tree = backend.compact_tree
        self.free_slot = backend.free_slot
        self.close = backend.close
        self.warm_pass_seconds = self._warm_up()
        self.max_pass_seconds = self.limits.max_latency_ratio * self.warm_pass_seconds

    def forward(self, spans: Sequence[Span]) -> ForwardOutput:
        start_time = self._clock()
        logits_output = self._backend.forward(spans)
        self.record_pass(spans, start_time)
        return logits_output

    def launch_forward(self, spans: Sequence[Span]) -> PendingPass:
        """Start a forward pass without waiting for it. This requires `is_pipelined`."""
        launch_time = self._clock()
        return _TimedPass(self, cast(PipelinedBackend, self._backend).launch_forward(spans), spans, launch_time)

    def record_pass(self, spans: Sequence[Span], launch_time: float) -> None:
        """Record that the pass over `spans` has just ended. It started once the previous pass had ended."""
        start_time = max(launch_time, self._last_end_time)
        self._last_end_time = self._clock()
        token_count = sum([span.num_scheduled_tokens for span in spans])
        self._pass_timings.append(ForwardPassTiming(start_time, self._last_end_time, token_count))

    def get_hidden_states(self) -> Any:
        """Return the states of the last pass. The backend must be a head, or a target with tapped layers."""
        return cast(HiddenStateBackend, self._backend).get_hidden_states()

    def drain_pass_timings(self) -> tuple[ForwardPassTiming, ...]:
        """Return the timings of the forward passes since the last call."""
        timings = tuple(self._pass_timings)
        self._pass_timings.clear()
        return timings

    def _warm_up(self) -> float:
        """Run the smallest forward passes, and return the shortest latency in seconds."""
        for position in range(WARM_UP_PASS_COUNT):
            self.forward([self._create_warm_up_span(position)])
        self.free_slot(0)
        return min(timing.end_time - timing.start_time for timing in self.drain_pass_timings())

    def _create_warm_up_span(self, position: int) -> Span:
        return Span(slot=0, start=position, token_ids=[0])


@dataclass(slots=True)
class _TimedPass:
    backend: TimedBackend
    pending_pass: PendingPass
    spans: Sequence[Span]
    launch_time: float

    def wait(self) -> ForwardOutput:
        logits_output = self.pending_pass.wait()
        self.backend.record_pass(self.spans, self.launch_time)
        return logits_output


class TimedHeadBackend(TimedBackend):
    """The same for a draft head."""

    def __init__(self, backend: HeadBackend) -> None:
        self.config = backend.config
        self.project_states = backend.project_states
        self.add_markov_term = backend.add_markov_term
        super().__init__(backend)

    def _create_warm_up_span(self, position: int) -> Span:
        block = self.config.block
        if block is None:
            return super()._create_warm_up_span(position)
        return Span(slot=0, start=0, token_ids=[0] * block.size, num_logits=block.draft_token_count)
