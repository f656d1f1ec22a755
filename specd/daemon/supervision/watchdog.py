"""Distinguishes a hung worker from a busy one.

Time is measured in polls and not by a clock, so neither a clock change nor a suspended daemon causes a timeout.
"""

import math

POLL_INTERVAL_SECONDS = 0.5
LOADING_IDLE_TIMEOUT_SECONDS = 10.0
# After loading, each timeout is the longer of a fixed time and a multiple of the worker's longest forward pass.
# The idle timeout needs that multiple too, since a worker that waits for an accelerator shows no activity.
IDLE_TIMEOUT_SECONDS = 3.0
IDLE_TIMEOUT_PASSES = 2
BUSY_TIMEOUT_SECONDS = 60.0
BUSY_TIMEOUT_PASSES = 60


class Watchdog:
    """Times out a worker that shows no activity (idle), or that is active but sends no message (busy)."""

    def __init__(self) -> None:
        self._idle_timeout_seconds = LOADING_IDLE_TIMEOUT_SECONDS
        self._busy_timeout_seconds = math.inf
        self._previous_activity: object = None
        self._idle_seconds = 0.0
        self._seconds_since_message = 0.0

    def use_serving_timeouts(self, max_pass_seconds: float) -> None:
        """Replace the timeouts for loading by those for a worker whose longest pass takes `max_pass_seconds`."""
        self._idle_timeout_seconds = max(IDLE_TIMEOUT_SECONDS, IDLE_TIMEOUT_PASSES * max_pass_seconds)
        self._busy_timeout_seconds = max(BUSY_TIMEOUT_SECONDS, BUSY_TIMEOUT_PASSES * max_pass_seconds)

    def reset_timers(self) -> None:
        self._idle_seconds = 0.0
        self._seconds_since_message = 0.0

    def poll(self, activity: object) -> str | None:
        """Advance the timers by POLL_INTERVAL_SECONDS, and return a description of the hang, or None.

        `activity` equals that of the previous poll if the worker has been idle since.
        """
        if activity == self._previous_activity:
            self._idle_seconds += POLL_INTERVAL_SECONDS
        else:
            self._idle_seconds = 0.0
        self._seconds_since_message += POLL_INTERVAL_SECONDS
        self._previous_activity = activity
        if self._idle_seconds >= self._idle_timeout_seconds:
            return f"hung: no activity for {self._idle_seconds:.0f} s"
        if self._seconds_since_message >= self._busy_timeout_seconds:
            return f"hung: one forward pass took over {self._seconds_since_message:.0f} s"
        return None
