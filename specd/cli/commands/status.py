"""`specd status`: prints the state of the running daemon."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from specd.backends.protocol import CORE_LABELS, CPU
from specd.backends.registry import AUTO
from specd.cli.options import add_settings_options, load_daemon_settings
from specd.cli.output import print_lines
from specd.client.blocking import Client
from specd.config.settings import NO_DRAFT, SocketSettings
from specd.errors import DeadlineError
from specd.utils.formatting import format_bytes

TIMEOUT_SECONDS = 5
EXAMPLES = """\b
Examples:
  specd status
  specd status --json --socket /run/specd/specd.sock
"""

StatusRows = Iterator[tuple[str, str]]  # each row is a label and its text


@add_settings_options(SocketSettings)
@click.command(epilog=EXAMPLES)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(as_json: bool, **values: Any) -> None:
    """Show the daemon's workers, KV cache, queue and acceptance rate."""
    settings = load_daemon_settings(values, SocketSettings)
    try:
        report = Client(settings.get("socket")).status(timeout=TIMEOUT_SECONDS)
    except DeadlineError as error:
        raise DeadlineError(
            f"The daemon did not respond within {TIMEOUT_SECONDS} s. It may be downloading its models."
        ) from error
    if as_json:
        print_lines(json.dumps(report))
    else:
        print_lines(*(f"{label:<10}{text}" for label, text in _describe_status(report)))


def _describe_status(report: Mapping[str, Any]) -> StatusRows:
    yield "daemon", f"{report['state']}, pid {report['pid']}, specd {report['specd_version']}"
    yield from report["urls"].items()
    yield from _describe_workers(report)
    yield from _describe_memory(report)
    yield from _describe_load(report)
    reloads = report["reloads"]
    if reloads["pending"]:
        yield "reload", "in progress"
    elif reloads["error"]:
        yield "reload", f"failed: {reloads['error']}"


def _describe_workers(report: Mapping[str, Any]) -> StatusRows:
    for role, worker in report["workers"].items():
        if worker["cores"] is None:
            yield role, NO_DRAFT
            continue
        pid = worker["pid"] or "-"
        cores = f"{CORE_LABELS[worker['device'] or CPU]} {worker['cores']}"
        model_name = report["settings"][role]
        yield role, f"{worker['state']}, pid {pid}, {cores}, restarts {worker['restarts']}, {model_name}"
    for field in ("backend_reason", "draft_reason"):
        if reason := report.get(field):
            yield "", reason


def _describe_memory(report: Mapping[str, Any]) -> StatusRows:
    weights = report["weights"]
    stored_format = weights.get("checkpoint_quantization") or weights["checkpoint_dtype"]
    checkpoint_note = f" (checkpoint: {stored_format})" if stored_format else ""
    yield "weights", f"{weights['format']}{checkpoint_note}, {format_bytes(weights['bytes'])}"

    resident_sizes = [f"{name} {format_bytes(size)}" for name, size in report["resident_bytes"].items() if size]
    yield "memory", f"{', '.join(resident_sizes)} resident"

    kv_cache = report["kv_cache"]
    capacity_tokens = kv_cache["capacity_tokens"]
    capacity_size = format_bytes(kv_cache["capacity_bytes"])
    if (dtype := report["settings"]["kv_cache_dtype"]) != AUTO:
        capacity_size += f" as {dtype}"
    usage = f"{kv_cache['used_tokens']:,} of {capacity_tokens:,} tokens ({capacity_size}) in use"
    yield "KV cache", f"{usage}, context {report['settings']['max_context']:,}"


def _describe_load(report: Mapping[str, Any]) -> StatusRows:
    queue = report["queue"]
    max_sequences = report["settings"]["max_sequences"]
    yield "queue", f"{queue['running']} of {max_sequences} running, {queue['waiting']} of {queue['limit']} waiting"

    tokens_per_second = report["tokens_per_second"]
    throughput = "no steps yet" if tokens_per_second is None else f"{tokens_per_second:.1f} tokens/s"
    acceptance_rate = report["acceptance"]
    acceptance = "no draft tokens" if acceptance_rate is None else f"acceptance rate {acceptance_rate:.0%}"
    yield "recent", f"{throughput}, {acceptance}"
    if note := report.get("no_speculation_reason") or report.get("drafting_note"):
        yield "note", note

    totals = report["totals"]
    yield "total", f"{totals['requests']:,} requests, {totals['tokens']:,} tokens"
    if completed_count := totals["completed"]:
        means = [f"{phase} {seconds / completed_count:.2f} s" for phase, seconds in report["request_seconds"].items()]
        yield "latency", f"{', '.join(means)} (mean of {completed_count:,} completed requests)"
