"""The exit status, messages and interruption of `specd batch`. tests/batch covers its formats."""

import json
import signal

from tests.cli.in_process import invoke_command, invoke_failing_command
from tests.support.command import start_command, wait_until


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_valid_lines_complete_and_invalid_lines_are_reported(daemon, tmp_path):
    input_path = tmp_path / "in"
    output_path = tmp_path / "out"
    lines = [
        b'\xef\xbb\xbf{"id": "a", "prompt": "fox", "max_tokens": 2, "topic": "animals"}',
        b"",
        b'"dog"',
        b'{"prompt": "cut off',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "fox", "temprature": 1}',
        b'{"prompt": "\\ud800"}',
    ]
    input_path.write_bytes(b"\r\n".join(lines))
    arguments = [input_path, "--output", output_path, "--socket", daemon.socket_path, "--max-tokens", 4]

    completed = invoke_command("batch", *arguments)

    assert completed.returncode == 1
    first_row, second_row, *error_rows = read_rows(output_path)
    assert (first_row["id"], first_row["extra"], len(first_row["token_ids"])) == ("a", {"topic": "animals"}, 2)
    assert (second_row["line"], second_row["text"]) == (3, daemon.client.generate("dog", max_tokens=4).text)
    expected_errors = ["not JSON", "not UTF-8", "Did you mean temperature", "lone surrogate"]
    for row, expected_error in zip(error_rows, expected_errors, strict=True):
        assert expected_error in row["error"]
        assert f"Line {row['line']}: " in completed.stderr

    input_path.write_bytes(b"\n".join([b'"corrected"', lines[0].replace(b"animals", b"foxes"), lines[2]]))
    assert "3 completed (2 resumed), 0 failed" in invoke_command("batch", *arguments).stderr
    assert read_rows(output_path)[1] == first_row | {"line": 2, "extra": {"topic": "foxes"}}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_interrupted_batch_resumes_from_its_output(daemon, tmp_path):
    input_path = tmp_path / "in"
    output_path = tmp_path / "out"
    prompts = [f"item {number}" for number in range(50)]
    lines = [{"id": index, "prompt": prompt} for index, prompt in enumerate(prompts * 20)]
    input_path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    request_flags = ["--raw", "--no-speculation", "--max-tokens", 2]
    arguments = [input_path, "--output", output_path, "--socket", daemon.socket_path, *request_flags]
    with start_command("batch", *arguments) as command:
        wait_until(lambda: output_path.exists() and output_path.stat().st_size > 5000)
        command.send_signal(signal.SIGSTOP)
        assert "Another batch is writing" in invoke_failing_command("batch", *arguments)
    first_rows = output_path.read_bytes().splitlines(keepends=True)[:6]
    output_path.write_bytes(b"".join(first_rows)[:-20])  # truncates the sixth row

    assert "1,000 completed (5 resumed)" in invoke_command("batch", *arguments).stderr

    expected_results = daemon.client.generate_many(prompts, raw=True, speculation=False, max_tokens=2)
    expected_texts = [result.text for result in expected_results] * 20
    assert [(row["id"], row["text"]) for row in read_rows(output_path)] == list(enumerate(expected_texts))


def test_input_file_and_output_of_another_batch_are_not_overwritten(daemon, tiny_model, tmp_path):
    input_path = tmp_path / "in"
    output_path = tmp_path / "out"
    input_path.write_text('{"prompt": "fox"}')
    base_arguments = [input_path, "--socket", daemon.socket_path, "--no-speculation"]
    error_line = invoke_failing_command("batch", *base_arguments, "--max-tokens", 3, "--output", input_path)
    assert "which is the input" in error_line

    arguments = [*base_arguments, "--output", output_path]
    assert invoke_command("batch", *arguments, "--max-tokens", 3).returncode == 0
    original_output = output_path.read_text()
    error_line = invoke_failing_command("batch", *arguments, "--max-tokens", 4)
    assert "the input, the settings or its id changed" in error_line
    completed = invoke_command("batch", *arguments, "--max-tokens", 3, "--target", tiny_model, "--weights", "int8")
    assert "another target, weights" in completed.stderr

    assert input_path.read_text() == '{"prompt": "fox"}'
    assert output_path.read_text() == original_output
