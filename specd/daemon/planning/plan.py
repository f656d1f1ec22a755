"""Turns settings into a plan of what each worker loads, and where. Every check that needs no weights happens here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from specd.backends.protocol import ModelSpec
from specd.backends.registry import AUTO
from specd.checkpoint.files import Checkpoint, get_hub_name
from specd.checkpoint.fingerprint import FileStamps, get_file_stamps
from specd.checkpoint.gguf.file_names import get_model_stem
from specd.checkpoint.source import CheckpointSource
from specd.checkpoint.tokenizer import have_identical_tokenizers
from specd.config.core_ranges import format_core_ranges
from specd.config.settings import LOOKUP, NO_DRAFT, ModelSettings, ServeSettings, get_canonical_model_name
from specd.config.template_file import TemplateFile
from specd.daemon.planning import preflight
from specd.daemon.planning.allocation import assign_memory_pools, create_model_spec, fit_capacity, place_workers
from specd.daemon.planning.auto_draft import list_draft_candidates, validate_target_cost
from specd.daemon.planning.backend_selection import select_draft, select_target
from specd.daemon.planning.devices import DeviceProbe
from specd.daemon.planning.memory_budget import CacheCapacity
from specd.daemon.planning.model_resolution import (
    ResolvedModel,
    apply_compiled_settings,
    resolve_chat_template,
    resolve_draft,
)
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.plan_warnings import check_libraries, get_device_warnings, get_setting_warnings
from specd.daemon.planning.policy_registry import create_policies
from specd.daemon.planning.sampling_defaults import merge_sampling_defaults, read_generation_config
from specd.daemon.planning.selected_model import SelectedModel
from specd.daemon.planning.template_validation import check_template_rendering
from specd.daemon.text.tokenizer import Tokenizer
from specd.errors import KERNEL_FAILURE, Error, ModelError, SettingError
from specd.models.memory_estimate import MemoryEstimate
from specd.utils.system import get_cache_directory, validate_disk_space


@dataclass(frozen=True, slots=True)
class Plan:
    """Everything that a daemon decides before it starts its workers."""

    settings: ModelSettings
    requested_settings: ModelSettings  # without those that a compiled directory supplied
    checkpoint: Checkpoint  # a snapshot of the target's
    file_stamps: dict[str, FileStamps]  # by role, from before the snapshot
    canonical_names: dict[str, str]  # by role. Links are resolved once, so a name stays that of the loaded model.
    sampling_defaults: dict[str, Any]  # from generation_config.json
    target_memory_estimate: MemoryEstimate
    tokenizer: Tokenizer
    template_file: TemplateFile | None  # of --chat-template, as it was read for `tokenizer`
    draft_tokenizer: Tokenizer | None  # set if the draft model has other tokens than the target
    capacity: CacheCapacity
    target: ModelSpec
    target_placement: Placement
    draft: ModelSpec | None  # None without a draft model
    draft_placement: Placement | None  # None without a draft process
    downloads: list[CheckpointSource]
    warnings: list[str]
    no_speculation_reason: str | None  # set if the target cannot verify draft tokens, whatever the settings
    backend_reason: str | None  # why a model does not run on the accelerator's preferred backend. It is a warning too.
    kernel_failures: Mapping[str, str]  # as in DeviceProbe
    draft_reason: str | None = None  # what `--draft auto` selected, and why. It is also a warning if a draft failed.
    fallback: "Plan | None" = None  # if `--draft auto` selected `draft`: the plan with n-gram lookup alone

    @property
    def workers(self) -> Iterator[tuple[str, ModelSpec | None, Placement]]:
        """The role, model and placement of each worker process."""
        yield "target", self.target, self.target_placement
        if self.draft_placement:
            yield "draft", self.draft, self.draft_placement

    @property
    def model_id(self) -> str:
        """The target's name for HTTP clients, which reveals no local path."""
        name = self.canonical_names["target"]
        path = Path(name)
        if not path.is_absolute():
            return name
        is_gguf_file = path != self.checkpoint.directory and path == self.checkpoint.path
        return get_hub_name(path) or (get_model_stem(path.name) if is_gguf_file else path.name)

    @property
    def drafts_ahead(self) -> bool:
        """Whether the draft model runs while the target verifies. With `auto`, it does if they share no core."""
        if not self.draft or not self.draft_placement or self.target_placement.shares_gpu(self.draft_placement):
            return False
        if self.settings.draft_ahead != AUTO:
            return self.settings.draft_ahead == "on"
        if self.target_placement.device != self.draft_placement.device:
            return True
        return self.target_placement.cores.isdisjoint(self.draft_placement.cores)

    @property
    def notes(self) -> list[str]:
        """`warnings` and `draft_reason`."""
        return list(dict.fromkeys(filter(None, [*self.warnings, self.draft_reason])))

    @property
    def required_downloads(self) -> list[CheckpointSource]:
        return [source for source in self.downloads if source is not self._find_optional_download()]

    def get_sampling_defaults(self, settings: ServeSettings) -> dict[str, Any]:
        return merge_sampling_defaults(self.sampling_defaults, settings, self.settings.greedy_only)

    def describe_sampling_defaults(self, settings: ServeSettings) -> str:
        defaults = self.get_sampling_defaults(settings)
        return "Sampling defaults: " + ", ".join(f"{name} {value:g}" for name, value in defaults.items())

    def copy_without_draft(self) -> "Plan":
        """Return this plan with no draft process. The target is unchanged, so that nothing is compiled again."""
        target_path = self.target.checkpoint.path
        settings = replace(self.settings, draft=NO_DRAFT)
        return replace(
            self,
            settings=settings,
            requested_settings=settings,
            canonical_names=self.canonical_names | {"draft": NO_DRAFT},
            draft=None,
            draft_tokenizer=None,
            draft_placement=None,
            downloads=[source for source in self.downloads if source.checkpoint.path == target_path],
            draft_reason=None,
            fallback=None,
        )

    def fall_back(self, error: Error) -> "Plan":
        """Return `fallback`, with a warning that the automatic draft failed with `error`."""
        assert self.fallback
        return self.fallback.explain_draft(_describe_failure(self.settings.draft, error), is_warning=True)

    def explain_draft(self, reason: str, is_warning: bool) -> "Plan":
        """Return this plan with a `draft_reason` that ends with the sentences of `reason`."""
        draft_reason = f"--draft {AUTO} selected {self.settings.draft}. {reason}"
        return replace(self, draft_reason=draft_reason, warnings=self.warnings + [draft_reason] * is_warning)

    def validate_models(self) -> "Plan":
        """Raise the workers' rejections that need no tensor data. This takes seconds, so a warm start omits it.

        Return the plan to use, which is the fallback if an automatic draft is rejected.
        """
        preflight.validate_model(self.target, self.target_placement, self.downloads)
        # An automatic download is of a known model, and the request for its headers could stall.
        if self.draft and self.draft_placement and not self._find_optional_download():
            try:
                preflight.validate_model(self.draft, self.draft_placement, self.downloads)
            except ModelError as error:
                if not self.fallback:
                    raise
                return self.fall_back(error)
        return self

    def download_models(self) -> "Plan":
        """If any weight file is absent, validate the models and then download their weights.

        Return the plan to use, which is the fallback if an automatic draft is rejected or cannot be downloaded.
        """
        optional_source = self._find_optional_download()
        plan = self
        if any(source.list_absent_files() for source in self.required_downloads):
            plan = self.validate_models()
            for source in self.required_downloads:
                source.download()
        if optional_source and optional_source.list_absent_files():
            try:
                optional_source.download()
            except ModelError as error:
                return self.fall_back(error)
        return plan

    def _find_optional_download(self) -> CheckpointSource | None:
        """Return the one of `downloads` that only an automatic draft needs."""
        sources = (source for source in self.downloads if source.checkpoint.path != self.checkpoint.path)
        return next(sources, None) if self.fallback else None

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the value of each model setting, with its default resolved."""
        unused_draft_weights = "int8" if self.settings.draft_weights == AUTO else self.settings.draft_weights
        return vars(self.settings) | {
            **self.canonical_names,
            "chat_template": str(self.template_file.path) if self.template_file else None,
            "chat_template_digest": self.template_file.digest if self.template_file else None,
            "backend": self.target.backend,
            "weights": self.target.weights,
            "draft_backend": (self.draft or self.target).backend,
            "draft_weights": self.draft.weights if self.draft else unused_draft_weights,
            "target_cores": format_core_ranges(self.target_placement.cores),
            "draft_cores": format_core_ranges(self.draft_placement.cores) if self.draft_placement else None,
            "draft_ahead": "on" if self.drafts_ahead else "off",
            "threads": self.target_placement.thread_count,
            "max_context": self.capacity.max_context,
            "max_sequences": self.capacity.max_sequences,
            "kv_cache_tokens": self.capacity.kv_cache_tokens,
        }

    def describe(self) -> str:
        """Return a one-line summary of the models, their placements, the target's formats and the capacity."""
        target = _describe_worker(self.target.name, self.target, self.target_placement)
        draft = "no draft"
        if self.draft_placement:
            draft = _describe_worker(f"draft {self.settings.draft}", self.draft, self.draft_placement)
        template = f", chat template {self.template_file.path}" if self.template_file else ""
        capacity = self.capacity
        return (
            f"{target}, {self.target.describe_formats()}, {draft}, context {capacity.max_context:,}, "
            f"KV cache {capacity.kv_cache_tokens:,}, sequences {capacity.max_sequences}{template}"
        )


