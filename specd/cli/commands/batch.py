"""`specd batch`: offline batch inference over a JSON Lines file."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

import click

from specd.batch.lines import InputLine, parse_lines
from specd.batch.resume import PreviousOutput
from specd.batch.rows import ModelIdentity, RowFormat, select_format
from specd.batch.runner import run_lines, wait_for_model
from specd.cli.commands.batch_writers import RowWriter, StdoutRowWriter, open_row_writer
from specd.cli.connection import connect_to_daemon
from specd.cli.inputs import STANDARD_STREAM, parse_request_settings
from specd.cli.log_handler import install_log_handler
from specd.cli.options import FILE_PATH, SETTINGS_HELP, add_settings_options, load_daemon_settings
from specd.cli.output import STDERR_DESCRIPTOR, STDOUT_DESCRIPTOR, print_stderr
from specd.client.blocking import Client
from specd.config.request_settings import RequestSettings
from specd.config.settings import ModelSettings, SocketSettings
from specd.errors import Error, SettingError

EXAMPLES = f"""\b
Examples:
  specd batch prompts.jsonl --output results.jsonl --max-tokens 200
  specd batch - --output - < prompts.jsonl

\b
Each line of INPUT is one request, and its fields override the flags:
  {{"id": 1, "prompt": "Why is the sky blue?", "max_tokens": 64}}
  {{"messages": [{{"role": "user", "content": "Hi"}}], "temperature": 0.7}}

Input in OpenAI's batch format gives output in OpenAI's format.
Run the same command again to resume after an interruption, or to retry the lines that failed.

{SETTINGS_HELP}
"""
MAX_ERRORS_SHOWN = 10
MAX_FIELDS_SHOWN = 20


@add_settings_options(RequestSettings, ModelSettings, SocketSettings)
@click.command(epilog=EXAMPLES)
@click.argument("input_path", metavar="INPUT", type=FILE_PATH)
@click.option(
    "--output",
    "output_path",
    required=True,
    metavar="FILE",
    type=FILE_PATH,
    help="Write one JSON row for each request to this file, or to standard output for -.",
)
def batch(input_path: str, output_path: str, **values: Any) -> int:
    """Run batch inference over a JSON Lines file.

    If INPUT is -, the requests are read from standard input. Interactive requests have priority over a batch.
    """
    request_settings = parse_request_settings(values)
    daemon_settings = load_daemon_settings(values, ModelSettings, SocketSettings)
    lines, input_stat = _read_input(input_path, request_settings)
    row_format = select_format(lines)
    speculation = any(settings.speculation for settings in _get_line_settings(lines))
    install_log_handler()
    with open_row_writer(output_path, input_stat, lines, row_format) as writer:
        previous_output = writer.previous_output
        pending_lines = [line for line in lines if line.number not in previous_output.completed_rows]
        with connect_to_daemon(daemon_settings, speculation) as client:
            model = wait_for_model(client)
            previous_output.validate_model(model)
            for warning in _get_warnings(pending_lines, request_settings, row_format, previous_output):
                print_stderr(warning)
            writer.sort_rows()  # this drops the rows that are retried, and a truncated one
            start_time = time.monotonic()
            num_output_tokens, errors = _generate_rows(client, pending_lines, model, row_format, writer)
            elapsed_seconds = time.monotonic() - start_time
        writer.sort_rows()
    _print_errors(errors)
    resumed_count = len(lines) - len(pending_lines)
    summary = f"{len(lines) - len(errors):,} completed ({resumed_count:,} resumed), {len(errors):,} failed"
    if num_output_tokens:
        summary += f", {num_output_tokens / elapsed_seconds:.1f} tokens/s"
    print_stderr(summary)
    return 1 if errors else 0


def _read_input(input_path: str, settings: RequestSettings) -> tuple[list[InputLine], os.stat_result]:
    """Return the parsed lines of `input_path`, and the stat result that identifies the file."""
    is_stdin = input_path == STANDARD_STREAM
    input_name = "standard input" if is_stdin else input_path
    source = 0 if is_stdin else input_path
    try:
        with open(source, encoding="utf-8", errors="surrogateescape", closefd=not is_stdin) as file:
            texts = list(file)
            input_stat = os.fstat(file.fileno())
    except OSError as error:
        raise SettingError(f"Cannot read {input_name}: {error.strerror}.") from error
    return parse_lines(texts, settings.get_overrides(), input_name), input_stat


def _get_line_settings(lines: Sequence[InputLine]) -> Iterator[RequestSettings]:
    """Yield the request settings of each valid line. All prompts of one line have the same settings."""
    for line in lines:
        if line.request:
            yield line.request.generate_requests[0].settings


def _get_warnings(
    lines: Sequence[InputLine], flag_settings: RequestSettings, row_format: RowFormat, previous_output: PreviousOutput
) -> Iterator[str]:
    passthrough_names = {name for line in lines if line.request for name in line.passthrough_fields}
    extra_names = sorted(passthrough_names - {row_format.ID_FIELD})
    if extra_names:
        yield f"These fields are only copied to the output: {', '.join(extra_names[:MAX_FIELDS_SHOWN])}"
    if outdated_count := previous_output.outdated_count:
        yield f"{outdated_count:,} earlier rows ignored fields of their requests, and are generated again."
    if not any(settings.is_sampled for settings in _get_line_settings(lines)):
        yield from flag_settings.get_warnings()


def _generate_rows(
    client: Client, lines: Sequence[InputLine], model: ModelIdentity, row_format: RowFormat, writer: RowWriter
) -> tuple[int, dict[int, str]]:
    """Run `lines` and write their rows. Return the number of output tokens, and the error messages by line number."""
    from rich.console import Console  # slow to import
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=600)
    resumed_count = len(writer.previous_output.completed_rows)
    task_id = progress.add_task("Generating", total=resumed_count + len(lines), completed=resumed_count)
    writes_to_terminal = isinstance(writer, StdoutRowWriter) and os.isatty(STDOUT_DESCRIPTOR)
    show_progress = os.isatty(STDERR_DESCRIPTOR) and not writes_to_terminal
    num_output_tokens = 0
    errors = {}
    with progress if show_progress else nullcontext(), closing(run_lines(client, lines, model)) as outcomes:
        for line, outcome in outcomes:
            if isinstance(outcome, Error):
                errors[line.number] = str(outcome)
                payload = row_format.format_error(outcome)
            else:
                num_output_tokens += sum(len(result.token_ids) for result in outcome)
                payload = row_format.format_results(line, outcome, model)
            writer.add_row(line.number, row_format.format_row(line, payload))
            progress.advance(task_id)
    return num_output_tokens, errors


def _print_errors(errors: Mapping[int, str]) -> None:
    for line_number in sorted(errors)[:MAX_ERRORS_SHOWN]:
        print_stderr(f"Line {line_number}: {errors[line_number]}")
