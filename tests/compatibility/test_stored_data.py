"""Files and socket requests that release 0.1.0 (commit 63f2701) wrote still work.

`release_0_1_0/` holds them, and must never be regenerated with a later version. `compiled/` is a random one-layer
Llama, packed for AVX2. The golden file and the batch output are from SmolLM2-135M-Instruct. The batch output is
unsorted and ends in a partial row, as after an interruption.
"""

import json

import pytest
import tomlkit

from specd.backends.cpu import isa
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from tests.support.command import run_command


def read_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_config_file_sets_every_setting_that_it_names(upgraded_daemon, release_directory):
    config = tomlkit.loads((release_directory / "config.toml").read_text()).unwrap()
    status = upgraded_daemon.client.status()

    daemon_setting_names = {"max_queue", "drain_seconds", "http", "metrics", "allow_origin"}
    expected = {name: value for name, value in config.items() if name not in daemon_setting_names}
    expected["target"] = str(release_directory / "compiled")
    assert {name: status["settings"][name] for name in expected} == expected
    assert status["urls"].keys() == {"http", "metrics"}
    assert status["queue"]["limit"] == 11  # SPECD_MAX_QUEUE overrides the file


def test_compiled_directory_is_rebuilt_only_for_another_instruction_set(upgraded_daemon, release_directory):
    stored_weights_path = release_directory / "compiled/target/specd-artifacts/weights.bin"
    mapped_paths = {mapping.path for mapping in upgraded_daemon.get_worker("target").memory_maps()}

    assert (str(stored_weights_path) in mapped_paths) == (isa.NAME == "avx2" and not isa.INT8_DOT)


def test_compiled_directory_keeps_its_weights_under_the_default(release_directory):
    for settings in ({}, {"weights": "auto"}):
        plan = create_plan(ModelSettings.parse({"target": str(release_directory / "compiled"), **settings}))
        assert plan.target.weights == "original"


def test_recorded_client_requests_get_the_recorded_output(upgraded_daemon, release_directory):
    recordings = read_json_lines((release_directory / "socket_requests.jsonl").read_text())
    assert len(recordings) == 3

    with upgraded_daemon.open_raw_connection() as (connection, replies):
        for recording in recordings:
            connection.sendall(bytes.fromhex(recording["request_hex"]))
            result = next(reply for reply in replies if reply["type"] != "chunk")

            assert result["token_ids"] == recording["token_ids"]
            assert result["text"] == recording["text"]
            logprobs = [entry["logprob"] for entry in result.get("logprobs", [])]
            assert logprobs == pytest.approx(recording["logprobs"], abs=0.03)


def test_golden_file_passes_check(slow_daemon, release_directory):
    completed = run_command("check", "--socket", slow_daemon.socket_path, "--golden", release_directory / "golden.json")

    assert completed.returncode == 0, completed.stderr
    assert "Passed: 8 tokens" in completed.stdout


def test_unfinished_batch_output_resumes_with_its_rows_unchanged(slow_daemon, release_directory):
    output_path = release_directory / "batch_output.jsonl"
    complete_lines, _, _ = output_path.read_text().rpartition("\n")
    second_row, first_row = read_json_lines(complete_lines)

    arguments = [release_directory / "batch_input.jsonl", "--output", output_path, "--max-tokens", 6]
    completed = run_command("batch", "--socket", slow_daemon.socket_path, *arguments)

    assert completed.returncode == 0, completed.stderr
    rows = read_json_lines(output_path.read_text())
    assert rows[:2] == [first_row, second_row]
    assert [(row["line"], len(row["token_ids"])) for row in rows[2:]] == [(3, 6), (4, 3)]
