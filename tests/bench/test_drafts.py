"""`specd bench --drafts`."""

import json
import re
import shutil
import signal
from xml.etree import ElementTree

import pytest

from specd.bench.comparison import PROBE, DraftComparison, Measurement, get_settings_by_draft, parse_draft_list
from specd.bench.prompts import SHORT_PROMPT
from specd.bench.runner import SPECULATIVE, BenchmarkTrial, TimedRequest
from specd.bench.table import format_comparison
from tests.cli.in_process import invoke_failing_command
from tests.support.command import start_command
from tests.support.forced_drafting import FORCED_DRAFTING_ENV

SHORT_RUN_FLAGS = ("--max-tokens", 12, "--threads", 1)


def create_measurement(throughput, probe_throughput, target_cores="0-3", token_ids=(1, 2)):
    def create_trials(tokens_per_second):
        request = TimedRequest(0, 1, 2, num_output_tokens=1 + tokens_per_second, token_ids=list(token_ids))
        return [BenchmarkTrial(SHORT_PROMPT, 0, 1.0, request)]

    settings = {"backend": "cpu", "weights": "int8", "target_cores": target_cores, "threads": 1, "draft": "chosen"}
    return Measurement(settings, {SPECULATIVE: create_trials(throughput), PROBE: create_trials(probe_throughput)}, None)


def wait_for_load(command, draft_description):
    """Read the standard error of `command` until it has loaded the daemon with `draft_description`."""
    assert any(line.startswith(b"Loaded") and draft_description in line for line in command.stderr)


def test_draft_list_is_normalized(tmp_path):
    values = [f" lookup , {tmp_path},,none,", f"{tmp_path}/.,lookup,auto"]
    assert parse_draft_list(values) == ["none", "lookup", str(tmp_path), "auto"]


def test_draft_settings_apply_only_to_drafts_that_use_them():
    settings = {"draft": "configured", "draft_weights": "int4", "lookup_match": 2}
    assert get_settings_by_draft(["none", "lookup", "model"], settings) == {
        "none": {"draft": "none"},
        "lookup": {"draft": "lookup", "lookup_match": 2},
        "model": settings | {"draft": "model"},
    }
    assert "draft_weights" in get_settings_by_draft(["none", "lookup"], settings)["lookup"]  # for its warning


def test_speed_up_is_corrected_for_drift_but_not_for_fewer_cores():
    comparison = DraftComparison()
    comparison.add_measurement("none", create_measurement(10, probe_throughput=12))
    comparison.add_measurement("auto", create_measurement(15, probe_throughput=6))
    comparison.add_measurement("large", create_measurement(20, probe_throughput=9, target_cores="0-2"))
    comparison.add_measurement("small", create_measurement(50, 18, target_cores="0-2", token_ids=(1, 3)))

    assert [entry["overall"]["speed_up"]["plain"] for entry in comparison.entries] == [1, 3, 2, 2.5]
    table = "\n".join(format_comparison({"concurrency": 1, "drafts": comparison.entries}))
    assert re.search(r"auto \(chosen\) +15.0 +-50% +3.00x .* 1 of 1\n", table)
    assert re.search(r"small +50.0 +\+100% +2.50x .* 0 of 1\n", table)
    assert re.findall(r"With (\w+), .* the drift is unknown", table) == ["large"]


def test_drafts_are_compared_with_one_baseline_despite_a_failure(tiny_model, model_copy, tmp_path):
    plot_path = tmp_path / "plot.svg"
    flags = ["--target", tiny_model, "--drafts", f"{model_copy}, {tiny_model},", "--json", "--plot", plot_path]
    flags += ["--concurrency", 2, "--temperature", 0.7, "--draft-weights", "original", *SHORT_RUN_FLAGS]

    with start_command("bench", *flags, env=FORCED_DRAFTING_ENV) as command:
        wait_for_load(command, b"no draft")
        shutil.rmtree(model_copy)  # after its validation
        completed = command.finish()

    assert completed.returncode == 1
    assert "no effect" not in completed.stderr
    baseline, failed, measured = json.loads(completed.stdout)["drafts"]
    assert (baseline["draft"], baseline["overall"]["tokens_a_round"]) == ("none", 1)
    assert str(model_copy) in failed["error"]
    overall = measured["overall"]
    assert overall["tokens_per_second"]["plain"] == baseline["overall"]["tokens_per_second"]["plain"]
    assert overall["identical"] == {"plain": 6}
    assert overall["drafts_by_depth"][0]["acceptance_rate"] > 0.9  # the draft model is the target
    assert measured["drift"] > 0
    assert {"none", str(tiny_model)} <= {text.strip() for text in ElementTree.parse(plot_path).getroot().itertext()}


def test_interrupt_prints_finished_drafts(tiny_model):
    with start_command("bench", "--target", tiny_model, "--drafts", "lookup", *SHORT_RUN_FLAGS) as command:
        wait_for_load(command, b"no draft")
        command.wait_for_worker("draft")
        command.send_signal(signal.SIGINT)
        completed = command.finish()

    assert completed.returncode == 130
    assert re.search(r"^none .* 1.00x .* 6 of 6$", completed.stdout, re.MULTILINE)


def test_every_draft_and_prompt_is_validated_before_any_model_loads(tiny_model, tmp_path):
    flags = ["--target", tiny_model, "--drafts"]
    assert f"--drafts {tmp_path}: " in invoke_failing_command("bench", *flags, f"lookup,{tmp_path}")
    assert "The prompt starts with" in invoke_failing_command("bench", *flags, "lookup", "--max-context", 8)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ([""], "no draft to compare"),
        ([" , none"], "no draft to compare"),
        (["lookup,", "auto"], "remove the space"),
        (["lookup", "--draft", "auto"], "combined with --draft:"),
        (["lookup", "--socket", "path"], "combined with --socket"),
        (["lookup", "--trace", "path"], "combined with --trace"),
        (["lookup", "--against", "url"], "combined with --against"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, expected_error):
    assert expected_error in invoke_failing_command("bench", "--drafts", *arguments)
