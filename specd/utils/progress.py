"""The callback through which slow operations report their progress."""

from collections.abc import Callable

ProgressCallback = Callable[[str, float], None]  # (the name of a stage, the fraction of it that is complete)


def ignore_stage_progress(stage: str, fraction: float) -> None:
    """Do nothing. This is the default ProgressCallback."""
