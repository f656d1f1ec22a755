"""Where a worker runs: its device, cores and threads."""

from dataclasses import dataclass, field

from specd.backends.protocol import CORE_LABELS, CPU, CUDA
from specd.config.core_ranges import format_core_ranges
from specd.config.settings import ModelSettings
from specd.utils.system import get_allowed_cpus


@dataclass(frozen=True, slots=True)
class Placement:
    device: str  # the device type
    cores: frozenset[int]  # of that device type
    thread_count: int
    uses_torch: bool = False
    variables: dict[str, str] = field(default_factory=dict)  # environment variables that restrict it to `cores`
    needs_scratch_directory: bool = False

    @property
    def cpus(self) -> frozenset[int]:
        """The worker's CPU affinity."""
        return self.cores if self.device == CPU else get_allowed_cpus()

    def shares_gpu(self, other: "Placement") -> bool:
        return self.device == other.device == CUDA and self.cores == other.cores

    def __str__(self) -> str:
        return f"{CORE_LABELS[self.device]} {format_core_ranges(self.cores)}"


def get_cores_flag(role: str) -> str:
    return f"--{role}-cores"


def get_requested_cores(role: str, settings: ModelSettings) -> str | None:
    """Return the unparsed value of the `role`'s cores setting."""
    return settings.target_cores if role == "target" else settings.draft_cores
