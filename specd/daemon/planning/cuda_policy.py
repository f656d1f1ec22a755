"""The placement policy for NVIDIA GPUs, and their detection through nvidia-smi."""

import csv
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from specd.backends.cuda.support import (
    MIN_CAPABILITY,
    describe_old_gpu,
    find_library_problem,
    is_interpreted,
    parse_version,
)
from specd.backends.protocol import CPU, CUDA
from specd.backends.registry import BACKENDS, get_install_hint
from specd.config.core_ranges import parse_core_ranges
from specd.config.settings import ModelSettings
from specd.daemon.planning.cpu_policy import get_host_thread_count
from specd.daemon.planning.devices import DeviceProbe, get_search_path
from specd.daemon.planning.memory_budget import DEFAULT_MAX_SEQUENCES, MemoryPool, MemoryUsage
from specd.daemon.planning.placement import Placement, get_cores_flag, get_requested_cores
from specd.daemon.planning.policy import PlacementPolicy
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import ModelError, SettingError
from specd.utils.system import get_available_memory

NATIVE_BACKEND = "cuda"
# A worker's CUDA context, and the activations of a forward pass.
NATIVE_OVERHEAD_BYTES = 1_100_000_000  # without the model's `scratch_bytes`
TORCH_OVERHEAD_BYTES = 2_000_000_000
MIN_FREE_BYTES = 4_000_000_000  # of a GPU that a draft gets for itself
# The native backend allocates nothing after loading, whereas torch's activations grow with the context.
NATIVE_CACHE_FRACTION = 0.8
NATIVE_MAX_SEQUENCES = 64  # a forward pass over this many tokens is still memory-bound


@dataclass(frozen=True, slots=True)
class GpuInfo:
    visible_name: str  # its entry in CUDA_VISIBLE_DEVICES
    uuid: str
    free_bytes: int | None  # None for a MIG instance, or for memory shared with the host


