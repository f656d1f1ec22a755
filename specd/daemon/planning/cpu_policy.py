"""The placement policy for CPUs."""

import math
from collections.abc import Sequence

from specd.backends.protocol import CPU
from specd.backends.registry import BACKENDS
from specd.config.core_ranges import parse_core_ranges
from specd.config.settings import ModelSettings
from specd.daemon.planning.memory_budget import MemoryPool, MemoryUsage
from specd.daemon.planning.placement import Placement, get_cores_flag, get_requested_cores
from specd.daemon.planning.policy import PlacementPolicy
from specd.daemon.planning.selected_model import SelectedModel
from specd.models.heads.config import STATE_CACHE_BYTES
from specd.utils.system import get_allowed_cpus, get_available_memory, get_cpu_quota, get_physical_cores

CPU_BACKENDS = ("cpu", "torch")
# What a worker's libraries and buffers take, beside its weights and KV cache.
NATIVE_OVERHEAD_BYTES = 200_000_000
TORCH_OVERHEAD_BYTES = 600_000_000
# From MIN_CORES_TO_SPLIT physical cores on, a draft model gets DRAFT_CORE_COUNT. docs/performance.md derives both.
MIN_CORES_TO_SPLIT = 64
DRAFT_CORE_COUNT = 16
MAX_HOST_THREADS = 4  # beside an accelerator, they only copy and sample


class CpuPolicy(PlacementPolicy):
    """By default, both workers get all allowed CPUs, since they run alternately. A large machine is split."""

    def has_devices(self) -> bool:
        return True

    def list_backends(self) -> list[str]:
        return list(CPU_BACKENDS)

    def place_models(self, models: Sequence[SelectedModel], settings: ModelSettings) -> dict[str, Placement]:
        has_manual_placement = settings.target_cores or settings.draft_cores or settings.threads
        cpus_by_role = {}
        if len(models) == 2 and not has_manual_placement and settings.draft_ahead != "off":
            cpus_by_role = split_cores(get_physical_cores(get_allowed_cpus()), get_cpu_quota())
        placements = {}
        for model in models:
            cpus = cpus_by_role.get(model.role) or _get_requested_cpus(model.role, settings)
            uses_torch = "torch" in BACKENDS[model.backend].libraries
            placements[model.role] = _create_placement(cpus, settings, uses_torch)
        return placements

    def create_memory_pool(self, placement: Placement) -> MemoryPool:
        return MemoryPool("memory", get_available_memory())

    def estimate_memory_usage(self, model: SelectedModel, placement: Placement) -> MemoryUsage:
        overhead_bytes = TORCH_OVERHEAD_BYTES if placement.uses_torch else NATIVE_OVERHEAD_BYTES
        if model.head:
            overhead_bytes += STATE_CACHE_BYTES
        return MemoryUsage.from_estimate(model.memory_estimate, overhead_bytes)


def place_lookup_worker(settings: ModelSettings) -> Placement:
    """Return the placement of a draft process that has no model."""
    return _create_placement(_get_requested_cpus("draft", settings), settings, uses_torch=False)


def get_host_thread_count(settings: ModelSettings) -> int:
    """Return the number of threads for a worker whose model runs on an accelerator."""
    return settings.threads or min(MAX_HOST_THREADS, max(1, _get_default_thread_count(get_allowed_cpus()) // 2))


def split_cores(physical_cores: Sequence[set[int]], cpu_quota: float) -> dict[str, frozenset[int]]:
    """Return disjoint CPUs by role, or an empty dict if there are too few cores for the draft to have its own."""
    if len(physical_cores) < MIN_CORES_TO_SPLIT or cpu_quota < len(physical_cores):
        return {}
    return {
        "target": frozenset().union(*physical_cores[:-DRAFT_CORE_COUNT]),
        "draft": frozenset().union(*physical_cores[-DRAFT_CORE_COUNT:]),
    }


def _create_placement(cpus: frozenset[int], settings: ModelSettings, uses_torch: bool) -> Placement:
    variables = {"CUDA_VISIBLE_DEVICES": ""} if uses_torch else {}
    return Placement(CPU, cpus, settings.threads or _get_default_thread_count(cpus), uses_torch, variables)


def _get_requested_cpus(role: str, settings: ModelSettings) -> frozenset[int]:
    """Return the CPUs that `settings` name for `role`, by default all that are allowed."""
    ranges = get_requested_cores(role, settings)
    if ranges is None:
        return get_allowed_cpus()
    return parse_core_ranges(get_cores_flag(role), ranges, get_allowed_cpus())


def _get_default_thread_count(cpus: frozenset[int]) -> int:
    """Return the number of physical cores among `cpus`, limited by the cgroup's quota."""
    return math.ceil(min(len(get_physical_cores(cpus)), get_cpu_quota()))
