"""Selects the backend and the weight format of each model."""

from collections.abc import Sequence
from dataclasses import replace

from specd.backends.protocol import CPU, CUDA
from specd.backends.registry import AUTO, BACKENDS
from specd.config.settings import MTP, NO_DRAFT, ModelSettings
from specd.daemon.planning.model_resolution import ResolvedModel, apply_compiled_settings, resolve_model
from specd.daemon.planning.policy import Policies
from specd.daemon.planning.policy_registry import find_preferred_device
from specd.daemon.planning.selected_model import (
    SelectedModel,
    choose_weight_format,
    estimate_model_memory,
    find_rollback_limitation,
)
from specd.errors import ModelError, SettingError

HEAD_BACKENDS = tuple(name for name, info in BACKENDS.items() if info.supports_heads)


def select_target(requested_settings: ModelSettings, policies: Policies) -> tuple[ModelSettings, SelectedModel]:
    """Return the settings with those of a compiled directory applied, and the target.

    If the target cannot roll back a draft token, the returned settings have no draft.
    """
    resolved_target = resolve_model(requested_settings.target_model, "target")
    settings = apply_compiled_settings(requested_settings, resolved_target)
    backends = [settings.backend]
    if settings.backend == AUTO:
        backends = policies[find_preferred_device(policies)].list_backends()
    target = select_backend(resolved_target, backends, settings, policies)
    if settings.draft == MTP:
        _validate_hidden_states(target, f"--draft {MTP}")
    if target.rollback_limitation:
        settings = replace(settings, draft=NO_DRAFT)
    return settings, target


def select_draft(
    draft: ResolvedModel, target: SelectedModel, requested_backend: str, settings: ModelSettings, policies: Policies
) -> SelectedModel:
    """Return `draft` with its backend. It inherits `requested_backend`, but not that of a compiled target."""
    draft_backend = settings.draft_backend or requested_backend
    if draft.head:
        _validate_hidden_states(target, f"The draft head {draft.name}")
    if draft_backend != AUTO:
        backends = [draft_backend]
    elif draft.head:
        backends = list(dict.fromkeys([target.backend, "cpu"]))
    else:
        backends = policies[find_preferred_device(policies)].list_draft_backends(target)
    if draft.head and backends[0] not in HEAD_BACKENDS:
        raise SettingError(
            f"The {backends[0]} backend cannot run the draft head {draft.name}. Use --draft-backend "
            f"{' or '.join(HEAD_BACKENDS)}."
        )
    return select_backend(draft, backends, settings, policies)


def select_backend(
    model: ResolvedModel, backends: Sequence[str], settings: ModelSettings, policies: Policies
) -> SelectedModel:
    """Return `model` with the first of `backends` that can run it. If none can, raise the reasons of all."""
    is_target = model.role == "target"
    requested_weights = settings.weights if is_target else settings.draft_weights
    kv_cache_dtype = settings.kv_cache_dtype if is_target else AUTO
    rejections: list[ModelError | SettingError] = []
    for backend in backends:
        policy = policies[BACKENDS[backend].device]
        try:
            policy.validate_backend(backend, model.role, settings)
            weight_format = _resolve_weight_format(backend, model, requested_weights)
            _validate_kv_cache_dtype(backend, kv_cache_dtype)
            memory_estimate = estimate_model_memory(model.source, backend, weight_format, kv_cache_dtype, model.head)
            rollback_limitation = find_rollback_limitation(model.source, backend)
            if rollback_limitation and model.role == "draft":
                raise ModelError(f"{model.name} cannot be the draft model: {rollback_limitation}.")
            if len(backends) > 1:
                policy.validate_candidate(backend, is_first_choice=not rejections)
        except (ModelError, SettingError) as error:
            rejections.append(error)
            continue
        device = policy.resolve_device(backend)
        fallback_warning = ""
        if rejections and device == CPU and backends[0] != "cpu":
            fallback_warning = f"The {model.role} runs on the CPU. {_join_rejections(rejections)}"
        elif rejections and device == CUDA:
            fallback_warning = f"The {model.role} runs on the {backend} backend. {_join_rejections(rejections)}"
        return SelectedModel(
            role=model.role,
            source=model.source,
            manifest=model.manifest,
            head=model.head,
            backend=backend,
            device=device,
            weight_format=weight_format,
            kv_cache_dtype=kv_cache_dtype,
            memory_estimate=memory_estimate,
            fallback_warning=fallback_warning,
            rollback_limitation=rollback_limitation,
        )
    raise type(rejections[0])(_join_rejections(rejections))


def _validate_hidden_states(target: SelectedModel, subject: str) -> None:
    """Raise SettingError unless the backend of `target` returns the hidden states that `subject` reads."""
    if target.backend not in HEAD_BACKENDS:
        raise SettingError(
            f"{subject} needs the target's hidden states, which the {target.backend} backend does not return. Use "
            f"--backend {' or '.join(HEAD_BACKENDS)}, or another --draft."
        )


def _resolve_weight_format(backend: str, model: ResolvedModel, requested_weights: str) -> str:
    """Return `requested_weights` with AUTO resolved. Raise SettingError if `backend` lacks that format."""
    info = BACKENDS[backend]
    if requested_weights == AUTO:
        return info.head_weights if model.head else choose_weight_format(model.source, backend, model.role)
    if requested_weights not in info.weight_formats:
        raise SettingError(
            f"The {backend} backend has no {requested_weights} weights, only {' or '.join(info.weight_formats)}."
        )
    return requested_weights


def _validate_kv_cache_dtype(backend: str, kv_cache_dtype: str) -> None:
    supported_dtypes = BACKENDS[backend].kv_cache_dtypes
    if kv_cache_dtype not in supported_dtypes:
        raise SettingError(
            f"The {backend} backend has no --kv-cache-dtype {kv_cache_dtype}, only {' or '.join(supported_dtypes)}."
        )


def _join_rejections(rejections: Sequence[Exception]) -> str:
    """Return the messages of `rejections` as one. Of those with the same cause, only the first is kept."""
    messages_by_cause: dict[str, str] = {}
    for message in map(str, rejections):
        cause = message.rpartition(": ")[2]
        messages_by_cause.setdefault(cause, message)
    return " ".join(messages_by_cause.values())
