"""`--help`, shell completion, and the sources of settings."""

import re
import shlex

import click
import pytest

from specd import SettingError
from specd.cli import app
from specd.config.loader import merge_settings
from tests.cli.in_process import invoke_command, invoke_failing_command
from tests.support.command import run_command, run_generate


def test_top_level_help_describes_the_server():
    assert "specd is a speculative decoding server" in run_command("--help").stdout


@pytest.mark.parametrize("name", app.specd.commands)
def test_examples_in_help_are_valid_command_lines(name):
    _, _, examples_section = invoke_command(name, "--help").stdout.partition("Examples:")
    examples = re.findall(rf"specd {name}\b([^#&<\n]*)", examples_section)
    assert examples
    for example in examples:
        command = app.specd.commands[name]
        arguments = shlex.split(example)
        if isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        command.make_context(name, arguments)


@pytest.mark.parametrize(
    ("command_line", "expected_completion"),
    [
        ("ge", "plain,generate"),
        ("serve --max-q", "plain,--max-queue"),
        ("bench --weights int4", "plain,int4"),
        ("chat --config x", "file,x"),
    ],
)
def test_shell_completes_commands_flags_choices_and_files(command_line, expected_completion):
    env = {
        "_SPECD_COMPLETE": "bash_complete",
        "COMP_WORDS": f"specd {command_line}",
        "COMP_CWORD": len(command_line.split()),
    }
    assert run_generate(env=env).stdout.split() == [expected_completion]


def test_flags_override_variables_and_variables_override_config_file(tmp_path, monkeypatch):
    config_path = tmp_path / "config"
    config_path.write_bytes(b"\xef\xbb\xbfthreads = 1\r\nmax_queue = 1\r\nmax_context = 10\r\n")
    monkeypatch.setenv("SPECD_THREADS", "2")
    monkeypatch.setenv("SPECD_MAX_QUEUE", "2")
    monkeypatch.delenv("SPECD_BACKEND", raising=False)
    settings = merge_settings({"threads": 3, "max_queue": None}, config_path)
    assert settings == {"threads": 3, "max_queue": 2, "max_context": 10}

    monkeypatch.setenv("SPECD_MAX_QUEUE", "many")
    with pytest.raises(SettingError, match="SPECD_MAX_QUEUE is 'many'"):
        merge_settings({}, None)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"max-sequences = 4", "Did you mean max_sequences?"),
        (b"[server]\nthreads = 4", "'server' is not a known key"),
        (b'threads = "4"', "must be an integer"),
        (b"target = unquoted", "not valid TOML"),
        ("threads = 4".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_config_file_is_rejected(tmp_path, content, expected_error):
    config_path = tmp_path / "config"
    config_path.write_bytes(content)
    assert expected_error in invoke_failing_command("serve", "--config", config_path)
