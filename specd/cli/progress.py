"""Progress bars for compilation, model loading and benchmarks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from specd.cli.output import STDERR_DESCRIPTOR, print_stderr
from specd.daemon.supervision.events import ProgressCallback, ignore_progress

ItemT = TypeVar("ItemT")


@contextmanager
def show_load_progress(print_stages: bool = False) -> Iterator[ProgressCallback]:
    """Yield a callback that shows each worker's progress as a bar, if standard error is a terminal.

    Otherwise the callback prints one line for each stage if `print_stages` is true, and nothing if it is false.
    """
    if not os.isatty(STDERR_DESCRIPTOR):
        yield _create_stage_printer() if print_stages else ignore_progress
        return
    from rich.console import Console  # slow to import
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(finished_text=" "), "{task.description}", BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_ids = {role: progress.add_task(role, total=1, visible=False) for role in ("target", "draft")}

        def update_bar(role: str, stage: str, fraction: float) -> None:
            progress.update(task_ids[role], description=f"{role}: {stage}", completed=fraction, visible=True)

        yield update_bar


def track_progress(items: Iterable[ItemT], total: int, description: str) -> Iterable[ItemT]:
    """Return `items`, wrapped in a progress bar if standard error is a terminal.

    The bar is redrawn only between items, so that it does not affect their timing.
    """
    if not os.isatty(STDERR_DESCRIPTOR):
        return items
    from rich.console import Console  # slow to import
    from rich.progress import track

    return track(items, description, total, auto_refresh=False, transient=True, console=Console(stderr=True))


def _create_stage_printer() -> ProgressCallback:
    seen_stages = {"starting"}  # the initial stage is never printed

    def print_stage(role: str, stage: str, fraction: float) -> None:
        if stage not in seen_stages:
            seen_stages.add(stage)
            print_stderr(f"{role}: {stage}")

    return print_stage
