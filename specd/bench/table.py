"""Formats a benchmark report as text tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specd.backends.registry import AUTO
from specd.bench.report import compute_ratio
from specd.bench.runner import EXTERNAL, PLAIN, SPECULATIVE

DISPLAYED_POSITION_COUNT = 5
DISPLAYED_DEPTH_COUNT = 8  # the last column includes all greater depths
COMPARISON_HEADINGS = ("tokens/s", "drift", "speed-up", "per step", "% accepted at 1-5", "first token", "identical")

Row = dict[str, str]  # the text of each cell, by column heading


def format_report(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines of a table with a row for each category, followed by notes and the acceptance rates."""
    summaries = [*report["categories"].items(), ("overall", report["overall"])]
    yield from _align_rows([{"category": category} | _format_summary(summary) for category, summary in summaries])
    if report["concurrency"] > 1:
        yield f"With {report['concurrency']} clients, overall throughput is their total; a category's is per client."
    if report["hit_rate"] is not None:
        yield f"Drafting ahead had started the next draft for {report['hit_rate']:.0%} of the proposals."
    yield from _format_acceptance_rates([("overall", report["overall"])])


def format_comparison(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines of a table with a row for each draft, followed by notes and the acceptance rates."""
    measured_entries = [entry for entry in report["drafts"] if not entry["error"]]
    rows = []
    for entry in measured_entries:
        drift = _format_number(entry["drift"] and round(100 * (entry["drift"] - 1)), "{:+}%")
        cells = _format_summary(entry["overall"]) | {"drift": drift}
        is_automatic = entry["draft"] == AUTO
        label = f"{AUTO} ({entry['settings']['draft']})" if is_automatic else entry["draft"]
        rows.append({"draft": label} | {heading: cells[heading] for heading in COMPARISON_HEADINGS})
    yield from _align_rows(rows)
    yield "The first row is plain decoding. Each speed-up is corrected for the drift in the machine's speed."
    if report["concurrency"] > 1:
        yield f"With {report['concurrency']} clients, throughput is their total."
    for entry in report["drafts"][1:]:
        if entry["error"]:
            yield f"{entry['draft']} failed: {entry['error']}"
        elif entry["drift"] is None:
            yield f"With {entry['draft']}, the target has other cores or another backend, so the drift is unknown."
    yield from _format_acceptance_rates([(entry["draft"], entry["overall"]) for entry in measured_entries])


def _format_summary(summary: Mapping[str, Any]) -> Row:
    throughputs = summary["tokens_per_second"]
    speedups = summary["speed_up"]
    first_token_seconds = summary["first_token_seconds"]
    step_fractions = summary["accepted_by_position"][:DISPLAYED_POSITION_COUNT]
    percentages = [None if fraction is None else 100 * fraction for fraction in step_fractions]
    row = {
        "tokens/s": _format_number(throughputs[SPECULATIVE], "{:.1f}"),
        "plain": _format_number(throughputs[PLAIN], "{:.1f}"),
        "speed-up": _format_number(speedups[PLAIN], "{:.2f}x"),
        "per step": _format_number(summary["tokens_a_round"], "{:.1f}"),
        "% accepted at 1-5": " ".join(_format_number(percentage, "{:.0f}").rjust(3) for percentage in percentages),
        "first token": f"{first_token_seconds[SPECULATIVE]:.2f} s",
        "identical": f"{summary['identical'][PLAIN]} of {summary['prompts']}",
    }
    if EXTERNAL in throughputs:
        row |= {
            "against": _format_number(throughputs[EXTERNAL], "{:.1f}"),
            "ratio": _format_number(speedups[EXTERNAL], "{:.2f}x"),
            "its first": f"{first_token_seconds[EXTERNAL]:.2f} s",
            "same text": f"{summary['identical'][EXTERNAL]} of {summary['prompts']}",
        }
    return row


def _format_acceptance_rates(summaries: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a table by depth and one by proposer, for those of the labelled `summaries` that have draft tokens."""
    depth_rows = []
    proposer_rows = []
    for label, summary in summaries:
        if summary["drafts_by_depth"]:
            depth_rows.append({"acceptance rate at depth": label} | _format_depths(summary["drafts_by_depth"]))
        for proposer, counts in summary["drafts_by_proposer"].items():
            row = {"draft: proposer": f"{label}: {proposer}"} if len(summaries) > 1 else {"proposer": proposer}
            row |= {name: f"{counts[name]:,}" for name in ("drafted", "attempts", "accepted")}
            proposer_rows.append(row | {"acceptance rate": _format_number(counts["acceptance_rate"], "{:.0%}")})
    for rows in filter(None, (depth_rows, proposer_rows)):
        yield ""
        yield from _align_rows(rows)


def _format_depths(counts_by_depth: Sequence[Mapping[str, int]]) -> Row:
    columns = {str(depth): counts_by_depth[depth - 1 : depth] for depth in range(1, DISPLAYED_DEPTH_COUNT)}
    columns[f"{DISPLAYED_DEPTH_COUNT}+"] = counts_by_depth[DISPLAYED_DEPTH_COUNT - 1 :]
    row = {}
    for heading, column in columns.items():
        rate = compute_ratio(sum(counts["accepted"] for counts in column), sum(counts["attempts"] for counts in column))
        row[heading] = _format_number(rate, "{:.0%}")
    return row


def _align_rows(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the headings and `rows` in columns. The first column is aligned left, and the others right."""
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for label, *values in table:
        yield "  ".join([label.ljust(widths[0]), *map(str.rjust, values, widths[1:])])


def _format_number(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)
