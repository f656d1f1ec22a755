"""The events that a supervisor reports to its observers."""

from collections.abc import Callable
from dataclasses import dataclass

from specd.errors import Error
from specd.ipc.messages import SequenceAborted, StepOutput


@dataclass(frozen=True, slots=True)
class WorkerAvailable:
    """A worker has finished loading. If the other one is ready too, the two have been connected."""


@dataclass(frozen=True, slots=True)
class TargetLost:
    """The target process has failed with `error`, and will be replaced. All its sequences are gone."""

    error: Error


SupervisorEvent = StepOutput | SequenceAborted | WorkerAvailable | TargetLost

# Called while a worker loads, with its role, the current stage, and the completed fraction of that stage.
ProgressCallback = Callable[[str, str, float], None]


def ignore_progress(role: str, stage: str, fraction: float) -> None:
    pass
