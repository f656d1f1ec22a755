"""Builds the report that `specd status` shows. docs/protocol.md describes its fields."""

import os
from typing import Any

from specd.backends.native.stored_types import is_quantized
from specd.checkpoint.quantized.config import get_quantization_method
from specd.daemon.engine.engine import Engine
from specd.daemon.planning.memory_budget import MemoryUsage
from specd.models.hf_config import MOE_KEYS, get_checkpoint_dtype, get_text_config
from specd.utils.system import get_resident_bytes

EXPERT_KEYS = (*MOE_KEYS, "num_experts_per_tok")  # a dense model's config may have them as null


def build_status(engine: Engine) -> dict[str, Any]:
    plan = engine.plan
    hf_config = plan.checkpoint.config
    settings = engine.settings
    queue = engine.queue
    workers = engine.session.supervisor.get_status()
    pids = {"daemon": os.getpid()} | {role: worker["pid"] for role, worker in workers.items()}
    return {
        "state": engine.get_state(),
        "pid": os.getpid(),
        "served_model_name": engine.model_name,
        "system_fingerprint": engine.session.get_system_fingerprint(settings),
        "settings": {
            **plan.get_resolved_settings(),
            "template_variables": settings.template_variables,
            "sampling_defaults": settings.sampling_defaults,
        },
        "sampling_defaults": plan.get_sampling_defaults(settings),
        "workers": workers,
        "weights": {
            "format": plan.target.weights,
            "checkpoint_dtype": get_checkpoint_dtype(hf_config),
            "checkpoint_quantization": get_quantization_method(hf_config) if is_quantized(hf_config) else None,
            "bytes": plan.target_memory_estimate.weight_bytes,
            "has_experts": any(map(get_text_config(hf_config).get, EXPERT_KEYS)),
        },
        "resident_bytes": {name: get_resident_bytes(pid) if pid else None for name, pid in pids.items()},
        "kv_cache": get_kv_cache_status(engine),
        "queue": {"running": len(queue.running), "waiting": len(queue.waiting), "limit": queue.max_waiting},
        "backend_reason": plan.backend_reason,
        "draft_reason": plan.draft_reason,
        "drafting_note": engine.session.get_drafting_note(),
        "no_speculation_reason": plan.no_speculation_reason,
        **engine.stats.get_status(),
    }


def get_kv_cache_status(engine: Engine) -> dict[str, int]:
    """Return the `kv_cache` field. A shared prefix counts once for each running request that has it."""
    results = [state.output_processor.result for state in engine.queue.running.values() if state.output_processor]
    used_tokens = sum(result.prompt_tokens + len(result.token_ids) for result in results)
    capacity_tokens = engine.plan.capacity.kv_cache_tokens
    usage = MemoryUsage.from_estimate(engine.plan.target_memory_estimate)
    return {
        "used_tokens": min(used_tokens, capacity_tokens),
        "capacity_tokens": capacity_tokens,
        "capacity_bytes": usage.get_cache_bytes(capacity_tokens, engine.plan.target.slot_count),
        "token_bytes": usage.kv_bytes_per_token,
    }
