"""The daemon reports why speculative decoding gives no speedup."""

import pytest

from specd.daemon.metrics.acceptance_monitor import WINDOW_STEPS, AcceptanceMonitor
from specd.ipc.messages import SequenceOutput
from tests.support.command import run_command, run_generate
from tests.support.forced_drafting import FORCED_DRAFTING_ENV
from tests.support.serving import start_daemon


def record_window(monitor, num_draft_tokens, num_accepted_tokens, draft_model_ran):
    output = SequenceOutput(0, (1,), num_draft_tokens, num_accepted_tokens, has_correction=False, finish_reason=None)
    for _ in range(WINDOW_STEPS):
        monitor.record_output(output, draft_model_ran)


@pytest.mark.parametrize(
    ("num_draft_tokens", "num_accepted_tokens", "draft_model_ran", "expected_note"),
    [
        (5, 0, True, "accepted almost no draft tokens"),
        (0, 0, False, "Speculation is paused"),
        (2, 1, False, "draft model is mostly disabled"),
    ],
)
def test_note_names_the_reason_and_is_cleared_by_high_acceptance(
    num_draft_tokens, num_accepted_tokens, draft_model_ran, expected_note
):
    monitor = AcceptanceMonitor(has_draft_model=True)
    record_window(monitor, num_draft_tokens, num_accepted_tokens, draft_model_ran)
    assert expected_note in monitor.note

    record_window(monitor, 9, 9, draft_model_ran=False)  # n-gram lookup copies a text
    assert monitor.note is None


def test_note_appears_in_log_status_and_summary(unrelated_model, model_copy):
    arguments = ["--target", unrelated_model, "--draft", model_copy, "--max-draft-tokens", 1]
    settings = {"temperature": 0, "repetition_penalty": 10, "max_tokens": WINDOW_STEPS + 10}
    with start_daemon(*arguments, env=FORCED_DRAFTING_ENV) as daemon:
        daemon.client.generate([5], **settings, speculation=False)
        assert daemon.client.status()["drafting_note"] is None
        daemon.client.generate([5], **settings)
        assert daemon.client.status()["drafting_note"] in daemon.read_log()

        (model_copy / "model.safetensors").write_bytes(b"damaged")
        daemon.get_worker("draft").kill()
        daemon.wait_until(lambda status: "truncated or damaged" in (status["drafting_note"] or ""))
        for completed in (
            run_generate("--socket", daemon.socket_path, "--max-tokens", 5, "fox"),
            run_command("status", "--socket", daemon.socket_path),
        ):
            assert "Speculation is off until the draft process has restarted" in completed.stdout + completed.stderr
