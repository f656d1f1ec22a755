"""`specd bench`: measures the speedup of speculative decoding on this machine."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from specd.backends.registry import BACKENDS
from specd.cli.app import EXIT_FAILURE
from specd.cli.inputs import STANDARD_STREAM
from specd.cli.options import FILE_PATH, SETTINGS_HELP, add_settings_options, load_daemon_settings
from specd.cli.output import print_lines, validate_output_paths
from specd.config.fields import format_flag, validate_value
from specd.config.request_settings import RequestSettings
from specd.config.settings import ModelSettings, SocketSettings
from specd.config.validators import MAX_INT32
from specd.errors import SettingError

EXAMPLES = f"""\b
Examples:
  specd bench
  specd bench prompts.jsonl --concurrency 4 --temperature 0.7
  specd bench prompts.txt --drafts HuggingFaceTB/SmolLM2-135M-Instruct,lookup
  specd bench prompts.txt --against http://127.0.0.1:8080 --plot speed.svg

FILE has a prompt on each line, or JSON Lines with a prompt and a category. {SETTINGS_HELP}
"""
OUTPUT_PATH = click.Path(dir_okay=False, path_type=Path)
PLOT_SUFFIXES = (".svg", ".png", ".pdf")
EXIT_OUTPUT_MISMATCH = 3
DRAFTS_CONFLICTS = {  # the reason for each
    "draft": "add that draft to the list",
    "socket": "a running daemon has only one draft, so each draft gets its own daemon",
    "trace": "a trace is of one daemon, so record it with --draft",
    "against": "the other server is compared with one daemon, so name its draft with --draft",
}


@add_settings_options(ModelSettings, SocketSettings)
@click.command(epilog=EXAMPLES)
@click.argument("file", type=FILE_PATH, required=False)
@click.option(
    "--drafts",
    "draft_lists",
    multiple=True,
    metavar="A,B,...",
    help="Compare these values of --draft with plain decoding, in one embedded daemon after another.",
)
@click.option("--concurrency", default=1, metavar="N", help="Number of concurrent requests. Default: 1.")
@click.option("--max-tokens", default=128, metavar="N", help="Maximum output tokens for each request. Default: 128.")
@click.option("--temperature", default=0.0, metavar="T", help="Sampling temperature. Default: 0.")
@click.option("--seed", default=1, metavar="N", help="Sampling seed. Default: 1.")
@click.option("--against", metavar="URL", help="Also benchmark this OpenAI-compatible server.")
@click.option("--against-model", metavar="NAME", help="The model to request from it. Default: the first that it lists.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with latency percentiles.")
@click.option("--plot", type=OUTPUT_PATH, help="Write a bar chart of the results to an SVG, PNG or PDF file.")
@click.option("--trace", type=OUTPUT_PATH, help="Write a Chrome trace of all processes. Starts an embedded daemon.")
def bench(
    file: str | None,
    draft_lists: tuple[str, ...],
    concurrency: int,
    against: str | None,
    against_model: str | None,
    as_json: bool,
    plot: Path | None,
    trace: Path | None,
    **values: Any,
) -> int:
    """Benchmark speculative against plain decoding.

    The prompts are those of FILE, or built-in ones.
    """
    daemon_settings = load_daemon_settings(values, ModelSettings, SocketSettings)
    request_values = {name: values[name] for name in ("max_tokens", "temperature", "seed")}
    request_settings = RequestSettings.parse(request_values, format_flag)
    validate_value("--concurrency", concurrency, int, (1, 128))
    validate_value("--max-tokens", request_settings.max_tokens, int, (2, MAX_INT32))
    if against_model and not against:
        raise SettingError("--against-model requires --against.")
    if trace and values["socket"]:
        raise SettingError("--trace starts an embedded daemon, so it cannot be combined with --socket.")
    if plot:
        _validate_plot_path(plot)
    validate_output_paths(plot, trace)
    if draft_lists:
        _validate_comparison_flags(draft_lists, file, values | {"against": against, "trace": trace})

    # Imported late: the daemon's modules and matplotlib are slow to import.
    from specd.bench.comparison import DraftComparison, parse_draft_list
    from specd.cli.commands.bench_drafts import compare_drafts
    from specd.cli.commands.benchmarking import load_workload, run_benchmark

    drafts = parse_draft_list(draft_lists) if draft_lists else None
    workload = load_workload(file, request_settings, concurrency)
    if not drafts:
        report = run_benchmark(workload, daemon_settings, against, against_model, trace)
        _write_report(report, as_json, plot)
        return _get_exit_status([report])
    comparison = DraftComparison()
    try:
        compare_drafts(comparison, drafts, workload, daemon_settings)
    finally:  # also after Ctrl-C
        if comparison.entries:
            _write_report({"concurrency": concurrency, "drafts": comparison.entries}, as_json, plot)
    return _get_exit_status(comparison.entries)


def _validate_comparison_flags(draft_lists: Sequence[str], file: str | None, values: Mapping[str, Any]) -> None:
    for name, reason in DRAFTS_CONFLICTS.items():
        if values[name] is not None:
            raise SettingError(f"--drafts cannot be combined with {format_flag(name)}: {reason}.")
    if draft_lists[-1].endswith(",") and file not in (None, STANDARD_STREAM) and not os.access(file, os.F_OK):
        raise SettingError(f"There is no prompt file {file}. If that is a draft, remove the space before it.")


def _write_report(report: Mapping[str, Any], as_json: bool, plot_path: Path | None) -> None:
    from specd.bench.table import format_comparison, format_report

    is_comparison = "drafts" in report
    if as_json:
        print_lines(json.dumps(report))
    else:
        print_lines(*(format_comparison if is_comparison else format_report)(report))
    if plot_path:
        from specd.bench.plot import save_comparison_plot, save_report_plot

        (save_comparison_plot if is_comparison else save_report_plot)(report, plot_path)


def _get_exit_status(reports: Sequence[Mapping[str, Any]]) -> int:
    """Return the exit status for one report, or for the entries of a comparison."""
    measured_reports = [report for report in reports if not report.get("error")]
    summaries = [report["overall"] for report in measured_reports]
    has_mismatch = any(summary["identical"]["plain"] < summary["prompts"] for summary in summaries)
    if has_mismatch and all(BACKENDS[report["settings"]["backend"]].is_batch_invariant for report in measured_reports):
        return EXIT_OUTPUT_MISMATCH
    return EXIT_FAILURE if len(measured_reports) < len(reports) else 0


def _validate_plot_path(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise SettingError(f"--plot is {path}, but must end in one of: {', '.join(PLOT_SUFFIXES)}.")
    if not find_spec("matplotlib"):
        raise SettingError("--plot requires matplotlib. Run pip install '.[plot]' in specd's checkout.")