class CudaPolicy(PlacementPolicy):
    """Each model runs on one GPU. Without a GPU, torch runs on the CPU, and so does Triton's interpreter."""

    def __init__(self, probe: DeviceProbe) -> None:
        self._probe = probe

    @cached_property
    def _gpus(self) -> dict[int, GpuInfo]:
        return detect_gpus(self._probe)

    @cached_property
    def _old_gpus(self) -> dict[int, str]:
        """By index, why the native backend cannot use a GPU. Old drivers lack this query, so the worker checks too."""
        return {
            index: describe_old_gpu(name, parse_version(capability))
            for index, (name, capability) in _query_gpus(self._probe, "name", "compute_cap").items()
            if "." in capability and parse_version(capability) < MIN_CAPABILITY
        }

    def has_devices(self) -> bool:
        return bool(self._gpus)

    def list_backends(self) -> list[str]:
        return [NATIVE_BACKEND, "torch", "cpu"]

    def validate_backend(self, backend: str, role: str, settings: ModelSettings) -> None:
        if backend != NATIVE_BACKEND:
            return
        if failure := self._probe.kernel_failures.get(role):
            raise ModelError(failure)
        if self._gpus:
            ranges = get_requested_cores(role, settings)
            indices = set(self._gpus) if ranges is None else {self._parse_gpu(role, ranges)}
            if indices <= self._old_gpus.keys():
                raise ModelError(self._old_gpus[min(indices)])
        elif not is_interpreted():
            sentences = [f"The {backend} backend needs an NVIDIA GPU, and none was found.", *self._probe.errors]
            raise SettingError(
                f"{' '.join(sentences)} Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --backend cpu."
            )
        if problem := find_library_problem():
            raise ModelError(f"The {backend} backend cannot use the GPU, since {problem}")

    def validate_candidate(self, backend: str, is_first_choice: bool) -> None:
        if not BACKENDS[backend].is_installed:
            benefit = "would use the GPU" if is_first_choice else "may run it"
            raise ModelError(f"The {backend} backend {benefit}. {get_install_hint(backend)}")

    def resolve_device(self, backend: str) -> str:
        return CUDA if self._gpus else CPU

    def place_models(self, models: Sequence[SelectedModel], settings: ModelSettings) -> dict[str, Placement]:
        placements = {}
        used_indices: set[int] = set()
        for model in models:
            ranges = get_requested_cores(model.role, settings)
            index = self._choose_gpu(model, used_indices) if ranges is None else self._parse_gpu(model.role, ranges)
            used_indices.add(index)
            # By default CUDA numbers the fastest GPU first, whereas nvidia-smi always uses the PCI order.
            variables = {"CUDA_VISIBLE_DEVICES": self._gpus[index].visible_name, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            placements[model.role] = Placement(
                CUDA, frozenset([index]), get_host_thread_count(settings), uses_torch=True, variables=variables
            )
        return placements

    def create_memory_pool(self, placement: Placement) -> MemoryPool:
        (index,) = placement.cores
        free_bytes = self._gpus[index].free_bytes
        available_bytes = get_available_memory() if free_bytes is None else free_bytes
        return MemoryPool(f"memory on {placement}", available_bytes, oversize_hint="--backend cpu or a smaller model")

    def estimate_memory_usage(self, model: SelectedModel, placement: Placement) -> MemoryUsage:
        estimate = model.memory_estimate
        if model.backend != NATIVE_BACKEND:
            return MemoryUsage.from_estimate(estimate, TORCH_OVERHEAD_BYTES)
        overhead_bytes = NATIVE_OVERHEAD_BYTES + estimate.scratch_bytes
        return replace(MemoryUsage.from_estimate(estimate, overhead_bytes), cache_fraction=NATIVE_CACHE_FRACTION)

    def get_default_max_sequences(self, model: SelectedModel) -> int:
        return NATIVE_MAX_SEQUENCES if model.backend == NATIVE_BACKEND else DEFAULT_MAX_SEQUENCES

    def get_warnings(self, models: Sequence[SelectedModel], settings: ModelSettings) -> list[str]:
        if is_interpreted() and any(model.backend == NATIVE_BACKEND for model in models):
            return [f"TRITON_INTERPRET is set, so the {NATIVE_BACKEND} backend runs on the CPU, very slowly."]
        return []

    def _choose_gpu(self, model: SelectedModel, used_indices: Collection[int]) -> int:
        """Return the GPU with the most free GiB. One in `used_indices` is chosen only if no other has enough."""
        old_gpus = self._old_gpus if model.backend == NATIVE_BACKEND else {}
        free_bytes = {index: gpu.free_bytes or 0 for index, gpu in self._gpus.items() if index not in old_gpus}
        unused_indices = [
            index for index in free_bytes if index not in used_indices and free_bytes[index] > MIN_FREE_BYTES
        ]
        return max(unused_indices or free_bytes, key=lambda index: free_bytes[index] >> 30)

    def _parse_gpu(self, role: str, ranges: str) -> int:
        flag = get_cores_flag(role)
        indices = parse_core_ranges(flag, ranges, frozenset(self._gpus), "GPUs")
        if len(indices) > 1:
            raise SettingError(f"{flag} is {ranges}, but a model runs on one GPU. For CPUs, choose --backend cpu.")
        return min(indices)


def detect_gpus(probe: DeviceProbe) -> dict[int, GpuInfo]:
    """Return the GPUs that this process may use by their nvidia-smi index, in the order of CUDA_VISIBLE_DEVICES."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices == "":
        return {}
    gpus = _list_gpus(probe)
    if visible_devices is None or not gpus:
        return gpus
    names = visible_devices.split(",")
    if visible_devices.startswith("MIG-"):  # a process can use only one MIG instance
        return {0: GpuInfo(visible_name=names[0], uuid=names[0], free_bytes=None)}
    visible_gpus = {}
    for name in map(str.strip, names):
        is_uuid_prefix = len(name) > len("GPU-")
        indices = [
            index for index, gpu in gpus.items() if name == str(index) or (is_uuid_prefix and gpu.uuid.startswith(name))
        ]
        if len(indices) != 1:  # CUDA too stops at the first entry that identifies no GPU
            break
        visible_gpus[indices[0]] = gpus[indices[0]]
    return visible_gpus


def _list_gpus(probe: DeviceProbe) -> dict[int, GpuInfo]:
    return {
        index: GpuInfo(str(index), uuid, int(free_mib) << 20 if free_mib.isdecimal() else None)
        for index, (uuid, free_mib) in _query_gpus(probe, "uuid", "memory.free").items()
    }


def _query_gpus(probe: DeviceProbe, *fields: str) -> dict[int, list[str]]:
    """Return the values of `fields` for each GPU of the machine, by its index."""
    arguments = (f"--query-gpu=index,{','.join(fields)}", "--format=csv,noheader,nounits")
    output = probe.run_tool("nvidia-smi", *arguments, search_path=get_search_path())
    rows = csv.reader(output.splitlines(), skipinitialspace=True)
    return {int(row[0]): row[1:] for row in rows if len(row) == 1 + len(fields) and row[0].isdecimal()}