def create_plan(
    requested_settings: ModelSettings,
    *,
    dry_run: bool = False,
    ignore_free_memory: bool = False,
    allow_rebuild: bool = False,
    check_disk_space: bool = True,
    template_file: TemplateFile | None = None,
    kernel_failures: Mapping[str, str] | None = None,
) -> Plan:
    """Return the plan for `requested_settings`. Raise ModelError or SettingError if they cannot run here.

    With `dry_run`, a missing backend library is only a warning. `ignore_free_memory` is for planning beside a running
    daemon, which may hold the memory. With `allow_rebuild`, the settings may differ from a compiled directory's.
    `template_file` is the content of the setting `chat_template`, if that must not be read again. DeviceProbe
    describes `kernel_failures`.
    """
    template_file = template_file or resolve_chat_template(requested_settings.chat_template)
    probe = DeviceProbe(kernel_failures)
    planner = _Planner(
        requested_settings, dry_run, ignore_free_memory, allow_rebuild, check_disk_space, template_file, probe
    )
    settings = planner.settings
    if settings.draft == AUTO:
        return _create_auto_plan(planner)
    return planner.plan(settings, resolve_draft(settings.draft, planner.target) if settings.has_draft_model else None)


def replace_failed_backend(plan: Plan, role: str, error: Error, ignore_free_memory: bool = False) -> Plan | None:
    """Return `plan` with the next backend for `role`, if `auto` selected cuda and its kernels failed with `error`.

    A failure of the target's also applies to the draft. The weights of the returned plan are downloaded.
    """
    backends = {
        "target": plan.settings.backend,
        "draft": plan.settings.draft_backend or plan.requested_settings.backend,
    }
    spec = plan.target if role == "target" else plan.draft
    if error.code != KERNEL_FAILURE or backends[role] != AUTO or not spec or spec.backend != "cuda":
        return None
    failures = {name: str(error) for name in (role, "draft") if backends[name] == AUTO}
    try:
        return create_plan(
            plan.requested_settings,
            ignore_free_memory=ignore_free_memory,
            template_file=plan.template_file,
            kernel_failures={**plan.kernel_failures, **failures},
        ).download_models()
    except Error as plan_error:
        if str(error) in str(plan_error):
            raise
        raise ModelError(f"{error} {plan_error}") from plan_error


