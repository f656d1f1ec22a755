"""The rules of `--draft auto`: which drafts it tries for a target, and what a draft may cost the target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from specd.backends.artifacts.manifest import describe_setting_differences, get_build_settings
from specd.backends.protocol import ModelSpec
from specd.config.settings import MTP
from specd.daemon.planning.draft_download import resolve_known_draft
from specd.daemon.planning.draft_table import NoKnownDraftError, find_known_draft
from specd.daemon.planning.model_resolution import ResolvedModel, resolve_draft
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import ModelError
from specd.models.heads.registry import has_mtp_layers

# A draft must leave this fraction of the context that fits without it, or the second fraction if that is still long.
MIN_CONTEXT_FRACTION = 0.75
MIN_LONG_CONTEXT_FRACTION = 0.5
LONG_CONTEXT = 32_768


@dataclass(frozen=True, slots=True)
class DraftCandidate:
    name: str  # the equivalent value of `--draft`
    reason: str  # a sentence
    resolve: Callable[[], ResolvedModel]


def list_draft_candidates(target: SelectedModel) -> tuple[list[DraftCandidate], str]:
    """Return the drafts to try for `target` in order, and a sentence that says why there are none, if so."""
    candidates = []
    if has_mtp_layers(target.checkpoint, target.source):
        candidates.append(DraftCandidate(MTP, "The target has MTP layers.", partial(resolve_draft, MTP, target)))
    if target.manifest:  # a compiled directory is self-contained: it needs no network and no compiler
        directory = target.checkpoint.directory.with_name("draft")
        if target.checkpoint.directory.name == "target" and directory.is_dir():
            resolve = partial(_resolve_compiled_draft, str(directory), target)
            candidates.insert(0, DraftCandidate(str(directory), "It was compiled with the target.", resolve))
        return candidates, "The target's compiled directory has no draft."
    try:
        draft = find_known_draft(target.checkpoint)
    except NoKnownDraftError as error:
        return candidates, str(error)
    reason = f"It is the known draft model for {draft.family}."
    return [*candidates, DraftCandidate(draft.name, reason, partial(resolve_known_draft, draft.name))], ""


def validate_target_cost(target: ModelSpec, target_without_draft: ModelSpec) -> None:
    """Raise ModelError if a draft has changed the graphs of `target`, or has shortened its context too much."""
    differences = describe_setting_differences(get_build_settings(target), get_build_settings(target_without_draft))
    if differences:
        raise ModelError(f"It needs a target that is compiled for {'; '.join(differences)}.")
    fraction = MIN_LONG_CONTEXT_FRACTION if target.max_context >= LONG_CONTEXT else MIN_CONTEXT_FRACTION
    if target.max_context < fraction * target_without_draft.max_context:
        raise ModelError(
            f"Its memory would shorten the context from {target_without_draft.max_context:,} to "
            f"{target.max_context:,} tokens. To accept that, name it in --draft."
        )


def _resolve_compiled_draft(name: str, target: SelectedModel) -> ResolvedModel:
    """Return the draft beside `target`. Raise ModelError if it could need a compilation that the target does not."""
    draft = resolve_draft(name, target)
    assert target.manifest
    if not draft.manifest:
        raise ModelError("specd did not compile it.")
    platforms = [(manifest.hardware, manifest.software) for manifest in (draft.manifest, target.manifest)]
    if draft.get_compiled_setting("degree") and platforms[0] != platforms[1]:
        raise ModelError("It was compiled for another chip or SDK than the target. Run specd compile --output again.")
    return draft
