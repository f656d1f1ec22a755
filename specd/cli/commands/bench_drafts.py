"""Runs `specd bench --drafts`: validates every draft, and then measures them in one embedded daemon after another."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from specd.api.request import parse_generate_request
from specd.bench.comparison import PROBE, DraftComparison, Measurement, get_settings_by_draft
from specd.bench.runner import SPECULATIVE
from specd.bench.specd_target import DriftProbe, SpecdTarget
from specd.cli.commands.benchmarking import Workload, measure_targets
from specd.cli.embedded_daemon import start_daemon_with_progress
from specd.cli.log_handler import install_log_handler
from specd.cli.output import print_stderr
from specd.client.blocking import Client
from specd.config.settings import NO_DRAFT, ModelSettings, ServeSettings
from specd.daemon.engine.input_processor import tokenize_request
from specd.daemon.planning.plan import Plan, create_plan
from specd.errors import Error, SettingError, WorkerError


def compare_drafts(
    comparison: DraftComparison, drafts: Sequence[str], workload: Workload, daemon_settings: Mapping[str, Any]
) -> None:
    """Add each of `drafts` to `comparison` once it is measured or has failed. The first, NO_DRAFT, must not fail."""
    settings_by_draft = get_settings_by_draft(drafts, daemon_settings)
    _warn_about_running_daemon(daemon_settings)
    _prepare_models(settings_by_draft, workload)
    install_log_handler()
    for draft, settings in settings_by_draft.items():
        try:
            comparison.add_measurement(draft, _measure_draft(draft, settings, workload))
        except (Error, OSError) as error:
            if draft == NO_DRAFT:
                raise
            print_stderr(f"{draft} failed: {error}")
            comparison.add_failure(draft, str(error))


def _warn_about_running_daemon(daemon_settings: Mapping[str, Any]) -> None:
    with suppress(Error), Client(daemon_settings.get("socket")) as client:
        client.status()
        print_stderr("--drafts starts its own daemons. The running daemon keeps its memory, and must stay idle.")


def _prepare_models(settings_by_draft: Mapping[str, Mapping[str, Any]], workload: Workload) -> None:
    """Validate every draft and prompt, and only then download what is missing."""
    plans = {}
    for draft, settings in settings_by_draft.items():
        with _identify_draft_in_errors(draft):
            plans[draft] = create_plan(ModelSettings.parse(settings))
            _validate_plan(plans[draft], ServeSettings.parse(settings), workload)
    for draft, plan in plans.items():
        if plan.draft:
            with _identify_draft_in_errors(draft):
                plan.validate_models()
    for draft, plan in plans.items():
        with _identify_draft_in_errors(draft):
            plan.download_models()


def _validate_plan(plan: Plan, serve_settings: ServeSettings, workload: Workload) -> None:
    if plan.no_speculation_reason:
        raise SettingError(f"--drafts has nothing to compare. {plan.no_speculation_reason}")
    for prompt in workload.prompts:
        fields = {"messages": prompt.messages, "reference": prompt.reference, **workload.sampling_settings}
        with prompt.identify_in_errors():
            tokenize_request(parse_generate_request(fields), plan, serve_settings)


@contextmanager
def _identify_draft_in_errors(draft: str) -> Iterator[None]:
    """Prefix an error that the block raises with `draft`. The baseline's errors do not concern any draft."""
    try:
        yield
    except Error as error:
        if draft == NO_DRAFT:
            raise
        raise type(error)(f"--drafts {draft}: {error}") from error


def _measure_draft(draft: str, settings: Mapping[str, Any], workload: Workload) -> Measurement:
    with start_daemon_with_progress(settings, speculation=True, first_request=None) as client:
        targets = {SPECULATIVE: SpecdTarget(client, workload.sampling_settings), PROBE: DriftProbe(client)}
        measurement = measure_targets(client, targets, workload, f"Timing {draft}")
        for role, worker in client.status()["workers"].items():
            if worker["restarts"]:
                raise WorkerError(f"The {role} process was restarted during the measurement.")
    return measurement
