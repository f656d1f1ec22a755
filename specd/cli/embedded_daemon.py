"""Starts a command's embedded daemon, and shows its loading progress."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from specd.api.request import GenerateRequest
from specd.backends.registry import AUTO
from specd.cli.output import print_stderr
from specd.cli.progress import show_load_progress
from specd.client.blocking import Client
from specd.config.settings import ENDPOINT_SETTINGS, NO_DRAFT, ModelSettings, ServeSettings
from specd.daemon.engine.engine import StepCallback
from specd.daemon.engine.input_processor import tokenize_request
from specd.daemon.planning.plan import Plan, create_plan
from specd.embedded import run_embedded_daemon


@contextmanager
def start_daemon_with_progress(
    settings: Mapping[str, Any],
    speculation: bool,
    first_request: GenerateRequest | None,
    observer: StepCallback | None = None,
) -> Iterator[Client]:
    """Yield a client of a new embedded daemon, which calls `observer` after each step.

    `first_request` is validated before any weights are downloaded or loaded.
    """
    model_settings = ModelSettings.parse(settings)
    plan = create_plan(model_settings) if speculation else _create_plan_without_draft(model_settings)
    if first_request is not None:
        tokenize_request(first_request, plan, ServeSettings.parse(settings))
    plan = plan.download_models()
    # The configured addresses belong to the shared daemon.
    embedded_settings = {**settings, **dict.fromkeys(ENDPOINT_SETTINGS)}
    with ExitStack() as stack:
        with show_load_progress() as on_progress:
            client, plan = stack.enter_context(run_embedded_daemon(plan, embedded_settings, on_progress, observer))
        print_stderr(f"Loaded {plan.describe()}")
        for note in plan.notes if plan.draft else plan.warnings:
            print_stderr(note)
        if not speculation and model_settings.draft not in (AUTO, plan.settings.draft):
            print_stderr("--draft has no effect with --no-speculation.")
        yield client


def _create_plan_without_draft(model_settings: ModelSettings) -> Plan:
    plan = create_plan(replace(model_settings, draft=NO_DRAFT))
    if plan.target.graph_config:
        # Neuron graphs depend on the draft settings, so this reuses the graphs that were compiled for speculation.
        return create_plan(model_settings).copy_without_draft()
    return plan
