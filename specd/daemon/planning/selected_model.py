"""A model with the backend and the weight format that were selected for it."""

from dataclasses import dataclass
from pkgutil import resolve_name

from specd.backends.registry import AUTO, BACKENDS
from specd.checkpoint.source import CheckpointSource
from specd.daemon.planning.model_resolution import DraftHead, ResolvedModel
from specd.errors import ModelError
from specd.models.memory_estimate import MemoryEstimate


@dataclass(frozen=True, slots=True)
class SelectedModel(ResolvedModel):
    backend: str
    device: str  # the device type
    weight_format: str
    kv_cache_dtype: str
    memory_estimate: MemoryEstimate
    fallback_warning: str  # says why it does not run on the accelerator's preferred backend, or is empty
    rollback_limitation: str | None  # says why it cannot take part in speculative decoding

    def estimate_savings(self) -> dict[str, int]:
        """Return the bytes that each smaller weight format of the backend would save, the most precise one first."""
        savings = {}
        for weight_format in BACKENDS[self.backend].weight_formats:
            try:
                estimate = estimate_model_memory(self.source, self.backend, weight_format, head=self.head)
            except ModelError:
                continue
            saved_bytes = self.memory_estimate.weight_bytes - estimate.weight_bytes
            if saved_bytes > 0:
                savings[weight_format] = saved_bytes
        return savings


def estimate_model_memory(
    source: CheckpointSource,
    backend: str,
    weight_format: str,
    kv_cache_dtype: str = AUTO,
    head: DraftHead | None = None,
) -> MemoryEstimate:
    """Return the estimate of `backend` for a model or a head. Raise ModelError if the backend does not support it."""
    info = BACKENDS[backend]
    if head:
        estimate: MemoryEstimate = resolve_name(str(info.estimate_head_memory))(
            source.checkpoint, head.target, weight_format
        )
    else:
        options = {} if kv_cache_dtype == AUTO else {"kv_cache_dtype": kv_cache_dtype}
        estimate = resolve_name(info.estimate_memory)(source.checkpoint, weight_format, source.weight_bytes, **options)
    return estimate


def choose_weight_format(source: CheckpointSource, backend: str, role: str) -> str:
    """Return the weight format that `auto` selects for the model on `backend`."""
    info = BACKENDS[backend]
    entry_point = info.choose_draft_weight_format if role == "draft" else info.choose_weight_format
    return str(resolve_name(entry_point)(source.checkpoint, source.weight_bytes)) if entry_point else "original"


def find_rollback_limitation(source: CheckpointSource, backend: str) -> str | None:
    """Return why `backend` cannot roll back a rejected draft token of the model, as a clause, or None if it can."""
    entry_point = BACKENDS[backend].find_rollback_limitation
    return resolve_name(entry_point)(source.checkpoint) if entry_point else None