class _Planner:
    """Makes plans for one target, which it opens once, with any draft. The arguments are those of `create_plan`."""

    def __init__(
        self,
        requested_settings: ModelSettings,
        dry_run: bool,
        ignore_free_memory: bool,
        allow_rebuild: bool,
        check_disk_space: bool,
        template_file: TemplateFile | None,
        probe: DeviceProbe,
    ) -> None:
        self._requested_settings = requested_settings
        self._dry_run = dry_run
        self._ignore_free_memory = ignore_free_memory
        self._allow_rebuild = allow_rebuild
        self._check_disk_space = check_disk_space
        self._probe = probe
        self._policies = create_policies(self._probe)
        self.settings, self.target = select_target(requested_settings, self._policies)
        self._target_stamps = get_file_stamps(self.target.checkpoint)
        self._checkpoint = self.target.checkpoint.take_snapshot()
        self._template_file = template_file
        template_source = template_file.source if template_file else None
        self._tokenizer = Tokenizer(self._checkpoint, self.target.memory_estimate.vocab_size, template_source)
        self._template_warnings = check_template_rendering(template_file, self._tokenizer) if template_file else []

    def plan(self, settings: ModelSettings, draft: ResolvedModel | None) -> Plan:
        """Return the plan for `settings`, whose draft is not AUTO. `draft` is the model or head that they name."""
        policies = self._policies
        models = [self.target]
        file_stamps = {"target": self._target_stamps}
        draft_tokenizer = None
        if draft:
            settings = apply_compiled_settings(settings, draft)
            models.append(select_draft(draft, self.target, self._requested_settings.backend, settings, policies))
            file_stamps["draft"] = get_file_stamps(draft.checkpoint)
            draft_tokenizer = self._load_draft_tokenizer(models[1])
        models, placements = place_workers(models, settings, policies)

        placed_models = assign_memory_pools(models, placements, policies, self._ignore_free_memory)
        capacity = fit_capacity(placed_models, settings, policies)
        vocabularies = {"target": self._tokenizer.vocabulary, "draft": (draft_tokenizer or self._tokenizer).vocabulary}
        specs = {
            placed.model.role: create_model_spec(
                placed, capacity, vocabularies[placed.model.role], settings, policies, models[-1].head
            )
            for placed in placed_models
        }

        no_speculation_reason = None
        if limitation := self.target.rollback_limitation:
            no_speculation_reason = f"{self.target.name} runs without speculative decoding: {limitation}."
        warnings = get_setting_warnings(self._requested_settings, settings.draft, no_speculation_reason)
        for model in models:
            if not self._allow_rebuild:
                model.validate_compiled_settings(specs[model.role])
            warnings += check_libraries(specs[model.role], self._dry_run)
        warnings += get_device_warnings(models, self._requested_settings, policies, self._probe)
        if settings.draft_ahead == "on" and placements["target"].shares_gpu(placements["draft"]):
            warnings.append("--draft-ahead on has no effect, since the draft would delay the target on their one GPU.")
        sampling_defaults, sampling_warnings = read_generation_config(self._checkpoint)
        warnings += sampling_warnings + self._template_warnings

        return Plan(
            settings=settings,
            requested_settings=self._requested_settings,
            checkpoint=self._checkpoint,
            file_stamps=file_stamps,
            canonical_names={
                "target": get_canonical_model_name(settings.target_model),
                "draft": get_canonical_model_name(settings.draft),
            },
            sampling_defaults=sampling_defaults,
            target_memory_estimate=self.target.memory_estimate,
            tokenizer=self._tokenizer,
            template_file=self._template_file,
            draft_tokenizer=draft_tokenizer,
            capacity=capacity,
            target=specs["target"],
            target_placement=placements["target"],
            draft=specs.get("draft"),
            draft_placement=None if settings.draft == NO_DRAFT else placements["draft"],
            downloads=_list_downloads(models, self._check_disk_space),
            warnings=list(dict.fromkeys(warnings)),
            no_speculation_reason=no_speculation_reason,
            backend_reason=" ".join(filter(None, (model.fallback_warning for model in models))) or None,
            kernel_failures=self._probe.kernel_failures,
        )

    def _load_draft_tokenizer(self, draft: SelectedModel) -> Tokenizer | None:
        """Return the tokenizer of `draft` if it has other tokens than the target's. A head has no tokenizer."""
        if draft.head or have_identical_tokenizers(self._checkpoint, draft.checkpoint):
            return None
        draft_tokenizer = Tokenizer(draft.checkpoint.take_snapshot(), draft.memory_estimate.vocab_size)
        return None if self._tokenizer.has_same_tokens(draft_tokenizer) else draft_tokenizer


