"""Draws a benchmark report as a bar chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

from specd.bench.runner import EXTERNAL, PLAIN, SPECULATIVE

COLORS = {SPECULATIVE: "#1a7f5a", EXTERNAL: "#d98c2b", PLAIN: "#9aa0a6"}
GROUP_WIDTH = 0.8  # of one category's bars, as a fraction of the distance between categories


class BarSeries(NamedTuple):
    label: str
    color: str | None  # None is the next of matplotlib's colors
    values: list[float]  # for each category, and then overall


def save_report_plot(report: Mapping[str, Any], path: Path) -> None:
    """Write a chart of the throughput by category and target to `path`, in the format of its suffix."""
    labels = {SPECULATIVE: "specd", EXTERNAL: report["against"], PLAIN: "specd, without speculation"}
    series = [
        BarSeries(label, COLORS[name], _get_values(report, "tokens_per_second", name))
        for name, label in labels.items()
        if name in report["overall"]["tokens_per_second"]
    ]
    _save_bar_chart(report, series, "tokens per second", "%.0f", path)


def save_comparison_plot(report: Mapping[str, Any], path: Path) -> None:
    """Write a chart of the speed-up by category and draft to `path`, in the format of its suffix."""
    baseline = report["drafts"][0]
    series = [
        BarSeries(entry["draft"], COLORS[PLAIN] if entry is baseline else None, _get_values(entry, "speed_up", PLAIN))
        for entry in report["drafts"]
        if not entry["error"]
    ]
    _save_bar_chart(baseline, series, "speed-up over plain decoding", "%.2f", path)


def _get_values(report: Mapping[str, Any], key: str, target_name: str) -> list[float]:
    return [summary[key][target_name] or 0 for summary in (*report["categories"].values(), report["overall"])]


def _save_bar_chart(
    report: Mapping[str, Any], series: Sequence[BarSeries], axis_label: str, value_format: str, path: Path
) -> None:
    categories = [*report["categories"], "overall"]
    bar_width = GROUP_WIDTH / len(series)
    figure_width = min(30, max(6, 0.4 * max(3, len(series)) * len(categories)))
    # Category names come from the user's file, so a dollar sign in one must not start math text.
    with mpl.rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(figure_width, 3.8), layout="constrained")
        axes = figure.subplots()
        for series_index, (label, color, values) in enumerate(series):
            offset = (series_index + 0.5) * bar_width - GROUP_WIDTH / 2
            positions = [index + offset for index in range(len(categories))]
            axes.bar_label(axes.bar(positions, values, bar_width, label=label, color=color), fmt=value_format)
        axes.set_xticks(range(len(categories)), categories)
        axes.set(ylabel=axis_label, title=report["settings"]["target"])
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=min(3, len(series)), frameon=False)
        figure.savefig(path)
