"""specd as a Ray Serve application. Each replica embeds a daemon; Ray routes requests and replaces failed replicas."""

import asyncio
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp

from specd.config.fields import validate_known_names
from specd.config.loader import DAEMON_SETTING_SPECS, merge_settings
from specd.config.settings import ENDPOINT_SETTINGS, ModelSettings, ServeSettings
from specd.daemon.daemon import Daemon
from specd.daemon.http.app import create_app
from specd.daemon.http.auth import API_KEY_HINT, AccessPolicy, read_api_keys
from specd.daemon.planning.plan import Plan, create_plan
from specd.daemon.reloader import log_plan_notes
from specd.errors import SettingError, WorkerError

# Ray assigns each replica's cores, and owns the only port.
UNSUPPORTED_SETTINGS = (*ENDPOINT_SETTINGS, "target_cores", "draft_cores")
# This exceeds a daemon's capacity, so that requests wait in the daemon's queue, and the daemon rejects the excess.
MAX_ONGOING_REQUESTS = 30_000
VISIBILITY_VARIABLES_BY_RESOURCE = {"GPU": "CUDA_VISIBLE_DEVICES", "neuron_cores": "NEURON_RT_VISIBLE_CORES"}

log = logging.getLogger("ray.serve")


def build(args: Mapping[str, Any]) -> Any:
    """Return the application for the settings `args`. This is the `import_path` of a Serve config.

    The address on which Serve listens is unknown here, so the replicas require an API key.
    """
    validate_known_names(args, DAEMON_SETTING_SPECS, "setting of a daemon")
    return create_application(merge_settings(args, None), access_policy=None)


def create_application(values: Mapping[str, Any], access_policy: AccessPolicy | None, **deployment_options: Any) -> Any:
    """Return the application for the settings `values`.

    If `access_policy` is None, each replica reads the API keys on its own machine.
    """
    for name in UNSUPPORTED_SETTINGS:
        if name in values:
            raise SettingError(f"{name} does not apply to replicas, since Ray assigns their cores and port. Remove it.")
    model_settings = ModelSettings.parse(values)
    serve_settings = ServeSettings.parse(values)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="specd",
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=serve_settings.drain_seconds,
        logging_config={"enable_access_log": False, "log_level": serve_settings.log_level.upper()},
        **deployment_options,
    )
    return deployment.bind(model_settings, serve_settings, access_policy)


class Replica:
    """A daemon that runs on the event loop that Ray provides for a replica's code."""

    async def __init__(  # type: ignore[misc]
        self, model_settings: ModelSettings, serve_settings: ServeSettings, access_policy: AccessPolicy | None
    ) -> None:
        self._engine_task: asyncio.Task[None] | None = None
        self._access_policy = access_policy or _read_access_policy(serve_settings)
        assigned_resources = ray.get_runtime_context().get_assigned_resources()
        plan = await asyncio.to_thread(_prepare_plan, model_settings, assigned_resources)
        self._daemon = Daemon(plan, serve_settings)
        ready_or_failed = asyncio.Event()
        self._engine_task = asyncio.create_task(self._daemon.run_engine(on_ready=ready_or_failed.set))
        self._engine_task.add_done_callback(lambda _: ready_or_failed.set())
        await ready_or_failed.wait()
        await self.check_health()
        plan = self._daemon.engine.plan
        log_plan_notes(plan, log)
        log.info("%s", plan.describe_sampling_defaults(serve_settings))
        log.info("Ready: %s", plan.describe())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """Return the HTTP application. It has no /metrics, since each scrape would reach a different replica."""
        return create_app(self._daemon.engine, lambda: self._access_policy, exporter=None)

    async def check_health(self) -> None:
        """Raise if the engine has stopped, so that Ray replaces the replica. The daemon restarts its own workers."""
        if self._engine_task and self._engine_task.done():
            raise self._engine_task.exception() or WorkerError("The daemon has stopped.")

    async def __del__(self) -> None:
        if self._engine_task:
            self._daemon.stop_now()
            await asyncio.wait([self._engine_task])


def _read_access_policy(settings: ServeSettings) -> AccessPolicy:
    api_keys = read_api_keys(settings)
    if not api_keys:
        raise SettingError(f"Replicas that a Serve config starts need a key. {API_KEY_HINT}")
    return AccessPolicy(api_keys, tuple(settings.allow_origin or ()))


def _prepare_plan(settings: ModelSettings, assigned_resources: Mapping[str, float]) -> Plan:
    """Return the plan for the resources that Ray has assigned to this replica, with its models downloaded."""
    # Ray hides the devices of other replicas only from a replica that has devices of the same type.
    for resource, variable in VISIBILITY_VARIABLES_BY_RESOURCE.items():
        if not assigned_resources.get(resource):
            os.environ[variable] = ""
    # Ray assigns a CPU count, and pins no CPUs.
    cpu_count = max(1, math.floor(assigned_resources.get("CPU", 1)))
    return create_plan(replace(settings, threads=settings.threads or cpu_count)).download_models()
