"""Splits the NeuronCores between the target and the draft. Each model gets a contiguous group of its own.

The size of that group is the model's tensor-parallel size, `tp_size` here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from specd.backends.neuron.stacks import INF2, TRN1, TRN2, TRN3
from specd.config.core_ranges import format_core_ranges, parse_core_ranges
from specd.daemon.planning.neuron.detection import NeuronCores
from specd.daemon.planning.placement import get_cores_flag
from specd.daemon.planning.policy import DraftPlacementError
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import ModelError, SettingError
from specd.models.memory_estimate import MemoryEstimate
from specd.utils.formatting import format_bytes

TENSOR_PARALLEL_SIZES = {
    INF2: (1, 2, 4, 8, 24),
    TRN1: (1, 2, 8, 16, 32),
    TRN2: (1, 2, 4, 8, 16, 32, 64),
    TRN3: (1, 2, 4, 8, 16, 32, 64),  # assumed: NxD's guide has no list for Trn3
}
USABLE_MEMORY_FRACTION = 0.85  # graphs and their scratch space take the rest. Not measured.
MIN_SHARD_BYTES = 250_000_000  # by default a draft is not sharded further: the collectives would outweigh the gain

CoreGroup = frozenset[int]


@dataclass(frozen=True, slots=True)
class CoreRequest:
    """What one model needs from its NeuronCores."""

    model: SelectedModel
    requested_ranges: str | None  # the value of `flag`
    min_cache_tokens: int

    @property
    def flag(self) -> str:
        return get_cores_flag(self.model.role)

    def get_required_bytes(self, tp_size: int) -> int:
        estimate = self.model.memory_estimate
        return estimate.weight_bytes + self.min_cache_tokens * get_sharded_kv_bytes_per_token(estimate, tp_size)


def split_neuron_cores(machine: NeuronCores, requests: Sequence[CoreRequest]) -> list[CoreGroup]:
    """Return a group for each of one or two `requests`. The first gets the most cores that leave the second enough."""
    candidates = [_list_candidate_groups(machine, request) for request in requests]
    if len(requests) == 1:
        return candidates[0][:1]
    target_groups, draft_groups = candidates
    for target_group in target_groups:
        for draft_group in draft_groups:
            if target_group.isdisjoint(draft_group):
                return [target_group, draft_group]

    target, draft = requests
    if target.requested_ranges and draft.requested_ranges:
        overlap = format_core_ranges(target_groups[0] & draft_groups[0])
        raise SettingError(
            f"{target.flag} and {draft.flag} both include the NeuronCores {overlap}, which cannot be shared."
        )
    location = f" on {draft.requested_ranges}" if draft.requested_ranges else ""
    raise DraftPlacementError(
        f"The target needs {len(target_groups[-1])} of the NeuronCores {format_core_ranges(machine.cores)}, and "
        f"leaves no cores for the draft{location}."
    )


def get_sharded_kv_bytes_per_token(estimate: MemoryEstimate, tp_size: int) -> int:
    """Return the KV cache bytes per token over all cores, including the KV heads that sharding replicates."""
    kv_head_count = estimate.kv_head_count
    if kv_head_count % tp_size == 0:
        stored_head_count = kv_head_count
    elif tp_size % kv_head_count == 0:  # one on each core
        stored_head_count = tp_size
    else:  # one for each attention head
        stored_head_count = max(estimate.head_count, tp_size)
    return estimate.kv_bytes_per_token * stored_head_count // kv_head_count


def get_usable_bytes(machine: NeuronCores, tp_size: int) -> int:
    return int(USABLE_MEMORY_FRACTION * tp_size * machine.core_bytes)


def _list_candidate_groups(machine: NeuronCores, request: CoreRequest) -> list[CoreGroup]:
    """Return the groups that the model could run on, the preferred one first."""
    model = request.model
    tp_sizes = _list_usable_sizes(machine, request)
    if request.requested_ranges is not None:
        return [_parse_group(machine, request, request.requested_ranges, tp_sizes)]
    compiled_size = model.get_compiled_setting("degree")
    if compiled_size in tp_sizes:
        tp_sizes = [compiled_size]
    elif model.role == "draft":
        weight_bytes = model.memory_estimate.weight_bytes
        tp_sizes = [tp_size for tp_size in tp_sizes if weight_bytes >= tp_size * MIN_SHARD_BYTES] or tp_sizes[:1]
    return [group for tp_size in reversed(tp_sizes) for group in _list_aligned_groups(machine, tp_size)]


def _parse_group(machine: NeuronCores, request: CoreRequest, ranges: str, tp_sizes: Sequence[int]) -> CoreGroup:
    """Return the cores in `ranges`. Raise SettingError unless they are an aligned group of one of `tp_sizes`."""
    model = request.model
    cores = parse_core_ranges(request.flag, ranges, machine.cores, "NeuronCores")
    if max(cores) - min(cores) >= len(cores):
        raise SettingError(f"{request.flag} is {ranges}, but a model's NeuronCores must have no gaps.")
    if len(cores) not in tp_sizes:
        raise SettingError(
            f"{request.flag} is {ranges}, but {model.name} runs here on {' or '.join(map(str, tp_sizes))} "
            f"NeuronCores, not {len(cores)}: it has {model.memory_estimate.head_count} attention heads, and needs "
            f"{format_bytes(request.get_required_bytes(1))}."
        )
    aligned_groups = _list_aligned_groups(machine, len(cores))
    if cores not in aligned_groups:
        starts = ", ".join(str(min(group)) for group in aligned_groups)
        raise SettingError(f"{request.flag} is {ranges}, but linked groups of that size start at {starts}.")
    return cores


def _list_usable_sizes(machine: NeuronCores, request: CoreRequest) -> list[int]:
    """Return the tensor-parallel sizes at which the model fits in memory, in ascending order.

    Sizes that do not divide the attention heads are a last resort: the libraries pad the heads, which wastes work.
    """
    model = request.model
    supported_sizes = [
        tp_size
        for tp_size in TENSOR_PARALLEL_SIZES[machine.chip]
        if _is_supported_by_backend(model, machine.chip, tp_size) and _list_aligned_groups(machine, tp_size)
    ]
    fitting_sizes = [
        tp_size
        for tp_size in supported_sizes
        if request.get_required_bytes(tp_size) <= get_usable_bytes(machine, tp_size)
    ]
    if not fitting_sizes:
        max_size = supported_sizes[-1]
        raise ModelError(
            f"{model.name} needs {format_bytes(request.get_required_bytes(max_size))} with a KV cache of "
            f"{request.min_cache_tokens:,} tokens, and {max_size} of the NeuronCores "
            f"{format_core_ranges(machine.cores)}, the most that it can use, hold "
            f"{format_bytes(get_usable_bytes(machine, max_size))}. Use int8 weights, a smaller --max-context or "
            "--max-sequences, or a larger instance."
        )
    head_count = model.memory_estimate.head_count
    return [tp_size for tp_size in fitting_sizes if head_count % tp_size == 0] or fitting_sizes


def _is_supported_by_backend(model: SelectedModel, chip: str, tp_size: int) -> bool:
    if model.backend == "neuronx":
        return (chip, tp_size) != (TRN1, 16)
    # In every other case, NxD fails to shard the KV heads.
    kv_head_count = model.memory_estimate.kv_head_count
    is_multi_head = kv_head_count == model.memory_estimate.head_count
    return is_multi_head or kv_head_count % tp_size == 0 or tp_size % kv_head_count == 0


def _list_aligned_groups(machine: NeuronCores, tp_size: int) -> list[CoreGroup]:
    """Return the groups of `tp_size` cores that the interconnect allows.

    Trainium chips are linked in fixed groups. On Inf2, a group only has to start at a chip boundary.
    """
    alignment = min(tp_size, 2) if machine.chip == INF2 else tp_size
    starts = [core for core in sorted(machine.cores) if core % alignment == 0]
    groups = [frozenset(range(start, start + tp_size)) for start in starts]
    return [group for group in groups if group <= machine.cores]