def _create_auto_plan(planner: _Planner) -> Plan:
    """Return the plan with the first candidate that costs the target little, or else with n-gram lookup alone."""
    settings = planner.settings
    lookup_plan = planner.plan(replace(settings, draft=LOOKUP), None)
    if lookup_plan.target.graph_config:  # the draft gets only the cores that the target leaves
        settings = replace(settings, target_cores=format_core_ranges(lookup_plan.target_placement.cores))
    candidates, no_candidate_reason = list_draft_candidates(planner.target)
    failures = []
    for candidate in candidates:
        try:
            plan = planner.plan(replace(settings, draft=candidate.name), candidate.resolve())
            validate_target_cost(plan.target, lookup_plan.target)
        except (ModelError, SettingError) as error:
            failures.append(_describe_failure(candidate.name, error))
        else:
            plan = replace(plan, fallback=lookup_plan)
            return plan.explain_draft(" ".join([candidate.reason, *failures]), is_warning=bool(failures))
    return lookup_plan.explain_draft(" ".join(failures) or no_candidate_reason, is_warning=bool(failures))


def _describe_failure(draft_name: str, error: Error) -> str:
    subject = "The draft" if draft_name in str(error) else f"The draft {draft_name}"
    return f"{subject} is not used: {error}"


def _list_downloads(models: Sequence[SelectedModel], check_disk_space: bool) -> list[CheckpointSource]:
    """Return the distinct sources that lack weight files, the draft's first."""
    incomplete_models = [model for model in models if model.source.missing_file_sizes]
    sources = {model.checkpoint.path: model.source for model in reversed(incomplete_models)}
    if check_disk_space:
        requirements = [(Path(constants.HF_HUB_CACHE), source.download_bytes) for source in sources.values()]
        requirements += [(get_cache_directory(), model.memory_estimate.disk_bytes) for model in incomplete_models]
        validate_disk_space(requirements)
    return list(sources.values())


def _describe_worker(name: str, spec: ModelSpec | None, placement: Placement) -> str:
    backend_suffix = f" ({spec.backend})" if spec and spec.backend != "cpu" else ""
    return f"{name} on {placement}{backend_suffix}"
