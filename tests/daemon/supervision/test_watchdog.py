"""The watchdog's timeouts depend on the worker's activity and on its longest forward pass."""

import pytest

from specd.daemon.supervision.watchdog import POLL_INTERVAL_SECONDS, Watchdog

MAX_SIMULATED_SECONDS = 3600


@pytest.mark.parametrize(
    ("max_pass_seconds", "is_active", "expected_seconds"),
    [(None, True, None), (None, False, 10), (0.8, False, 3), (30, False, 60), (0.05, True, pytest.approx(60, abs=1))],
    ids=["loading and active", "loading and idle", "idle", "idle with long passes", "active"],
)
def test_hang_is_detected_after_timeout(max_pass_seconds, is_active, expected_seconds):
    watchdog = Watchdog()
    if max_pass_seconds is not None:
        watchdog.use_serving_timeouts(max_pass_seconds)

    detection_seconds = None
    for poll_index in range(int(MAX_SIMULATED_SECONDS / POLL_INTERVAL_SECONDS)):
        if watchdog.poll(poll_index if is_active else "unchanged"):
            detection_seconds = poll_index * POLL_INTERVAL_SECONDS
            break

    assert detection_seconds == expected_seconds
