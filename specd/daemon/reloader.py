"""Runs the engine's workers, and replaces them when a reload or a restart finds that the model has changed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from specd.config.settings import ModelSettings, ServeSettings
from specd.daemon.engine.engine import Engine
from specd.daemon.planning.plan import Plan, create_plan, replace_failed_backend
from specd.daemon.supervision.supervisor import CheckpointChangedError
from specd.daemon.tasks import cancel_and_wait, run_in_daemon_thread, run_until_first_done
from specd.errors import Error, WorkerError
from specd.utils.system import release_unused_memory

log = logging.getLogger("specd")


@dataclass(frozen=True, slots=True)
class DaemonConfig:
    model_settings: ModelSettings
    serve_settings: ServeSettings

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "DaemonConfig":
        return cls(ModelSettings.parse(values), ServeSettings.parse(values))


class Reloader:
    """Reloads run one at a time. A newer one supersedes any that has not begun to replace the workers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._workers_task: asyncio.Task[NoReturn]
        self._requested_config: DaemonConfig
        self._on_reloaded: Callable[[], None]
        self._reload_requested = asyncio.Event()
        self.is_pending = False
        self._reload_count = 0
        self._last_error: str | None = None

    def request_reload(self, config: DaemonConfig, on_reloaded: Callable[[], None]) -> None:
        """Apply `config`. `on_reloaded` is called once no reload is pending, whether or not this one succeeds."""
        self._requested_config = config
        self._on_reloaded = on_reloaded
        self.is_pending = True
        self._last_error = None
        self._reload_requested.set()

    def record_failure(self, error: Exception, outcome: str) -> None:
        """Log and count a failed reload. `outcome` says what stays in effect."""
        self._reload_count += 1
        self._last_error = f"{error} {outcome}"
        log.error("Reload failed: %s", self._last_error, exc_info=None if isinstance(error, Error) else error)

    def get_status(self) -> dict[str, Any]:
        return {"count": self._reload_count, "pending": self.is_pending, "error": self._last_error}

    async def run(self) -> NoReturn:
        """Run the workers and apply reloads. Raise an Error if the first load fails, or a restart keeps failing."""
        self._workers_task = asyncio.create_task(self._run_workers(retry_start=False))
        try:
            while True:
                await self._await_with_workers(self._reload_requested.wait())
                with ExitStack() as request_holds:  # held requests wait for the last of the reloads
                    while self._reload_requested.is_set():
                        self._reload_requested.clear()
                        await self._reload(self._requested_config, request_holds)
                release_unused_memory()  # each plan has its own tokenizers, of tens of megabytes
                self.is_pending = False
                self._on_reloaded()
        finally:
            await cancel_and_wait(self._workers_task)

    async def _run_workers(self, retry_start: bool) -> NoReturn:
        """Run the supervisor, and plan the model again whenever a restarted target finds changed files."""
        engine = self._engine
        while True:
            with suppress(CheckpointChangedError):
                await self._run_supervisor(retry_start)
            retry_start = True
            log.warning("The weights or config.json of %s have changed. Loading it again.", engine.plan.target.name)
            with engine.hold_requests():
                try:
                    plan = await run_in_daemon_thread(partial(_plan_again, engine.plan))
                except Error as error:
                    raise WorkerError(f"The model's files have changed, and cannot be loaded. {error}") from error
                engine.switch_model(plan, engine.settings, retry_start)

    async def _run_supervisor(self, retry_start: bool) -> None:
        """Run the session's supervisor. If an automatic backend or draft fails to load, run the next choice."""
        engine = self._engine
        while True:
            try:
                return await engine.session.supervisor.run()
            except Error as error:
                with engine.hold_requests():  # they are tokenized again, for the new plan
                    engine.switch_model(await self._create_fallback_plan(error), engine.settings, retry_start)

    async def _create_fallback_plan(self, error: Error) -> Plan:
        """Return the plan to run after the supervisor has raised `error`. Raise `error` if there is none."""
        plan = self._engine.plan
        supervisor = self._engine.session.supervisor
        monitors = filter(None, (supervisor.target, supervisor.draft))
        failed_roles = [monitor.role for monitor in monitors if monitor.failed_load_count]
        if failed_roles:
            replacement: Plan | None = await run_in_daemon_thread(
                partial(replace_failed_backend, plan, failed_roles[0], error)
            )
            if replacement:
                return replacement
        if plan.fallback and failed_roles == ["draft"]:
            return plan.fall_back(error)
        raise error

    async def _await_with_workers(self, awaitable: Awaitable[Any]) -> Any:
        """Return the result of `awaitable`, or raise the error of workers that fail permanently before it."""
        return await run_until_first_done(asyncio.shield(self._workers_task), awaitable)

    async def _reload(self, config: DaemonConfig, request_holds: ExitStack) -> None:
        engine = self._engine
        is_new_model = await self._await_with_workers(self._check_model(config.model_settings))
        if is_new_model is None or self._reload_requested.is_set():
            return
        if not is_new_model:
            engine.apply_settings(config.serve_settings)
            self._record_success("Reloaded the config. The model is unchanged.")
            return
        log.info("The model has changed. Running requests finish on the old one, and new requests wait.")
        request_holds.enter_context(engine.hold_requests())
        drained_or_superseded = run_until_first_done(engine.wait_for_started_requests(), self._reload_requested.wait())
        await self._await_with_workers(drained_or_superseded)
        if not self._reload_requested.is_set():
            await self._replace_model(config)

    async def _check_model(self, settings: ModelSettings) -> bool | None:
        """Return whether `settings` name another model than the loaded one, or None if that model is invalid."""
        try:
            return await run_in_daemon_thread(partial(_prepare_replacement, settings, self._engine.plan))
        except Exception as error:
            self.record_failure(error, "The old model stays loaded.")
            return None

    async def _replace_model(self, config: DaemonConfig) -> None:
        engine = self._engine
        await cancel_and_wait(self._workers_task)
        old_plan = engine.plan
        old_settings = engine.settings
        try:
            plan = await run_in_daemon_thread(partial(_plan_and_download, config.model_settings))
            await self._load_model(plan, config.serve_settings, retry_start=False)
        except Exception as error:
            log.warning("Loading %s again, since the new model failed. %s", old_plan.target.name, error)
            await self._load_model(old_plan, old_settings, retry_start=True)
            self.record_failure(error, "The old model was loaded again.")
        else:
            self._record_success(f"Reloaded: {engine.plan.describe()}")

    async def _load_model(self, plan: Plan, settings: ServeSettings, retry_start: bool) -> None:
        self._engine.switch_model(plan, settings, retry_start)
        self._workers_task = asyncio.create_task(self._run_workers(retry_start))
        await self._await_with_workers(self._engine.wait_until_loaded())

    def _record_success(self, message: str) -> None:
        self._reload_count += 1
        log.info("%s", message)
        log_settings(self._engine.plan, self._engine.settings)


def log_plan_notes(plan: Plan, logger: logging.Logger = log) -> None:
    """Log the warnings of `plan`, and what `--draft auto` selected."""
    for note in plan.notes:
        logger.log(logging.WARNING if note in plan.warnings else logging.INFO, "%s", note)


def log_settings(plan: Plan, settings: ServeSettings) -> None:
    """Log the notes of `plan`, the settings that have no effect, and the sampling defaults."""
    log_plan_notes(plan)
    for warning in settings.get_warnings():
        log.warning("%s", warning)
    if settings.sampling_defaults and plan.settings.greedy_only:
        log.warning("--sampling-defaults has no effect with --greedy-only.")
    log.info("%s", plan.describe_sampling_defaults(settings))


def _plan_and_download(settings: ModelSettings) -> Plan:
    return create_plan(settings).download_models()


def _plan_again(plan: Plan) -> Plan:
    """Return the plan for the changed files of `plan`."""
    return create_plan(
        plan.requested_settings, template_file=plan.template_file, kernel_failures=plan.kernel_failures
    ).download_models()


def _prepare_replacement(settings: ModelSettings, old_plan: Plan) -> bool:
    """Validate and download a new model while the old one serves. Return False if it is the old one."""
    plan = create_plan(settings, ignore_free_memory=True)  # the old model still occupies memory
    # `--draft auto` may select another draft than it did with the real memory limit, which is no change.
    roles = ["target", "draft"] if plan.draft and plan.settings.draft == old_plan.settings.draft else ["target"]
    has_same_files = all(plan.file_stamps[role] == old_plan.file_stamps[role] for role in roles)
    if settings == old_plan.requested_settings and has_same_files and plan.template_file == old_plan.template_file:
        return False
    if not plan.required_downloads:
        plan = plan.validate_models()
    plan.download_models()  # validates before it downloads
    return True
